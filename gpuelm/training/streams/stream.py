"""A model that keeps learning (OS-ELM), as an immutable state that solves when it is read.

Choices that are slow to make belong to a checkpoint, taken whenever the rows have grown by
half or a class has appeared: alpha, and until the stream settles also the scaling and the nodes.
They are worked out on first use from that checkpoint's rows alone, so reading never changes a later
result. The output weights, probabilities and intervals always come from all the rows.

Rows that lie outside what the nodes can see open the layer again, and the totals become its `past`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpuelm._cache import Cache, Memo
from gpuelm._progress import Progress
from gpuelm.backend import CPU, Array, Backend, choose_backend
from gpuelm.data import Rows, Schema, Source
from gpuelm.linalg.direct import RidgeFit, choose_ridge
from gpuelm.linalg.selection import for_each, held_out
from gpuelm.planner.memory import beside_layer
from gpuelm.planner.rows import buffered_rows, calibration_rows
from gpuelm.training.design import Design
from gpuelm.training.grouped import folds_of
from gpuelm.training.handful import HANDFUL, largest_ridge
from gpuelm.training.readout import reported_alpha
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model, Uncertainty
from gpuelm.training.streams.buffer import Chunk, join
from gpuelm.training.streams.redraw import Redraw
from gpuelm.training.streams.totals import StreamFit, Totals

# The layer is fixed after this many rows if they look steady, or else once the buffer is full.
_ENOUGH_ROWS = 5000
# Fewer rows than this wait, since adding them to the totals costs more than their products do.
_ROWS_PER_UPDATE = 500
_MOST_CHUNKS = 64
# Once the past has faded to this, more rows would tell no more of those to come.
_FORGOTTEN = 0.01

Chunks = tuple[Chunk, ...]
#: Each output's ridge or one for all, and the curve that chose them.
Selection = tuple[np.ndarray, dict[str, np.ndarray] | None]


def stream_backend(
    settings: Settings, n_rows: int = 0, home: Backend = CPU, warn: bool = False
) -> Backend:
    n = settings.layer.n_hidden
    return choose_backend(settings.resources.device, home, (n_rows + n) * n**2, warn=warn)


def _reading(stream: "Stream | Checkpoint", n_rows: int = 0) -> Redraw:
    """The fit that works out, in silence, what a stream was asked for."""
    settings = replace(stream.settings, verbose=False)
    nothing = Rows(np.empty((0, stream.schema.n_features)))
    return Redraw(nothing, stream.schema, settings, stream_backend(settings, n_rows))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The stream as it once was: its totals or, while the layer is open, its rows since `past`."""

    schema: Schema
    settings: Settings
    content: Totals | Chunk
    past: Totals | None = None
    memo: Memo = field(default_factory=Memo, repr=False)

    @property
    def n_past(self) -> int:
        return self.past.n_rows if self.past else 0

    @property
    def totals(self) -> Totals:
        if isinstance(rows := self.content, Totals):
            return rows
        fit = partial(_reading, self, rows.n_rows)
        return self.memo.get("totals", lambda: fit().anew(self.past, rows.after(self.n_past)))

    @property
    def selection(self) -> Selection:
        return self.memo.get("selection", self._select)

    def _select(self) -> Selection:
        totals, outputs = self.totals, self.settings.options_for(self.schema.coding).outputs
        with _reading(self).running() as fit:
            design = fit.problem(totals)
            fit.find_groups(totals.layer.scaler)
            if fit.groups is None:
                found = choose_ridge(design, fit.backend.upload(totals.gram), outputs)
            else:
                found = folds_of(design, fit.groups).choose_ridge(outputs)
            most = largest_ridge(design) if totals.n_rows <= HANDFUL else np.inf
        assert found.ridges is not None
        ridges = np.minimum(found.ridges * totals.centering.weight_unit, most)
        return ridges, totals.centering.curve(found)


