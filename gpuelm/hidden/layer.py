"""A fitted hidden layer, and its feature map on a device."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm._cache import Cache, cached_property
from gpuelm.backend import CPU, Array, Backend, Rescaling
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.metric import Ramps
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.scaling import Scaler, Taper
from gpuelm.hidden.stages import Chain, Stage
from gpuelm.linalg.rounding import safe_unit
from gpuelm.planner.memory import input_bytes

# Sparse rows with fewer columns or a larger share of entries are quicker made dense, by blocks.
_WIDE, _DENSE_ENOUGH = 256, 0.05


@dataclass(frozen=True, eq=False)
class Layer:
    """Rows pass through `stages`, and then each group of nodes gives its columns of H. With
    `direct_links`, the inputs follow as further columns, through the `taper` if there is one.

    `init` and `gain` record how the nodes were drawn; `init` is "given" for the user's own.
    `branches`, if any, has further stages for each group alone.
    """

    stages: tuple[Stage, ...]
    groups: tuple[Nodes, ...]
    direct_links: bool
    dtype: str
    init: str
    gain: float
    taper: Taper | None = None
    branches: tuple[tuple[Stage, ...], ...] = ()
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def scaler(self) -> Scaler:
        return next(stage for stage in self.stages if isinstance(stage, Scaler))

    @cached_property
    def coder(self) -> Coder | None:
        return self.stages[0] if isinstance(self.stages[0], Coder) else None

    @cached_property
    def n_inputs(self) -> int:
        """The columns after coding."""
        return len(self.scaler.center)

    @cached_property
    def depth(self) -> int:
        """The inputs of a node, on average."""
        weights = sum(group.arrays.matrix.size for group in self.groups)
        return weights // self.n_nodes if weights else self.n_inputs

    def filling(self) -> "Layer":
        """The same map of complete rows, in which a gap takes its column's centre."""
        if self.coder:
            return self
        stages = Coder.filling(self.scaler.center), *self.stages
        return self.cache.get("filling", lambda: replace(self, stages=stages))

    @cached_property
    def n_nodes(self) -> int:
        return sum(group.size for group in self.groups)

    @property
    def n_columns(self) -> int:
        return self.n_nodes + self.direct_links * self.n_inputs

    def on(self, backend: Backend) -> "FeatureMap":
        return self.cache.get(backend, lambda: FeatureMap(self, backend))


@dataclass(frozen=True, eq=False)
class OutputWeights:
    """Output weights on a device. The groups' are divided by `unit`, to suit float32's range."""

    groups: list[Array]
    unit: float
    links: Array
    intercept: Array


