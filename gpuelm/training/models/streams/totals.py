"""The direct solver's statistics, which a stream adds its rows to. They live on the host."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from gpuelm.backend import CPU
from gpuelm.data import Coding, Rows, Sample, Source, Survey
from gpuelm.data.sample import class_boost, class_totals
from gpuelm.data.survey import measure
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import fit_scalers, varying_columns
from gpuelm.linalg.direct.dual import solve_dual
from gpuelm.linalg.direct.ridge import RidgeFit
from gpuelm.linalg.gram import diagonal_of, gather_gram
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import stream_bytes
from gpuelm.planner.rows import sample_rows
from gpuelm.planner.shape import Options
from gpuelm.training.inputs.prepare import prepare_inputs, survey_rows
from gpuelm.training.job import Job
from gpuelm.training.memory import reserve_layer
from gpuelm.training.models.streams.coverage import Coverage
from gpuelm.training.readout.centering import Centering
from gpuelm.training.readout.design import Design
from gpuelm.training.selection.search import draw_layer
from gpuelm.training.selection.validation import choose_validation

# A column has narrowed if its scale, measured on so many rows, has fallen by this factor.
_SPREAD_ROWS, _NARROWER = 1000, 5.0


@dataclass(frozen=True, eq=False)
class Totals:
    """The lower triangle of the Gram matrix of ``[H | 1 | Y]`` in `centering`, and a survey."""

    layer: Layer
    centering: Centering
    gram: np.ndarray
    survey: Survey
    coverage: Coverage
    n_forgotten: int = 0
    #: Whether the sums over earlier rows were carried to new nodes, from their sample.
    is_estimated: bool = False

    @property
    def n_rows(self) -> int:
        """All that were ever added, from which new rows are numbered."""
        return self.survey.columns.count

    @property
    def n_kept(self) -> int:
        return self.n_rows - self.n_forgotten

    def class_sums(self) -> np.ndarray:
        """Each class's weighted sum of the rows ``[H | 1 | Y]``: (n_classes, width)."""
        n, coding = self.layer.n_columns, self.survey.sample.coding
        return coding.indicators().T @ np.c_[self.gram[n:, :n], CPU.symmetric(self.gram[n:, n:])]

    @property
    def sizes(self) -> np.ndarray:
        """The largest input, target and weight."""
        survey = self.survey
        return np.array([survey.columns.size.max(), survey.target_size, survey.sample.weight.max()])

    def with_survey(self, survey: Survey) -> "Totals":
        """Replace the survey. If it has missing values, the layer gets a stage that fills them."""
        return replace(self, layer=self.layer.for_gaps_in(survey), survey=survey)

    def recoded(self, coding: Coding) -> "Totals":
        """The same rows among other classes. Of a new class they are negative examples."""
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

    def design_of(self, job: Job, source: Source) -> Design:
        """The problem of other rows on this layer."""
        budget, sample = job.budget.less(stream_bytes(self.layer.n_columns)), self.survey.sample
        design = Design(source, self.layer, self.centering, sample, job.backend, budget)
        return replace(design, resources=job.settings.resources, progress=job.progress)

    def design(self, job: Job) -> Design:
        """The problem of the rows so far: their Gram matrix, and the sample to validate on.

        If the sample holds all the rows, and they are few, it is those rows in the N×N form.
        """
        sample = self.survey.sample
        design = self.design_of(job, sample.rows)
        if sample.n_rows == self.n_kept and 2 * self.n_kept < self.layer.n_columns:
            return design.on_rows(replace(sample, numbers=np.arange(sample.n_rows)))
        return replace(design, known_gram=self.gram, n_summed=self.n_kept)

    def solve(self, job: Job, alphas: np.ndarray) -> np.ndarray:
        """The solver's weights, (K, n_unknowns), at the user's `alphas`, (K,) or (1,) for all."""
        design, backend = self.design(job), job.backend
        coef = np.zeros((design.shape.n_targets, design.shape.n_unknowns))
        for alpha in np.unique(alphas).tolist():
            ridge = self.centering.ridge(alpha)
            solved: Any
            if design.known_gram is None:
                solved = solve_dual(design, Options(ridge)).coef
            else:
                solved = RidgeFit(backend, backend.upload(self.gram), design.shape, ridge).coef
            coef = np.where(alphas[:, None] == alpha, solved, coef)
        return coef


def _decay(job: Job, rows: Source) -> float:
    return getattr(rows, "decay", job.settings.forgetting**rows.n_rows)


