"""Splits a fit on the stand-in into the device's work, which is counted, and the host's time."""

import time
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import isfunction
from unittest import mock

from tests.harness import standin
from tests.harness.standin.array import ndarray
from tests.harness.standin.libraries import RawKernel

_WRITERS = ("__setitem__", "fill", "gemmEx", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_ALLOCATORS = ("empty", "empty_like", "asarray")


def _launches(name, arguments, keywords, result):
    """Whether CuPy would queue work for this call. Views and allocations queue none."""
    if name in _WRITERS or keywords.get("out") is not None:
        return True
    result = result[0] if isinstance(result, tuple) and result else result
    if name in _ALLOCATORS or not isinstance(result, ndarray):
        return False
    inputs = (value._array for value in arguments if isinstance(value, ndarray))
    return not any(_owner(array) is _owner(result._array) for array in inputs)


def _owner(array):
    return array if array.base is None else array.base


class Meter:
    """`calls` counts CuPy calls that launch work, and `device_seconds` the time inside them all."""

    def __init__(self):
        self.calls, self.device_seconds, self._is_inside = 0, 0.0, False

    def on_device(self, function, name=""):
        @wraps(function)
        def timed(*arguments, **keywords):
            if self._is_inside:
                return function(*arguments, **keywords)
            self._is_inside, start = True, time.perf_counter()
            try:
                result = function(*arguments, **keywords)
                self.calls += bool(name) and _launches(name, arguments, keywords, result)
                return result
            finally:
                self._is_inside = False
                self.device_seconds += time.perf_counter() - start

        return timed

    def host_seconds(self, job):
        self.calls, self.device_seconds, start = 0, 0.0, time.perf_counter()
        job()
        return time.perf_counter() - start - self.device_seconds

    @contextmanager
    def attached(self):
        """Enter before the stand-in is first installed, as the array API's wrappers copy names."""
        cublas = standin.MODULES["cupy"].cuda.cublas
        with ExitStack() as stack:
            for home in *standin.MODULES.values(), cublas, ndarray, RawKernel:
                for name, value in list(vars(home).items()):
                    if isfunction(value) and name != "errstate":
                        stack.enter_context(
                            mock.patch.object(home, name, self.on_device(value, name))
                        )
            address = property(self.on_device(ndarray.data.fget))  # it registers the allocation
            stack.enter_context(mock.patch.object(ndarray, "data", address))
            yield self
