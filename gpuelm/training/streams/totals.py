"""The direct solver's statistics, which a stream adds its rows to. They live on the host."""

from copy import copy
from dataclasses import dataclass, replace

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


@dataclass(frozen=True, eq=False)
class Totals:
    """The lower triangle of the Gram matrix of ``[H | 1 | Y]`` in `centering`, and a survey."""

    layer: Layer
    centering: Centering
    gram: np.ndarray
    survey: Survey

    @property
    def n_rows(self) -> int:
        return self.survey.columns.count

    @property
    def sizes(self) -> np.ndarray:
        """The largest input, target and weight."""
        survey, ends = self.survey, [self.survey.columns.minimum, self.survey.columns.maximum]
        return np.array([np.abs(ends).max(), survey.target_size, survey.sample.weight.max()])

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


class StreamFit(Fit):
    """The steps of a fit, on totals."""

    half_pilots = False

    def held_bytes(self, shape: Shape) -> int:
        return stream_bytes(shape.n_columns) + gram_solver_bytes(shape, self.settings.options)

    def absorb(self, totals: Totals | None, *sources: Source) -> Totals:
        """New totals with these rows added. With none so far, the rows also shape the layer."""
        totals, settings = totals and totals.recoded(self.schema.coding), self.settings
        decays = [getattr(rows, "decay", settings.forgetting**rows.n_rows) for rows in sources]
        surveyed = totals and totals.survey
        on_host = Budget.of(settings.resources.memory_limit, CPU)
        with copy(self).running() as fit:
            for fit.source, decay in zip(sources, decays, strict=True):
                if surveyed and surveyed.sample.threshold and isinstance(fit.source, Rows):
                    fit.source = _boosted(fit.source, surveyed.sample)
                fit.survey_rows(size := sample_rows(fit.source.row_bytes, on_host, lasting=True))
                added = fit.survey.on(CPU)
                surveyed = surveyed.decayed(decay).merge(added, size) if surveyed else added
                fit.survey = surveyed
            if totals is None:
                fit.reserve_layer()
                dtype = "float64" if settings.dtype == "auto" else settings.dtype
                layer, centering, gram = fit.draw_layer(fit.fit_features(), dtype), None, None
            else:
                layer, centering, gram = totals.layer, totals.centering, totals.gram
            fit.budget = self.budget.less(stream_bytes(layer.n_columns))
            for fit.source, decay in zip(sources, decays, strict=True):
                design = fit.design(layer, centering)
                centering = design.centering
                gathered = fit.backend.to_host(design.total(gather_gram))
                if gram is not None:
                    gathered += gram if decay == 1 else decay * gram
                gram = gathered
            diagonal_of(CPU, gathered)  # refuses an overflow
        return Totals(layer, design.centering, gathered, fit.survey)

    def problem(self, totals: Totals) -> Design:
        """What is left of the totals' problem: its shape, and a sample to validate on."""
        self.survey, sample = totals.survey, totals.survey.sample
        budget = self.budget.less(stream_bytes(totals.layer.n_columns))
        design = Design(sample.rows, totals.layer, totals.centering, sample, self.backend, budget)
        design.shape = replace(design.shape, n_rows=totals.n_rows)
        return design
