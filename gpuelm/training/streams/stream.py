"""A model that keeps learning (OS-ELM), as an immutable state that solves when it is read.

Choices that are slow to make belong to a checkpoint, taken whenever the rows have grown by
half or a class has appeared: alpha, and until the stream settles also the scaling and the nodes.
They are worked out on first use from that checkpoint's rows alone, so reading never changes a later
result. The output weights, probabilities and intervals always come from all the rows.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from gpuelm._cache import Cache, Memo
from gpuelm._progress import SILENT, Progress
from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import choose_backend
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Source
from gpuelm.linalg.direct import RidgeFit, choose_ridge
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import fit_flops
from gpuelm.planner.memory import beside_layer, gram_solver_bytes, stream_bytes
from gpuelm.planner.rows import calibration_rows
from gpuelm.training.design import Design, problem_shape
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model, Uncertainty, fit_uncertainty
from gpuelm.training.streams.buffer import Chunk, dwarfs, join
from gpuelm.training.streams.totals import Part, Totals, absorb

# The layer is fixed after this many rows if they look steady, and otherwise after the most.
_ENOUGH_ROWS, _MOST_ROWS = 5000, 50_000
_BUFFER_BYTES = 10**8
# Fewer rows than this wait, since adding them to the totals costs more than their products do.
_ROWS_PER_UPDATE = 500
_MOST_CHUNKS = 64


def _backend(
    settings: Settings, n_rows: int = 0, home: Backend = CPU, warn: bool = False
) -> Backend:
    n = settings.layer.n_hidden
    return choose_backend(settings.resources.device, home, (n_rows + n) * n**2, warn=warn)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The stream as it once was: its totals, or all its rows while the layer is still open."""

    schema: Schema
    settings: Settings
    content: Totals | Chunk
    memo: Memo = field(default_factory=Memo, repr=False)

    @property
    def totals(self) -> Totals:
        if isinstance(self.content, Totals):
            return self.content
        parts = [self.content.part(self.schema.coding, 0)]
        backend = _backend(self.settings, self.content.n_rows)
        return self.memo.get(
            "totals", lambda: absorb(None, parts, self.schema, self.settings, backend)
        )

    @property
    def selection(self) -> tuple[float, dict[str, np.ndarray] | None]:
        """The alpha of least leave-one-out error, and the curve that chose it."""
        return self.memo.get("selection", self._select)

    def _select(self) -> tuple[float, dict[str, np.ndarray] | None]:
        totals, backend = self.totals, _backend(self.settings)
        with backend.exclusive():
            design = totals.design(self.settings, backend)
            found = choose_ridge(design, backend.upload(totals.gram))
        return found.alpha * totals.centering.weight_unit, totals.centering.curve(found)


@dataclass(frozen=True, eq=False)
class Stream:
    """`pending` holds the rows since `totals`, or since the checkpoint while that is None.

    `device` is where the last batch was worked on.
    """

    schema: Schema
    settings: Settings
    checkpoint: Checkpoint
    totals: Totals | None
    pending: tuple[Chunk, ...]
    device: str
    memo: Memo = field(default_factory=Memo, repr=False)
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def n_rows(self) -> int:
        return (self.totals or self.checkpoint.content).n_rows + sum(c.n_rows for c in self.pending)

    @property
    def model(self) -> Model:
        return self.memo.get("model", self._solve)

    @property
    def uncertainty(self) -> Uncertainty:
        return self.memo.get("uncertainty", self._calibrate)

    def _ridge(self) -> tuple[Design, RidgeFit]:
        return self.cache.get("ridge", self._factorise)

    def _factorise(self) -> tuple[Design, RidgeFit]:
        totals, backend = self.totals or self.checkpoint.totals, _backend(self.settings)
        if self.pending:
            parts = [join(self.pending).part(self.schema.coding, totals.n_rows)]
            totals = absorb(totals, parts, self.schema, self.settings, backend)
        alpha = totals.centering.ridge(self._selection()[0])
        with backend.exclusive():
            design = totals.design(self.settings, backend)
            return design, RidgeFit(backend, backend.upload(totals.gram), design.shape, alpha)

    def _selection(self) -> tuple[float, dict[str, np.ndarray] | None]:
        alpha = self.settings.options.alpha
        return self.checkpoint.selection if alpha is None else (alpha, None)

    def _solve(self) -> Model:
        (design, ridge), (alpha, curve) = self._ridge(), self._selection()
        weights = design.centering.weights(ridge.coef)
        return Model(design.layer, *weights, "direct", self.device, alpha, curve=curve)

    def _calibrate(self) -> Uncertainty:
        design, ridge = self._ridge()
        with design.backend.exclusive():
            outputs = ridge.held_out(design.validation_rows(calibration_rows(self.n_rows)))
        return fit_uncertainty(design.centering.outputs(outputs), self.schema.coding)


