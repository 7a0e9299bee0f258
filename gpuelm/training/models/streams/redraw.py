"""New nodes for a stream whose rows have left the old ones, with what those learnt carried over.

The earlier rows are gone, so their sample stands in for them: each sampled row with the weight of
all that it represents, and with the old model's output as their target.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Coding, Rows, Sample, Source, Survey
from gpuelm.data.survey import measure
from gpuelm.hidden.far import find_far_values
from gpuelm.hidden.scaling import fit_scalers, varying_columns
from gpuelm.linalg.gram import gather_gram
from gpuelm.linalg.problem import mean_square
from gpuelm.training.job import Job
from gpuelm.training.models.streams.totals import (
    Totals,
    absorb,
    add_rows,
    empty_totals,
    survey_sources,
)
from gpuelm.training.selection.select import select
from gpuelm.training.selection.validation import Validation

_FEWEST_SHAPING_ROWS = 1000
# The old nodes stay if the new ones have this many times their error, as after a burst of bad rows.
_CLEARLY_WORSE = 1.05


def _total_weight(sample: Sample) -> float:
    return float(sample.represented_weight.sum())


def redraw(job: Job, past: Totals | None, sources: Sequence[Source]) -> Totals:
    """The totals of `past` and these rows: on new nodes, unless the old ones do better."""
    if past is None:
        return absorb(job, None, sources)
    with job.running():
        past = past.recoded(job.schema.coding)
        whole, new, decay = survey_sources(job, past.survey, sources)
        alpha = _ridge(job, past)
        old = past.survey.decayed(decay)
        # The new rows are the ones that will be asked about, so they count for at least half.
        old_share = min(0.5, _total_weight(old.sample) / _total_weight(whole.sample))
        kept = add_rows(job, past.with_survey(whole), sources)
        fresh = _on_new_nodes(job, old, new, whole, old_share)
        fresh = add_rows(job, replace(fresh, gram=_carry(job, past, alpha, fresh)), sources)
        fresh = replace(fresh, n_forgotten=past.n_forgotten, is_estimated=True)
        samples = [(1 - old_share, new.sample)]
        if old_share > 1e-3:
            samples.append((old_share, old.sample))
        fresh_error = _error(job, fresh, _ridge(job, fresh), samples)
        if fresh_error <= _CLEARLY_WORSE * _error(job, kept, alpha, samples):
            return fresh
    # Do not try again before half as many rows have come as are remembered.
    remembered = min(kept.n_rows, 1 / (1 - job.settings.forgetting + 1e-300))
    quiet_until = kept.n_rows + int(remembered) // 2
    return replace(kept, coverage=replace(past.coverage, quiet_until=quiet_until))


def _ridge(job: Job, totals: Totals) -> float:
    if job.settings.options.alpha is not None:
        return job.settings.options.alpha
    return float(select(totals.design(job), Validation(), job.settings).ridges.min())


def _error(job: Job, totals: Totals, alpha: float, samples: list[tuple[float, Sample]]) -> float:
    """The sum of the leave-one-out errors on the samples, each times its share."""
    design, settings, error = totals.design(job), job.settings.with_options(alpha=alpha), 0.0
    for share, sample in samples:
        held_out = select(replace(design, sample=sample), Validation(), settings).held_out
        assert held_out is not None
        error += share * mean_square(held_out.targets - held_out.outputs, held_out.weight)
    return error


def _on_new_nodes(job: Job, old: Survey, new: Survey, whole: Survey, old_share: float) -> Totals:
    """Empty totals of a layer that is drawn for a mix of the new rows and the old."""
    n_new = min(new.sample.n_rows, 2 * _total_weight(new.sample) / new.sample.weight.max())
    size = int(min(whole.sample.n_rows, max(_FEWEST_SHAPING_ROWS, n_new / (1 - old_share))))
    old_weight = old_share / (1 - old_share) * _total_weight(new.sample)
    sample = old.decayed(old_weight / (_total_weight(old.sample) + 1e-300)).sample
    sample = sample.merge(new.sample, size)
    n_effective = max(size, int(_total_weight(whole.sample) / sample.weight.max()))
    columns = replace(measure(sample.X, CPU), count=min(whole.columns.count, n_effective))
    # Old rows in which a column stood still must not narrow its quartiles.
    recent = replace(new, sample=new.sample.head(size))
    recent = find_far_values(recent, job.schema.types or {}).removed_from(recent)
    least_scale = fit_scalers(["robust"], recent)[0].scale * varying_columns(recent)
    mixed = Survey(columns, whole.target_size, sample)
    return empty_totals(job, mixed, whole.columns.count, least_scale).with_survey(whole)


def _carry(job: Job, past: Totals, alpha: float, fresh: Totals) -> np.ndarray:
    """Estimate the past rows' Gram matrix on the new nodes, from their sample."""
    backend, shape, sample = job.backend, past.design(job).shape, past.survey.sample
    old, new = past.centering, fresh.centering
    solved = past.solve(job, np.array([alpha]))
    features = past.layer.on(CPU)
    coef, intercept = old.weights(solved)
    outputs = features.predict(sample.X, features.load(coef, intercept))
    # Each sampled row's target is the old model's output, which stands for many rows, plus its
    # residual, which stands for itself alone. So a sample of all the rows gives the exact matrix.
    weight, is_unseen = sample.represented_weight, past.coverage.is_unseen(sample, past.layer.coder)
    residuals = sample.coding.encode(sample.y) - outputs
    residuals *= np.where(is_unseen, 1.0, sample.weight / weight)[:, None]
    rows = Rows(sample.X, outputs + residuals, weight, Coding("regression", (shape.n_targets,)))
    gram = backend.to_host(gather_gram(fresh.design_of(job, rows)))
    # Add the other rows' squared residuals to the diagonal of YᵀY, so that errors stay right.
    K = shape.n_targets
    V = np.hstack([-solved, np.zeros((K, shape.width - shape.n_unknowns - K)), np.eye(K)])
    squares = np.sum(V @ CPU.symmetric(past.gram) * V, axis=1)
    squares = squares * old.weight_unit * np.square(old.targets.unit) - weight @ residuals**2
    last = np.arange(-K, 0)
    gram[last, last] += squares.clip(0) / (new.weight_unit * np.square(new.targets.unit))
    return gram
