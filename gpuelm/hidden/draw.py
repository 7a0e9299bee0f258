"""Drawing hidden nodes."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.nodes import Nodes
from gpuelm.hidden.scaling import Scaler

INITS = ("normal", "uniform", "pairs", "adaptive")


@dataclass(frozen=True, eq=False)
class Drawer:
    init: str
    gain: float
    scaler: Scaler
    Z: np.ndarray
    given: Nodes | None = None

    def draw(self, activation: str, count: int, rng: np.random.Generator) -> Nodes:
        Z, d = self.Z, self.Z.shape[1]
        if self.given is not None or self.init == "uniform":
            nodes = self.given or Nodes(
                activation, rng.uniform(-1, 1, (d, count)), rng.uniform(-1, 1, count)
            )
            if activation == "rbf":
                return self.scaler.adopt(
                    Nodes("rbf", nodes.weights, np.abs(nodes.bias) / self.gain)
                )
            return self.scaler.adopt(
                Nodes(activation, nodes.weights * self.gain, nodes.bias * self.gain)
            )
        spread = np.sqrt(Z.var(axis=0).sum()) or 1.0
        anchors = Z[rng.integers(len(Z), size=count)].T
        if activation == "rbf":
            return Nodes(
                "rbf", np.ascontiguousarray(anchors), np.full(count, 3 * spread / self.gain)
            )
        weights = rng.standard_normal((d, count)) * (self.gain / spread)
        return Nodes(activation, weights, -np.sum(weights * anchors, axis=0))
