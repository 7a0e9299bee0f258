"""The sampled rows as pilot models see them."""

import numpy as np

from gpuelm.backend import Array
from gpuelm.data import Sample, Survey
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import Scaler, varying_columns
from gpuelm.hidden.stages import Chain
from gpuelm.planner.rows import FEWEST_EXAMPLES, PILOT_TARGETS
from gpuelm.training.twins import Groups


def arranged(sample: Sample, groups: Groups | None) -> tuple[Sample, tuple[int, ...]]:
    """The rows in an order whose halves are alike and share no group, and ``Examples.splits``."""
    if groups is not None:
        quarters = np.array([0, 2, 1, 3])[
            np.unique(groups.numbers[: sample.n_rows], return_inverse=True)[1] % 4
        ]
    else:  # by priority, a rare class would come first
        quarters = np.arange(sample.n_rows) % 2 * 2
    if groups is None and sample.boost is None:
        return sample, ()
    quarter, half = np.cumsum(np.bincount(quarters, minlength=2))[:2].tolist()
    splits = () if groups is None or not 1 < half < sample.n_rows - 1 else (half, quarter)
    order = np.argsort(quarters, kind="stable")
    return sample.reordered(order), splits[: 1 + (1 < quarter < half - 1)]


def examples_of(
    scaler: Scaler, survey: Survey, sample: Sample, splits: tuple[int, ...], seed: int
) -> tuple[Examples, Array]:
    """The examples, and their inputs as direct links see them."""
    backend, xp, Y = sample.home, sample.home.xp, None
    if sample.y is not None:
        centers, emphasis = map(backend.upload, survey.sample.targets[:2])
        Y = (sample.coding.encode(sample.y, backend) - centers) * emphasis
        Y /= backend.nonzero_or_one(xp.max(xp.abs(Y)))
        if Y.shape[1] > PILOT_TARGETS:  # a random projection keeps squared errors in proportion
            rng = np.random.default_rng([seed, 3])
            Y = Y @ backend.upload(rng.standard_normal((Y.shape[1], PILOT_TARGETS)))
    weight = xp.maximum(sample.represented_weight / xp.max(sample.represented_weight), 1e-12)
    (Z, links), varying = Chain(scaler.stages, backend)(sample.X), varying_columns(survey)
    return Examples(backend, Z, Y, weight, backend.upload(varying, "float64"), splits), links


def can_judge_by(survey: Survey, n_rows: int) -> bool:
    sample = survey.sample
    return (
        sample.y is not None and min(n_rows, sample.n_rows) >= FEWEST_EXAMPLES and sample.targets[2]
    )
