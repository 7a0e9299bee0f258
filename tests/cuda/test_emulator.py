"""The emulator catches the faults that it is there to catch."""

import numpy as np
import pytest

from tests.harness import tools
from tests.harness.emulator import Kernel, KernelFault, thread_order

CODE = """
__global__ void copy(float* out, const float* in, int write, int read) { out[write] = in[read]; }

__global__ void rotate(float* x, int step, int with_barrier) {
    __shared__ float values[64];
    values[threadIdx.x] = x[threadIdx.x];
    if (with_barrier) __syncthreads();
    x[threadIdx.x] = step < 0 && threadIdx.x == 0 ? 0 : values[(threadIdx.x + step) % 64];
}

struct alignas(16) Four { float at[4]; };

template <typename T>
__global__ void misbehave(T* x, int how) {
    __shared__ T values[4];
    if (how == 0 && threadIdx.x < 40) __syncthreads();
    if (how == 1 && threadIdx.x < 40) x[0] = __shfl_xor_sync(0xffffffffu, x[0], 1);
    if (how == 2) values[threadIdx.x] = 1;
    if (how == 3) x[0] = reinterpret_cast<Four*>(x + 1)->at[0];
    if (how == 4) x[0] = int(threadIdx.x) * (1 << 28);
    if (how == 5) x[0] = values[0];
    if (how == 6) x[threadIdx.x] = __shfl_xor_sync(0xffffffffu, T(threadIdx.x), 5);
}
"""
ORDERS = ["forward", "reverse"]
i32 = np.int32


@pytest.fixture(autouse=True)
def _tools():
    tools.require_emulator()


def floats(size):
    return np.arange(size, dtype=np.float32)


def copy(out, write, read):
    Kernel(CODE, "copy")((1,), (1,), (out, floats(8), i32(write), i32(read)))
    return out


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("size", "index"), [(8, 8), (8, -1), (7, 7)])
def test_a_write_overrun_is_caught(order, size, index):
    with thread_order(order):
        with pytest.raises(KernelFault, match="outside"):
            copy(floats(size), index, 0)
        assert copy(floats(size), size - 1, 2)[-1] == 2


def test_a_write_between_the_rows_of_a_view_is_caught():
    with pytest.raises(KernelFault, match="outside argument 0"):
        copy(floats(8).reshape(2, 4)[:, :3], 3, 0)


@pytest.mark.parametrize(("order", "guarded", "other"), [("forward", 8, -1), ("reverse", -1, 8)])
def test_a_read_overrun_faults_or_gives_nan(order, guarded, other):
    with thread_order(order):
        with pytest.raises(KernelFault, match="outside"):
            copy(floats(1), 0, guarded)
        assert np.isnan(copy(floats(1), 0, other))


def test_a_missing_barrier_shows_in_one_order_or_the_other():
    def is_right(order, step, with_barrier):
        x = floats(64)
        with thread_order(order):
            Kernel(CODE, "rotate")((1,), (64,), (x, i32(step), i32(with_barrier)))
        return (x[1:] == np.roll(floats(64), -step)[1:]).all()

    assert all(is_right(order, step, True) for order in ORDERS for step in (1, -1))
    assert not is_right("forward", 1, False)
    assert is_right("forward", -1, False)  # which is why both orders are run
    assert not is_right("reverse", -1, False)


def misbehave(how):
    x = floats(64)
    Kernel(CODE, "misbehave<float>")((1,), (64,), (x, i32(how)))
    return x


@pytest.mark.parametrize(
    ("how", "message"),
    list(enumerate(["barrier", "shuffle", "declared array", "misaligned", "overflow"])),
)
def test_undefined_behaviour_is_caught(how, message):
    with pytest.raises(KernelFault, match=message):
        misbehave(how)
    np.testing.assert_array_equal(misbehave(6), np.arange(64) ^ 5)


def test_shared_memory_starts_as_nan():
    assert np.isnan(misbehave(5)[0])


OUT = floats(4)


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        ((1,), (OUT, floats(4), 0, i32(0)), "argument 2 must be int32, not int64"),
        ((1,), (OUT, floats(4), np.float32(0), i32(0)), "must be int32, not float32"),
        ((1,), (OUT, np.zeros(4), i32(0), i32(0)), r"must be float32\*, not float64\*"),
        ((1,), (OUT, np.float32(0), i32(0), i32(0)), r"must be float32\*, not float32$"),
        ((1,), (OUT, floats(4), i32(0)), "takes 4 arguments"),
        ((1,), (OUT, OUT[1:], i32(0), i32(0)), "overlaps"),
        ((0,), (OUT, floats(4), i32(0), i32(0)), "grid"),
        ((1, 65_536), (OUT, floats(4), i32(0), i32(0)), "grid"),
    ],
)
def test_a_wrong_launch_is_caught(grid, arguments, message):
    with pytest.raises(KernelFault, match=message):
        Kernel(CODE, "copy")(grid, (1,), arguments)


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_a_missing_tool_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PATH", "")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match=r"g\+\+") as caught:
        tools.require_emulator()
    assert caught.type is outcome.Exception
