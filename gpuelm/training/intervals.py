"""Prediction intervals from out-of-sample residuals, by normalised conformal prediction.

Each output's errors are divided by their typical size at that prediction. An interval is the
prediction plus or minus that size, times a quantile of the divided errors.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm.linalg.problem import HeldOut

_ROWS_PER_BIN, _MOST_BINS = 100, 16
# The coverages at which quantiles are kept: every 2%, and ever closer towards 1.
_LEVELS = np.unique([*np.arange(0, 0.8, 0.02), *(1 - np.geomspace(0.2, 1e-4, 100)), 1])


@dataclass(frozen=True, eq=False)
class Intervals:
    """For output k, errors near the prediction ``centers[k, j]`` have the size ``sizes[k, j]``.

    A share ``levels[j]`` of them are at most ``quantiles[k, j]`` times their size. Sizes of 0
    mean that no error is known.
    """

    centers: np.ndarray
    sizes: np.ndarray
    levels: np.ndarray
    quantiles: np.ndarray

    @property
    def are_known(self) -> bool:
        return bool(self.sizes.any())

    def half_widths(self, predictions: np.ndarray, coverage: float) -> np.ndarray:
        if not self.are_known:
            return np.full(predictions.shape, np.inf)
        columns = zip(predictions.T, self.centers, self.sizes, self.quantiles, strict=True)
        return np.column_stack(
            [
                np.interp(values, centers, sizes) * np.interp(coverage, self.levels, quantiles)
                for values, centers, sizes, quantiles in columns
            ]
        )


def _fit_output(outputs: np.ndarray, errors: np.ndarray, weight: np.ndarray) -> tuple:
    n_effective = weight.sum() ** 2 / (weight @ weight)
    n_bins = int(np.clip(n_effective // _ROWS_PER_BIN, 1, _MOST_BINS))
    bins = np.array_split(np.argsort(outputs, kind="stable"), n_bins)
    centers = np.array([np.median(outputs[rows]) for rows in bins])
    # The mean of a few order statistics near the usual coverages: steady, and blind to outliers.
    sizes = np.array(
        [_quantiles(errors[rows], weight[rows], np.linspace(0.75, 0.95, 9)).mean() for rows in bins]
    )
    sizes = np.maximum(sizes, 0.01 * sizes.max()) if sizes.max() > 0 else np.ones(n_bins)
    scores = errors / np.interp(outputs, centers, sizes)
    # A new error is one more among n, so it is covered with probability rank / (n + 1).
    return centers, sizes, _quantiles(scores, weight, _LEVELS * (1 + 1 / n_effective))


def _quantiles(values: np.ndarray, weight: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    return np.interp(levels, np.cumsum(weight[order]) / weight.sum(), values[order])


def fit_intervals(held_out: HeldOut) -> Intervals:
    outputs, weight = held_out.outputs.T, held_out.weight
    if len(weight) == 0:  # a row that alone decides its fit says nothing of its error
        zeros = np.zeros((len(outputs), 1))
        return Intervals(zeros, zeros, _LEVELS, np.zeros((len(outputs), len(_LEVELS))))
    errors, weight = np.abs(held_out.targets.T - outputs), weight / weight.max()
    fitted = [_fit_output(*pair, weight) for pair in zip(outputs, errors, strict=True)]
    centers, sizes, quantiles = (np.array(part) for part in zip(*fitted, strict=True))
    return Intervals(centers, sizes, _LEVELS, quantiles)