class Update(Redraw):
    """One batch, with the schema, settings and backend that are in force for it."""

    def run(self) -> Any:
        """A whole fit, solved at once, that can go on. A few rows leave the layer open,
        unless they come with groups, which only a sample keeps."""
        self.reserve_memory()
        is_few = self.source.n_rows < min(_ENOUGH_ROWS, self.room) and not self.source.has_groups
        stream = self.at_checkpoint(self.chunk() if is_few else self.anew(None, self.source))
        with closing(self.progress):
            self.progress.stage("Solving")
            memo = Memo({"model": stream.model, "uncertainty": stream.uncertainty})
        return replace(stream, memo=memo)

    def start(self, past: Totals | None = None, chunks: Chunks = ()) -> "Stream":
        """Open the layer, for buffered rows and this batch."""
        if sum(chunk.n_rows for chunk in chunks) + self.source.n_rows < self.room:
            return self.settle(past, join(*chunks, self.chunk()))
        return self.at_checkpoint(self.anew(past, *self.sources(past, chunks), self.source))

    @property
    def room(self) -> int:
        """The most rows to buffer."""
        return buffered_rows(self.source.row_bytes, self.settings.resources.memory_limit)

    def reserve_memory(self) -> int:
        shape, n_hidden = self.shape("float64"), self.settings.layer.n_hidden
        size = self.held_bytes(shape)
        purpose = f"Keeping the statistics of {shape.n_columns:,} hidden columns"
        budget = beside_layer(self.budget, self.source.n_features, n_hidden)
        budget.require(size, purpose, "Lower n_hidden")
        return size

    def chunk(self) -> Chunk:
        copied = self.source.fold(partial(Chunk.copy_of, self.schema), join)
        return replace(copied, decay=self.settings.forgetting**copied.n_rows)

    def sources(self, before: Totals | None, chunks: Chunks) -> list[Source]:
        """Buffered rows as a source, if there are any."""
        if self.source.n_rows < _ENOUGH_ROWS:
            self.progress = Progress()  # no bar for each small batch
        if not chunks:
            return []
        rows, coding = join(*chunks), self.schema.coding
        rows = replace(rows, y=rows.coding.recode(rows.y, coding), coding=coding)
        return [rows.after(before.n_rows if before else 0)]

    def settle(self, past: Totals | None, rows: Chunk) -> "Stream":
        """A checkpoint of the buffered rows, which fixes the layer if they can stand for more."""
        is_forgotten = past is not None and rows.decay < _FORGOTTEN
        if rows.n_rows >= _ENOUGH_ROWS and (is_forgotten or rows.is_steady()):
            return self.at_checkpoint(self.anew(past, *self.sources(past, (rows,))))
        return self.at_checkpoint(rows, past and past.recoded(self.schema.coding))

    def at_checkpoint(self, content: Totals | Chunk, past: Totals | None = None) -> "Stream":
        return self.leaving(Checkpoint(self.schema, self.settings, content, past), content, ())

    def leaving(self, last: Checkpoint, held: Totals | Chunk, pending: Chunks) -> "Stream":
        """The stream after this batch, in the state that goes with what it holds."""
        state: Any = Accumulating if isinstance(held, Totals) else Buffering
        return state(self.schema, self.settings, last, held, pending, self.backend.name)


