"""A layer's stages and nodes as ONNX operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend import NodeArrays
from gpuelm.files.onnx.coding import code, effects
from gpuelm.files.onnx.graph import Graph
from gpuelm.files.onnx.series import series_features
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.metric import Projection, Ramps, Stretch
from gpuelm.hidden.scaling import HARD_LIMIT, SOFT_LIMIT, Clip, Hold, Scaler, Taper

_OPERATORS = {"sigmoid": "Sigmoid", "rbf": "Exp", "tanh": "Tanh", "relu": "Relu", "sine": "Sin"}


# onnxruntime's optimiser reads a constant of one entry as float32, even in a float64 graph. It
# folds such a factor into a MatMul, and drops a step that then seems to add 0 or to divide by 1. So
# products use Gemm, intercepts use Sum, and (x - center) / scale is (center - x) / -scale.


def _scale(graph: Graph, X: str, stage: Scaler) -> str:
    return graph("Div", graph("Sub", stage.center, X), -stage.scale)


def _hold(graph: Graph, X: str, stage: Hold) -> str:
    return graph("Min", graph("Max", X, stage.low), stage.high)


def _clip(graph: Graph, X: str, stage: Clip) -> str:
    Z = graph("Clip", X, -HARD_LIMIT, HARD_LIMIT)
    if not stage.soft:
        return Z
    # z / sqrt(1 + (z / SOFT_LIMIT)²)
    radicand = graph("Add", graph("Mul", graph("Mul", Z, Z), 1 / SOFT_LIMIT**2), 1.0)
    return graph("Div", Z, graph("Sqrt", radicand))


def _taper(graph: Graph, X: str, stage: Taper) -> str:
    Z = graph("Clip", X, -stage.cap, stage.cap)
    ratio = graph("Div", stage.limit, graph("Max", graph("Abs", Z), stage.limit))
    squared = graph("Mul", ratio, ratio)  # the result is weight * z * min(1, limit / |z|)⁴
    return graph("Mul", graph("Mul", Z, stage.weight), graph("Mul", squared, squared))


def _ramps(graph: Graph, X: str, stage: Ramps) -> str:
    if not len(stage.inputs):
        return X
    x = graph("Gather", X, stage.inputs, axis=1)
    ramps = graph("Div", graph("Sub", stage.starts, x), -stage.lengths)
    return graph.join([X, graph("Clip", ramps, 0.0, 1.0)])


def _stretch(graph: Graph, X: str, stage: Stretch) -> str:
    slack = graph("Sub", 1.0, graph("Mul", graph("Mul", X, X), stage.bends))
    return graph("Div", X, graph("Sqrt", slack))


def _project(graph: Graph, X: str, stage: Projection) -> str:
    parts = [graph("Mul", graph("Gather", X, stage.inputs, axis=1), stage.weights)]
    parts += [graph("Gemm", X, stage.matrix)] if stage.matrix.size else []
    return graph("Sum", graph.join(parts), -stage.center)


_STAGES: dict[type, Callable[[Graph, str, Any], str]] = {
    Coder: code,
    Scaler: _scale,
    Hold: _hold,
    Clip: _clip,
    Ramps: _ramps,
    Stretch: _stretch,
    Projection: _project,
}


def scaled(graph: Graph, layer: Layer) -> str:
    """The inputs as the scaler leaves them, unclipped."""
    X = code(graph, graph.X, layer.coder) if layer.coder else graph.X
    return _scale(graph, X, layer.scaler)


def features(graph: Graph, layer: Layer) -> tuple[list[str], str | None]:
    """Each group's outputs in the layer's dtype, and the further columns of H in float64."""
    if layer.n_channels:
        return series_features(graph, layer), None
    Z = links = graph.X
    excess = []
    for stage in layer.stages:
        before, Z = Z, _STAGES[type(stage)](graph, Z, stage)
        links = Z if stage.feeds_links else links
        if isinstance(stage, Hold) and layer.beyond:
            taken = graph("Gather", graph("Sub", before, Z), np.arange(layer.n_held), axis=1)
            excess = [_taper(graph, taken, layer.beyond)]
    further = [_taper(graph, links, layer.taper) if layer.taper else links] * layer.direct_links
    further += [effects(graph, layer.effects)] if layer.effects else []
    further += excess
    groups = []
    for group in layer.array_groups:
        inputs = Z
        for stage in group.stages:
            inputs = _STAGES[type(stage)](graph, inputs, stage)
        inputs = graph.cast(inputs, "float64", layer.dtype)
        groups.append(_nodes(graph, inputs, group.arrays, layer.dtype))
    return groups, graph.join(further) if further else None


def _nodes(graph: Graph, Z: str, nodes: NodeArrays, dtype: str) -> str:
    matrix = nodes.affine(dtype)
    is_radial = nodes.activation.is_radial  # then x = -distance², which is affine in [z, |z|²]
    inputs = graph.join([Z, graph("ReduceSumSquare", Z, axes=[1])]) if is_radial else Z
    x = graph("Gemm", inputs, matrix[:-1], matrix[-1])
    x = graph("Min", x, np.zeros((), dtype)) if is_radial else x
    if nodes.activation.name == "cauchy":
        return graph("Reciprocal", graph("Sub", np.ones((), dtype), x))
    if nodes.activation.name == "laplacian":
        return graph("Exp", graph("Neg", graph("Sqrt", graph("Neg", x))))
    return graph(_OPERATORS[nodes.activation.name], x)


def flag_bad_rows(graph: Graph, values: str) -> str:
    """Make the rows of non-finite inputs NaN, as clipping would hide them: x - x is 0 or NaN."""
    zero_or_nan = graph("Sub", graph.must_be_finite, graph.must_be_finite)
    return graph("Add", values, graph("ReduceSumSquare", zero_or_nan, axes=[1]))
