"""What the stand-in counts."""

import threading
from collections import Counter
from contextlib import contextmanager

_thread = threading.local()


class Counters:
    """Totals over all threads and devices since ``reset()``.

    launches: a Counter of our kernels by instance, such as ``"features<float, RBF>"``.
    gemm_calls, gemm_flops: Counters of ``gemmEx`` by its inputs: "float16", "TF32" or "float32".
    syncs: how often the host waited for the compute stream.
    copy_waits: how often it waited for a side stream only.
    bytes_up, bytes_down: bytes moved to and from the device.
    checks: the same counters for the kernels' self-checks, which the others leave out.
    """

    def __init__(self, checks=None):
        self.checks = checks
        self.reset()

    def reset(self):
        self.launches, self.gemm_calls, self.gemm_flops = Counter(), Counter(), Counter()
        self.syncs = self.copy_waits = self.bytes_up = self.bytes_down = 0
        if self.checks:
            self.checks.reset()


COUNTERS = Counters(checks=Counters())


def tally():
    """The counters that the calling thread's work belongs in."""
    return COUNTERS.checks if getattr(_thread, "checking", False) else COUNTERS


@contextmanager
def checking():
    _thread.checking = True
    try:
        yield
    finally:
        _thread.checking = False