@dataclass(frozen=True, eq=False)
class Stream(ABC):
    """The `pending` rows came after those that are `held`. `device` took the last batch."""

    schema: Schema
    settings: Settings
    checkpoint: Checkpoint
    held: Any
    pending: Chunks
    device: str
    memo: Memo = field(default_factory=Memo, kw_only=True, repr=False)
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @abstractmethod
    def add(self, update: Update) -> "Stream":
        """Return the stream after one more batch. This one stays as it is."""

    @property
    def n_rows(self) -> int:
        return (
            self.checkpoint.n_past + self.held.n_rows + sum(chunk.n_rows for chunk in self.pending)
        )

    @property
    def model(self) -> Model:
        return self.memo.get("model", self._solve)

    @property
    def uncertainty(self) -> Uncertainty | None:
        return self.memo.get("uncertainty", self._calibrate)

    @property
    def importances(self) -> np.ndarray | None:
        return self.memo.get("importances", self._weigh_columns)

    def codes_in_use(self, j: int) -> np.ndarray:
        """Column j of every row that is still held, and its levels in every layer."""
        parts = [self.checkpoint.past, self.checkpoint.content, self.held, *self.pending]
        parts += [self.checkpoint.totals] if isinstance(self.held, Chunk) else []
        codes = [part.X[:, j] for part in parts if isinstance(part, Chunk)]
        for totals in (part for part in parts if isinstance(part, Totals)):
            coder, codes = totals.layer.coder, [*codes, totals.survey.sample.X[:, j]]
            codes += [coder.levels[coder.indicators == j]] if coder else []
        return np.concatenate(codes)

    def _is_due(self, update: Update, chunk: Chunk | None = None) -> bool:
        """Whether enough has changed since the last checkpoint to take another."""
        last, now, forgetting = self.checkpoint, update.schema.coding, update.settings.forgetting
        if now.kind == "classes" and len(now.labels) > len(last.schema.coding.labels):
            return True
        if update.schema.kinds != last.schema.kinds:
            return True
        if update.settings.options.outputs != last.settings.options.outputs:
            return True
        # Rows that may overflow float32 must fail now, while they can still be refused.
        is_single = update.settings.dtype == "float32"
        if chunk and is_single and any(chunk.sizes > 1e6 * last.content.sizes):
            return True
        remembered = np.inf if forgetting == 1 else max(1 / (1 - forgetting), 2 * _ROWS_PER_UPDATE)
        n_new = self.n_rows + update.source.n_rows - last.n_past - last.content.n_rows
        return bool(n_new >= min(last.content.n_rows, remembered) / 2)

    def _with(self, chunk: Chunk) -> Chunks:
        chunks = *self.pending, chunk
        return chunks if len(chunks) <= _MOST_CHUNKS else (join(*chunks),)

    def _factorise(self) -> tuple[StreamFit, Design, np.ndarray, Callable[[float], RidgeFit]]:
        """The problem, each output's ridge as its solver sees it, and the fit at a ridge."""
        totals = self.held if isinstance(self.held, Totals) else self.checkpoint.totals
        fit, ridges = _reading(self), np.array([*map(totals.centering.ridge, self._selection()[0])])
        if self.pending:
            totals = fit.absorb(totals, join(*self.pending).after(totals.n_rows))
        with fit.running():
            design = fit.problem(totals)

        def at(alpha: float) -> RidgeFit:
            return RidgeFit(fit.backend, fit.backend.upload(totals.gram), design.shape, alpha)

        return fit, design, ridges, lru_cache(1)(at)

    def _selection(self) -> Selection:
        alpha = self.settings.options.alpha
        return self.checkpoint.selection if alpha is None else (np.array([alpha]), None)

    def _solve(self) -> Model:
        (fit, design, ridges, at), coef = self.cache.get("ridge", self._factorise), np.zeros(())
        with fit.running():
            for alpha in np.unique(ridges)[::-1].tolist():
                coef = np.where(ridges[:, None] == alpha, at(alpha).coef, coef)
        (ridges, curve), weights = self._selection(), design.centering.weights(coef)
        alpha = reported_alpha(ridges, self.settings.options, design.shape.n_targets)
        return Model(design.layer, *weights, "direct", self.device, alpha, curve=curve)

    def _weigh_columns(self) -> np.ndarray | None:
        model, fit = self.model, self.cache.get("ridge", self._factorise)[0]
        with fit.running():
            return fit.importances(model)

    def _calibrate(self) -> Uncertainty | None:
        fit, design, ridges, at = self.cache.get("ridge", self._factorise)
        with fit.running():
            fit.find_groups(design.layer.scaler)
            if fit.groups is not None:
                outputs = folds_of(design, fit.groups).at_ridges(ridges).held_out
                return fit.calibrate(design.centering.outputs(outputs))
            rows, targets = design.validation_rows(calibration_rows(self.n_rows)), None

            def solve(alpha: float) -> tuple[np.ndarray, Array]:
                nonlocal targets
                targets, residuals = at(alpha).left_out(rows)
                return at(alpha).coef, residuals

            residuals = for_each(fit.backend, ridges, solve)[1]
            return fit.calibrate(design.centering.outputs(held_out(rows, targets, residuals)))


@dataclass(frozen=True, eq=False)
class Buffering(Stream):
    """The layer is open, so every new row is kept: in the checkpoint, or pending."""

    held: Chunk

    def add(self, update: Update) -> Stream:
        past = self.checkpoint.past
        if self.n_rows - self.checkpoint.n_past + update.source.n_rows >= update.room:
            return update.start(past, (self.held, *self.pending))
        pending = self._with(chunk := update.chunk())
        if self._is_due(update, chunk):
            return update.settle(past, join(self.held, *pending))
        return update.leaving(self.checkpoint, self.held, pending)


@dataclass(frozen=True, eq=False)
class Accumulating(Stream):
    """The layer is fixed, and rows go into the totals. Small batches wait for more."""

    held: Totals

    def add(self, update: Update) -> Stream:
        least = min(_ROWS_PER_UPDATE, update.room)
        if update.source.n_rows >= least:
            is_due, sources = (
                self._is_due(update),
                [*update.sources(self.held, self.pending), update.source],
            )
        else:
            chunk = update.chunk()
            is_due, pending = self._is_due(update, chunk), self._with(chunk)
            if not is_due and sum(held.n_rows for held in pending) < least:
                return update.leaving(self.checkpoint, self.held, pending)
            sources = update.sources(self.held, pending)
        if (totals := update.extend(self.held, *sources)) is None:
            return update.start(self.held, self.pending)
        return (
            update.at_checkpoint(totals) if is_due else update.leaving(self.checkpoint, totals, ())
        )
