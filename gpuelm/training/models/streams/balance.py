"""A stream's sums as if each class had the same total weight.

That Gram matrix is the sum of each class's own, times its factor. A stream keeps only their total,
and each class's exact mean. So the total is taken with the least factor, and what a class needs
beyond that comes from its mean and from the scatter of its sampled rows. This is exact for each
class that is wholly in the sample, as rare ones are.
"""

from dataclasses import replace

import numpy as np

from gpuelm.data import Rows
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.training.job import Job
from gpuelm.training.models.streams.totals import Totals, add_rows


def _of_means(totals: Totals, factors: np.ndarray) -> np.ndarray:
    """The Gram matrix if each row were its class's mean, and had its class's factor."""
    sums = totals.class_sums()
    weights = sums[:, totals.layer.n_columns]
    return sums.T * (factors / np.where(factors > 0, weights, 1.0)) @ sums


def balanced(job: Job, totals: Totals) -> Totals:
    sample, n = totals.survey.sample, totals.layer.n_columns
    if not job.settings.balances:
        return totals
    weights = totals.class_sums()[:, n]
    sampled = np.bincount(sample.y, sample.represented_weight, len(weights))
    is_present = (sampled > 0) | (weights > 1e-9 * weights.sum())
    weights = np.where(is_present, weights.clip(1e-15 * weights.sum()), np.inf)
    factors = totals.gram[n, n] / is_present.sum() / weights
    least = factors[is_present].min()
    surplus = (factors - least).clip(0)

    wanted = surplus * np.where(is_present, weights, 0.0) * totals.centering.weight_unit
    weight = sample.represented_weight * (wanted / nonzero_or_one(sampled))[sample.y]
    rows = Rows(sample.X, sample.y, weight, sample.coding)
    estimate = add_rows(job, replace(totals, gram=np.zeros(())), [rows])
    is_estimated = estimate.class_sums()[:, n] * (wanted * sampled > 0) > 0
    gram = estimate.gram - _of_means(estimate, 1.0 * is_estimated)
    gram += _of_means(totals, surplus) + least * totals.gram

    of_rows, boost = factors[sample.y], 1.0 if sample.boost is None else sample.boost
    sample = replace(
        sample, weight=sample.weight * of_rows, boost=boost / of_rows, is_weighted=True
    )
    return replace(totals, gram=np.tril(gram), survey=replace(totals.survey, sample=sample))
