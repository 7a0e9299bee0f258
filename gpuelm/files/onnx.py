"""A fitted estimator as an ONNX graph."""

import json
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np

from gpuelm._version import VERSION
from gpuelm.backend import CPU, NodeArrays
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import HARD_LIMIT, SOFT_LIMIT, Clip, Scaler, Taper
from gpuelm.training.calibration import Calibration
from gpuelm.training.state import Fitted, FittedLayer, Model

_OPSET, _IR_VERSION = 17, 8
_MOST_BYTES = 2**31 - 2**20  # of a protocol buffer, less room for the operators
_OPERATORS = {"sigmoid": "Sigmoid", "rbf": "Exp", "tanh": "Tanh", "relu": "Relu", "sine": "Sin"}


class _Graph:
    """Operators on values, which are named by text. An array or a number is a constant."""

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []
        self._bytes = 0

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        result = f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant_{len(self.constants)}"
        self._bytes += array.nbytes
        if self._bytes > _MOST_BYTES:
            raise ValueError("This model's weights pass ONNX's limit of 2 GB. Use model.save.")
        self.constants.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def type(self, dtype: Any) -> int:
        return self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def cast(self, value: str, source: str, target: str) -> str:
        return value if source == target else self("Cast", value, to=self.type(target))

    def join(self, values: list[str]) -> str:
        return values[0] if len(values) == 1 else self("Concat", *values, axis=1)

    def tensor(self, name: str, dtype: Any, *row: int) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, self.type(dtype), ["N", *row])

    def output(self, name: str, value: str, dtype: Any, *row: int) -> None:
        """Publish a value of the shape (N, *row). With no `row`, it comes as (N,) or (N, 1)."""
        value = value if row else self("Reshape", value, np.array([-1], np.int64))
        self.nodes.append(self.onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(self.tensor(name, dtype, *row))


def export(name: str, state: Fitted | FittedLayer) -> Any:
    """The ``onnx.ModelProto`` that ``gpuelm.to_onnx`` describes."""
    try:
        onnx = import_module("onnx")
    except ImportError as error:
        raise ImportError(
            "to_onnx needs the onnx package. Install it with: pip install onnx"
        ) from error

    graph, schema = _Graph(onnx), state.schema
    metadata = {} if schema.names is None else {"feature_names": schema.names.tolist()}
    if isinstance(state, FittedLayer):
        (groups, links), dtype = _features(graph, state.layer), state.layer.dtype
        groups += [] if links is None else [graph.cast(links, "float64", dtype)]
        H = _flag_bad_rows(graph, graph.cast(graph.join(groups), dtype, "float64"))
        graph.output("hidden", H, "float64", state.layer.n_columns)
    elif schema.coding.kind == "regression":
        graph.output("prediction", _outputs(graph, state.model), "float64", *schema.coding.shape)
    else:
        _classify(graph, state)
        metadata["classes"] = _labels(schema.coding.labels).tolist()

    inputs = [graph.tensor("X", "float64", schema.n_features)]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, name, inputs, graph.outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="gpuelm",
        producer_version=VERSION,
    )
    onnx.helper.set_model_props(proto, {key: json.dumps(item) for key, item in metadata.items()})
    return proto


# onnxruntime's optimiser reads a constant of one entry as float32, even in a float64 graph. It
# folds such a factor into a MatMul, and drops a step that then seems to add 0 or to divide by 1. So
# every product is a Gemm, the intercept comes by Sum, and the scaling is negated above and below.


def _scale(graph: _Graph, X: str, stage: Scaler) -> str:
    return graph("Div", graph("Sub", stage.center, X), -stage.scale)


def _clip(graph: _Graph, X: str, stage: Clip) -> str:
    Z = graph("Clip", X, -HARD_LIMIT, HARD_LIMIT)
    if not stage.soft:
        return Z
    bend = graph("Add", graph("Mul", graph("Mul", Z, Z), 1 / SOFT_LIMIT**2), 1.0)
    return graph("Div", Z, graph("Sqrt", bend))


def _taper(graph: _Graph, X: str, stage: Taper) -> str:
    Z = graph("Clip", X, -HARD_LIMIT, HARD_LIMIT)
    share = graph("Div", stage.limit, graph("Max", graph("Abs", Z), stage.limit))
    share = graph("Mul", share, share)
    return graph("Mul", graph("Mul", Z, stage.weight), graph("Mul", share, share))


_STAGES: dict[type, Callable[[_Graph, str, Any], str]] = {Scaler: _scale, Clip: _clip}


