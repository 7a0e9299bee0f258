// Runs a CUDA grid on one CPU thread: a block at a time, with a fiber for each CUDA thread.
//
// Each warp runs as far as it can, to the next barrier, before the next warp starts, and each lane
// as far as the next shuffle. That is the worst schedule for a missing barrier, in one of the two
// orders. Fibers are made once and switched with GCC's jump builtins, in a few nanoseconds.
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "fibers.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { AT_SHUFFLE, AT_BARRIER, DONE };
enum Outcome { FINE, OUT_OF_BOUNDS, TRAPPED, DIVERGENT_BARRIER, DIVERGENT_SHUFFLE };
constexpr unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 64 * 1024;

struct Fiber {
    void* context[5];
    bool started;
    State state;
    int site, lane_mask;
    unsigned long long offered, received;
};

Fiber fibers[MAX_THREADS], *current;
void* scheduler[5];
char* stacks;
void (*kernel)(void**);
void** arguments;
sigjmp_buf escape;

__attribute__((noinline, noreturn)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void transfer(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void pause_at(State state, int site) {
    current->state = state;
    current->site = site;
    transfer(current->context, scheduler);
}

void fiber_main() {
    for (;;) {
        kernel(arguments);
        pause_at(DONE, 0);
    }
}

__attribute__((noinline)) void start(unsigned thread) {
    static ucontext_t entry;
    getcontext(&entry);
    // The odd size spreads the tops of the stacks over the cache's sets.
    entry.uc_stack = {stacks + thread * STACK_BYTES, 0, STACK_BYTES - thread % 61 * 192};
    makecontext(&entry, fiber_main, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&entry);
}

void resume(unsigned thread) {
    current = &fibers[thread];
    threadIdx = {thread, 0, 0};
    if (current->started) return transfer(scheduler, current->context);
    current->started = true;
    start(thread);
}

Outcome run_warp(unsigned first, unsigned lanes, bool reverse) {
    Fiber* warp = fibers + first;
    for (;;) {
        unsigned shuffling = 0;
        for (unsigned i = 0; i < lanes; ++i) {
            resume(first + (reverse ? lanes - 1 - i : i));
            shuffling += current->state == AT_SHUFFLE;
        }
        if (shuffling == 0) return FINE;
        if (shuffling != WARP) return DIVERGENT_SHUFFLE;
        for (unsigned i = 0; i < WARP; ++i) {
            if (warp[i].site != warp[0].site) return DIVERGENT_SHUFFLE;
            warp[i].received = warp[(i ^ warp[i].lane_mask) % WARP].offered;
        }
    }
}

Outcome run_block(bool reverse) {
    const unsigned threads = blockDim.x, warps = (threads + WARP - 1) / WARP;
    do {
        for (unsigned i = 0; i < warps; ++i) {
            const unsigned first = (reverse ? warps - 1 - i : i) * WARP;
            const unsigned lanes = threads - first < WARP ? threads - first : WARP;
            if (Outcome outcome = run_warp(first, lanes, reverse)) return outcome;
        }
        for (unsigned i = 1; i < threads; ++i)
            if (fibers[i].state != fibers[0].state || fibers[i].site != fibers[0].site)
                return DIVERGENT_BARRIER;
    } while (fibers[0].state != DONE);
    return FINE;
}

Outcome run_grid(char* shared, char* shared_end, bool reverse) {
    const unsigned long long x = gridDim.x, y = gridDim.y, blocks = x * y * gridDim.z;
    for (unsigned long long i = 0; i < blocks; ++i) {
        const unsigned long long block = reverse ? blocks - 1 - i : i;
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        memset(shared, 0xff, shared_end - shared);  // NaN in both precisions
        if (Outcome outcome = run_block(reverse)) return outcome;
    }
    return FINE;
}

void on_signal(int signal) {
    siglongjmp(escape, signal == SIGSEGV || signal == SIGBUS ? OUT_OF_BOUNDS : TRAPPED);
}

}  // namespace

void fiber_barrier(int site) { pause_at(AT_BARRIER, site); }

unsigned long long fiber_shuffle(unsigned long long bits, int lane_mask, int site) {
    current->offered = bits;
    current->lane_mask = lane_mask;
    pause_at(AT_SHUFFLE, site);
    return current->received;
}

// Returns an Outcome. Not reentrant.
extern "C" int launch(void (*entry)(void**), void** values, char* shared, char* shared_end,
                      unsigned x, unsigned y, unsigned z, unsigned threads, int reverse) {
    if (!stacks)
        stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    kernel = entry;
    arguments = values;
    gridDim = {x, y, z};
    blockDim = {threads, 1, 1};

    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
    struct sigaction handler = {}, before[4];
    handler.sa_handler = on_signal;
    for (int i = 0; i < 4; ++i) sigaction(signals[i], &handler, &before[i]);
    int outcome = sigsetjmp(escape, 1);
    if (outcome == FINE) outcome = run_grid(shared, shared_end, reverse);
    for (int i = 0; i < 4; ++i) sigaction(signals[i], &before[i], nullptr);

    if (outcome != FINE)  // the fibers stopped in the middle of a kernel
        for (Fiber& fiber : fibers) fiber.started = false;
    return outcome;
}
