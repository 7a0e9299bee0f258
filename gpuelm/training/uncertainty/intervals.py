"""Prediction intervals from out-of-sample residuals, by normalised conformal prediction.

Errors above and below the prediction are divided by their row's spread, and then by their typical
sizes at that prediction. Each end of an interval lies its size away, times a quantile of the
divided errors.
"""

import numpy as np

from gpuelm.prediction.uncertainty import Intervals
from gpuelm.training.readout.result import HeldOut

_ROWS_PER_BIN, _MOST_BINS = 150, 16
# With fewer rows than this, one tail is too little to go by, and the intervals are symmetric.
_ROWS_FOR_TAILS = 200
# The coverages at which quantiles are kept: every 2%, and ever closer towards 1.
_LEVELS = np.unique([*np.arange(0, 0.8, 0.02), *(1 - np.geomspace(0.2, 1e-4, 100)), 1])


def _quantiles(values: np.ndarray, weight: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(values, kind="stable")
    shares = np.cumsum(weight[order])
    return np.interp(levels, shares / shares[-1], values[order])


def fit_intervals(held_out: HeldOut, factors: np.ndarray) -> Intervals:
    """`factors`, (m, K), are the rows' spreads."""
    n_rows, n_outputs = held_out.outputs.shape
    if n_rows == 0:  # every row has the leverage 1, and so no error
        zeros = np.zeros((2, n_outputs, 1))
        return Intervals(zeros[0], zeros, _LEVELS, np.zeros((2, n_outputs, len(_LEVELS))))
    weight = held_out.weight / held_out.weight.max()
    n_effective = weight.sum() ** 2 / (weight @ weight)
    n_bins = int(np.clip(n_effective // _ROWS_PER_BIN, 1, _MOST_BINS))
    # A bin's size is the mean of a few quantiles near the usual coverages: steady despite outliers.
    usual, levels = np.linspace(0.75, 0.95, 9), _LEVELS
    is_symmetric = n_effective < _ROWS_FOR_TAILS
    if not is_symmetric:  # each tail takes half of what is not covered
        usual, levels = (1 + usual) / 2, (1 + levels) / 2
    # A new error is one more among n, so it is covered with probability rank / (n + 1).
    levels = levels * (1 + 1 / n_effective)

    centers, sizes = np.empty((n_outputs, n_bins)), np.empty((2, n_outputs, n_bins))
    quantiles = np.empty((2, n_outputs, len(levels)))
    blur = np.random.default_rng(0).standard_normal(n_rows) / n_effective**0.5
    for k, outputs in enumerate(held_out.outputs.T):
        errors = held_out.targets[:, k] - outputs
        tails = np.maximum([np.abs(errors)] * 2 if is_symmetric else [-errors, errors], 0.0)
        tails /= factors[:, k]
        # Without its own row, an output moves away from its target. Among outputs that are all but
        # equal, that would sort the rows by error. So they are blurred by a mean's standard error.
        blurred = outputs + blur * np.median(np.abs(errors))
        order = np.argsort(blurred, kind="stable")
        totals = np.cumsum(weight[order])
        bins = np.split(order, np.searchsorted(totals, np.arange(1, n_bins) * totals[-1] / n_bins))
        centers[k] = [np.median(blurred[rows]) for rows in bins]
        size = np.array([[_quantiles(t[b], weight[b], usual).mean() for b in bins] for t in tails])
        size = np.maximum(size, 0.01 * size.max(axis=1, keepdims=True))
        sizes[:, k] = np.where(size > 0, size, 1.0)
        for side, tail in enumerate(tails):
            normalised = tail / np.interp(outputs, centers[k], sizes[side, k])
            quantiles[side, k] = _quantiles(normalised, weight, levels)
    return Intervals(centers, sizes, _LEVELS, quantiles, float(n_effective))
