"""Each column's part in a row's answer: integrated gradients from a few background points.

The path from a point to a row is straight in the nodes' inputs. Along it, an additive node g(x) has
an argument x that changes evenly, so the mean of g' is exactly ``(g(x) - g(x₀)) / (x - x₀)``. A
radial node's argument is a parabola, and its gradient is integrated by Gauss's rule.
"""

from typing import NamedTuple

import numpy as np

from gpuelm.backend import CPU, Array, Backend
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.metric import Projection, Ramps
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.stages import placed_into, summed_into
from gpuelm.prediction.state import Background, Model
from gpuelm.prediction.uncertainty import Calibration

# Where two arguments are closer than this, the derivative takes their quotient's place.
_CLOSE = 1e-7
_GAUSS_POINTS = 5


class _Place(NamedTuple):
    """A group's inputs before and after any projection, and its nodes' arguments and outputs."""

    inputs: Array
    projected: Array
    x: Array
    outputs: Array


class _Group:
    """A group of nodes on a device, and its values at the background points."""

    def __init__(self, nodes: Nodes, coef: np.ndarray, points: np.ndarray, on: Backend) -> None:
        self._xp, self._nodes, self._coef = on.xp, nodes.map(on.upload), on.upload(coef)
        stages = [stage.to(on.upload) for stage in nodes.stages]
        self._projection = stages.pop() if stages and isinstance(stages[-1], Projection) else None
        self._stages = stages  # each of their outputs has one input
        self._points = self._forward(on.upload(points))
        self.readouts = self._points.outputs @ self._coef.T

    def _forward(self, Z: Array) -> _Place:
        for stage in self._stages:
            Z = stage.apply(Z, self._xp)
        projected = self._projection.apply(Z, self._xp) if self._projection else Z
        x = self._nodes.arguments(projected, self._xp)
        return _Place(Z, projected, x, self._nodes.arrays.activation.portable(self._xp, x))

    def _slopes(self, x: Array) -> Array:
        return self._nodes.arrays.activation.derivatives[0](self._xp, x)

    def _additive(self, rows: _Place, point: _Place, at_rows: Array) -> list[tuple[Array, Array]]:
        """Pairs of inputs and g', whose gradients add up to the mean one along the path."""
        xp, change = self._xp, rows.x - point.x
        is_close = xp.abs(change) < _CLOSE
        quotients = (rows.outputs - point.outputs) / xp.where(is_close, 1.0, change)
        return [(rows.projected, xp.where(is_close, at_rows, quotients))]

    def _radial(self, rows: _Place, point: _Place) -> list[tuple[Array, Array]]:
        """Likewise. The gradient of x is linear along the path, so its two ends serve."""
        xp, step, change = self._xp, rows.projected - point.projected, rows.x - point.x
        bend, at_point, at_rows = self._nodes.bend(step, step, xp), 0.0, 0.0
        places, weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
        for t, weight in zip(((places + 1) / 2).tolist(), (weights / 2).tolist(), strict=True):
            slopes = self._slopes(point.x + t * change - t * (1 - t) / 2 * bend)
            at_point, at_rows = at_point + (1 - t) * weight * slopes, at_rows + t * weight * slopes
        return [(point.projected, at_point), (rows.projected, at_rows)]

    def parts(self, Z: Array, weights: Array) -> Array:
        """(n, K, n_inputs), summed over the points with these `weights`, (B, n, K)."""
        xp, rows, total = self._xp, self._forward(Z), 0.0
        is_radial, slopes = self._nodes.arrays.activation.is_radial, self._slopes(rows.x)
        for number, weight in enumerate(xp.unstack(weights)):
            point = _Place(*(array[number, :] for array in self._points))
            ends = self._radial(rows, point) if is_radial else self._additive(rows, point, slopes)
            gradients = []
            for coef in xp.unstack(self._coef):
                G = sum(self._nodes.pull(inputs, S * coef, xp) for inputs, S in ends)
                gradients.append(
                    self._projection.pull(rows.inputs, G, xp) if self._projection else G
                )
            changes = (rows.inputs - point.inputs)[:, None, :]
            total = total + xp.stack(gradients, axis=1) * changes * weight[..., None]
        return self._by_input(total, Z.shape[1])

    def _by_input(self, parts: Array, n_inputs: int) -> Array:
        """With each ramp's part added to its input's."""
        ramps = self._stages[0] if parts.shape[2] > n_inputs else None
        if not isinstance(ramps, Ramps):
            return parts
        of_ramps = summed_into(parts[..., n_inputs:], ramps.inputs, n_inputs, self._xp)
        return parts[..., :n_inputs] + of_ramps


