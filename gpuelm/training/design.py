"""H and the targets as a least-squares problem of row blocks, made from the rows on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend.devices import Resources, choose_backend
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.sample import Sample
from gpuelm.data.source import Rows, Source
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.problem import Problem, ValidationRows
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import output_bytes
from gpuelm.planner.rows import validation_rows
from gpuelm.planner.shape import Shape
from gpuelm.training.centering import Centering

_EXAMPLE_ROWS = 128  # tell a remote worker how sparse the rows are


def problem_shape(source: Source, spec: LayerSpec, intercept: bool, dtype: str) -> Shape:
    """The problem's size before the layer is made, which may still add direct links."""
    n_columns = spec.n_hidden + bool(spec.direct_links) * source.n_features
    return Shape(source.n_rows, n_columns, source.coding.n_outputs, intercept, dtype, source.local)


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
        source, layer = self.source, self.layer
        intercept = self.centering.shift is not None
        self.shape = Shape(
            source.n_rows,
            layer.n_columns,
            source.coding.n_outputs,
            intercept,
            layer.dtype,
            source.local,
        )
        self._map = layer.on(self.backend)
        self._shift = (
            None if self.centering.shift is None else self.backend.upload(self.centering.shift)
        )
        self.making_bytes = self._map.row_bytes(self.sample.X) + output_bytes(self.shape.n_targets)

    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        rows, backend, shape, centering = self.source, self.backend, self.shape, self.centering
        assert isinstance(rows, Rows)
        buffer = out
        if buffer is None:
            buffer = backend.empty((min(size, stop - start), shape.width), shape.dtype)
        for batch in rows.batches(start, stop, size):
            first = 0 if out is None else batch.start
            block = buffer[first : first + batch.n_rows, :]
            assert batch.y is not None
            tail = np.ones((batch.n_rows, 1 + shape.n_targets), shape.dtype)
            tail[:, 1:] = (
                rows.coding.encode(batch.y) - centering.target_shift
            ) / centering.target_unit
            with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
                self._map.fill(bring(batch.X, rows.home, backend), block, self._shift)
                block[:, shape.n_columns :] = backend.upload(tail)
                if batch.weight is not None or centering.weight_unit != 1:
                    weight = np.ones(batch.n_rows) if batch.weight is None else batch.weight
                    weight = weight / centering.weight_unit
                    # Rows this light change nothing, and their subnormal products would be slow.
                    root = np.sqrt(np.where(weight > shape.eps**4, weight, 0))
                    block *= backend.upload(root[:, None], shape.dtype)
            yield batch.start, block

    def validation_rows(self, size: int) -> ValidationRows:
        size = min(size, validation_rows(self.shape.n_targets, self.budget))
        sample, unit = self.sample.head(size), self.centering.weight_unit
        rows = sample.rows(self.source.coding)
        problem = Design(rows, self.layer, self.centering, sample, self.backend, self.budget)
        parts = sample.numbers, sample.weight / unit, sample.represented_weight / unit
        return ValidationRows(problem, *map(self.backend.upload, parts))

    def total(self, statistic: Callable[[Problem], Array]) -> Array:
        if self.source.local:
            return statistic(self)
        self.progress.stage("Gathering statistics")
        example = self.sample.head(_EXAMPLE_ROWS)
        task = partial(
            _remote, statistic, replace(self.layer), self.centering, example, self.resources
        )
        return self.backend.upload(self.source.fold(task, add))


def _remote(
    statistic: Callable[[Problem], Array],
    layer: Layer,
    centering: Centering,
    example: Sample,
    resources: Resources,
    rows: Rows,
) -> np.ndarray:
    """One part's statistic, on the device of the worker that holds it."""
    flops = rows.n_rows * layer.n_columns**2
    backend = choose_backend(resources.device, rows.home, flops, warn=False)
    with backend.active():
        budget = Budget.of(resources.memory_limit, backend)
        return backend.to_host(statistic(Design(rows, layer, centering, example, backend, budget)))