class FeatureMap:
    """A layer with its arrays on one device. X is an array of that device, or CSR on the host."""

    def __init__(self, layer: Layer, backend: Backend) -> None:
        self.backend, self.dtype = backend, layer.dtype
        self._layer = replace(layer)  # a copy, as the layer's cache holds this map
        self._n_nodes = layer.n_nodes
        self._chain = Chain(layer.stages, backend)
        self._branches = [Chain(stages, backend) for stages in layer.branches]
        ramps = (
            stage.inputs for own in layer.branches for stage in own if isinstance(stage, Ramps)
        )
        self._widest = layer.n_inputs + max(map(len, ramps), default=0)
        self._taper = layer.taper and layer.taper.to(backend)
        self._nodes = [backend.load_nodes(group.arrays, layer.dtype) for group in layer.groups]
        ends = accumulate((group.size for group in layer.groups), initial=0)
        self._columns = list(starmap(slice, pairwise(ends)))

    def row_bytes(self, X: Any) -> int:
        """The working memory for one row of X, besides its row of H."""
        if self._stays_sparse(X):
            return input_bytes(X.nnz / X.shape[0], self._n_nodes)
        return input_bytes(max(X.shape[1], self._widest))

    def _stays_sparse(self, X: Any) -> bool:
        layer = self._layer
        if not scipy.sparse.issparse(X) or layer.direct_links or layer.coder or layer.branches:
            return False
        return X.shape[1] > _WIDE and X.nnz < _DENSE_ENOUGH * X.shape[0] * X.shape[1]

    def _inputs(self, X: Any) -> tuple[Iterable[Array], Array | None]:
        """What each group's nodes see, and in float64 what the direct links do."""
        (Z, links), cast = self._chain(X), partial(self.backend.cast, dtype=self.dtype)
        links = self._taper.apply(links, self.backend.xp) if self._taper else links
        each = (
            (cast(branch(Z)[0]) for branch in self._branches)
            if self._branches
            else [cast(Z)] * len(self._nodes)
        )
        return each, links if self._layer.direct_links else None

    def scaled(self, X: Any) -> Array:
        """The inputs as the scaler leaves them, unclipped."""
        return self._chain(X, through=Scaler)[0]

    def links(self, X: Any) -> Array:
        """The direct links' columns of H, in float64."""
        return self._inputs(X)[1]

    @cached_property
    def _origin(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """What the nodes see of a row of zeros, and its product with each group's matrix."""
        zero = Chain(self._layer.stages, CPU)(np.zeros(self._layer.n_inputs))[0]
        return zero, [zero @ group.arrays.matrix for group in self._layer.groups]

    def _sparse_outputs(self, X: Any) -> list[Array]:
        """Each group's outputs. A mapped row is the mapped zero row plus a sparse change."""
        backend, (zero, offsets), z = self.backend, self._origin, X.data
        for stage in self._layer.stages:
            z = stage.apply_to_entries(z, X.indices)

        def with_entries(data: np.ndarray) -> Any:
            return scipy.sparse.csr_array((data, X.indices, X.indptr), shape=X.shape)

        change = with_entries(z - zero[X.indices])
        squares = with_entries(z**2 - zero[X.indices] ** 2).sum(axis=1) + zero @ zero
        upload = partial(backend.upload, dtype=self.dtype)
        pairs = zip(self._layer.groups, offsets, strict=True)
        products = [upload(change @ group.arrays.matrix + offset) for group, offset in pairs]
        return list(map(partial(backend.activate, squares=upload(squares)), products, self._nodes))

    def fill(self, X: Any, out: Array, shift: Array | None = None) -> None:
        """Write ``H - shift`` to the first columns of `out`. `shift` is in float64."""
        backend = self.backend
        rounded = None if shift is None else backend.cast(shift[: self._n_nodes], self.dtype)
        if self._stays_sparse(X):
            for columns, H in zip(self._columns, self._sparse_outputs(X), strict=True):
                out[:, columns] = H if rounded is None else H - rounded[columns]
            return
        each, links = self._inputs(X)
        for Z, columns, nodes in zip(each, self._columns, self._nodes, strict=True):
            own = None if rounded is None else rounded[columns]
            backend.features(Z, nodes, out[:, columns], own)
        if links is not None:
            links = links if shift is None else links - shift[self._n_nodes :]
            out[:, self._n_nodes : self._n_nodes + links.shape[1]] = backend.cast(links, self.dtype)

    def fill_half(self, X: Array, out: Array, rescaling: Rescaling) -> None:
        """Write ``rescaling(H)`` to the first columns of `out`, in float16, for a dense X."""
        each, links = self._inputs(X)
        for Z, columns, nodes in zip(each, self._columns, self._nodes, strict=True):
            self.backend.half_features(Z, nodes, out[:, columns], rescaling.columns(columns))
        if links is not None:
            columns = slice(self._n_nodes, self._n_nodes + links.shape[1])
            self.backend.store_half(links, out[:, columns], rescaling.columns(columns))

    def transform(self, X: Any) -> Array:
        out = self.backend.empty((X.shape[0], self._layer.n_columns), self.dtype)
        self.fill(X, out)
        return out

    def load(self, coef: np.ndarray, intercept: np.ndarray) -> OutputWeights:
        upload, on_nodes = self.backend.upload, coef[:, : self._n_nodes]
        unit = safe_unit(np.abs(on_nodes).max(initial=0))
        groups = [upload(on_nodes[:, columns] / unit, self.dtype) for columns in self._columns]
        return OutputWeights(groups, unit, upload(coef[:, self._n_nodes :].T), upload(intercept))

    def predict(self, X: Any, weights: OutputWeights) -> Array:
        """``H @ coef.T + intercept`` in float64, without forming H from dense inputs."""
        backend, links = self.backend, None
        if self._stays_sparse(X):
            parts = [H @ w.T for H, w in zip(self._sparse_outputs(X), weights.groups, strict=True)]
        else:
            each, links = self._inputs(X)
            parts = list(map(backend.predict, each, self._nodes, weights.groups))
        total = weights.intercept
        for part in parts:
            total = total + backend.cast(part, "float64") * weights.unit
        return total if links is None else total + links @ weights.links
