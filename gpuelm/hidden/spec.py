"""What the user asked of the hidden layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend import to_numpy
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes, RadialNodes, kind_of, make_nodes
from gpuelm.linalg.matrices import real_array


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """Checked parameters. Any "auto", and a `gain` or `direct_links` of None, is to be chosen."""

    n_hidden: int
    activations: tuple[str, ...]
    init: str | Nodes
    gain: float | None
    scaling: str | None
    direct_links: bool | None
    #: A whole layer that is used as it is. `n_hidden` then counts all its columns.
    fixed: Layer | None = None

    @classmethod
    def of_layer(cls, layer: Layer) -> "LayerSpec":
        return cls(layer.n_columns, ("sigmoid",), "auto", 1.0, "auto", False, layer)

    @property
    def has_centers_on_rows(self) -> bool:
        is_on_rows = isinstance(self.init, str) and self.init != "uniform"
        return is_on_rows and RadialNodes in map(kind_of, self.activations)

    def shares(self) -> dict[str, int]:
        """How many nodes each activation gets."""
        count, shares = len(self.activations), dict.fromkeys(self.activations, 0)
        for i, activation in enumerate(self.activations):
            shares[activation] += (self.n_hidden + count - 1 - i) // count
        return {activation: size for activation, size in shares.items() if size}


def given_nodes(activation: str, first: Any, second: Any) -> Nodes:
    """Check and copy a caller's weights and bias, or centers and widths."""
    kind = kind_of(activation)
    names = kind.keys
    given = np.array(real_array(to_numpy(first), names[0], (2,))[0], np.float64)
    vector = np.array(real_array(to_numpy(second), names[1], (0, 1))[0], np.float64)
    matrix = np.ascontiguousarray(given.T if kind.input_axis else given)
    if matrix.size == 0 or vector.shape not in ((), (matrix.shape[1],)):
        layout = "(n_nodes, n_features)" if kind.input_axis else "(n_features, n_nodes)"
        raise ValueError(
            f"{names[0]} must have the shape {layout} and {names[1]} (n_nodes,), with at least one "
            f"node, but they have {given.shape} and {vector.shape}."
        )
    for name, values in zip(names, (matrix, vector), strict=True):
        if not np.isfinite(values).all():
            raise ValueError(f"{name} contains NaN or infinity. Every entry must be finite.")
    if not (vector > kind.vector_above).all():
        raise ValueError(f"{names[1]} must all be above {kind.vector_above}.")
    return make_nodes(activation, matrix, np.full(matrix.shape[1], vector))


def check_width(nodes: Nodes, n_features: int) -> None:
    if nodes.depth != n_features:
        raise ValueError(
            f"X has {n_features} features, but the {nodes.keys[0]} have {nodes.depth} "
            f"{'columns' if nodes.input_axis else 'rows'}. They must match."
        )
