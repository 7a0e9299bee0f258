"""H and the targets as a least-squares problem of row blocks, made from the rows on demand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuelm._progress import SILENT, Progress
from gpuelm.backend import CPU, Array, Backend, Rescaling, Resources, choose_backend, move
from gpuelm.data import Rows, Sample, Source
from gpuelm.data.source import Batch
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.linalg.problem import Blocks, Problem, ValidationRows
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import output_bytes
from gpuelm.planner.rows import validation_rows
from gpuelm.planner.shape import Shape
from gpuelm.training.centering import Centering

_EXAMPLE_ROWS = 128  # tell a remote worker how sparse the rows are
_LARGEST_INPUT = 1e3  # to be reconstructed, so that a wild entry does not spoil the others
_Shared = tuple[Layer, Centering, Sample]


@dataclass(eq=False)
class Design(Problem):
    source: Source
    layer: Layer
    centering: Centering
    sample: Sample
    backend: Backend
    budget: Budget
    resources: Resources = Resources()  # noqa: RUF009  (immutable)
    progress: Progress = SILENT
    is_kernel: bool = False

    def __post_init__(self) -> None:
        source, layer, intercept = self.source, self.layer, self.centering.shift is not None
        n_outputs = layer.n_inputs if self.centering.reconstructs else source.coding.n_outputs
        sizes = source.n_rows, layer.n_columns, n_outputs
        self.shape = Shape(*sizes, intercept, layer.dtype, source.local)
        self._target_shift, self._target_unit = self.centering.targets_on(self.backend)
        self._map = layer.on(self.backend)
        self._shift = move(self.centering.shift, CPU, self.backend)
        self._linear = move(self.centering.linear, CPU, self.backend)
        self.making_bytes = self._map.row_bytes(self.sample.X) + output_bytes(self.shape.n_targets)
        self.making_bytes += self.shape.row_bytes if self.centering.norm else 0

    def _parts(self, batch: Batch) -> tuple[Any, Array, Array | None]:
        """A batch's X, its targets as the solver sees them, and the roots of its weights."""
        rows, backend, xp = self.source, self.backend, self.backend.xp
        X, root, unit = bring(batch.X, rows.home, backend), None, self.centering.weight_unit
        if self.centering.reconstructs:
            Y = xp.clip(self._map.scaled(X), -_LARGEST_INPUT, _LARGEST_INPUT)
        else:
            Y = rows.coding.encode(move(batch.y, rows.home, backend), backend)
            Y = (Y - self._target_shift) / self._target_unit
        if self._linear is not None:
            Y -= self._linear_part(X)
        if batch.weight is not None or unit != 1:
            weight = move(batch.weight, rows.home, backend)
            weight = (xp.ones_like(Y[:, 0]) if weight is None else weight) / unit
            # Rows this light change nothing, and their subnormal products would be slow.
            root = xp.sqrt(xp.where(weight > self.shape.eps**4, weight, 0.0))
            root = backend.cast(root, self.shape.dtype)
        return X, Y, root

    def _linear_part(self, X: Any) -> Array:
        return self._map.links(X) @ self._linear.T / self._target_unit

    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        rows, backend, shape = self.source, self.backend, self.shape
        assert isinstance(rows, Rows)
        n, buffer = shape.n_columns, out
        if buffer is None:
            buffer = backend.empty((min(size, stop - start), shape.width), shape.dtype)
        for batch in rows.batches(start, stop, size):
            first = 0 if out is None else batch.start
            block = buffer[first : first + batch.n_rows, :]
            with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
                X, Y, root = self._parts(batch)
                self._map.fill(X, block, self._shift)
                if self.centering.norm:
                    self.centering.norm.solve(backend, block)
                block[:, n] = 1.0
                block[:, n + 1 :] = backend.cast(Y, shape.dtype)
                if root is not None:
                    block *= root[:, None]
                del X, Y
            yield batch.start, block

    def half_blocks(self, start: int, stop: int, size: int, scale: Array) -> Blocks:
        """Dense rows go straight to float16, with no block in float32 between."""
        rows, backend, xp = self.source, self.backend, self.backend.xp
        assert isinstance(rows, Rows)
        if issparse(rows.X) or self.centering.norm:
            yield from super().half_blocks(start, stop, size, scale)
            return
        tail = slice(self.shape.n_columns, self.shape.width)
        buffer = backend.half_block(min(size, stop - start), self.shape.width)
        for batch in rows.batches(start, stop, size):
            block = buffer[: batch.n_rows, :]
            with np.errstate(over="ignore", invalid="ignore"):
                X, Y, root = self._parts(batch)
                self._map.fill_half(X, block, Rescaling(scale, self._shift, root))
                Y = xp.concat([xp.ones_like(Y[:, :1]), Y], axis=1)
                backend.store_half(Y, block[:, tail], Rescaling(scale[tail], None, root))
            yield batch.start, block

    def validation_rows(self, size: int) -> ValidationRows:
        size = min(size, validation_rows(self.shape.n_targets, self.budget))
        sample, unit = self.sample.head(size).on(self.backend), self.centering.weight_unit
        problem = Design(sample.rows, self.layer, self.centering, sample, self.backend, self.budget)
        weight, represented = sample.weight / unit, sample.represented_weight / unit
        offset = None if self._linear is None else self._linear_part(sample.X)
        return ValidationRows(problem, sample.numbers, weight, represented, offset)

    def unwhitened(self) -> tuple["Design", Any]:
        if not self.centering.norm:
            return self, None
        return replace(self, centering=replace(self.centering, norm=None)), self.centering.norm

    def on_sample(self) -> "Design":
        """The problem on the sampled rows alone, in the proportions of all rows."""
        sample = self.sample.on(self.backend)
        sample = sample.as_whole(self.backend.xp.sum(sample.weight))
        return replace(self, source=sample.rows, sample=sample)

    def total(self, statistic: Callable[..., Array], *arrays: Array) -> Array:
        if self.source.local:
            return statistic(self, *arrays)
        self.progress.stage("Gathering statistics")
        example, layer = self.sample.head(_EXAMPLE_ROWS).on(CPU), replace(self.layer)
        shared, sent = (layer, self.centering, example), list(map(self.backend.to_host, arrays))
        task = partial(_remote, statistic, sent, shared, self.resources)
        return self.backend.upload(self.source.fold(task, add))


def _remote(
    statistic: Callable[..., Array],
    arrays: list[np.ndarray],
    shared: _Shared,
    resources: Resources,
    rows: Rows,
) -> np.ndarray:
    """One part's statistic, on the device of the worker that holds it."""
    flops = rows.n_rows * shared[0].n_columns ** 2
    backend = choose_backend(resources.device, rows.home, flops, warn=False)
    with backend.active():
        budget = Budget.of(resources.memory_limit, backend)
        design = Design(rows, *shared, backend, budget)
        return backend.to_host(statistic(design, *map(backend.upload, arrays)))
