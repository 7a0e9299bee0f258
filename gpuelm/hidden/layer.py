"""A fitted hidden layer, and its feature map on a device."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise, starmap
from operator import add
from typing import Any, cast

import numpy as np
import scipy.sparse

from gpuelm._cache import Cache, cached_property
from gpuelm.backend import CPU, Array, Backend, FusedBlock, Rescaling
from gpuelm.backend.columns import ColumnMap
from gpuelm.data import Survey
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.effects import LevelEffects
from gpuelm.hidden.groups import NodeGroup
from gpuelm.hidden.metric import Ramps
from gpuelm.hidden.nodes import ArrayMap, Nodes
from gpuelm.hidden.scaling import Hold, Scaler, Taper
from gpuelm.hidden.series import ChannelScaler
from gpuelm.hidden.stages import Chain, Stage, dense, through_links
from gpuelm.linalg.rounding import safe_unit
from gpuelm.planner.memory import input_bytes

# Sparse rows with fewer columns or a larger share of entries are quicker made dense, by blocks.
_WIDE, _DENSE_ENOUGH = 256, 0.05


def is_mostly_zero(X: Any) -> bool:
    n_entries = X.nnz if scipy.sparse.issparse(X) else np.count_nonzero(X)
    return n_entries < _DENSE_ENOUGH * X.shape[0] * X.shape[1]


class SparseChain:
    """Stages for CSR rows on the host. A mapped row is `zero`, the mapped row of zeros, plus a
    sparse change."""

    def __init__(self, stages: tuple[Stage, ...], width: int) -> None:
        self._stages, self.zero = stages, Chain(stages)(np.zeros(width))

    def change(self, X: Any) -> Any:
        z = X.data
        for stage in self._stages:
            z = stage.apply_to_entries(z, X.indices)
        change = z - self.zero[X.indices]
        return scipy.sparse.csr_array((change, X.indices, X.indptr), shape=X.shape)


@dataclass(frozen=True, eq=False)
class Layer:
    """Rows pass through `stages`, and then each group of nodes gives its columns of H. With
    `direct_links`, the inputs follow as further columns, through the `taper` if there is one.
    With `effects`, their sum follows, as one column for each output.

    If a stage holds the inputs within their range, the last columns are what it took off the first
    few of them, through the taper `beyond`. They are 0 on every training row.

    `init` records how the nodes were drawn: it is "given" for the user's own, "fixed" if the whole
    layer was given, and "rows" for kernels, AutoELM's members and series. `gain` records their
    steepness, which for a kernel is its gamma.
    """

    stages: tuple[Stage, ...]
    groups: tuple[NodeGroup, ...]
    direct_links: bool
    dtype: str
    init: str
    gain: float
    taper: Taper | None = None
    #: Whether a model on this layer is to get a ``Hold`` and `beyond` after its solve.
    extrapolates: bool = False
    beyond: Taper | None = None
    effects: tuple[LevelEffects, ...] = ()
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    @property
    def array_groups(self) -> tuple[Nodes, ...]:
        """The groups, for code that needs each to be a matrix and a vector."""
        return cast(tuple[Nodes, ...], self.groups)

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
    def n_channels(self) -> int:
        """Of the series that it takes, or 0 for a table."""
        return self.n_inputs if isinstance(self.scaler, ChannelScaler) else 0

    @property
    def may_be_redrawn(self) -> bool:
        """Whether a stream draws new nodes once its rows have left these."""
        return self.init not in ("given", "fixed") and not self.n_channels

    @cached_property
    def depth(self) -> int:
        """The inputs of a node, on average."""
        weights = sum(group.depth * group.size for group in self.groups)
        return weights // self.n_nodes if weights else self.n_inputs

    def filling(self) -> "Layer":
        """The same layer, except that it accepts NaN, which it replaces by the column's centre."""
        if self.coder:
            return self
        stages = Coder.filling(self.scaler.center), *self.stages
        return self.cache.get("filling", lambda: replace(self, stages=stages))

    def for_gaps_in(self, survey: Survey) -> "Layer":
        return self.filling() if survey.columns.missing.any() else self

    @property
    def quantities(self) -> np.ndarray:
        """The numeric columns, which become the first inputs."""
        return self.coder.quantities if self.coder else np.arange(self.n_inputs)

    @property
    def sources(self) -> np.ndarray:
        """Each input's column."""
        return self.coder.sources if self.coder else np.arange(self.n_inputs)

    @cached_property
    def n_nodes(self) -> int:
        return sum(group.size for group in self.groups)

    @property
    def n_held(self) -> int:
        return len(self.beyond.limit) if self.beyond else 0

    @property
    def n_effects(self) -> int:
        return self.effects[0].effects.shape[1] if self.effects else 0

    @property
    def n_columns(self) -> int:
        return self.n_nodes + self.direct_links * self.n_inputs + self.n_effects + self.n_held

    @property
    def hold(self) -> Hold | None:
        return next((stage for stage in self.stages if isinstance(stage, Hold)), None)

    def levels_of(self, j: int) -> np.ndarray:
        """The levels of column j that have an input or an effect."""
        levels = [table.levels for table in self.effects if table.column == j]
        inputs = self.coder.levels[self.coder.indicators == j] if self.coder else np.zeros(0)
        return np.concatenate([inputs, *levels])

    def real_values(self, survey: Survey) -> Survey:
        """A survey without the far values that this layer flags."""
        return self.coder.far.removed_from(survey) if self.coder else survey

    def fixed(self) -> "Layer":
        """The layer as another model's, which adds nothing to it."""
        return replace(self, init="fixed", extrapolates=False)

    def _unheld(self) -> "Layer":
        stages = tuple(stage for stage in self.stages if not isinstance(stage, Hold))
        return replace(self, stages=stages, beyond=None, effects=())

    def as_solved(self) -> "Layer":
        """The layer that a solver saw."""
        return self._unheld() if (self.beyond or self.effects) and self.init != "fixed" else self

    def nodes_alone(self) -> "Layer":
        """The layer without any further columns, and with no hold on its inputs."""
        return replace(self._unheld(), direct_links=False, taper=None, extrapolates=False)

    def on(self, backend: Backend) -> "FeatureMap":
        return self.cache.get(backend, lambda: FeatureMap(self, backend))


