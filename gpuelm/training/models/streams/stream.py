"""A model that keeps learning (OS-ELM), as an immutable state that solves when it is read.

Choices that are slow to make belong to a checkpoint, taken whenever the rows have grown by
half or a class has appeared: alpha, and until the stream settles also the scaling and the nodes.
They are worked out on first use from that checkpoint's rows alone, so reading never changes a later
result. The output weights, probabilities and intervals always come from all the rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np

from gpuelm._cache import Cache, Memo
from gpuelm.backend import CPU, Backend, choose_backend
from gpuelm.data import Schema, Source
from gpuelm.hidden.layer import Layer
from gpuelm.prediction.state import Background, Model, Uncertainty
from gpuelm.training.job import Job, Settings
from gpuelm.training.models.extrapolation import with_extrapolation
from gpuelm.training.models.finish import calibrate
from gpuelm.training.models.streams.balance import balanced
from gpuelm.training.models.streams.buffer import Chunk, join
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.redraw import redraw
from gpuelm.training.models.streams.totals import Totals, absorb
from gpuelm.training.readout.result import Readout, reported_alpha
from gpuelm.training.selection.effects import Effects, fit_effects
from gpuelm.training.selection.folds import held_out_at
from gpuelm.training.selection.select import select_by_class, solve_at_choices
from gpuelm.training.selection.validation import choose_validation
from gpuelm.training.uncertainty.background import find_background
from gpuelm.training.uncertainty.importances import find_importances

T = TypeVar("T")


def _memoized(method: Callable[[Any], T]) -> T:
    """A property that is computed at first use, and kept in the object's ``memo``."""
    return cast(T, property(lambda self: self.memo.get(method.__name__, lambda: method(self))))


def stream_backend(
    settings: Settings, n_rows: int = 0, home: Backend = CPU, warn: bool = False, row_bytes: int = 0
) -> Backend:
    n = settings.layer.n_hidden
    flops, n_bytes = (n_rows + n) * n**2, n_rows * row_bytes
    return choose_backend(settings.resources.device, home, flops, n_bytes, warn=warn)


