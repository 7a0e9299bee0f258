"""Applying a function of X batch by batch, on a device, with the result where it is wanted."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import move
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.source import Rows, is_on_disk
from gpuelm.data.survey import check_finite
from gpuelm.planner.rows import prediction_rows


def bring(X: Any, home: Backend, backend: Backend) -> Any:
    """A batch's X as a feature map takes it."""
    return X if scipy.sparse.issparse(X) else backend.contiguous(move(X, home, backend))


def map_rows(
    rows: Rows,
    names: np.ndarray | None,
    backend: Backend,
    compute: Callable[[Any], Array],
    *,
    flops_per_row: float,
    row_bytes: int,
    memory_limit: int | None,
) -> tuple[Array, Backend]:
    """Check X, run `compute` on `backend`, and join the results.

    Returns them and the backend that holds them: the host, unless nothing has to leave the device.
    """
    target = backend if rows.home is backend else CPU

    def load(X: Any) -> Any:
        with rows.home.active():
            check_finite(X, rows.home, names)
        return bring(X, rows.home, backend)

    def unload(result: Array) -> Array:
        return move(result, backend, target)

    n_rows = rows.n_rows
    workers = backend.workers(n_rows * flops_per_row)
    size = prediction_rows(backend, row_bytes, workers, memory_limit)
    if n_rows <= size and workers == 1 and not is_on_disk(rows.X):
        return unload(compute(load(rows.X))), target

    first = unload(compute(load(rows.read(0, 1).X)))
    out = target.xp.empty((n_rows, *first.shape[1:]), dtype=first.dtype, device=target.device)

    def task(start: int, stop: int) -> None:
        waiting = None
        for batch in rows.batches(start, stop, size):
            X = load(batch.X)  # goes up while the device works on the batch before
            if waiting is not None:
                out[waiting[0], ...] = unload(waiting[1])
            waiting = slice(batch.start, batch.start + batch.n_rows), compute(X)
        assert waiting is not None
        out[waiting[0], ...] = unload(waiting[1])

    backend.split(task, n_rows, workers)
    return out, target
