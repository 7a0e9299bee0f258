"""The last step of a fit: what follows the solve, and the state to keep."""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Sample, Schema
from gpuelm.data.column_types import Column
from gpuelm.hidden.layer import Layer
from gpuelm.prediction.state import Fitted, Model, Uncertainty
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Job
from gpuelm.training.models.extrapolation import with_extrapolation
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.effects import fit_effects
from gpuelm.training.selection.sparse_line import with_sparse_line
from gpuelm.training.selection.validation import Validation, for_calibration
from gpuelm.training.uncertainty.background import find_background
from gpuelm.training.uncertainty.calibration import fit_calibration
from gpuelm.training.uncertainty.importances import find_importances
from gpuelm.training.uncertainty.intervals import fit_intervals
from gpuelm.training.uncertainty.spread import fit_spread

# So many errors fix a coverage of 90% to about half a percent.
_MOST_ERRORS = 3000


def schema_for(schema: Schema, layer: Layer) -> Schema:
    """The schema with only the levels that this layer knows. A column it ignores is empty."""
    coder = layer.coder
    if coder is None or schema.types is None:
        return schema
    ignored = set(range(schema.n_features)) - set(coder.sources.tolist()) - set(schema.types)
    schema = replace(schema, types=schema.types | dict.fromkeys(sorted(ignored), Column("empty")))
    return schema.keeping_levels(layer.levels_of)


def calibrate(
    job: Job,
    model: Model,
    sample: Sample,
    validation: Validation,
    held_out: HeldOut,
    importances: np.ndarray | None,
) -> Uncertainty:
    held_out, kind = for_calibration(held_out, validation), job.schema.coding.kind
    if kind != "regression":
        return fit_calibration(held_out.known(), multilabel=kind == "multilabel")
    held_out = held_out.at(slice(np.searchsorted(held_out.is_known.cumsum(), _MOST_ERRORS) + 1))
    known = held_out.known()
    if not len(known.weight):
        return fit_intervals(known, known.outputs)
    if validation.alike is not None:  # the errors in a group are much alike, so they count for less
        groups = validation.alike[np.flatnonzero(held_out.is_known)]
        _, inverse, counts = np.unique(groups, return_inverse=True, return_counts=True)
        known = known._replace(weight=known.weight / np.sqrt(counts[inverse]))
    spread, factors = fit_spread(job, model, sample, validation, held_out, importances)
    return replace(fit_intervals(known, factors), spread=spread)


def finish(
    job: Job, inputs: Inputs, validation: Validation, model: Model, held_out: HeldOut
) -> Fitted:
    model, held_out = with_sparse_line(job, inputs, validation, model, held_out)
    if effects := fit_effects(job, job.source, model, inputs.survey):
        model, held_out = effects.model(), effects.held_out(held_out, inputs.survey, validation)
    importances = find_importances(model, inputs.survey, inputs.targets, job.budget)
    model = with_extrapolation(model, inputs.survey, job.budget)
    uncertainty = calibrate(job, model, inputs.survey.sample, validation, held_out, importances)
    background = find_background(model.layer, inputs.survey.sample, job.budget)
    if job.backend is not CPU:
        model.output_weights(job.backend)  # so that a prediction uploads nothing
    schema = schema_for(job.schema, model.layer)
    if model.levels:
        schema = replace(schema, coding=replace(schema.coding, shape=(len(model.levels),)))
    return Fitted(schema, model, uncertainty, importances, background=background)
