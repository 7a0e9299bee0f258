"""Running row ranges on all permitted cores, with BLAS at one thread each.

BLAS's thread count is how users and joblib limit us, so it sets the number of workers. It is also
shared by the process. One caller at a time therefore lowers it, and the same caller restores it.
Whoever finds the cores taken works through the same ranges alone, and gets the same result.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class _Cores:
    """Who may lower BLAS's thread count, and what it was."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.limiter: Any = None
        self.threads = 1

    def reset_after_fork(self) -> None:
        if self.limiter is not None:
            self.limiter.restore_original_limits()
        self.lock, self.limiter = threading.Lock(), None


class _Abandoned(BaseException):
    """Ends a worker whose result is no longer wanted."""


_cores = _Cores()
_worker = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cores.reset_after_fork)


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is found)

    return ThreadpoolController().select(user_api="blas")


@cache
def _usable_cores() -> int:
    return int(cpu_count())


def _blas_threads() -> list[int]:
    return [library.num_threads or 1 for library in _blas().lib_controllers]


def permitted_threads() -> int:
    """The number of threads that the user, joblib and the machine allow."""
    with _cores.lock:
        limits = [_cores.threads] if _cores.limiter is not None else _blas_threads()
    if not limits and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        limits = [int(os.environ["OMP_NUM_THREADS"])]  # a BLAS that cannot be asked: Accelerate
    return max(1, min([*limits, _usable_cores()]))


@contextmanager
def _serial_blas() -> Iterator[bool]:
    """Hold BLAS at one thread if nobody else does. Yields whether we do."""
    limiter = None
    try:
        with _cores.lock:
            if _cores.limiter is None:
                _cores.threads = min(_blas_threads(), default=_usable_cores())
                limiter = _cores.limiter = _blas().limit(limits=1)
        # threadpoolctl ignores the request while another thread is inside a limit of its own.
        yield limiter is not None and max(_blas_threads(), default=1) == 1
    finally:
        if limiter is not None:
            with _cores.lock:
                limiter.restore_original_limits()
                _cores.limiter = None


def stop_if_abandoned() -> None:
    """End the calling worker if another has failed or the user has pressed Ctrl-C."""
    if getattr(_worker, "errors", None):
        raise _Abandoned


def split(task: Callable[[int, int], T], n_rows: int, workers: int) -> list[T]:
    """Run ``task(start, stop)`` on equal ranges of the rows. Return the results in order."""
    workers = max(1, min(workers, n_rows))
    edges = [n_rows * i // workers for i in range(workers + 1)]
    if workers > 1:
        with _serial_blas() as ours:
            if ours:
                return _run_threads(task, edges)
    return [task(edges[i], edges[i + 1]) for i in range(workers)]


def _run_threads(task: Callable[[int, int], T], edges: list[int]) -> list[T]:
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def work(i: int) -> None:
        _worker.errors = errors
        try:
            if i:  # MKL and OpenMP builds keep the count for each thread
                for library in _blas().lib_controllers:
                    if library.num_threads != 1:
                        library.set_num_threads(1)
            results[i] = task(edges[i], edges[i + 1])
        except BaseException as error:
            errors.append(error)
        finally:
            _worker.errors = None

    threads = [threading.Thread(target=work, args=(i,)) for i in range(1, len(edges) - 1)]
    try:
        for thread in threads:
            thread.start()
        work(0)
        for thread in threads:
            thread.join()
    except BaseException as error:
        errors.append(error)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]
    return [results[i] for i in range(len(edges) - 1)]
