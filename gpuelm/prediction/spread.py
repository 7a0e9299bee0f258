"""How large one row's errors are, as a multiple of what is usual at its prediction."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.hidden.layer import Layer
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
    """``noise * sqrt(1 + leverage + beyond)``, for each row and output.

    `draws` has random readouts that agree where the training rows were many, and part where they
    were few. The sum of their squares estimates the row's leverage: the variance of its prediction
    over that of the noise. It levels off at `caps`, (K,), as the nodes may extrapolate wildly.

    `beyond` is the sum of ``(rate * excess)² / (1 + excess)`` over the inputs that have left their
    range, with `rates` (K, n_held).
    """

    noise: Noise | None
    draws: Network
    caps: np.ndarray
    rates: np.ndarray

    def __call__(self, backend: Backend, layer: Layer, X: Any) -> Array:
        xp, draws = backend.xp, self.draws.readouts(backend, X)
        leverage = xp.sum(draws * draws, axis=1, keepdims=True)
        variance = 1 + capped(leverage, backend.upload(self.caps))
        if layer.n_held:
            excess = xp.abs(layer.on(backend).excess(X))
            variance += (excess**2 / (1 + excess)) @ backend.upload(self.rates.T**2)
        return xp.sqrt(variance) * (self.noise(backend, X) if self.noise else 1.0)


def capped(leverage: Array, caps: Array) -> Array:
    return leverage / (1 + leverage / caps)