def _features(graph: _Graph, layer: Layer) -> tuple[list[str], str | None]:
    """Each group's outputs in the layer's dtype, and the direct links in float64."""
    Z = links = "X"
    for stage in layer.stages:
        Z = _STAGES[type(stage)](graph, Z, stage)
        links = Z if stage.feeds_links else links
    links = _taper(graph, links, layer.taper) if layer.taper else links
    Z = graph.cast(Z, "float64", layer.dtype)
    groups = [_nodes(graph, Z, group.arrays, layer.dtype) for group in layer.groups]
    return groups, links if layer.direct_links else None


def _nodes(graph: _Graph, Z: str, nodes: NodeArrays, dtype: str) -> str:
    matrix, is_radial = nodes.affine(dtype), nodes.activation.is_radial
    inputs = graph.join([Z, graph("ReduceSumSquare", Z, axes=[1])]) if is_radial else Z
    x = graph("Gemm", inputs, matrix[:-1], matrix[-1])
    x = graph("Min", x, np.zeros((), dtype)) if is_radial else x
    return graph(_OPERATORS[nodes.activation.name], x)


def _flag_bad_rows(graph: _Graph, values: str) -> str:
    """Add 0 to rows of finite inputs and NaN to the others, which clipping would hide."""
    return graph("Add", values, graph("ReduceSumSquare", graph("Sub", "X", "X"), axes=[1]))


def _outputs(graph: _Graph, model: Model) -> str:
    """``H @ coef.T + intercept`` in float64, (N, K)."""
    (groups, links), readout = _features(graph, model.layer), model.output_weights(CPU)
    total: Any = readout.intercept
    for H, coef in zip(groups, readout.groups, strict=True):
        part = graph.cast(graph("Gemm", H, coef, transB=1), model.layer.dtype, "float64")
        total = graph("Sum", part if readout.unit == 1 else graph("Mul", part, readout.unit), total)
    if links is not None:
        total = graph("Add", total, graph("Gemm", links, readout.links))
    return _flag_bad_rows(graph, total)


def _logits(graph: _Graph, outputs: str, calibration: Calibration) -> str:
    edge, pieces = np.finfo(np.float64).max, []
    lows, highs = [-edge, *calibration.knots], [*calibration.knots, edge]
    for slope, low, high in zip(calibration.slopes, lows, highs, strict=True):
        piece = graph("Sub", graph("Clip", outputs, low, high), min(max(0.0, low), high))
        pieces.append(graph("Mul", piece, slope))
    return reduce(partial(graph, "Add"), pieces)


def _classify(graph: _Graph, state: Fitted) -> None:
    coding, labels = state.schema.coding, _labels(state.schema.coding.labels)
    assert isinstance(state.uncertainty, Calibration)
    outputs = _outputs(graph, state.model)
    logits, row = _logits(graph, outputs, state.uncertainty), [len(labels)]
    if coding.kind == "multilabel":
        graph.output("label", _is_positive(graph, outputs), "int64", *row)
        graph.output("probabilities", _expit(graph, logits), "float64", *row)
    else:
        binary = len(labels) == 2
        choice = _is_positive(graph, outputs) if binary else graph("ArgMax", outputs, axis=1)
        graph.output("label", graph("Gather", labels, choice), labels.dtype)
        if binary:
            both = graph("Gemm", logits, np.array([[-1.0, 1.0]]))
            graph.output("probabilities", _expit(graph, both), "float64", *row)
            row = []
        else:
            graph.output("probabilities", graph("Softmax", logits, axis=1), "float64", *row)
    graph.output("logits", logits, "float64", *row)


def _is_positive(graph: _Graph, values: str) -> str:
    return graph.cast(graph("Greater", values, 0.0), "bool", "int64")


def _expit(graph: _Graph, logits: str) -> str:
    """``1 / (1 + exp(-logits))``. onnxruntime's Sigmoid loses the digits of small probabilities."""
    return graph("Reciprocal", graph("Add", graph("Exp", graph("Neg", logits)), 1.0))


def _labels(labels: np.ndarray) -> np.ndarray:
    """The labels in a type that ONNX has: their own if they are numbers, and otherwise text."""
    if labels.dtype == object:
        if all(isinstance(label, bool | np.bool_) for label in labels):
            return labels.astype(bool)
        if all(isinstance(label, Integral) and -(2**63) <= int(label) < 2**63 for label in labels):
            return labels.astype(np.int64)
        if all(isinstance(label, float) for label in labels):
            return labels.astype(np.float64)
    elif labels.dtype.kind in "biuf" and labels.dtype.itemsize <= 8:
        return labels.astype(labels.dtype.newbyteorder("="))
    text = [x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x) for x in labels]
    return np.array(text, object)
