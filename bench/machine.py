"""The hardware and the library versions that a result was measured with."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import sklearn

from gpuelm.backend.cpu import CPU


@cache
def describe_machine():
    processor = platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(": ")[2]
    return (
        f"{processor}, {CPU.workers()} threads; Python {platform.python_version()}, "
        f"NumPy {np.__version__}, scikit-learn {sklearn.__version__}"
    )
