"""Applying a function of X batch by batch, on a device, with the result where it is wanted."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Array, Backend, move
from gpuelm.data import Rows, check_finite, is_on_disk
from gpuelm.data.survey import measure_series
from gpuelm.hidden.layer import Layer
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.memory import output_bytes
from gpuelm.planner.rows import prediction_rows


def bring(X: Any, home: Backend, backend: Backend) -> Any:
    """A batch's X as a feature map takes it."""
    return X if scipy.sparse.issparse(X) else backend.contiguous(move(X, home, backend))


def map_rows(
    rows: Rows,
    layer: Layer,
    backend: Backend,
    compute: Callable[[Any], Array],
    n_outputs: int,
    names: np.ndarray | None = None,
    memory_limit: int | None = None,
    gaps: set[int] | None = None,
) -> tuple[Array, Backend]:
    """Check X, run `compute`, which maps it through `layer` on `backend`, and join the results.

    Returns them and the backend that holds them: the host, unless nothing has to leave the device.
    NaN is refused unless `gaps` is a set, which then collects the columns that hold one.
    """
    target = backend if rows.home is backend else CPU

    def load(X: Any) -> Any:
        with rows.home.active():
            if layer.n_channels:
                measure_series(X, rows.home, layer.n_channels)
            with_gaps = not layer.n_channels and check_finite(X, rows.home, names, gaps is not None)
        X = bring(X, rows.home, backend)
        if with_gaps and gaps is not None:
            gaps.update(with_gaps)
            X = X if layer.coder else layer.on(backend).filled(X)
        return X

    n_rows, row_bytes = rows.n_rows, layer.on(backend).row_bytes(rows.X) + output_bytes(n_outputs)
    workers = backend.workers(n_rows * mapping_flops(backend, layer.depth, layer.n_nodes))
    size = prediction_rows(backend, row_bytes, workers, memory_limit)
    if n_rows <= size and workers == 1 and not is_on_disk(rows.X):
        return move(compute(load(rows.X)), backend, target), target

    first = move(compute(load(rows.read(0, 1).X)), backend, target)
    out = target.xp.empty((n_rows, *first.shape[1:]), dtype=first.dtype, device=target.device)

    def task(start: int, stop: int) -> None:
        waiting = None
        for batch in rows.batches(start, stop, size):
            X = load(batch.X)  # goes up while the device works on the batch before
            if waiting is not None:
                out[waiting[0], ...] = move(waiting[1], backend, target)
            waiting = slice(batch.start, batch.start + batch.n_rows), compute(X)
        assert waiting is not None
        out[waiting[0], ...] = move(waiting[1], backend, target)

    backend.split(task, n_rows, workers)
    return out, target
