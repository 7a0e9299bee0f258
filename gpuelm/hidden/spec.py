"""What the user asked of the hidden layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend.devices import to_numpy
from gpuelm.backend.nodes import Nodes
from gpuelm.linalg.matrices import real_array


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Checked parameters. A `gain` or `direct_links` of None, or an `init` of "auto", is open."""

    n_hidden: int
    activations: tuple[str, ...]
    init: str | Nodes
    gain: float | None
    scaling: str | None
    direct_links: bool | None

    def shares(self) -> dict[str, int]:
        """How many nodes each activation gets."""
        count, shares = len(self.activations), dict.fromkeys(self.activations, 0)
        for i, activation in enumerate(self.activations):
            shares[activation] += (self.n_hidden + count - 1 - i) // count
        return {activation: size for activation, size in shares.items() if size}


def given_nodes(activation: str, first: Any, second: Any) -> Nodes:
    """Check and copy a caller's weights and bias, or for "rbf" their centers and widths."""
    rbf = activation == "rbf"
    names = ("centers", "widths") if rbf else ("weights", "bias")
    matrix = np.array(real_array(to_numpy(first), names[0], (2,))[0], np.float64)
    vector = np.array(real_array(to_numpy(second), names[1], (0, 1))[0], np.float64)
    weights = np.ascontiguousarray(matrix.T if rbf else matrix)
    if weights.size == 0 or vector.shape not in ((), (weights.shape[1],)):
        layout = "(n_nodes, n_features)" if rbf else "(n_features, n_nodes)"
        raise ValueError(
            f"{names[0]} must have the shape {layout} and {names[1]} (n_nodes,), with at least one "
            f"node, but they have {matrix.shape} and {vector.shape}."
        )
    for name, values in zip(names, (matrix, vector), strict=True):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} contains NaN or infinity. Every entry must be finite.")
    if rbf and not (vector > 0).all():
        raise ValueError("widths must all be above 0.")
    return Nodes(activation, weights, np.full(weights.shape[1], vector))


def check_width(nodes: Nodes, n_features: int) -> None:
    if len(nodes.weights) != n_features:
        what = "centers have {} columns" if nodes.activation == "rbf" else "weights have {} rows"
        raise ValueError(
            f"X has {n_features} features, but the {what.format(len(nodes.weights))}. "
            "They must match."
        )
