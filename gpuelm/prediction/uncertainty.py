"""The fitted maps from a model's outputs to logits and to prediction intervals."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.prediction.spread import Spread


@dataclass(frozen=True, eq=False)
class Calibration:
    """A piecewise linear map through 0, from a classifier's outputs to logits.

    It has the slope ``slopes[j]`` between ``knots[j - 1]`` and ``knots[j]``. A class in `own` has a
    map of its own, to its log odds against all the classes that share this one.
    """

    knots: np.ndarray
    slopes: np.ndarray
    own: dict[int, "Calibration"] = field(default_factory=dict)

    def logits(self, outputs: Array, backend: Backend) -> Array:
        """The class of the largest output has the largest logit, if need be in a tie."""
        if not self.own:
            return self._map(outputs, backend.xp)
        xp, logits = backend.xp, self._nested(outputs, backend)[0]
        return xp.where(
            _is_largest(outputs, backend), xp.max(logits, axis=1, keepdims=True), logits
        )

    def gradients(self, outputs: Array, G: Array, backend: Backend) -> Array:
        """Those of the logits, from those of the outputs, G, (N, K, d)."""
        xp, result = backend.xp, G * self._slopes_at(outputs, backend)[..., None]
        if not self.own:
            return result
        logits, shares = self._nested(outputs, backend)
        common = xp.sum(result * shares[..., None], axis=1)
        for k, own in self.own.items():
            result[:, k, :] = common + G[:, k, :] * own._slopes_at(outputs[:, k : k + 1], backend)
        is_top, is_chosen = (_is_largest(a, backend)[..., None] for a in (logits, outputs))
        return xp.where(
            is_chosen, xp.sum(xp.where(is_top, result, 0.0), axis=1, keepdims=True), result
        )

    def _nested(self, outputs: Array, backend: Backend) -> tuple[Array, Array]:
        """The logits, and each common class's share of those classes' probability."""
        xp, logits = backend.xp, self._map(outputs, backend.xp)
        for k in self.own:
            logits[:, k] = -np.inf
        top = xp.max(logits, axis=1, keepdims=True)
        odds = xp.exp(logits - top)
        total = xp.sum(odds, axis=1, keepdims=True)
        for k, own in self.own.items():
            logits[:, k : k + 1] = top + xp.log(total) + own._map(outputs[:, k : k + 1], xp)
        return logits, odds / total

    def _map(self, outputs: Array, xp: Any) -> Array:
        total = xp.zeros_like(outputs)
        pieces = pieces_of(outputs, self.knots, xp)
        for slope, piece in zip(self.slopes.tolist(), pieces, strict=True):
            piece *= slope
            total += piece
        return total

    def _slopes_at(self, outputs: Array, backend: Backend) -> Array:
        xp = backend.xp
        pieces = xp.searchsorted(backend.upload(self.knots), xp.reshape(outputs, (-1,)))
        return xp.reshape(backend.take(backend.upload(self.slopes), pieces), outputs.shape)


def _is_largest(values: Array, backend: Backend) -> Array:
    """True at the first maximum of each row."""
    return backend.arange(0, values.shape[1]) == backend.xp.argmax(values, axis=1)[:, None]


def pieces_of(outputs: Array, knots: np.ndarray, xp: Any) -> Iterator[Array]:
    """For each segment between knots, the signed length of its overlap with [0, output]."""
    for low, high in pairwise([-np.inf, *knots.tolist(), np.inf]):
        piece = xp.clip(outputs, low, high)
        piece -= min(max(0.0, low), high)
        yield piece


@dataclass(frozen=True, eq=False)
class Intervals:
    """Near the prediction ``centers[k, j]``, output k's errors have the sizes ``sizes[:, k, j]``.

    The first is for errors below the prediction, and the second for those above. For the coverage
    ``levels[j]``, the ends lie ``quantiles[:, k, j]`` times their sizes away. Sizes of 0 mean that
    no error is known. The `spread` multiplies each row's sizes.

    Files before format 3 have no `spread`, and no `n_errors`, the effective number of rows that
    the quantiles rest on.
    """

    centers: np.ndarray
    sizes: np.ndarray
    levels: np.ndarray
    quantiles: np.ndarray
    n_errors: float | None = None
    spread: Spread | None = None

    @property
    def are_known(self) -> bool:
        return bool(self.sizes.any())

    def supports(self, coverage: float) -> bool:
        """The largest of n errors covers a new one with the probability n / (n + 1)."""
        return self.n_errors is None or coverage <= self.n_errors / (self.n_errors + 1)

    def _at(self, backend: Backend, predictions: Array, sizes: np.ndarray) -> Array:
        centers, values = backend.upload(self.centers), backend.upload(sizes)
        columns = [
            backend.interp(predictions[:, k], centers[k, :], values[k, :])
            for k in range(len(sizes))
        ]
        return backend.xp.stack(columns, axis=1)

    def offsets(self, backend: Backend, predictions: Array, coverage: float) -> Array:
        """From the predictions to the lower and upper ends, along a last axis."""
        offsets = []
        for sign, sizes, quantiles in zip((-1, 1), self.sizes, self.quantiles, strict=True):
            scale = [[sign * np.interp(coverage, self.levels, row)] for row in quantiles]
            offsets.append(self._at(backend, predictions, sizes * scale))
        return backend.xp.stack(offsets, axis=-1)

    def deviations(self, backend: Backend, predictions: Array) -> Array:
        """The errors' root mean square. A mean is the integral of the quantiles over all levels."""
        mean_squares = np.trapezoid(self.quantiles**2, self.levels)[..., None]
        return self._at(backend, predictions, np.hypot(*self.sizes * np.sqrt(mean_squares / 2)))