def _groups(model: Model, background: Background, backend: Backend) -> list[_Group]:
    def load() -> list[_Group]:
        groups = model.layer.array_groups
        coefs = np.hsplit(model.coef, np.cumsum([nodes.size for nodes in groups]))
        pairs = zip(groups, coefs[:-1], strict=True)
        return [_Group(nodes, coef, background.points, backend) for nodes, coef in pairs]

    return background.cache.get(backend, load)


def _further_weights(model: Model) -> list[np.ndarray]:
    """Those of the links, of the effects, and of the excess beyond the range."""
    layer = model.layer
    widths = layer.n_nodes, layer.direct_links * layer.n_inputs, layer.n_effects
    return np.hsplit(model.coef, np.cumsum(widths))[1:]


def _at_points(model: Model, background: Background) -> np.ndarray:
    """The readouts, (B, K), with the links and the effects at their means."""
    on_links, on_effects, _ = _further_weights(model)
    rest = on_links @ background.links + on_effects @ background.effects.sum(axis=0)
    return sum(group.readouts for group in _groups(model, background, CPU)) + rest + model.intercept


def baseline(model: Model, background: Background, calibration: Calibration | None) -> np.ndarray:
    """The mean of the points' readouts, or of their logits: (K,)."""
    readouts = _at_points(model, background)
    return (calibration.logits(readouts, CPU) if calibration else readouts).mean(axis=0)


def _by_column(parts: Array, layer: Layer, backend: Backend) -> Array:
    """The parts of the inputs that encode one column, added up."""
    if layer.coder is None:
        return parts
    xp, sources = backend.xp, backend.upload(layer.coder.sources)
    n, width = len(layer.coder.quantities), len(layer.coder.complete)
    flat = xp.reshape(parts, (-1, parts.shape[2]))
    total = placed_into(flat[:, :n], sources[:n], width, xp)
    if n < parts.shape[2]:
        total = total + summed_into(flat[:, n:], sources[n:], width, xp)
    return xp.reshape(total, (*parts.shape[:2], width))


def _secants(calibration: Calibration, backend: Backend, readouts: Array, points: Array) -> Array:
    """The mean slope of the map to logits between each point and each row: (B, n, K)."""
    rise = calibration.logits(readouts, backend) - calibration.logits(points, backend)[:, None, :]
    slopes = np.concatenate([each.slopes for each in (calibration, *calibration.own.values())])
    secants = abs(rise) / backend.nonzero_or_one(abs(readouts - points[:, None, :]))
    return backend.xp.clip(secants, float(slopes.min()), float(slopes.max()))


def _adding_up(parts: Array, totals: Array, backend: Backend) -> Array:
    """Share out by size what rounding, quadrature, crossing or a rare class's map leave over."""
    xp, sizes = backend.xp, backend.xp.abs(parts)
    rest = (totals - xp.sum(parts, axis=2)) / backend.nonzero_or_one(xp.sum(sizes, axis=2))
    return parts + sizes * rest[..., None]


def explain(
    model: Model,
    background: Background,
    calibration: Calibration | None,
    backend: Backend,
    X: Array,
) -> Array:
    """(n, K, n_features). With the ``baseline`` they add up to the readouts, or to the logits."""
    xp, layer, upload = backend.xp, model.layer, backend.upload
    Z, further = layer.on(backend).inputs(X)
    answers = readouts = model.readouts(backend, X)
    n_points = len(background.points)
    weights = backend.zeros((n_points, *readouts.shape)) + 1 / n_points
    if calibration:
        answers = calibration.logits(readouts, backend)
        weights *= _secants(calibration, backend, readouts, upload(_at_points(model, background)))

    parts: Array = sum(group.parts(Z, weights) for group in _groups(model, background, backend))
    on_links, on_effects, on_excess = map(upload, _further_weights(model))
    weight = xp.sum(weights, axis=0)[..., None]
    if further is not None and layer.direct_links:
        links = further[:, : layer.n_inputs] - upload(background.links)
        parts += weight * on_links * links[:, None, :]
    if further is not None and layer.n_held:
        parts[..., : layer.n_held] += weight * on_excess * further[:, None, -layer.n_held :]
    parts = _by_column(parts, layer, backend)
    for table, mean in zip(layer.effects, background.effects, strict=True):
        effects = table.to(upload).apply(X, xp) - upload(mean)
        parts[..., table.column] += weight[..., 0] * (effects @ on_effects.T)

    if model.levels:
        order = model.uncrossing(backend, readouts)
        answers = xp.take_along_axis(readouts, order, axis=1)
        parts = xp.take_along_axis(parts, order[..., None], axis=1)
    return _adding_up(parts, answers - upload(baseline(model, background, calibration)), backend)
