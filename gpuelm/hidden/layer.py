"""A fitted hidden layer, and its feature map on a device."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm._cache import Cache
from gpuelm.backend.nodes import Nodes
from gpuelm.backend.portable import Array, Backend
from gpuelm.hidden.scaling import Scaler
from gpuelm.linalg.rounding import safe_unit

# Sparse rows with a larger share of entries are quicker to make dense, a block at a time.
_DENSE_ENOUGH = 0.05


@dataclass(frozen=True, eq=False)
class Layer:
    """The columns of H are each group's nodes, and then the inputs if `direct_links`.

    `init` and `gain` record how the nodes were drawn; `init` is "given" for the user's own.
    """

    scaler: Scaler
    groups: tuple[Nodes, ...]
    direct_links: bool
    dtype: str
    init: str
    gain: float
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def n_features(self) -> int:
        return len(self.scaler.center)

    @property
    def n_nodes(self) -> int:
        return sum(group.size for group in self.groups)

    @property
    def n_columns(self) -> int:
        return self.n_nodes + self.direct_links * self.n_features

    def on(self, backend: Backend) -> "FeatureMap":
        return self.cache.get(backend, lambda: FeatureMap(self, backend))


@dataclass(frozen=True, eq=False)
class Readout:
    """Output weights on a device. The groups' are divided by `unit`, to suit float32's range."""

    groups: list[Array]
    unit: float
    links: Array
    intercept: Array


class FeatureMap:
    """A layer with its arrays on one device. X is an array of that device, or CSR on the host."""

    def __init__(self, layer: Layer, backend: Backend) -> None:
        self.backend, self.dtype = backend, layer.dtype
        self._scaler, self._direct_links, self._n_nodes = (
            layer.scaler,
            layer.direct_links,
            layer.n_nodes,
        )
        self._groups = layer.groups
        self._center, self._scale = map(backend.upload, (layer.scaler.center, layer.scaler.scale))
        self._nodes = [backend.load_nodes(group, layer.dtype) for group in layer.groups]
        ends = np.cumsum([group.size for group in layer.groups]).tolist()
        self._columns = [
            slice(end - g.size, end) for g, end in zip(layer.groups, ends, strict=True)
        ]
        self._cache = Cache()

    def row_bytes(self, X: Any) -> int:
        """The working memory for one row of X, besides its row of H."""
        if scipy.sparse.issparse(X):
            density = X.nnz / max(1, X.shape[0] * X.shape[1])
            if self._stays_sparse(density):
                return int(64 * density * X.shape[1]) + 24 * self._n_nodes
        return 48 * X.shape[1]

    def _stays_sparse(self, density: float) -> bool:
        return density < _DENSE_ENOUGH and not self._direct_links and len(self._scaler.center) > 256

    def _inputs(self, X: Any) -> tuple[Array, Array | None]:
        """What the nodes see, and in float64 what the direct links do."""
        backend = self.backend
        X = backend.cast(backend.upload(X.toarray()) if scipy.sparse.issparse(X) else X, "float64")
        z = X - self._center
        z /= self._scale
        Z = backend.cast(self._scaler.clip(z, backend.xp), self.dtype)
        return Z, None if not self._direct_links else z if self._scaler.kind else X

    def _is_sparse(self, X: Any) -> bool:
        return scipy.sparse.issparse(X) and self._stays_sparse(X.nnz / X.shape[0] / X.shape[1])

    def _sparse_outputs(self, X: Any) -> list[Array]:
        """Each group's outputs. A scaled row is the scaled zero row plus a sparse change."""
        backend, scaler = self.backend, self._scaler
        zero = self._cache.get("zero", lambda: scaler.transform(np.zeros(X.shape[1])))
        offsets = self._cache.get("offsets", lambda: [zero @ g.weights for g in self._groups])
        z = scaler.clip((X.data - scaler.center[X.indices]) / scaler.scale[X.indices])

        def with_entries(data: np.ndarray) -> Any:
            return scipy.sparse.csr_array((data, X.indices, X.indptr), shape=X.shape)

        change = with_entries(z - zero[X.indices])
        squares = with_entries(z**2 - zero[X.indices] ** 2).sum(axis=1) + zero @ zero
        return [
            backend.activate(
                backend.upload(change @ group.weights + offset, self.dtype),
                nodes,
                backend.upload(squares, self.dtype),
            )
            for group, nodes, offset in zip(self._groups, self._nodes, offsets, strict=True)
        ]

    def fill(self, X: Any, out: Array, shift: Array | None = None) -> None:
        """Write ``H - shift`` to the first columns of `out`. `shift` is in float64."""
        backend = self.backend
        rounded = None if shift is None else backend.cast(shift[: self._n_nodes], self.dtype)
        if self._is_sparse(X):
            for columns, H in zip(self._columns, self._sparse_outputs(X), strict=True):
                out[:, columns] = H if rounded is None else H - rounded[columns]
            return
        Z, links = self._inputs(X)
        for columns, nodes in zip(self._columns, self._nodes, strict=True):
            backend.features(
                Z, nodes, out[:, columns], None if rounded is None else rounded[columns]
            )
        if links is not None:
            links = links if shift is None else links - shift[self._n_nodes :]
            out[:, self._n_nodes : self._n_nodes + Z.shape[1]] = backend.cast(links, self.dtype)

    def transform(self, X: Any) -> Array:
        n_columns = self._n_nodes + self._direct_links * X.shape[1]
        out = self.backend.empty((X.shape[0], n_columns), self.dtype)
        self.fill(X, out)
        return out

    def load(self, coef: np.ndarray, intercept: np.ndarray) -> Readout:
        upload, on_nodes = self.backend.upload, coef[:, : self._n_nodes]
        unit = safe_unit(np.abs(on_nodes).max(initial=0))
        groups = [upload(on_nodes[:, columns] / unit, self.dtype) for columns in self._columns]
        return Readout(groups, unit, upload(coef[:, self._n_nodes :].T), upload(intercept))

    def predict(self, X: Any, readout: Readout) -> Array:
        """``H @ coef.T + intercept`` in float64, without forming H from dense inputs."""
        backend, links = self.backend, None
        if self._is_sparse(X):
            parts = [H @ w.T for H, w in zip(self._sparse_outputs(X), readout.groups, strict=True)]
        else:
            Z, links = self._inputs(X)
            parts = [
                backend.predict(Z, *pair) for pair in zip(self._nodes, readout.groups, strict=True)
            ]
        total = readout.intercept
        for part in parts:
            total = total + backend.cast(part, "float64") * readout.unit
        return total if links is None else total + links @ readout.links
