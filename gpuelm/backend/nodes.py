"""A group of hidden nodes as a backend sees it. ``gpuelm.hidden`` defines the kinds of node."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from gpuelm._cache import cached_property

# An array of whichever library the backend at hand computes with.
Array: TypeAlias = Any
InPlace: TypeAlias = Callable[[np.ndarray, np.ndarray], Any]


@dataclass(frozen=True, eq=False)
class Activation:
    """An elementwise function g. The kernels know it by its `name` in capitals.

    ``portable(xp, x)`` returns g(x). For the CPU, ``in_place(tile, out)`` writes it to `out` from
    ``tile = x * input_scale``, which it may overwrite. `centred` writes ``2 g(x) - 1`` likewise,
    where that is quicker. A search for the gain starts at `usual_gain`, and is skipped if g
    `is_homogeneous`. `derivatives` are g' and, if it exists, g'', each called like `portable`.
    """

    name: str
    portable: Callable[[Any, Array], Array]
    in_place: InPlace
    derivatives: tuple[Callable[[Any, Array], Array], ...]
    is_radial: bool = False
    input_scale: float = 1.0
    centred: InPlace | None = None
    usual_gain: float = 1.0
    is_homogeneous: bool = False


@dataclass(frozen=True, eq=False)
class NodeArrays:
    """Node j is g(x) for ``x = z @ matrix[:, j] + vector[j]``, or if g is radial for
    ``x = -‖z - matrix[:, j]‖² / vector[j]²``."""

    activation: Activation
    matrix: Array  # (n_features, n_nodes)
    vector: Array  # (n_nodes,)

    @property
    def size(self) -> int:
        return int(self.vector.shape[0])

    @cached_property
    def squares(self) -> Array:
        """The squared norm of each column of a NumPy or CuPy matrix."""
        return (self.matrix * self.matrix).sum(axis=0)

    def affine(self, dtype: str = "float64") -> np.ndarray:
        """On the host: M with ``x = [z, 1] @ M``, or if g is radial ``[z, ‖z‖², 1] @ M``."""
        if not self.activation.is_radial:
            return np.vstack([self.matrix, self.vector], dtype=dtype)
        rows = [2 * self.matrix, -np.ones_like(self.vector), -self.squares]
        return (np.vstack(rows) / self.vector**2).astype(dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Rescaling:
    """Entry (i, j) becomes ``(entry - shift[j]) * scale[j] * root[i]``, to fit float16's range."""

    scale: Array
    shift: Array | None = None
    root: Array | None = None

    def columns(self, part: slice) -> "Rescaling":
        shift = None if self.shift is None else self.shift[part]
        return Rescaling(self.scale[part], shift, self.root)


@dataclass(frozen=True, eq=False)
class FusedBlock:
    """The matrix ``[nodes(Z) - shift | stored]``, each row times its `root`, in float32.

    It is never stored. The backend computes its rows as it needs them, from its ``fusable`` nodes.
    """

    Z: Array
    nodes: Any
    shift: Array | None
    stored: Array
    root: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.Z.shape[0], self.nodes.size + self.stored.shape[1]

    def __getitem__(self, index: tuple[slice, slice]) -> "FusedBlock":
        """A range of rows, as ``block[start:stop, :]``."""
        rows = index[0]
        root = None if self.root is None else self.root[rows]
        return replace(self, Z=self.Z[rows], stored=self.stored[rows], root=root)