def _boosted(rows: Rows, sample: Sample) -> Rows:
    """The rows, set to oversample the classes that have been rare so far."""
    if rows.coding.kind == "regression" or rows.class_boost is not None:
        return rows
    totals = class_totals(sample.coding, sample.y, sample.represented_weight)
    return replace(rows, class_boost=class_boost(totals))


def survey_sources(
    job: Job, before: Survey | None, sources: Sequence[Source]
) -> tuple[Survey, Survey, float]:
    """Survey all rows, and the new ones alone. Also return the factor on the earlier weights."""
    limit = job.settings.resources.memory_limit
    on_host = job.budget if job.backend is CPU else Budget.of(limit, CPU)
    whole, new, decay = before, None, 1.0
    for source in sources:
        if whole and whole.sample.threshold and isinstance(source, Rows):
            source = _boosted(source, whole.sample)
        size, factor = sample_rows(source.row_bytes, on_host, lasting=True), _decay(job, source)
        added = survey_rows(replace(job, source=source), size)
        whole = whole.decayed(factor).merge(added, size) if whole else added
        new = new.decayed(factor).merge(added, size) if new else added
        decay *= factor
    assert whole and new
    return whole, new, decay


def empty_totals(
    job: Job, survey: Survey, n_rows: int, least_scale: np.ndarray | None = None
) -> Totals:
    """Draw a layer, as a plain fit does, for surveyed rows that stand for `n_rows`."""
    job = reserve_layer(job)
    inputs = prepare_inputs(job, survey, least_scale)
    dtype = job.settings.precise_dtype
    layer = draw_layer(job, inputs, choose_validation(job, survey), dtype)
    centering = Centering.of(job, inputs, layer)
    return Totals(layer, centering, np.zeros(()), survey, Coverage.of_layer(survey, layer, n_rows))


def add_rows(job: Job, totals: Totals, sources: Sequence[Source]) -> Totals:
    """Add rows to the Gram matrix. The survey already has them."""
    gram = totals.gram
    for source in sources:
        added = job.backend.to_host(totals.design_of(job, source).total(gather_gram))
        decay = _decay(job, source)
        added += gram if decay == 1 else decay * gram
        gram = added
    diagonal_of(CPU, gram)  # refuses an overflow
    return replace(totals, gram=gram)


def absorb(job: Job, totals: Totals | None, sources: Sequence[Source]) -> Totals:
    """New totals with these rows added. With none so far, the rows also shape the layer."""
    with job.running():
        totals = totals and totals.recoded(job.schema.coding)
        whole, _, _ = survey_sources(job, totals.survey if totals else None, sources)
        totals = totals or empty_totals(job, whole, whole.columns.count)
        return add_rows(job, totals.with_survey(whole), sources)


def extend(job: Job, totals: Totals, sources: Sequence[Source]) -> Totals | None:
    """As ``absorb``, or None if the rows lie outside what the nodes were drawn for."""
    with job.running():
        totals = totals.recoded(job.schema.coding)
        whole, new, _ = survey_sources(job, totals.survey, sources)
        coverage, has_left = totals.coverage, False
        if totals.layer.may_be_redrawn:
            coverage, has_left = coverage.after(new, totals.layer.coder, whole.columns.count)
        if has_left:
            return None
        return add_rows(job, replace(totals.with_survey(whole), coverage=coverage), sources)


def has_narrowed(totals: Totals) -> bool:
    """Whether the rows that still count, and the latest of them too, have shrunk in some column to
    a small part of the scale that the nodes were drawn for."""
    layer, sample = totals.layer, totals.survey.sample
    if layer.scaler.kind != "robust" or not layer.may_be_redrawn or issparse(sample.X):
        return False
    if totals.n_rows <= totals.coverage.quiet_until:
        return False
    columns = layer.quantities
    heaviest = sample.head(_SPREAD_ROWS)
    latest = sample.at(np.argsort(sample.numbers)[-_SPREAD_ROWS:])
    is_narrow = np.ones(len(columns), bool)
    for rows in heaviest, latest:
        survey = layer.real_values(Survey(measure(rows.X, CPU), 0.0, rows))
        scale = fit_scalers(["robust"], survey)[0].scale
        is_narrow &= varying_columns(survey)[columns]
        is_narrow &= _NARROWER * scale[columns] < layer.scaler.scale[: len(columns)]
    return bool(is_narrow.any())
