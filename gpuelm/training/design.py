"""H and the targets as a least-squares problem of row blocks, made from the rows on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend import CPU, Array, Backend, Resources, choose_backend, move
from gpuelm.data import Rows, Sample, Source
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.linalg.problem import Problem, ValidationRows
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import output_bytes
from gpuelm.planner.rows import validation_rows
from gpuelm.planner.shape import Shape
from gpuelm.training.centering import Centering

_EXAMPLE_ROWS = 128  # tell a remote worker how sparse the rows are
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

    def __post_init__(self) -> None:
        source, layer, intercept = self.source, self.layer, self.centering.shift is not None
        sizes = source.n_rows, layer.n_columns, source.coding.n_outputs
        self.shape = Shape(*sizes, intercept, layer.dtype, source.local)
        self._target_shift, self._target_unit = self.centering.targets_on(self.backend)
        self._map = layer.on(self.backend)
        self._shift = move(self.centering.shift, CPU, self.backend)
        self.making_bytes = self._map.row_bytes(self.sample.X) + output_bytes(self.shape.n_targets)

    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        rows, backend, shape = self.source, self.backend, self.shape
        unit = self.centering.weight_unit
        assert isinstance(rows, Rows)
        xp, n, buffer = backend.xp, shape.n_columns, out
        if buffer is None:
            buffer = backend.empty((min(size, stop - start), shape.width), shape.dtype)
        for batch in rows.batches(start, stop, size):
            first = 0 if out is None else batch.start
            block = buffer[first : first + batch.n_rows, :]
            Y = rows.coding.encode(move(batch.y, rows.home, backend), backend)
            with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
                self._map.fill(bring(batch.X, rows.home, backend), block, self._shift)
                block[:, n] = 1.0
                Y = (Y - self._target_shift) / self._target_unit
                block[:, n + 1 :] = backend.cast(Y, shape.dtype)
                if batch.weight is not None or unit != 1:
                    weight = move(batch.weight, rows.home, backend)
                    weight = (xp.ones_like(Y[:, 0]) if weight is None else weight) / unit
                    # Rows this light change nothing, and their subnormal products would be slow.
                    root = xp.sqrt(xp.where(weight > shape.eps**4, weight, 0.0))
                    block *= backend.cast(root[:, None], shape.dtype)
            yield batch.start, block

    def validation_rows(self, size: int) -> ValidationRows:
        size = min(size, validation_rows(self.shape.n_targets, self.budget))
        sample, unit = self.sample.head(size).on(self.backend), self.centering.weight_unit
        problem = Design(sample.rows, self.layer, self.centering, sample, self.backend, self.budget)
        weight, represented = sample.weight / unit, sample.represented_weight / unit
        return ValidationRows(problem, sample.numbers, weight, represented)

    def total(self, statistic: Callable[[Problem], Array]) -> Array:
        if self.source.local:
            return statistic(self)
        self.progress.stage("Gathering statistics")
        example, layer = self.sample.head(_EXAMPLE_ROWS).on(CPU), replace(self.layer)
        task = partial(_remote, statistic, (layer, self.centering, example), self.resources)
        return self.backend.upload(self.source.fold(task, add))


def _remote(
    statistic: Callable[[Problem], Array], shared: _Shared, resources: Resources, rows: Rows
) -> np.ndarray:
    """One part's statistic, on the device of the worker that holds it."""
    flops = rows.n_rows * shared[0].n_columns ** 2
    backend = choose_backend(resources.device, rows.home, flops, warn=False)
    with backend.active():
        budget = Budget.of(resources.memory_limit, backend)
        return backend.to_host(statistic(Design(rows, *shared, backend, budget)))
