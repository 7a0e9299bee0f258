"""A model that keeps learning (OS-ELM), as an immutable state that solves when it is read.

Choices that are slow to make belong to a checkpoint, taken whenever the rows have grown by
half or a class has appeared: alpha, and until the stream settles also the scaling and the nodes.
They are worked out on first use from that checkpoint's rows alone, so reading never changes a later
result. The output weights, probabilities and intervals always come from all the rows.
"""

from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpuelm._cache import Cache, Memo
from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import choose_backend
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Source
from gpuelm.linalg.direct import RidgeFit, choose_ridge
from gpuelm.planner.memory import gram_solver_bytes, stream_bytes
from gpuelm.planner.rows import buffered_rows, calibration_rows
from gpuelm.training.sequence import Fit
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model, Uncertainty
from gpuelm.training.streams.buffer import Chunk, dwarfs, join
from gpuelm.training.streams.totals import Part, Totals, absorb

# The layer is fixed after this many rows if they look steady, or else once the buffer is full.
_ENOUGH_ROWS = 5000
# Fewer rows than this wait, since adding them to the totals costs more than their products do.
_ROWS_PER_UPDATE = 500
_MOST_CHUNKS = 64

Chunks = tuple[Chunk, ...]


def stream_backend(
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
        parts, settings = [self.content.part(self.schema.coding, 0)], self.settings
        backend = stream_backend(settings, self.content.n_rows)
        return self.memo.get("totals", lambda: absorb(None, parts, self.schema, settings, backend))

    @property
    def selection(self) -> tuple[float, dict[str, np.ndarray] | None]:
        """The alpha of least leave-one-out error, and the curve that chose it."""
        return self.memo.get("selection", self._select)

    def _select(self) -> tuple[float, dict[str, np.ndarray] | None]:
        totals, backend = self.totals, stream_backend(self.settings)
        with totals.resumed(self.schema, self.settings, backend) as (_, design):
            found = choose_ridge(design, backend.upload(totals.gram))
        return found.alpha * totals.centering.weight_unit, totals.centering.curve(found)


@dataclass(frozen=True, eq=False)
class Update:
    """One more batch, and the schema, settings and backend that are in force for it."""

    source: Source
    schema: Schema
    settings: Settings
    backend: Backend

    @property
    def part(self) -> Part:
        return Part(self.source, self.settings.forgetting**self.source.n_rows)

    @property
    def room(self) -> int:
        """The most rows to buffer."""
        return buffered_rows(self.source.row_bytes, self.settings.resources.memory_limit)

    def chunk(self) -> Chunk:
        copied = self.source.fold(partial(Chunk.copy_of, self.schema), join)
        return replace(copied, decay=self.part.decay)

    def require_memory(self) -> None:
        fit = Fit(self.source, self.schema, self.settings, self.backend)
        fit.reserve_layer()
        shape = fit.shape("float64")
        fit.budget.require(
            stream_bytes(shape.n_columns) + gram_solver_bytes(shape, self.settings.options),
            f"Keeping the statistics of {shape.n_columns:,} hidden columns",
            "Lower n_hidden",
        )

    def absorb(self, totals: Totals | None, chunks: Chunks, *parts: Part) -> Totals:
        """The totals with buffered rows and then these parts added."""
        if chunks:
            parts = join(*chunks).part(self.schema.coding, totals.n_rows if totals else 0), *parts
        is_long = self.source.n_rows >= _ENOUGH_ROWS
        return absorb(totals, parts, self.schema, self.settings, self.backend, is_long)

    def at_checkpoint(self, content: Totals | Chunk) -> "Stream":
        return self.leaving(Checkpoint(self.schema, self.settings, content), content, ())

    def leaving(self, last: Checkpoint, held: Totals | Chunk, pending: Chunks) -> "Stream":
        """The stream after this batch, in the state that goes with what it holds."""
        state: Any = Accumulating if isinstance(held, Totals) else Buffering
        return state(self.schema, self.settings, last, held, pending, self.backend.name)

    def settle(self, chunks: Chunks) -> "Stream":
        """A checkpoint of all the rows so far, which fixes the layer if they can stand for more."""
        rows = join(*chunks)
        is_enough = rows.n_rows >= _ENOUGH_ROWS and rows.is_steady(self.schema.coding)
        return self.at_checkpoint(self.absorb(None, (rows,)) if is_enough else rows)

    def start(self) -> "Stream":
        if self.source.n_rows < self.room:
            return self.settle((self.chunk(),))
        return self.at_checkpoint(self.absorb(None, (), self.part))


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
        return self.held.n_rows + sum(chunk.n_rows for chunk in self.pending)

    @property
    def model(self) -> Model:
        return self.memo.get("model", self._solve)

    @property
    def uncertainty(self) -> Uncertainty:
        return self.memo.get("uncertainty", self._calibrate)

    def _is_due(self, update: Update, chunk: Chunk | None = None) -> bool:
        """Whether enough has changed since the last checkpoint to take another."""
        last, now, forgetting = self.checkpoint, update.schema.coding, update.settings.forgetting
        if now.kind == "classes" and len(now.labels) > len(last.schema.coding.labels):
            return True
        # If it is going to fail, it must do so now, while it can still be refused.
        if chunk and update.settings.dtype == "float32" and dwarfs(chunk, last.content, now):
            return True
        remembered = np.inf if forgetting == 1 else max(1 / (1 - forgetting), 2 * _ROWS_PER_UPDATE)
        n_new = self.n_rows + update.source.n_rows - last.content.n_rows
        return bool(n_new >= min(last.content.n_rows, remembered) / 2)

    def _with(self, chunk: Chunk) -> Chunks:
        chunks = *self.pending, chunk
        return chunks if len(chunks) <= _MOST_CHUNKS else (join(*chunks),)

    def _factorise(self) -> tuple[Totals, Backend, RidgeFit]:
        totals = self.held if isinstance(self.held, Totals) else self.checkpoint.totals
        backend = stream_backend(self.settings)
        if self.pending:
            parts = [join(*self.pending).part(self.schema.coding, totals.n_rows)]
            totals = absorb(totals, parts, self.schema, self.settings, backend)
        alpha = totals.centering.ridge(self._selection()[0])
        with totals.resumed(self.schema, self.settings, backend) as (_, design):
            ridge = RidgeFit(backend, backend.upload(totals.gram), design.shape, alpha)
        return totals, backend, ridge

    def _selection(self) -> tuple[float, dict[str, np.ndarray] | None]:
        alpha = self.settings.options.alpha
        return self.checkpoint.selection if alpha is None else (alpha, None)

    def _solve(self) -> Model:
        (totals, _, ridge) = self.cache.get("ridge", self._factorise)
        (alpha, curve) = self._selection()
        weights = totals.centering.weights(ridge.coef)
        return Model(totals.layer, *weights, "direct", self.device, alpha, curve=curve)

    def _calibrate(self) -> Uncertainty:
        totals, backend, ridge = self.cache.get("ridge", self._factorise)
        with totals.resumed(self.schema, self.settings, backend) as (fit, design):
            outputs = ridge.held_out(design.validation_rows(calibration_rows(self.n_rows)))
            return fit.calibrate(totals.centering.outputs(outputs))


@dataclass(frozen=True, eq=False)
class Buffering(Stream):
    """The layer is still open, so every row is kept: in the checkpoint, or pending."""

    held: Chunk

    def add(self, update: Update) -> Stream:
        if self.n_rows + update.source.n_rows >= update.room:
            chunks = self.held, *self.pending
            return update.at_checkpoint(update.absorb(None, chunks, update.part))
        pending = self._with(chunk := update.chunk())
        if self._is_due(update, chunk):
            return update.settle((self.held, *pending))
        return update.leaving(self.checkpoint, self.held, pending)


@dataclass(frozen=True, eq=False)
class Accumulating(Stream):
    """The layer is fixed, and rows go into the totals. Small batches wait for more."""

    held: Totals

    def add(self, update: Update) -> Stream:
        pending: Chunks
        totals, least = self.held, min(_ROWS_PER_UPDATE, update.room)
        if update.source.n_rows >= least:
            is_due, pending = self._is_due(update), ()
            totals = update.absorb(totals, self.pending, update.part)
        else:
            chunk = update.chunk()
            is_due, pending = self._is_due(update, chunk), self._with(chunk)
            if is_due or sum(held.n_rows for held in pending) >= least:
                totals, pending = update.absorb(totals, pending), ()
        if is_due:
            return update.at_checkpoint(totals)
        return update.leaving(self.checkpoint, totals, pending)


def fit_stream(fit: Fit) -> Stream:
    """A whole fit, solved at once, that can go on. A few rows leave the layer open."""
    update = Update(fit.source, fit.schema, fit.settings, fit.backend)
    update.require_memory()
    if fit.source.n_rows < min(_ENOUGH_ROWS, update.room):
        stream = update.at_checkpoint(update.chunk())
    else:
        stream = update.at_checkpoint(update.absorb(None, (), update.part))
    with closing(fit.progress):
        fit.progress.stage("Solving")
        memo = Memo({"model": stream.model, "uncertainty": stream.uncertainty})
    return replace(stream, memo=memo)
