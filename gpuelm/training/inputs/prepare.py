"""Surveying the rows, and fitting the coding and the scaling of their columns and targets."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm.data import Sample, Survey
from gpuelm.data.survey import survey
from gpuelm.hidden.coder import Coder, fit_coder
from gpuelm.hidden.far import FarValues, find_far_values
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import (
    Scaler,
    fit_scalers,
    ignoring_constants,
    may_share_a_unit,
    varying_columns,
)
from gpuelm.hidden.series import fit_channel_scaler
from gpuelm.hidden.stages import Chain, through_links
from gpuelm.planner.rows import (
    FEWEST_EXAMPLES,
    PILOT_TARGETS,
    most_levels,
    sample_rows,
    sampled_series,
)
from gpuelm.training.inputs.targets import TargetScaler, fit_target_scaler
from gpuelm.training.job import Job


@dataclass(frozen=True, eq=False)
class Inputs:
    #: The survey of the user's columns, and that of the inputs which the `coder` makes of them.
    survey: Survey
    coded: Survey
    coder: Coder | None
    #: One scaler of the coded inputs, or two to choose between.
    scalers: list[Scaler]
    targets: TargetScaler

    @property
    def n_inputs(self) -> int:
        return len(self.scalers[0].center)

    def at(self, rows: np.ndarray) -> "Inputs":
        """With only these of the sampled rows, which ascend."""
        survey = replace(self.survey, sample=self.survey.sample.at(rows))
        coded = replace(self.coded, sample=self.coded.sample.at(rows)) if self.coder else survey
        return replace(self, survey=survey, coded=coded)

    @classmethod
    def of_layer(cls, survey: Survey, layer: Layer) -> "Inputs":
        """New rows under a fitted layer's coding and scaling."""
        coder = layer.for_gaps_in(survey).coder
        coded = coder.survey(survey) if coder else survey
        return cls(survey, coded, coder, [layer.scaler], fit_target_scaler(survey))


def survey_rows(job: Job, size: int | None = None) -> Survey:
    """One pass that checks X, measures its columns, and samples at most `size` rows."""
    job.progress.stage("Drawing nodes")
    size = size or sample_rows(job.source.row_bytes, job.budget)
    if job.schema.n_channels:
        size = sampled_series(size, job.source.n_rows, job.source.row_bytes, job.budget)
    return survey(job.source, job.seed, size, job.schema.measure)


def prepare_inputs(job: Job, survey: Survey, least_scale: np.ndarray | None = None) -> Inputs:
    """`least_scale` bounds each column's robust scale from below."""
    targets = fit_target_scaler(survey, job.settings.loss)
    if layer := job.settings.layer.fixed:
        return Inputs(survey, survey, None, [layer.scaler], targets)
    if job.schema.n_channels:
        return Inputs(survey, survey, None, [fit_channel_scaler(survey)], targets)
    spec, types = job.settings.layer, job.schema.types or {}
    is_numeric = ~np.isin(np.arange(job.schema.n_features), list(types))
    kinds: list[str | None] = [spec.scaling]
    # Given nodes that are wider than X may come from a fit that flagged its far values.
    is_wider = isinstance(spec.init, Nodes) and spec.init.depth > job.schema.n_features
    far = find_far_values(survey, types) if spec.scaling == "auto" or is_wider else FarValues()
    real = far.removed_from(survey)
    if spec.scaling == "auto":
        kinds = ["robust", "shared"] if may_share_a_unit(real.columns, is_numeric) else ["robust"]
    scalers, coded = fit_scalers(kinds, real, is_numeric), survey
    if least_scale is not None and kinds[0] == "robust":
        scalers[0] = replace(scalers[0], scale=np.maximum(scalers[0].scale, least_scale))
    n_levels = most_levels(survey.sample.n_rows, job.budget)
    coder = fit_coder(real, types, far, scalers[0].center, n_levels)
    if coder:
        coded = coder.survey(survey)
        scalers = [coder.scaler(scaler, coded.columns) for scaler in scalers]
    if spec.has_centers_on_rows:
        scalers = [ignoring_constants(scaler, coded) for scaler in scalers]
    return Inputs(survey, coded, coder, scalers, targets)


def targets_of(inputs: Inputs, sample: Sample, seed: int) -> tuple[Any, np.ndarray]:
    """Sampled rows' targets for a pilot, or None if they have none, and their weights."""
    Y = None
    if sample.y is not None:
        Y = inputs.targets.apply(sample.coding.encode(sample.y))
        Y /= np.abs(Y).max() or 1
        if Y.shape[1] > PILOT_TARGETS:  # a random projection keeps squared errors in proportion
            Y = Y @ np.random.default_rng([seed, 3]).standard_normal((Y.shape[1], PILOT_TARGETS))
    return Y, sample.relative_weight


def examples_of(
    inputs: Inputs, scaler: Scaler, sample: Sample, seed: int, splits: tuple[int, ...] = ()
) -> tuple[Examples, np.ndarray]:
    """Rows of the coded sample as examples, and their scaled inputs before clipping, (m, d)."""
    Y, weight = targets_of(inputs, sample, seed)
    Z, unclipped = Chain(scaler.stages)(sample.X), Chain(through_links((scaler,)))(sample.X)
    return Examples(Z, Y, weight, varying_columns(inputs.coded), splits), unclipped


def can_compare_pilots(inputs: Inputs, n_rows: int) -> bool:
    """Whether the first `n_rows` sampled rows are enough, and have targets that vary."""
    y = inputs.coded.sample.y
    return y is not None and min(n_rows, len(y)) >= FEWEST_EXAMPLES and bool((y != y[0]).any())
