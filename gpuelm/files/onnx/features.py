"""A layer's stages and nodes as ONNX operators."""

from collections.abc import Callable
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np

from gpuelm.backend import NodeArrays
from gpuelm.files.onnx.graph import Graph
from gpuelm.hidden.coder import GAP, Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.metric import Projection, Ramps
from gpuelm.hidden.scaling import HARD_LIMIT, SOFT_LIMIT, Clip, Scaler, Taper

_OPERATORS = {"sigmoid": "Sigmoid", "rbf": "Exp", "tanh": "Tanh", "relu": "Relu", "sine": "Sin"}


# onnxruntime's optimiser reads a constant of one entry as float32, even in a float64 graph. It
# folds such a factor into a MatMul, and drops a step that then seems to add 0 or to divide by 1. So
# every product is a Gemm, the intercept comes by Sum, and the scaling is negated above and below.


def _scale(graph: Graph, X: str, stage: Scaler) -> str:
    return graph("Div", graph("Sub", stage.center, X), -stage.scale)


def _clip(graph: Graph, X: str, stage: Clip) -> str:
    Z = graph("Clip", X, -HARD_LIMIT, HARD_LIMIT)
    if not stage.soft:
        return Z
    bend = graph("Add", graph("Mul", graph("Mul", Z, Z), 1 / SOFT_LIMIT**2), 1.0)
    return graph("Div", Z, graph("Sqrt", bend))


def _taper(graph: Graph, X: str, stage: Taper) -> str:
    Z = graph("Clip", X, -HARD_LIMIT, HARD_LIMIT)
    share = graph("Div", stage.limit, graph("Max", graph("Abs", Z), stage.limit))
    share = graph("Mul", share, share)
    return graph("Mul", graph("Mul", Z, stage.weight), graph("Mul", share, share))


def _code(graph: Graph, X: str, coder: Coder) -> str:
    def columns(positions: np.ndarray) -> str:
        return graph("Gather", X, positions, axis=1)

    def filled(x: str, fills: Any) -> str:
        return graph("Where", graph("IsNaN", x), fills, x)

    parts = [filled(columns(coder.quantities), coder.fills)] if len(coder.fills) else []
    if len(coder.flags):
        parts.append(graph.cast(graph("IsNaN", columns(coder.flags)), "bool", "float64"))
    if len(coder.waves):
        angles = graph(
            "Sum", graph("Mul", columns(coder.waves), 2 * np.pi / coder.periods), coder.phases
        )
        parts.append(filled(graph("Sin", angles), 0.0))
    if len(coder.indicators):
        x = filled(columns(coder.indicators), GAP)
        if coder.slack is None:
            x = graph("Equal", x, coder.levels)
        else:
            x = graph("LessOrEqual", graph("Abs", graph("Sub", x, coder.levels)), coder.slack)
        x, members = (
            graph.cast(x, "bool", "float64"),
            1.0 * (coder.indicators[:, None] == coder.categories),
        )
        rest = graph("Gemm", x, -members, np.ones(len(coder.categories)))
        parts += [graph("Gemm", rest, members.T * coder.shares, x), rest]
    elif len(coder.categories):
        parts.append(
            graph.cast(
                graph("Not", graph("IsNaN", filled(columns(coder.categories), 0.0))),
                "bool",
                "float64",
            )
        )
    return graph.join(parts)


def _ramps(graph: Graph, X: str, stage: Ramps) -> str:
    if not len(stage.inputs):
        return X
    ramps = graph(
        "Div", graph("Sub", stage.starts, graph("Gather", X, stage.inputs, axis=1)), -stage.lengths
    )
    return graph.join([X, graph("Clip", ramps, 0.0, 1.0)])


def _project(graph: Graph, X: str, stage: Projection) -> str:
    parts = [graph("Mul", graph("Gather", X, stage.inputs, axis=1), stage.weights)]
    parts += [graph("Gemm", X, stage.matrix)] if stage.matrix.size else []
    return graph("Sum", graph.join(parts), -stage.center)


_STAGES: dict[type, Callable[[Graph, str, Any], str]] = {
    Coder: _code,
    Scaler: _scale,
    Clip: _clip,
    Ramps: _ramps,
    Projection: _project,
}


def scaled(graph: Graph, layer: Layer) -> str:
    """The inputs as the scaler leaves them, unclipped."""
    return _scale(
        graph, _code(graph, graph.X, layer.coder) if layer.coder else graph.X, layer.scaler
    )


def features(graph: Graph, layer: Layer) -> tuple[list[str], str | None]:
    """Each group's outputs in the layer's dtype, and the direct links in float64."""
    Z = links = graph.X
    for stage in layer.stages:
        Z = _STAGES[type(stage)](graph, Z, stage)
        links = Z if stage.feeds_links else links
    links = _taper(graph, links, layer.taper) if layer.taper else links
    groups = []
    for group, stages in zip(layer.groups, layer.branches or repeat(()), strict=False):
        own = reduce(lambda X, stage: _STAGES[type(stage)](graph, X, stage), stages, Z)
        groups.append(
            _nodes(graph, graph.cast(own, "float64", layer.dtype), group.arrays, layer.dtype)
        )
    return groups, links if layer.direct_links else None


def _nodes(graph: Graph, Z: str, nodes: NodeArrays, dtype: str) -> str:
    matrix, is_radial = nodes.affine(dtype), nodes.activation.is_radial
    inputs = graph.join([Z, graph("ReduceSumSquare", Z, axes=[1])]) if is_radial else Z
    x = graph("Gemm", inputs, matrix[:-1], matrix[-1])
    x = graph("Min", x, np.zeros((), dtype)) if is_radial else x
    if nodes.activation.name == "cauchy":
        return graph("Reciprocal", graph("Sub", np.ones((), dtype), x))
    if nodes.activation.name == "laplacian":
        return graph("Exp", graph("Neg", graph("Sqrt", graph("Neg", x))))
    return graph(_OPERATORS[nodes.activation.name], x)


def flag_bad_rows(graph: Graph, values: str) -> str:
    """Add 0 to rows of finite inputs and NaN to the others, which clipping would hide."""
    return graph(
        "Add",
        values,
        graph("ReduceSumSquare", graph("Sub", graph.checked, graph.checked), axes=[1]),
    )
