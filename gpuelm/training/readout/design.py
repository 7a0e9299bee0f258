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
from gpuelm.backend.columns import ColumnMap
from gpuelm.data import Rows, Sample, Source
from gpuelm.data.source import Batch
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.linalg.norm import Norm, factor_of
from gpuelm.linalg.problem import Blocks, Problem, ValidationRows
from gpuelm.planner.blocks import fused_rows
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import mapping_flops
from gpuelm.planner.memory import input_bytes, output_bytes
from gpuelm.planner.rows import validation_rows
from gpuelm.planner.shape import Options, Shape
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Job, Settings, rows_per_thread
from gpuelm.training.readout.centering import Centering

# A remote worker gets this many sampled rows, to see how sparse the rows are.
_EXAMPLE_ROWS = 128
# An autoencoder's targets are clipped to this, so that a wild entry does not spoil the others.
_LARGEST_INPUT = 1e3


@dataclass(eq=False)
class Design(Problem):
    """The rows of `source`, of which `sample` is a sample. Without y, the inputs are targets."""

    source: Source
    layer: Layer
    centering: Centering
    sample: Sample
    backend: Backend
    budget: Budget
    resources: Resources = Resources()  # noqa: RUF009  (immutable)
    progress: Progress = SILENT
    is_kernel: bool = False
    #: Whether some rows' targets shaped the nodes. Then training errors say nothing of alpha, and
    #: a solver validates on all of `sample`.
    is_shaped: bool = False
    #: A stream's Gram matrix, and the number of its rows. `source` is then only the sample.
    known_gram: np.ndarray | None = None
    n_summed: int = 0

    @classmethod
    def of(cls, job: Job, inputs: Inputs, layer: Layer) -> "Design":
        centering = Centering.of(job, inputs, layer)
        sample, backend = inputs.survey.sample, job.backend
        resources = job.settings.resources
        return cls(
            job.source, layer, centering, sample, backend, job.budget, resources, job.progress
        )

    def __post_init__(self) -> None:
        source, layer, centering, backend = self.source, self.layer, self.centering, self.backend
        self.shape = Shape(
            n_rows=self.n_summed or source.n_rows,
            n_columns=layer.n_columns,
            n_targets=source.coding.n_outputs or layer.n_inputs,
            intercept=centering.shift is not None,
            dtype=layer.dtype,
            local=source.local and not self.n_summed,
        )
        self._map, self.entry_flops = layer.on(backend), mapping_flops(backend, layer.depth, 1)
        self._shift = move(centering.shift, CPU, backend)
        self._linear = None
        if centering.linear is not None:
            unit = np.reshape(centering.targets.unit, (-1, 1))
            self._linear = backend.upload(centering.linear / unit)
        if source.coding.n_outputs:
            self._targets = centering.targets.column_map(source.coding).to(backend.upload)
        self.making_bytes = self._map.row_bytes(self.sample.X) + output_bytes(self.shape.n_targets)
        if layer.direct_links and issparse(self.sample.X):  # their links are made dense
            self.making_bytes += input_bytes(layer.n_inputs)
        self.making_bytes += self.shape.row_bytes if centering.norm else 0

    def with_kernel_norm(self) -> "Design":
        """The problem with the penalty ``cᵀ K c``, for each group's kernel matrix K."""
        backend, dtype = self.backend, self.layer.dtype
        factors = backend.map(
            lambda nodes: factor_of(backend, nodes.kernel_matrix(backend), dtype), self.layer.groups
        )
        return replace(self, centering=replace(self.centering, norm=Norm(backend, factors)))

    def in_dtype(self, dtype: str) -> "Design":
        if dtype == self.layer.dtype:
            return self
        design = replace(self, layer=replace(self.layer, dtype=dtype))
        return design.with_kernel_norm() if self.centering.norm else design

    def on_rows(self, sample: Sample, dtype: str | None = None) -> "Design":
        """The problem on these sampled rows alone."""
        layer = self.layer
        if dtype and dtype != layer.dtype:
            layer = replace(layer, dtype=dtype)
        return Design(sample.rows, layer, self.centering, sample, self.backend, self.budget)

    def on_sample(self) -> "Design":
        """The problem on the whole sample, weighted to the proportions of all rows."""
        return self.on_rows(self.sample.as_whole(self.sample.weight.sum()))

    def solver_options(self, settings: Settings) -> Options:
        alpha = settings.options.alpha
        return replace(settings.options, alpha=alpha and self.centering.ridge(alpha))

    def _parts(self, batch: Batch) -> tuple[Any, Array, Array | None]:
        """A batch's X, its targets as the solver sees them, and the roots of its weights."""
        rows, backend, xp = self.source, self.backend, self.backend.xp
        X, root, unit = bring(batch.X, rows.home, backend), None, self.centering.weight_unit
        if batch.y is None:
            Y = xp.clip(self._map.scaled(X), -_LARGEST_INPUT, _LARGEST_INPUT)
        else:
            y = xp.reshape(move(batch.y, rows.home, backend), (batch.n_rows, -1))
            Y = backend.map_columns(y, self._targets)
        if self._linear is not None:
            Y -= self._map.links(X) @ self._linear.T
        if batch.weight is not None or unit != 1:
            weight = move(batch.weight, rows.home, backend)
            weight = (xp.ones_like(Y[:, 0]) if weight is None else weight) / unit
            # Rows this light change nothing, and their subnormal products would be slow.
            root = xp.sqrt(xp.where(weight > self.shape.eps**4, weight, 0.0))
            root = backend.cast(root, self.shape.dtype)
        return X, Y, root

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
                backend.map_columns(Y, ColumnMap(), out=block[:, n + 1 :])
                if root is not None:
                    block *= root[:, None]
                del X, Y
            yield batch.start, block

    @property
    def is_fused(self) -> bool:
        return not self.centering.norm and self._map.can_fuse(self.sample.X)

    def fused_blocks(self, start: int, stop: int, size: int) -> Blocks:
        rows, xp = self.source, self.backend.xp
        assert isinstance(rows, Rows)
        if not (self.is_fused and self._map.can_fuse(rows.X)):
            yield from self.blocks(start, stop, size)
            return
        for batch in rows.batches(start, stop, fused_rows(size, self.shape, self.making_bytes)):
            with np.errstate(over="ignore", invalid="ignore"):
                X, Y, root = self._parts(batch)
                Y = xp.concat([xp.ones_like(Y[:, :1]), Y], axis=1)
                block = self._map.fuse(X, self._shift, Y, root)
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
        size = self.sample.n_rows if self.is_shaped else size
        sample = self.sample.head(min(size, validation_rows(self.shape.n_targets, self.budget)))
        unit = self.centering.weight_unit
        weight, represented = sample.weight / unit, sample.represented_weight / unit
        problem = self.on_rows(sample)
        return ValidationRows(problem, sample.numbers, weight, represented, not self.is_shaped)

    def unwhitened(self) -> tuple["Design", Any]:
        if not self.centering.norm:
            return self, None
        return replace(self, centering=replace(self.centering, norm=None)), self.centering.norm

    def total(self, statistic: Callable[..., Array], *arrays: Array) -> Array:
        if self.source.local:
            return statistic(self, *arrays)
        self.progress.stage("Gathering statistics")
        task = partial(
            _on_worker,
            statistic=statistic,
            arrays=[self.backend.to_host(array) for array in arrays],
            layer=replace(self.layer),
            centering=self.centering,
            sample=self.sample.head(_EXAMPLE_ROWS),
            resources=self.resources,
            n_assigned=rows_per_thread(self.source),
        )
        return self.backend.upload(self.source.fold(task, add))


def _on_worker(
    rows: Rows,
    statistic: Callable[..., Array],
    arrays: list[np.ndarray],
    layer: Layer,
    centering: Centering,
    sample: Sample,
    resources: Resources,
    n_assigned: int,
) -> np.ndarray:
    """One part's statistic, on the device of the worker that holds it.

    A GPU starts once for all the `n_assigned` rows that a worker's thread can expect.
    """
    n_rows = max(rows.n_rows, n_assigned)
    flops, n_bytes = n_rows * layer.n_columns**2, n_rows * rows.row_bytes
    backend = choose_backend(resources.device, rows.home, flops, n_bytes, warn=False)
    with backend.active():
        budget = Budget.of(resources.memory_limit, backend)
        design = Design(rows, layer, centering, sample, backend, budget)
        return backend.to_host(statistic(design, *map(backend.upload, arrays)))
