"""How large one row's errors are, as a multiple of what is usual at its prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import HARD_LIMIT
from gpuelm.prediction.network import Network


@dataclass(frozen=True, eq=False)
class Noise:
    """A second readout, for the logarithm of the errors' size. It stays within `bounds`, (2, K)."""

    network: Network
    bounds: np.ndarray

    def __call__(self, backend: Backend, X: Any) -> Array:
        xp, (low, high) = backend.xp, map(backend.upload, self.bounds)
        return xp.exp(xp.minimum(xp.maximum(self.network.readouts(backend, X), low), high))


@dataclass(frozen=True, eq=False)
class Spread:
    """``noise * sqrt(1 + leverage)``, for each row and output.

    `draws` has random readouts that agree where the training rows were many, and part where they
    were few. The sum of their squares estimates the row's leverage: the variance of its prediction
    over that of the noise. Each input that has left its range adds ``(rate * excess)²``, with
    `rates` (K, n_held). The total levels off at `caps`, (K,), as nodes may extrapolate wildly.
    """

    noise: Noise | None
    draws: Network
    caps: np.ndarray
    rates: np.ndarray

    def __call__(self, backend: Backend, layer: Layer, X: Any) -> Array:
        xp, draws = backend.xp, self.draws.readouts(backend, X)
        leverage = xp.sum(draws * draws, axis=1, keepdims=True)
        if layer.n_held:
            excess = xp.clip(layer.on(backend).excess(X), -HARD_LIMIT, HARD_LIMIT)
            leverage = leverage + excess**2 @ backend.upload(self.rates.T**2)
        factors = xp.sqrt(1 + capped(leverage, backend.upload(self.caps)))
        return factors * self.noise(backend, X) if self.noise else factors


def capped(leverage: Array, caps: Array) -> Array:
    return leverage / (1 + leverage / caps)
