"""``cupy.cuda`` and ``cupy.cuda.runtime``: devices, streams, events and memory figures.

Work on the default stream is done at once. A copy on a side stream is done as late as the program
allows, when something waits for it, so a missing wait leaves stale data behind.
"""

import threading

import numpy as np

from tests.harness.standin.counters import tally

DEVICES = 2
MEMORY = 8 * 10**9
#: Few, so that small inputs make grid-stride loops go round.
MULTIPROCESSORS = 2


def card(name, version, processors, megahertz, memory_megahertz, bus_bits, float64):
    return {
        "name": name.encode(),
        "major": version[0],
        "minor": version[1],
        "multiProcessorCount": processors,
        "clockRate": 1000 * megahertz,
        "memoryClockRate": 1000 * memory_megahertz,
        "memoryBusWidth": bus_bits,
        "singleToDoublePrecisionPerfRatio": float64,
    }


#: Its clock makes up for its few multiprocessors, so that the planner sees an H100.
CARD = card("Emulated GPU", (9, 0), MULTIPROCESSORS, 1980 * 132 // MULTIPROCESSORS, 2619, 5120, 2)


class _Thread(threading.local):
    def __init__(self):
        self.devices = [0]


_thread = _Thread()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def getDevice():
    return _thread.devices[-1]


def getDeviceCount():
    return DEVICES


def getDeviceProperties(device):
    return dict(CARD)


def driverGetVersion():
    return 13000


def runtimeGetVersion():
    return 13000


def memGetInfo():
    return MEMORY, MEMORY


class Device:
    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        if not 0 <= self.id < DEVICES:
            raise CUDARuntimeError(101)
        _thread.devices.append(self.id)
        return self

    def __exit__(self, *args):
        _thread.devices.pop()

    @property
    def attributes(self):
        return {"MultiProcessorCount": MULTIPROCESSORS}

    def synchronize(self):
        tally().syncs += 1


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self._is_side, self._device = non_blocking, getDevice()
        self._copies = []  # (target, source) of those that the host has not seen finish
        self._retired = self._done = 0

    def _queue(self, target, source):
        if any(np.may_share_memory(source, earlier) for _, earlier in self._copies):
            raise AssertionError("a host buffer was reused while its copy may be in flight")
        self._copies.append((target, source))

    def _queued(self):
        return self._retired + len(self._copies)

    def _advance(self, position):
        while self._done < position:
            target, source = self._copies[self._done - self._retired]
            target[...] = source
            self._done += 1

    def _finish(self, position):
        self._advance(position)
        del self._copies[: max(0, position - self._retired)]
        self._retired = max(self._retired, position)
        if self._is_side:
            tally().copy_waits += 1
        else:
            tally().syncs += 1

    def synchronize(self):
        self._finish(self._queued())

    def wait_event(self, event):
        if event._stream is not None:
            event._stream._advance(event._position)


_DEFAULT_STREAM = Stream(null=True)


def get_current_stream():
    return _DEFAULT_STREAM


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream, self._position, self._device = None, 0, getDevice()

    def record(self, stream=None):
        self._stream = stream or _DEFAULT_STREAM
        if self._device != (self._stream._device if self._stream._is_side else getDevice()):
            raise CUDARuntimeError(400)
        self._position = self._stream._queued()

    def synchronize(self):
        if self._stream is not None:
            self._stream._finish(self._position)


class MemoryPool:
    """Keeps no account: the stand-in's memory is NumPy's, which tracemalloc can see."""

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass

    def used_bytes(self):
        return 0

    def get_limit(self):
        return 0


def get_default_memory_pool():
    return MemoryPool()