def _require_memory(source: Source, settings: Settings, backend: Backend) -> None:
    shape = problem_shape(source, settings.layer, settings.intercept, "float64")
    with backend.active():
        budget = Budget.of(settings.resources.memory_limit, backend)
    beside_layer(budget, source.n_features, settings.layer.n_hidden).require(
        stream_bytes(shape.n_columns) + gram_solver_bytes(shape, settings.options),
        f"Keeping the statistics of {shape.n_columns:,} hidden columns",
        "Lower n_hidden",
    )


def fit_stream(source: Source, schema: Schema, settings: Settings) -> Stream:
    """A whole fit, solved at once, that can go on. A few rows leave the layer open."""
    flops = fit_flops(source.n_rows, source.n_features, settings.layer.n_hidden)
    backend = choose_backend(settings.resources.device, source.home, flops)
    _require_memory(source, settings, backend)
    with Progress(settings.verbose) as progress:
        content: Totals | Chunk
        if source.n_rows < min(_ENOUGH_ROWS, _buffer_rows(source, settings)):
            content = Chunk.copy_of(source, 1.0, schema)
        else:
            content = absorb(None, [Part(source, 1.0)], schema, settings, backend, progress)
        progress.stage("Solving")
        stream = _at_checkpoint(schema, settings, content, backend)
        memo = Memo({"model": stream.model, "uncertainty": stream.uncertainty})
    return replace(stream, memo=memo)


def _at_checkpoint(
    schema: Schema, settings: Settings, content: Totals | Chunk, backend: Backend
) -> Stream:
    totals = content if isinstance(content, Totals) else None
    return Stream(schema, settings, Checkpoint(schema, settings, content), totals, (), backend.name)


def _buffer_rows(source: Source, settings: Settings) -> int:
    room = min(_BUFFER_BYTES, (settings.resources.memory_limit or 8 * _BUFFER_BYTES) // 8)
    return min(_MOST_ROWS, room // source.row_bytes)


def _is_due(last: Checkpoint, n_rows: int, schema: Schema, forgetting: float) -> bool:
    """Whether enough has changed since the last checkpoint to take another."""
    now, then = schema.coding, last.schema.coding
    if now.kind == "classes" and len(now.labels) > len(then.labels):
        return True
    remembered = np.inf if forgetting == 1 else max(1 / (1 - forgetting), 2 * _ROWS_PER_UPDATE)
    return bool(n_rows - last.content.n_rows >= min(last.content.n_rows, remembered) / 2)


def extend(
    stream: Stream | None, source: Source, schema: Schema, settings: Settings, *, warn: bool
) -> Stream:
    """Return the stream after one more batch. The given stream stays as it is."""
    backend = _backend(settings, source.n_rows, source.home, warn)
    if stream is None or stream.settings.resources != settings.resources:
        _require_memory(source, settings, backend)
    totals, pending = (None, ()) if stream is None else (stream.totals, stream.pending)
    n_rows = source.n_rows + (0 if stream is None else stream.n_rows)
    due = stream is None or _is_due(stream.checkpoint, n_rows, schema, settings.forgetting)
    most, decay = _buffer_rows(source, settings), settings.forgetting**source.n_rows
    per_update, parts = min(_ROWS_PER_UPDATE, most), []
    if n_rows < most if totals is None else source.n_rows < per_update:
        chunk = Chunk.copy_of(source, decay, schema)
        pending = (*pending, chunk) if len(pending) < _MOST_CHUNKS else (join((*pending, chunk)),)
        if stream is not None and settings.dtype == "float32":
            # If it is going to fail, it must do so now, while it can still be refused.
            due = due or dwarfs(chunk, stream.checkpoint.content, schema.coding)
    else:
        parts, due = [Part(source, decay)], due or totals is None

    if totals is None and due:
        if stream is not None:
            assert isinstance(stream.checkpoint.content, Chunk)
            pending = (stream.checkpoint.content, *pending)
        if not parts:
            pending = (rows := join(pending),)
            if n_rows < _ENOUGH_ROWS or not rows.is_steady(schema.coding):
                return _at_checkpoint(schema, settings, rows, backend)
    if due or parts or (totals and sum(chunk.n_rows for chunk in pending) >= per_update):
        if pending:
            parts.insert(0, join(pending).part(schema.coding, totals.n_rows if totals else 0))
        with Progress(settings.verbose) if source.n_rows >= _ENOUGH_ROWS else SILENT as progress:
            totals, pending = absorb(totals, parts, schema, settings, backend, progress), ()
        if due:
            return _at_checkpoint(schema, settings, totals, backend)
    assert stream is not None
    return Stream(schema, settings, stream.checkpoint, totals, pending, backend.name)
