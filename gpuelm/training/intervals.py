"""Prediction intervals from out-of-sample residuals, by normalised conformal prediction.

Errors above and below the prediction are divided by their typical sizes at that prediction. Each
end of an interval lies its size away, times a quantile of the divided errors.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import HeldOut

_ROWS_PER_BIN, _MOST_BINS = 150, 16
# With fewer rows than this, one tail is too little to go by, and the intervals are symmetric.
_ROWS_FOR_TAILS = 200
# The coverages at which quantiles are kept: every 2%, and ever closer towards 1.
_LEVELS = np.unique([*np.arange(0, 0.8, 0.02), *(1 - np.geomspace(0.2, 1e-4, 100)), 1])


@dataclass(frozen=True, eq=False)
class Intervals:
    """Near the prediction ``centers[k, j]``, output k's errors have the sizes ``sizes[:, k, j]``.

    The first is for errors below the prediction, and the second for those above. For the coverage
    ``levels[j]``, the ends lie ``quantiles[:, k, j]`` times their sizes away. Sizes of 0 mean that
    no error is known.
    """

    centers: np.ndarray
    sizes: np.ndarray
    levels: np.ndarray
    quantiles: np.ndarray

    @property
    def are_known(self) -> bool:
        return bool(self.sizes.any())

    def ends(self, backend: Backend, predictions: Array, coverage: float) -> Array:
        """The lower and upper ends, along a last axis."""
        xp, widths = backend.xp, []
        if not self.are_known:
            return predictions[..., None] + backend.upload(np.array([-np.inf, np.inf]))
        for sign, sizes, quantiles in zip((-1, 1), self.sizes, self.quantiles, strict=True):
            scale = [[sign * np.interp(coverage, self.levels, row)] for row in quantiles]
            tables = predictions.T, backend.upload(self.centers), backend.upload(sizes * scale)
            widths.append(xp.stack(list(map(backend.interp, *map(xp.unstack, tables))), axis=1))
        return predictions[..., None] + xp.stack(widths, axis=-1)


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
        zeros = np.zeros((2, n_outputs, 1))
        return Intervals(zeros[0], zeros, _LEVELS, np.zeros((2, n_outputs, len(_LEVELS))))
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
    usual, levels, is_symmetric = np.linspace(0.75, 0.95, 9), _LEVELS, n_effective < _ROWS_FOR_TAILS
    if not is_symmetric:  # each tail takes half of what is not covered
        usual, levels = (1 + usual) / 2, (1 + levels) / 2
    # A new error is one more among n, so it is covered with probability rank / (n + 1).
    usual, levels, fitted = (
        backend.upload(usual),
        backend.upload(levels * (1 + 1 / n_effective)),
        [],
    )

    def at(values: Array, positions: Array) -> Array:
        return xp.reshape(backend.take(values, xp.reshape(positions, (-1,))), positions.shape)

    for k in range(n_outputs):
        outputs = held_out.outputs[:, k]
        errors, order = held_out.targets[:, k] - outputs, xp.argsort(outputs, stable=True)
        rows, centers = at(order, ranks), xp.mean(at(outputs, at(order, middle)), axis=1)
        # Without its own row, an output moves away from its target. Where outputs hardly vary
        # otherwise, that sorts the rows by error, and so the bins would mislead.
        varies = xp.max(centers) - xp.min(centers) > 2 * xp.mean(xp.abs(errors)) / n_effective**0.5
        tails = [xp.abs(errors)] * 2 if is_symmetric else [-errors, errors]
        tails, bin_weight = xp.maximum(xp.stack(tails), 0.0), at(weight, rows) * is_own
        binned = xp.concat([at(tail, rows) for tail in xp.unstack(tails)])
        sizes = _quantiles(backend, binned, xp.concat([bin_weight] * 2), usual)
        sizes = xp.reshape(xp.mean(sizes, axis=1), (2, n_bins))
        sizes = xp.maximum(sizes, 0.01 * xp.max(sizes, axis=1, keepdims=True))
        sizes = backend.nonzero_or_one(xp.where(varies, sizes, xp.max(sizes)))
        local = xp.stack([backend.interp(outputs, centers, side) for side in xp.unstack(sizes)])
        quantiles = _quantiles(backend, tails / local, xp.stack([weight] * 2), levels)
        fitted.append((centers, sizes, quantiles))
    centers, sizes, quantiles = backend.fetch(*map(xp.stack, zip(*fitted, strict=True)))
    return Intervals(centers, sizes.swapaxes(0, 1), _LEVELS, quantiles.swapaxes(0, 1))
