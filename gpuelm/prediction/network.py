"""A hidden layer with a linear readout."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuelm._cache import Cache
from gpuelm.backend import Array, Backend
from gpuelm.hidden.layer import Layer, OutputWeights


@dataclass(frozen=True, eq=False)
class Network:
    """``H @ coef.T + intercept``, with coef (K, n_columns) in float64."""

    layer: Layer
    coef: np.ndarray
    intercept: np.ndarray
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    def output_weights(self, backend: Backend) -> OutputWeights:
        load = self.layer.on(backend).load
        return self.cache.get(backend, lambda: load(self.coef, self.intercept))

    def readouts(self, backend: Backend, X: Any) -> Array:
        return self.layer.on(backend).predict(X, self.output_weights(backend))
