"""Prediction intervals from out-of-sample residuals, by normalised conformal prediction.

Each output's errors are divided by their typical size at that prediction. An interval is the
prediction plus or minus that size, times a quantile of the divided errors.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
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

    def half_widths(self, backend: Backend, predictions: Array, coverage: float) -> Array:
        xp = backend.xp
        if not self.are_known:
            return xp.full_like(predictions, np.inf)
        scale = [[np.interp(coverage, self.levels, quantiles)] for quantiles in self.quantiles]
        tables = predictions.T, backend.upload(self.centers), backend.upload(self.sizes * scale)
        return xp.stack(list(map(backend.interp, *map(xp.unstack, tables))), axis=1)


def _quantiles(backend: Backend, values: Array, weight: Array, levels: Array) -> Array:
    """Weighted quantiles of each row, by one interpolation in which row i lies past 2 i."""
    xp, order = backend.xp, backend.xp.argsort(values, axis=1, stable=True)
    values, weight = (xp.take_along_axis(array, order, axis=1) for array in (values, weight))
    shares = xp.cumulative_sum(weight, axis=1)
    offsets = 2 * backend.cast(backend.arange(0, values.shape[0]), "float64")[:, None]
    shares = shares / shares[:, -1:]
    wanted = xp.maximum(xp.minimum(levels, 1.0), shares[:, :1])
    flat = (xp.reshape(array, (-1,)) for array in (offsets + wanted, offsets + shares, values))
    return xp.reshape(backend.interp(*flat), wanted.shape)


def fit_intervals(held_out: HeldOut) -> Intervals:
    backend, xp, (n_rows, n_outputs) = held_out.backend, held_out.backend.xp, held_out.outputs.shape
    if n_rows == 0:  # every row has the leverage 1, and so no error
        zeros = np.zeros((n_outputs, 1))
        return Intervals(zeros, zeros, _LEVELS, np.zeros((n_outputs, len(_LEVELS))))
    weight = held_out.weight / xp.max(held_out.weight)
    n_effective = float(xp.sum(weight) ** 2 / xp.sum(weight**2))
    n_bins = int(np.clip(n_effective // _ROWS_PER_BIN, 1, _MOST_BINS))
    # Bins of consecutive ranks. The shorter ones repeat their last, with the weight 0.
    counts = n_rows // n_bins + (np.arange(n_bins)[:, None] < n_rows % n_bins)
    places, first = backend.arange(0, int(counts[0, 0])), backend.upload(counts.cumsum(0) - counts)
    last = backend.upload(counts - 1)
    ranks, is_own = first + xp.minimum(places, last), backend.cast(places <= last, "float64")
    middle = first + xp.concat([last // 2, (last + 1) // 2], axis=1)
    # A bin's size is the mean of a few quantiles near the usual coverages: steady despite outliers.
    usual = backend.upload(np.linspace(0.75, 0.95, 9))
    # A new error is one more among n, so it is covered with probability rank / (n + 1).
    levels, fitted = backend.upload(_LEVELS * (1 + 1 / n_effective)), []

    def at(values: Array, positions: Array) -> Array:
        return xp.reshape(backend.take(values, xp.reshape(positions, (-1,))), positions.shape)

    for k in range(n_outputs):
        outputs = held_out.outputs[:, k]
        errors, order = xp.abs(held_out.targets[:, k] - outputs), xp.argsort(outputs, stable=True)
        rows, centers = at(order, ranks), xp.mean(at(outputs, at(order, middle)), axis=1)
        near_usual = _quantiles(backend, at(errors, rows), at(weight, rows) * is_own, usual)
        sizes = xp.mean(near_usual, axis=1)
        sizes = backend.nonzero_or_one(xp.maximum(sizes, 0.01 * xp.max(sizes)))
        scores = errors / backend.interp(outputs, centers, sizes)
        quantiles = _quantiles(backend, scores[None, :], weight[None, :], levels)
        fitted.append((centers, sizes, quantiles[0, :]))
    centers, sizes, quantiles = backend.fetch(*map(xp.stack, zip(*fitted, strict=True)))
    return Intervals(centers, sizes, _LEVELS, quantiles)