def series_layer(scaler: Scaler, nodes: NodeGroup, summary: NodeGroup, dtype: str) -> Layer:
    return Layer(
        (scaler,), (nodes, summary), direct_links=False, dtype=dtype, init="rows", gain=1.0
    )


@dataclass(frozen=True, eq=False)
class OutputWeights:
    """Output weights on a device. The groups' are divided by `unit`, to suit float32's range."""

    groups: list[Array]
    unit: float
    #: Of the columns after the nodes'.
    further: Array
    intercept: Array
    #: The same on the host, for sparse rows.
    host_further: np.ndarray


class FeatureMap:
    """A layer with its arrays on one device. X is an array of that device, or CSR on the host."""

    def __init__(self, layer: Layer, backend: Backend) -> None:
        self.backend, self.dtype = backend, layer.dtype
        self._layer = replace(layer)  # a copy, as the layer's cache holds this map
        after_coding = layer.stages[1:] if layer.coder else layer.stages
        self._coding = Chain((layer.coder,), backend) if layer.coder else None
        self._chain = Chain(after_coding, backend)
        tapering = (layer.taper,) if layer.taper else ()
        self._link_stages = through_links(after_coding) + tapering
        self._linking = Chain(self._link_stages, backend)
        if layer.hold and layer.beyond:
            self._holding = Chain((layer.hold,), backend)
            self._after_hold = Chain(after_coding[after_coding.index(layer.hold) + 1 :], backend)
            self._tapering = Chain(tapering, backend)
            self._fading = Chain((layer.beyond,), backend)
        self._effects = [table.to(backend.upload) for table in layer.effects]
        self._groups = [group.on(backend, layer.dtype) for group in layer.groups]
        ends = accumulate((group.size for group in layer.groups), initial=0)
        self._columns = list(starmap(slice, pairwise(ends)))
        stages = [stage for group in layer.groups for stage in group.stages]
        n_ramps = max((len(s.inputs) for s in stages if isinstance(s, Ramps)), default=0)
        self._widest = layer.n_inputs + n_ramps
        are_arrays = all(isinstance(group, Nodes) for group in layer.groups)
        self._takes_sparse = are_arrays and not (stages or layer.beyond or layer.coder)

    def row_bytes(self, X: Any) -> int:
        """The working memory for one row of X, besides its row of H."""
        if self._stays_sparse(X):
            return input_bytes(X.nnz / X.shape[0], self._layer.n_nodes)
        if self._layer.n_channels:  # filling gaps takes as much again, and H is stored in float32
            return 2 * input_bytes(X.shape[1]) + 4 * self._layer.n_nodes
        return input_bytes(
            max(X.shape[1], self._widest + self._layer.n_held + self._layer.n_effects)
        )

    def _stays_sparse(self, X: Any) -> bool:
        is_wide = scipy.sparse.issparse(X) and X.shape[1] > _WIDE
        return self._takes_sparse and is_wide and is_mostly_zero(X)

    def filled(self, X: Any) -> Array:
        """Dense rows, without any gaps that the layer does not take."""
        if self._layer.coder:
            return dense(X, self.backend)
        return Chain(self._layer.filling().stages[:1], self.backend)(X)

    def _coded(self, X: Any) -> Array:
        return self._coding(X) if self._coding else dense(X, self.backend)

    def inputs(self, X: Any) -> tuple[Array, Array | None]:
        """The nodes' inputs, and the columns of H after theirs if there are any, in float64."""
        X, layer, xp = dense(X, self.backend), self._layer, self.backend.xp
        coded = self._coded(X)
        if layer.beyond:
            scaled = self._scaling(coded)
            held = self._holding(scaled)
            Z, further = self._after_hold(held), [self._tapering(held)]
        else:
            Z, further = self._chain(coded), [self._linking(coded)] if layer.direct_links else []
        if self._effects:
            further.append(reduce(add, (table.apply(X, xp) for table in self._effects)))
        if layer.beyond:
            excess = (scaled - held)[:, : layer.n_held]
            is_within = self.backend is CPU and not np.count_nonzero(excess)  # as most rows are
            further.append(excess if is_within else self._fading(excess))
        if len(further) > 1:
            further = [xp.concat(further, axis=1)]
        return Z, further[0] if further else None

    def links(self, X: Any) -> Array:
        return self._linking(self._coded(X))

    @cached_property
    def _scaling(self) -> Chain:
        return Chain((self._layer.scaler,), self.backend)

    def scaled(self, X: Any) -> Array:
        """The inputs as the scaler leaves them, unclipped."""
        return self._scaling(self._coded(X))

    def excess(self, X: Any) -> Array:
        """How far each of the held inputs lies beyond its range, in its scale."""
        scaled = self.scaled(X)
        return (scaled - self._holding(scaled))[:, : self._layer.n_held]

    @cached_property
    def _sparse_chain(self) -> SparseChain:
        return SparseChain(self._layer.stages, self._layer.n_inputs)

    @cached_property
    def _sparse_linking(self) -> SparseChain:
        return SparseChain(self._link_stages, self._layer.n_inputs)

    @cached_property
    def _offsets(self) -> list[np.ndarray]:
        """The product of a row of zeros, after the stages, with each group's matrix."""
        zero = self._sparse_chain.zero
        return [zero @ group.arrays.matrix for group in self._layer.array_groups]

    def _sparse_outputs(self, X: Any) -> Iterator[Array]:
        """Each group's outputs."""
        backend, offsets = self.backend, self._offsets
        zero, change = self._sparse_chain.zero, self._sparse_chain.change(X)
        squares = (change * change).sum(axis=1) + 2 * (change @ zero) + zero @ zero
        squares = backend.upload(squares, self.dtype)
        for nodes, group, offset in zip(
            self._layer.array_groups, self._groups, offsets, strict=True
        ):
            products = backend.upload(change @ nodes.arrays.matrix + offset, self.dtype)
            yield backend.activate(products, cast(ArrayMap, group).loaded, squares)

    def fill(self, X: Any, out: Array, shift: Array | None = None) -> None:
        """Write ``H - shift`` to the first columns of `out`. `shift` is in float64."""
        backend, n = self.backend, self._layer.n_nodes
        rounded = None if shift is None else backend.cast(shift[:n], self.dtype)
        if self._stays_sparse(X):
            for columns, H in zip(self._columns, self._sparse_outputs(X), strict=True):
                out[:, columns] = H if rounded is None else H - rounded[columns]
            links = self.links(X) if self._layer.direct_links else None
        else:
            Z, links = self.inputs(X)
            for group, columns in zip(self._groups, self._columns, strict=True):
                group.fill(Z, out[:, columns], None if rounded is None else rounded[columns])
        if links is not None:
            centring = ColumnMap(center=None if shift is None else shift[n:])
            backend.map_columns(links, centring, out[:, n : n + links.shape[1]])

    def can_fuse(self, X: Any) -> bool:
        """Whether the backend can use these rows of H without their being stored."""
        group = self._groups[0] if len(self._groups) == 1 else None
        is_fusable = isinstance(group, ArrayMap) and bool(self.backend.fusable(group.loaded))
        return is_fusable and not self._stays_sparse(X)

    def fuse(self, X: Any, shift: Array | None, after: Array, root: Array | None) -> FusedBlock:
        """``[H - shift | after]``, each row times its `root`."""
        backend, n, group = self.backend, self._layer.n_nodes, cast(ArrayMap, self._groups[0])
        Z, links = self.inputs(X)
        if links is not None:
            after = backend.xp.concat(
                [links if shift is None else links - shift[n:], after], axis=1
            )
        rounded = None if shift is None else backend.cast(shift[:n], self.dtype)
        stored = backend.cast(after, self.dtype)
        return FusedBlock(group.inputs(Z), backend.fusable(group.loaded), rounded, stored, root)

    def fill_half(self, X: Array, out: Array, rescaling: Rescaling) -> None:
        """Write ``rescaling(H)`` to the first columns of `out`, in float16, for a dense X."""
        Z, links = self.inputs(X)
        for group, columns in zip(self._groups, self._columns, strict=True):
            group.fill_half(Z, out[:, columns], rescaling.columns(columns))
        if links is not None:
            columns = slice(self._layer.n_nodes, self._layer.n_nodes + links.shape[1])
            self.backend.store_half(links, out[:, columns], rescaling.columns(columns))

    def transform(self, X: Any) -> Array:
        out = self.backend.empty((X.shape[0], self._layer.n_columns), self.dtype)
        self.fill(X, out)
        return out

    def load(self, coef: np.ndarray, intercept: np.ndarray) -> OutputWeights:
        upload, on_nodes = self.backend.upload, coef[:, : self._layer.n_nodes]
        unit = safe_unit(np.abs(on_nodes).max(initial=0))
        groups = [upload(on_nodes[:, columns] / unit, self.dtype) for columns in self._columns]
        further = np.ascontiguousarray(coef[:, self._layer.n_nodes :].T)
        return OutputWeights(groups, unit, upload(further), upload(intercept), further)

    def predict(self, X: Any, weights: OutputWeights) -> Array:
        """``H @ coef.T + intercept`` in float64, without forming H from dense inputs."""
        backend, links, total = self.backend, None, weights.intercept
        if self._stays_sparse(X):
            parts = [H @ w.T for H, w in zip(self._sparse_outputs(X), weights.groups, strict=True)]
            if self._layer.direct_links:
                linking, coef = self._sparse_linking, weights.host_further
                total = total + backend.upload(linking.change(X) @ coef + linking.zero @ coef)
        else:
            Z, links = self.inputs(X)
            parts = [g.predict(Z, w) for g, w in zip(self._groups, weights.groups, strict=True)]
        for part in parts:
            total = total + backend.cast(part, "float64") * weights.unit
        return total if links is None else total + links @ weights.further
