"""The description of a group of hidden nodes, shared by every backend."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

# An array of whichever library the backend at hand computes with.
Array: TypeAlias = Any

ACTIVATIONS = ("sigmoid", "rbf", "tanh", "relu", "sine")


@dataclass(frozen=True, eq=False)
class Nodes:
    """Hidden nodes that share one activation.

    An additive node j is ``g(z @ weights[:, j] + bias[j])``. For ``"rbf"``, ``weights[:, j]`` is
    the centre and ``bias[j]`` the width: ``exp(-‖z - weights[:, j]‖² / bias[j]²)``.
    """

    activation: str
    weights: Array  # (n_features, n_nodes)
    bias: Array  # (n_nodes,)

    @property
    def size(self) -> int:
        return int(self.bias.shape[0])

    def exponent(self) -> np.ndarray:
        """For RBF nodes on the host: M such that they are ``exp([z, ‖z‖², 1] @ M)``."""
        rows = [2 * self.weights, -np.ones_like(self.bias), -np.sum(self.weights**2, axis=0)]
        return np.vstack(rows) / self.bias**2
