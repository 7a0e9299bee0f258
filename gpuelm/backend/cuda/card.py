"""A card's rates for the planner, from the peak figures that its properties imply."""

import math
import re
from typing import Any

from gpuelm.backend.portable import Rates

# What a multiprocessor does in a clock: multiply-adds in float32, and on tensor cores from float16
# into float32 sums. GeForce cards do the latter at half the rate of their architecture.
_NARROW_FLOAT32 = ((6, 0), (7, 0), (7, 2), (7, 5), (8, 0))  # 64, where the others have 128
_HALF, _USUAL_HALF = {(8, 0): 1024, (9, 0): 2048, (10, 0): 4096, (10, 3): 4096}, 512
# These Turing cards report the same compute capability as those that have tensor cores.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT(4|5|6|10|12|20)\d0\b")

# In seconds, assumed: a launch from Python, and the host's hashing of a row for the sketch.
_LAUNCH, _HASHING = 10e-6, 20e-9
_LAUNCHES_PER_STEP = 40
_SENT_BYTES_PER_SECOND = 1e10  # through a pinned buffer and PCIe


def _half_per_clock(name: str, version: tuple[int, int]) -> int:
    if version < (7, 0) or _NO_TENSOR_CORES.search(name):
        return 0
    return _HALF.get(version, _USUAL_HALF // (2 if "GeForce" in name else 1))


def rates_of(card: dict[str, Any]) -> Rates:
    """`card` is what ``getDeviceProperties`` returns. Its clocks are in kHz."""
    version = card["major"], card["minor"]
    lanes = 64 if version in _NARROW_FLOAT32 else 128
    flops = 2 * lanes * card["multiProcessorCount"] * 1e3 * card["clockRate"]
    # Memory moves data twice in a clock. Cards that share the host's may report no clock.
    bandwidth = 2e3 * card["memoryClockRate"] * card["memoryBusWidth"] / 8 or flops / 30
    byte, float64 = flops / bandwidth, float(card["singleToDoublePrecisionPerfRatio"])
    half = _half_per_clock(card["name"].decode(), version)
    return Rates(
        byte=byte,
        float64=float64,
        entry=4 * byte + 20,  # written once, after its activation
        syrk_entry=4 * byte,
        cholesky=0.45 * float64,
        # The reduction to tridiagonal form reads half of what is left for each column.
        eigh=4 / 3 * byte + 6.7 * float64,
        eigh_column=_LAUNCH * flops,
        step=_LAUNCHES_PER_STEP * _LAUNCH * flops,
        sketched_row=_HASHING * flops,
        sent_byte=flops / _SENT_BYTES_PER_SECOND,
        half=lanes / half if half else math.inf,
    )
