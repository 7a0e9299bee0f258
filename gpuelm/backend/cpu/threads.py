"""Running row ranges on all permitted cores, with BLAS at one thread each.

BLAS's thread count is how users and joblib limit us, so it sets the number of workers. It is also
shared by the process. One caller at a time therefore lowers it, and the same caller restores it.
A concurrent caller runs the same ranges one after another, and so gets the same result.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

#: A thread is worth starting for this many floating-point operations.
FLOPS_PER_WORKER = 1.5e7

usable_cores = cache(cpu_count)


class _Cores:
    """The thread that has lowered BLAS's thread count to 1, and the count before that."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.limiter: Any = None
        self.owner: int | None = None
        self.threads = 1
        self.is_serial = False  # whether BLAS accepted the limit
        #: The owner's workers. They start as they are needed, and end when it lets go.
        self.pool: Any = None

    def reset_after_fork(self) -> None:
        if self.limiter is not None:
            self.limiter.restore_original_limits()
        self.lock, self.limiter, self.owner = threading.Lock(), None, None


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


def _limit_blas_in_this_thread() -> None:
    """MKL and OpenMP builds may keep a separate thread count for each calling thread."""
    for library in _blas().lib_controllers:
        if getattr(library, "threading_layer", "") != "pthreads":
            library.set_num_threads(1)


@cache
def has_wide_vectors() -> bool:
    """Whether BLAS runs AVX-512 kernels, which double its rate."""
    names = {str(getattr(lib, "architecture", "")).lower() for lib in _blas().lib_controllers}
    return bool(names & {"skylakex", "cooperlake", "sapphirerapids"})


def _blas_threads() -> list[int]:
    return [library.num_threads or 1 for library in _blas().lib_controllers]


def workers_for(flops: float) -> int:
    """The number of threads for `flops` operations, within the user's and the machine's limits."""
    if flops < 2 * FLOPS_PER_WORKER or _is_worker():  # a worker starts none of its own
        return 1
    with _cores.lock:
        limits = [_cores.threads] if _cores.limiter is not None else _blas_threads()
    if not limits and os.environ.get("OMP_NUM_THREADS", "").isdigit():
        limits = [int(os.environ["OMP_NUM_THREADS"])]  # Accelerate does not report its count
    return max(1, min([*limits, usable_cores(), int(flops // FLOPS_PER_WORKER)]))


def _is_worker() -> bool:
    return getattr(_worker, "errors", None) is not None


def _is_owner() -> bool:
    return _cores.owner == threading.get_ident()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limit BLAS to one thread and reserve the cores for our workers, unless already reserved."""
    is_outermost = not _is_owner()
    try:
        with _cores.lock:
            if _cores.owner is None:
                _cores.threads = min(_blas_threads(), default=usable_cores())
                _cores.owner, _cores.limiter = threading.get_ident(), _blas().limit(limits=1)
                # threadpoolctl ignores the request while another thread is in a limit of its own.
                _cores.is_serial = max(_blas_threads(), default=1) == 1
                _cores.pool = ThreadPoolExecutor(
                    initializer=_limit_blas_in_this_thread, max_workers=usable_cores()
                )
        yield
    finally:
        if is_outermost and _is_owner():
            with _cores.lock:
                _cores.limiter.restore_original_limits()
                pool, _cores.owner, _cores.limiter = _cores.pool, None, None
            pool.shutdown()


@contextmanager
def threaded_blas() -> Iterator[None]:
    """Give BLAS its threads back for one long call that we cannot split ourselves."""
    if not _is_owner() or _is_worker():
        yield
        return
    _cores.limiter.restore_original_limits()
    try:
        yield
    finally:
        _cores.limiter = _blas().limit(limits=1)


def stop_if_abandoned() -> None:
    """End the calling worker if another has failed or the user has pressed Ctrl-C."""
    if getattr(_worker, "errors", None):
        raise _Abandoned


def triangle_edges(order: int, count: int) -> list[int]:
    """The rows at which a lower triangle is cut into `count` bands of equal area."""
    return [round(order * (i / count) ** 0.5) for i in range(count + 1)]


def split(task: Callable[[int, int], T], n_rows: int, workers: int) -> list[T]:
    """Run ``task(start, stop)`` on equal ranges of the rows. Return the results in order."""
    workers = max(1, min(workers, n_rows))
    if workers == 1:
        return [task(0, n_rows)]
    ranges = list(pairwise(n_rows * i // workers for i in range(workers + 1)))
    if _is_worker():
        return [task(start, stop) for start, stop in ranges]
    errors: list[BaseException] = []

    def work(rows: tuple[int, int]) -> T:
        _worker.errors = errors
        try:
            return task(rows[0], rows[1])
        except BaseException as error:
            errors.append(error)
            raise
        finally:
            _worker.errors = None

    with serial_blas():
        # An executor refuses new work once the main thread has ended.
        if not (_is_owner() and _cores.is_serial and threading.main_thread().is_alive()):
            return [work(rows) for rows in ranges]
        others = []
        try:
            for rows in ranges[1:]:
                others.append(_cores.pool.submit(work, rows))
            return [work(ranges[0]), *(other.result() for other in others)]
        except BaseException as error:
            errors.append(error)
            wait(others)
    raise errors[0]
