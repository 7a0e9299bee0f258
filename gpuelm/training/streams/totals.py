"""The direct solver's statistics, which a stream adds its rows to. They live on the host."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Coding, Rows, Sample, Source, Survey
from gpuelm.data.sample import class_boost, class_totals
from gpuelm.hidden.layer import Layer
from gpuelm.linalg.gram import diagonal_of, gather_gram
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import gram_solver_bytes, stream_bytes
from gpuelm.planner.rows import sample_rows
from gpuelm.planner.shape import Shape
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.sequence import Fit
from gpuelm.training.streams.coverage import Coverage


@dataclass(frozen=True, eq=False)
class Totals:
    """The lower triangle of the Gram matrix of ``[H | 1 | Y]`` in `centering`, and a survey."""

    layer: Layer
    centering: Centering
    gram: np.ndarray
    survey: Survey
    coverage: Coverage

    @property
    def n_rows(self) -> int:
        return self.survey.columns.count

    @property
    def sizes(self) -> np.ndarray:
        """The largest input, target and weight."""
        survey, ends = self.survey, [self.survey.columns.minimum, self.survey.columns.maximum]
        return np.array([np.abs(ends).max(), survey.target_size, survey.sample.weight.max()])

    def with_survey(self, survey: Survey) -> "Totals":
        """Ready for the rows that this survey adds."""
        layer = self.layer.filling() if survey.columns.missing.any() else self.layer
        return replace(self, layer=layer, survey=survey)

    def recoded(self, coding: Coding) -> "Totals":
        """The same rows as targets among more classes, of which they are negative examples."""
        n, sample, old = self.layer.n_columns, self.survey.sample, self.survey.sample.coding
        if coding.kind != "classes" or len(coding.labels) == len(old.labels):
            return self
        T = np.column_stack([np.eye(1 + old.n_outputs, 1), old.recoding(coding)])
        gram = np.zeros((n + T.shape[1],) * 2)
        gram[:n, :n] = self.gram[:n, :n]
        gram[n:, :n] = T.T @ self.gram[n:, :n]
        gram[n:, n:] = T.T @ CPU.symmetric(self.gram[n:, n:]) @ T
        sample = replace(sample, y=old.recode(sample.y, coding), coding=coding)
        return replace(self, gram=gram, survey=replace(self.survey, sample=sample))


def _boosted(rows: Rows, sample: Sample) -> Rows:
    """The rows, with the classes boosted that have been rare so far."""
    if rows.coding.kind == "regression" or rows.class_boost is not None:
        return rows
    totals = class_totals(sample.coding, sample.y, sample.represented_weight)
    return replace(rows, class_boost=class_boost(totals))


class Surveyed(NamedTuple):
    """The survey of all rows, that of the new ones, and the factor by which these fade the rest."""

    whole: Survey
    new: Survey
    decay: float


class StreamFit(Fit):
    """The steps of a fit, on totals."""

    half_pilots = False

    def held_bytes(self, shape: Shape) -> int:
        return stream_bytes(shape.n_columns) + gram_solver_bytes(shape, self.settings.options)

    def absorb(self, totals: Totals | None, *sources: Source) -> Totals:
        """New totals with these rows added. With none so far, the rows also shape the layer."""
        with copy(self).running() as fit:
            totals = totals and totals.recoded(self.schema.coding)
            fit.survey = whole = fit.survey_sources(totals, sources).whole
            totals = totals or fit.empty_totals(whole.columns.count)
            return fit.add_rows(totals.with_survey(whole), sources)

    def extend(self, totals: Totals, *sources: Source) -> Totals | None:
        """As ``absorb``, or None if the rows lie outside what the nodes were drawn for."""
        with copy(self).running() as fit:
            whole, new, _ = fit.survey_sources(
                totals := totals.recoded(self.schema.coding), sources
            )
            coverage, has_left = totals.coverage.after(new, totals.layer.coder, whole.columns.count)
            if has_left and totals.layer.init != "given":
                return None
            return fit.add_rows(replace(totals.with_survey(whole), coverage=coverage), sources)

    def _decay(self, rows: Source) -> float:
        return getattr(rows, "decay", self.settings.forgetting**rows.n_rows)

    def survey_sources(self, totals: Totals | None, sources: Sequence[Source]) -> Surveyed:
        on_host = Budget.of(self.settings.resources.memory_limit, CPU)
        whole, new, decay = totals and totals.survey, None, 1.0
        for self.source in sources:
            if whole and whole.sample.threshold and isinstance(self.source, Rows):
                self.source = _boosted(self.source, whole.sample)
            self.survey_rows(size := sample_rows(self.source.row_bytes, on_host, lasting=True))
            added, factor = self.survey.on(CPU), self._decay(self.source)
            whole, new = (
                s.decayed(factor).merge(added, size) if s else added for s in (whole, new)
            )
            decay *= factor
        assert whole and new
        return Surveyed(whole, new, decay)

    def empty_totals(self, n_rows: int) -> Totals:
        """Draw a layer for the surveyed rows, which stand for `n_rows`."""
        budget, dtype = self.budget, self.settings.dtype.replace("auto", "float64")
        self.reserve_layer()
        layer = self.draw_layer(self.fit_features(), dtype)
        self.budget, coverage = budget, Coverage.of(self.survey, layer.coder, n_rows)
        return Totals(layer, self.centering(layer), np.zeros(()), self.survey, coverage)

    def add_rows(self, totals: Totals, sources: Sequence[Source]) -> Totals:
        """Add rows to the Gram matrix. The survey already has them."""
        self.survey, gram = totals.survey, totals.gram
        for self.source in sources:
            design, decay = self.design(totals.layer, totals.centering), self._decay(self.source)
            design.budget = self.budget.less(stream_bytes(totals.layer.n_columns))
            gathered = self.backend.to_host(design.total(gather_gram))
            gathered += gram if decay == 1 else decay * gram
            gram = gathered
        diagonal_of(CPU, gram)  # refuses an overflow
        return replace(totals, gram=gram)

    def problem(self, totals: Totals) -> Design:
        """What is left of the totals' problem: its shape, and a sample to validate on."""
        self.survey, sample = totals.survey, totals.survey.sample
        budget = self.budget.less(stream_bytes(totals.layer.n_columns))
        design = Design(sample.rows, totals.layer, totals.centering, sample, self.backend, budget)
        design.shape = replace(design.shape, n_rows=totals.n_rows)
        return design
