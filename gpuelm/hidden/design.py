"""H and the targets as a least-squares problem of row blocks, made from the rows on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import add

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import choose_backend, make_budget
from gpuelm.backend.memory import Budget
from gpuelm.backend.nodes import Array
from gpuelm.backend.portable import Backend
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.linalg.matrices import power_of_two
from gpuelm.linalg.problem import HeldOut, Probe, Problem, Shape, Solution
from gpuelm.rows.sample import Sample
from gpuelm.rows.source import Rows, Source
from gpuelm.rows.survey import Survey
from gpuelm.rows.targets import Coding

_SHIFT_ROWS = 128
# A solver keeps a few numbers for each probed row and each alpha or rank that it tries, and
# calibration a few dozen for each output.
_PROBE_ROW_BYTES, _PROBE_TARGET_BYTES = 8000, 400


@dataclass(frozen=True, eq=False)
class Frame:
    """The origin and units in which a solver sees the data, so that rounding costs least.

    It sees ``H - shift``, ``(Y - target_shift) / target_unit`` and ``weight / weight_unit``. The
    shifts are rough means, which only an intercept can absorb: without one, `shift` is None.
    """

    shift: np.ndarray | None
    target_shift: np.ndarray | float = 0.0
    target_unit: np.ndarray | float = 1.0
    weight_unit: float = 1.0

    @classmethod
    def of(
        cls, layer: Layer, survey: Survey, coding: Coding, intercept: bool, balance: bool = True
    ) -> "Frame":
        """With `balance`, outputs of unlike sizes get units of their own."""
        sample = survey.sample
        weight_unit = float(10.0 ** np.round(np.log10(sample.weight.max())))
        assert sample.y is not None
        target_unit: np.ndarray | float = power_of_two(survey.target_size)
        if balance and (emphasis := coding.emphasis(sample.y)).max() > 1:
            target_unit = target_unit / emphasis
        if not intercept:
            return cls(None, 0.0, target_unit, weight_unit)
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
            H = layer.on(CPU).transform(sample.X[:_SHIFT_ROWS])
            shift = H.mean(axis=0, dtype=np.float64).astype(layer.dtype).astype(np.float64)
        if coding.kind != "regression":
            return cls(shift, 0.0, 1.0, weight_unit)
        # The median of a constant target is that constant exactly.
        return cls(shift, np.median(coding.encode(sample.y), axis=0), target_unit, weight_unit)

    def ridge(self, alpha: float) -> float:
        """The user's alpha as a solver sees it. Past 1e30 it would only overflow."""
        return min(alpha / self.weight_unit, 1e30)

    def weights(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A solver's coefficients as output weights for H itself, and intercepts."""
        coef = coef * np.reshape(self.target_unit, (-1, 1))
        if self.shift is None:
            return coef, np.zeros(len(coef))
        on_columns = np.ascontiguousarray(coef[:, :-1])
        return on_columns, coef[:, -1] + self.target_shift - on_columns @ self.shift

    def outputs(self, held_out: HeldOut) -> HeldOut:
        both = (held_out.targets, held_out.outputs)
        targets, outputs = (values * self.target_unit + self.target_shift for values in both)
        return HeldOut(targets, outputs, held_out.weight)

    def curve(self, solution: Solution) -> dict[str, np.ndarray] | None:
        if solution.curve is None:
            return None
        unit = float(np.max(self.target_unit))
        units = {"alpha": self.weight_unit, "rank": 1, "error": unit * unit}
        with np.errstate(over="ignore", invalid="ignore"):
            return {name: values * units[name] for name, values in solution.curve.items()}


@dataclass(frozen=True)
class Resources:
    """The ``device`` and ``memory_limit`` parameters, which each process resolves for itself."""

    device: str = "cpu"
    memory_limit: int | None = None


@dataclass(eq=False)
class Design(Problem):
    source: Source
    layer: Layer
    frame: Frame
    sample: Sample
    backend: Backend
    budget: Budget
    resources: Resources = Resources()
    progress: Progress = SILENT

    def __post_init__(self) -> None:
        source, layer = self.source, self.layer
        intercept = self.frame.shift is not None
        self.shape = Shape(
            source.n_rows,
            layer.n_columns,
            source.coding.n_outputs,
            intercept,
            layer.dtype,
            source.local,
        )
        self._map = layer.on(self.backend)
        self._shift = None if self.frame.shift is None else self.backend.upload(self.frame.shift)
        self.row_bytes = self._map.row_bytes(self.sample.X) + 24 * self.shape.n_targets

    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        rows, backend, shape, frame = self.source, self.backend, self.shape, self.frame
        assert isinstance(rows, Rows)
        buffer = out
        if buffer is None:
            buffer = backend.empty((min(size, stop - start), shape.width), shape.dtype)
        for batch in rows.batches(start, stop, size):
            first = 0 if out is None else batch.start
            block = buffer[first : first + batch.n_rows, :]
            assert batch.y is not None
            tail = np.ones((batch.n_rows, 1 + shape.n_targets), shape.dtype)
            tail[:, 1:] = (rows.coding.encode(batch.y) - frame.target_shift) / frame.target_unit
            with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
                self._map.fill(bring(batch.X, rows.home, backend), block, self._shift)
                block[:, shape.n_columns :] = backend.upload(tail)
                if batch.weight is not None or frame.weight_unit != 1:
                    weight = np.ones(batch.n_rows) if batch.weight is None else batch.weight
                    weight = weight / frame.weight_unit
                    # Rows this light change nothing, and their subnormal products would be slow.
                    root = np.sqrt(np.where(weight > shape.eps**4, weight, 0))
                    block *= backend.upload(root[:, None], shape.dtype)
            yield batch.start, block

    def probe(self, size: int) -> Probe:
        size = min(
            size,
            max(
                50,
                self.budget.limit
                // (_PROBE_ROW_BYTES + _PROBE_TARGET_BYTES * self.shape.n_targets),
            ),
        )
        sample, unit = self.sample.head(size), self.frame.weight_unit
        rows = sample.rows(self.source.coding)
        problem = Design(rows, self.layer, self.frame, sample, self.backend, self.budget)
        return Probe(
            problem, sample.numbers, sample.weight / unit, sample.represented_weight / unit
        )

    def total(self, statistic: Callable[[Problem], Array]) -> Array:
        if self.source.local:
            return statistic(self)
        self.progress.stage("Gathering statistics")
        example = self.sample.head(_SHIFT_ROWS)
        task = partial(_remote, statistic, replace(self.layer), self.frame, example, self.resources)
        return self.backend.upload(self.source.fold(task, add))


def _remote(
    statistic: Callable[[Problem], Array],
    layer: Layer,
    frame: Frame,
    example: Sample,
    resources: Resources,
    rows: Rows,
) -> np.ndarray:
    """One part's statistic, on the device of the worker that holds it."""
    flops = rows.n_rows * layer.n_columns**2
    backend = choose_backend(resources.device, rows.home, flops, warn=False)
    with backend.active():
        budget = make_budget(resources.memory_limit, backend)
        return backend.to_host(statistic(Design(rows, layer, frame, example, backend, budget)))
