"""The direct solver's statistics, which a stream adds its rows to. They live on the host."""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend.cpu import CPU
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.sample import Sample
from gpuelm.data.source import Source
from gpuelm.data.survey import Survey, survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer
from gpuelm.linalg.cholesky import diagonal_of
from gpuelm.linalg.gram import gather_gram
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import beside_layer, stream_bytes
from gpuelm.planner.rows import sample_rows
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.plan import make_layer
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
    coding: Coding
    gram: np.ndarray
    survey: Survey

    @property
    def n_rows(self) -> int:
        return self.survey.columns.count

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
        return replace(self, coding=coding, gram=gram)

    def design(self, settings: Settings, backend: Backend) -> Design:
        """The problem as far as it is still known: its shape, and a sample to probe."""
        sample = self.survey.sample
        design = _design(
            sample.rows(self.coding), self.layer, self.centering, sample, settings, backend
        )
        design.shape = replace(design.shape, n_rows=self.n_rows)
        return design


def _design(
    source: Source,
    layer: Layer,
    centering: Centering,
    sample: Sample,
    settings: Settings,
    backend: Backend,
    progress: Progress = SILENT,
) -> Design:
    budget = Budget.of(settings.resources.memory_limit, backend)
    budget = budget.less(stream_bytes(layer.n_columns))
    return Design(source, layer, centering, sample, backend, budget, settings.resources, progress)


def absorb(
    totals: Totals | None,
    parts: list[Part],
    schema: Schema,
    settings: Settings,
    backend: Backend,
    progress: Progress = SILENT,
) -> Totals:
    """Return new totals with the parts added. With none so far, the parts also shape the layer."""
    spec, seed, coding = settings.layer, settings.options.seed, schema.coding
    surveyed = None if totals is None else totals.survey
    budget = Budget.of(settings.resources.memory_limit, CPU)
    for part in parts:
        size = sample_rows(part.source.row_bytes, budget, lasting=True)
        added = survey(part.source, seed, size, schema.names)
        if surveyed is not None:
            added = replace(surveyed, sample=surveyed.sample.decayed(part.decay)).merge(added, size)
        surveyed = added
    assert surveyed is not None
    if totals is None:
        limit = beside_layer(budget, schema.n_features, spec.n_hidden).limit
        dtype = "float64" if settings.dtype == "auto" else settings.dtype
        layer = make_layer(spec, surveyed, coding, seed, limit, dtype)
        centering, gram = Centering.of(layer, surveyed, coding, settings.intercept), None
    else:
        layer, centering, gram = totals.layer, totals.centering, totals.recoded(coding).gram
    with backend.exclusive():
        for part in parts:
            design = _design(
                part.source, layer, centering, surveyed.sample, settings, backend, progress
            )
            gathered = backend.to_host(design.total(gather_gram))
            if gram is not None:
                gathered += gram if part.decay == 1 else part.decay * gram
            gram = gathered
    assert gram is not None
    diagonal_of(CPU, gram)
    return Totals(layer, centering, coding, gram, surveyed)