def silent_job(state: "Stream | Checkpoint", source: Source, n_new: int = 0) -> Job:
    """For work that a stream put off until it was read."""
    settings = replace(state.settings, verbose=False)
    return Job.of(source, state.schema, settings, stream_backend(settings, n_new))


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The stream as it once was: its totals or, while the layer is open, its rows since `past`."""

    schema: Schema
    settings: Settings
    content: Totals | Chunk
    #: The totals on earlier nodes, which the rows have left.
    past: Totals | None = None
    memo: Memo = field(default_factory=Memo, repr=False)
    #: The rows that came or went since alpha was chosen, if ``forget`` has renewed `content`.
    n_since: int = 0

    @property
    def n_kept(self) -> int:
        return self.content.n_kept if isinstance(self.content, Totals) else self.content.n_rows

    @property
    def n_past(self) -> int:
        return self.past.n_rows if self.past else 0

    @_memoized
    def totals(self) -> Totals:
        if isinstance(self.content, Totals):
            return self.content
        rows = self.content.after(self.n_past)
        return redraw(silent_job(self, rows, rows.n_rows), self.past, [rows])

    @_memoized
    def selection(self) -> Readout:
        totals = self.totals
        job = silent_job(self, totals.survey.sample.rows)
        with job.running():
            totals = balanced(job, totals)
            validation = choose_validation(job, totals.survey)
            settings = job.settings.with_options(alpha=None)
            chosen = select_by_class(totals.design(job), validation, settings)
        return Readout(chosen.ridges, chosen.curve)


@dataclass(frozen=True, eq=False)
class Stream:
    schema: Schema
    settings: Settings
    checkpoint: Checkpoint
    #: The rows themselves while the layer is open, and their totals once it is fixed.
    held: Totals | Chunk
    #: Later rows, which wait for more.
    pending: tuple[Chunk, ...]
    #: None in a stream that began in file format 2, which has no effects.
    level_rows: LevelRows | None
    #: The device that took the last batch.
    device: str
    memo: Memo = field(default_factory=Memo, kw_only=True, repr=False)
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def n_rows(self) -> int:
        n_pending = sum(chunk.n_rows for chunk in self.pending)
        return self.checkpoint.n_past + self.held.n_rows + n_pending

    @property
    def n_buffered(self) -> int:
        """The rows that are kept because the layer is open."""
        return self.n_rows - self.checkpoint.n_past if isinstance(self.held, Chunk) else 0

    def codes_in_use(self, j: int) -> np.ndarray:
        """Column j of every row that is still held, and its levels in every layer."""
        parts = [self.checkpoint.past, self.checkpoint.totals, self.held, *self.pending]
        parts += self.level_rows.chunks if self.level_rows else ()
        codes = [part.X[:, j] for part in parts if isinstance(part, Chunk)]
        for totals in (part for part in parts if isinstance(part, Totals)):
            codes.append(totals.survey.sample.X[:, j])
            codes.append(totals.layer.levels_of(j))
        return np.concatenate(codes)

    @property
    def layer(self) -> Layer:
        """The model's, with no solve if it was given."""
        return self.settings.layer.fixed or self.model.layer

    @contextmanager
    def _solving(self) -> Iterator[tuple[Job, Totals]]:
        """A running job, and all the rows with their classes' weights."""
        job, totals = self.all_rows()
        with job.running():
            yield job, self.cache.get("balanced", lambda: balanced(job, totals))

    def all_rows(self) -> tuple[Job, Totals]:
        """The totals with the pending rows added, and a job to work on them."""

        def add_pending() -> tuple[Job, Totals]:
            totals = self.held if isinstance(self.held, Totals) else self.checkpoint.totals
            job = silent_job(self, totals.survey.sample.rows)
            if self.pending:
                totals = absorb(job, totals, [join(*self.pending).after(totals.n_rows)])
            return job, totals

        return self.cache.get("totals", add_pending)

    def _selection(self) -> Readout:
        alpha = self.settings.options.alpha
        return self.checkpoint.selection if alpha is None else Readout(np.array([alpha]))

    def _solved(self) -> tuple[Model, Effects | None]:
        """The solver's model, and the levels' effects that are to be added to it."""

        def solve() -> tuple[Model, Effects | None]:
            coef, intercept = totals.centering.weights(totals.solve(job, chosen.ridges))
            alpha = reported_alpha(chosen.ridges, self.settings, len(coef))
            model = Model(totals.layer, coef, intercept, "direct", self.device, alpha)
            model = replace(model, curve=chosen.curve)
            if not (self.level_rows and self.level_rows.chunks):
                return model, None
            rows = join(*self.level_rows.coded_as(self.schema.coding))
            return model, fit_effects(job, rows, model, totals.survey)

        chosen = self._selection()
        with self._solving() as (job, totals):
            return self.cache.get("solved", solve)

    @_memoized
    def model(self) -> Model:
        model, effects = self._solved()
        with self._solving() as (job, totals):
            model = effects.model() if effects else model
            return with_extrapolation(model, totals.survey, job.budget)

    @_memoized
    def uncertainty(self) -> Uncertainty | None:
        chosen, (_, effects) = self._selection(), self._solved()
        model, is_regressor = self.model, self.schema.coding.kind == "regression"
        importances = self.importances if is_regressor else None
        with self._solving() as (job, totals):
            design, settings = totals.design(job), replace(job.settings, solver="direct")
            validation = choose_validation(job, totals.survey)
            if validation.is_grouped:
                held_out = held_out_at(design, validation, settings, chosen.ridges)
            else:
                _, held_out = solve_at_choices(design, chosen, settings)
            if effects:
                held_out = effects.held_out(held_out, totals.survey, validation)
            return calibrate(job, model, totals.survey.sample, validation, held_out, importances)

    @_memoized
    def importances(self) -> np.ndarray | None:
        model = self.model
        with self._solving() as (job, totals):
            return find_importances(model, totals.survey, totals.centering.targets, job.budget)

    @_memoized
    def background(self) -> Background | None:
        model = self.model
        with self._solving() as (job, totals):
            return find_background(model.layer, totals.survey.sample, job.budget)
