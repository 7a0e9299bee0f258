// What a kernel compiled for the CPU asks of the scheduler in fibers.cpp.

struct dim3 { unsigned x, y, z; };

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
// `site` tells one call in the source from another.
void fiber_barrier(int site);
unsigned long long fiber_shuffle(unsigned long long bits, int lane_mask, int site);
}
