"""The direct solver's statistics, which a stream adds its rows to. They live on the host."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from gpuelm.backend.cpu import CPU
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Source
from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer
from gpuelm.linalg.cholesky import diagonal_of
from gpuelm.linalg.gram import gather_gram
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import stream_bytes
from gpuelm.planner.rows import sample_rows
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.sequence import Fit
from gpuelm.training.settings import Settings


@dataclass(frozen=True, eq=False)
class Part:
    """Rows with their final weights, and the factor by which they fade all earlier rows."""

    source: Source
    decay: float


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
    def coding(self) -> Coding:
        return self.survey.sample.coding

    def recoded(self, coding: Coding) -> "Totals":
        """The same rows as targets among more classes, of which they are negative examples."""
        if coding.kind != "classes" or len(coding.labels) == len(self.coding.labels):
            return self
        n = self.layer.n_columns
        T = np.column_stack([np.eye(1 + self.coding.n_outputs, 1), self.coding.recoding(coding)])
        gram = np.zeros((n + T.shape[1],) * 2)
        gram[:n, :n] = self.gram[:n, :n]
        gram[n:, :n] = T.T @ self.gram[n:, :n]
        gram[n:, n:] = T.T @ CPU.symmetric(self.gram[n:, n:]) @ T
        sample = self.survey.sample
        sample = replace(sample, y=coding.codes(self.coding.labels)[sample.y], coding=coding)
        return replace(self, gram=gram, survey=replace(self.survey, sample=sample))

    @contextmanager
    def resumed(
        self, schema: Schema, settings: Settings, backend: Backend
    ) -> Iterator[tuple[Fit, Design]]:
        """The fit after its features, and its problem, of which a shape and a sample are left."""
        with Fit(self.survey.sample.rows, schema, settings, backend).running() as fit:
            fit.survey = self.survey
            fit.budget = fit.budget.less(stream_bytes(self.layer.n_columns))
            design = fit.design(self.layer, self.centering)
            design.shape = replace(design.shape, n_rows=self.n_rows)
            yield fit, design


def absorb(
    totals: Totals | None,
    parts: Sequence[Part],
    schema: Schema,
    settings: Settings,
    backend: Backend,
    shows_progress: bool = False,
) -> Totals:
    """Return new totals with the parts added. With none so far, the parts also shape the layer."""
    totals = totals and totals.recoded(schema.coding)
    settings = settings if shows_progress else replace(settings, verbose=False)
    on_host = Budget.of(settings.resources.memory_limit, CPU)
    with Fit(parts[0].source, schema, settings, backend).running() as fit:
        surveyed, whole = totals and totals.survey, fit.budget
        for part in parts:
            fit.source = part.source
            size = sample_rows(part.source.row_bytes, on_host, lasting=True)
            fit.survey_rows(size)
            added = fit.survey.on(CPU)
            surveyed = surveyed.decayed(part.decay).merge(added, size) if surveyed else added
            fit.survey = surveyed
        if totals is None:
            fit.reserve_layer()
            dtype = "float64" if settings.dtype == "auto" else settings.dtype
            layer, centering, gram = fit.draw_layer(fit.fit_features(), dtype), None, None
        else:
            layer, centering, gram = totals.layer, totals.centering, totals.gram
        fit.budget = whole.less(stream_bytes(layer.n_columns))
        for part in parts:
            fit.source = part.source
            design = fit.design(layer, centering)
            centering, gathered = design.centering, backend.to_host(design.total(gather_gram))
            if gram is not None:
                gathered += gram if part.decay == 1 else part.decay * gram
            gram = gathered
        diagonal_of(CPU, gathered)  # refuses an overflow
    return Totals(layer, design.centering, gathered, fit.survey)
