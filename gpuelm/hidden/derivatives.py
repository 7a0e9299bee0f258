"""Exact derivatives of a feature map in its columns, by the chain rule.

Up to the nodes, or a group's own stages, each input depends on one column. So its first and second
derivatives in that column are carried forward beside it, as arrays of its shape.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from gpuelm.backend import Array, Backend
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import Hold
from gpuelm.hidden.stages import Stage


class _Jet(NamedTuple):
    """Inputs with their derivatives. `second` is None where it is not wanted."""

    value: Array
    first: Array
    second: Array | None

    def through(self, stage: Stage, xp: Any) -> "_Jet":
        first, second = stage.slopes(self.value, xp)
        second = None if self.second is None else second * self.first**2 + first * self.second
        return _Jet(stage.apply(self.value, xp), first * self.first, second)

    def less(self, other: "_Jet", width: int) -> "_Jet":
        """The difference in the first `width` inputs."""
        second = None if self.second is None else (self.second - other.second)[:, :width]
        first = (self.first - other.first)[:, :width]
        return _Jet((self.value - other.value)[:, :width], first, second)


class Derivatives:
    """A layer on one device. Its stages work in float64, and its nodes in `dtype`."""

    def __init__(self, layer: Layer, backend: Backend, dtype: str = "float64") -> None:
        self._backend, self._xp, self._dtype = backend, backend.xp, dtype
        self._stages = [stage.to(backend.upload) for stage in layer.stages]
        self._has_links = layer.direct_links
        self._taper = layer.taper and layer.taper.to(backend.upload)
        self._beyond = layer.beyond and layer.beyond.to(backend.upload)
        self._n_held, self._n_effects = layer.n_held, layer.n_effects
        self._sources = layer.sources
        self._groups = [
            (
                group.map(partial(backend.upload, dtype=dtype)),
                [stage.to(backend.upload) for stage in group.stages],
            )
            for group in layer.array_groups
        ]

    def _forward(self, X: Array, order: int) -> tuple[_Jet, list[_Jet]]:
        """The inputs of the nodes, and the further blocks of H. Column j of each is input j's."""
        jet = links = _Jet(X, 1.0, 0.0 if order > 1 else None)
        excess = []
        for stage in self._stages:
            before, jet = jet, jet.through(stage, self._xp)
            links = jet if stage.feeds_links else links
            if isinstance(stage, Hold) and self._beyond:
                excess = [before.less(jet, self._n_held).through(self._beyond, self._xp)]
        if self._taper:
            links = links.through(self._taper, self._xp)
        return jet, [links, *excess] if self._has_links else []

    def of_features(self, X: Array, columns: tuple[int, ...]) -> Array:
        """The derivative of H in one or two columns, for groups without stages of their own."""
        xp, (jet, links), parts = self._xp, self._forward(X, len(columns)), []
        masks = [self._backend.upload(self._sources == j, "float64") for j in columns]
        Z, moves = jet.value, [jet.first * mask for mask in masks]
        for nodes, _ in self._groups:
            x, (slope, *curvature) = nodes.arguments(Z, xp), nodes.arrays.activation.derivatives
            a, *b = (nodes.along(Z, move, xp) for move in moves)
            if not b:
                parts.append(slope(xp, x) * a)
                continue
            ab = nodes.along(Z, jet.second * masks[0] * masks[1], xp)
            ab = ab + nodes.bend(moves[0], moves[1], xp)
            parts.append(curvature[0](xp, x) * a * b[0] + slope(xp, x) * ab)
        further = []
        for block in links:
            own = [mask[: block.value.shape[1]] for mask in masks]
            derivative = block.first if len(own) == 1 else block.second * own[1]
            further.append(derivative * own[0] + xp.zeros_like(block.value))
        if self._n_effects:
            further.insert(1, self._backend.zeros((X.shape[0], self._n_effects)))
        return xp.concat(parts + further, axis=1)

    def gradients(self, X: Array, weights: Iterable[Array]) -> Iterator[Array]:
        """The gradient of each row's ``Σ H * w``, for each w of the shape (1 or N, n_columns)."""
        backend, xp, (jet, links), slopes = self._backend, self._xp, self._forward(X, 1), []
        for nodes, stages in self._groups:
            inputs = [jet.value]
            for stage in stages:
                inputs.append(stage.apply(inputs[-1], xp))
            Z = backend.cast(inputs.pop(), self._dtype)
            derivative = nodes.arrays.activation.derivatives[0]
            slopes.append((inputs, Z, derivative(xp, nodes.arguments(Z, xp))))
        for w in weights:
            total, start = xp.zeros_like(jet.value), 0
            for (nodes, stages), (inputs, Z, S) in zip(self._groups, slopes, strict=True):
                on_nodes = backend.cast(w[:, start : start + nodes.size], self._dtype)
                start += nodes.size
                G = backend.cast(nodes.pull(Z, S * on_nodes, xp), "float64")
                for stage, before in zip(stages[::-1], inputs[::-1], strict=True):
                    G = stage.pull(before, G, xp)
                total += G
            total *= jet.first
            for block in links:
                width = block.value.shape[1]
                total[:, :width] += w[:, start : start + width] * block.first
                start += width + self._n_effects  # these follow the first block
            coder = self._stages[0]
            yield coder.by_column(total, xp) if isinstance(coder, Coder) else total


def derivatives_of(layer: Layer, backend: Backend) -> Derivatives:
    """The cached derivatives of ``layer.filling()``."""
    return layer.cache.get((backend, Derivatives), lambda: Derivatives(layer.filling(), backend))
