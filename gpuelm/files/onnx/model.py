"""A fitted estimator as an ONNX graph."""

import json
from functools import partial, reduce
from numbers import Integral
from typing import Any

import numpy as np

from gpuelm._checks import import_optional
from gpuelm._version import VERSION
from gpuelm.backend import CPU
from gpuelm.files.onnx.features import features, flag_bad_rows, scaled
from gpuelm.files.onnx.graph import Graph
from gpuelm.files.onnx.inputs import add_inputs
from gpuelm.files.onnx.series import add_series_input
from gpuelm.hidden.scaling import HARD_LIMIT
from gpuelm.linalg.convex.losses import LARGEST_EXPONENT
from gpuelm.prediction.state import Fitted, FittedLayer, Model
from gpuelm.prediction.uncertainty import Calibration

_OPSET, _ML_OPSET, _IR_VERSION = 17, 3, 8


def export(name: str, state: Fitted | FittedLayer) -> Any:
    """The ``onnx.ModelProto`` that ``gpuelm.to_onnx`` describes."""
    onnx = import_optional("onnx", "to_onnx needs the onnx package")
    graph, schema = Graph(onnx), state.schema
    if schema.n_channels:
        add_series_input(graph, state.model.layer)
    else:
        add_inputs(graph, schema, state.model.layer.coder)
    metadata = {} if schema.names is None else {"feature_names": schema.names.tolist()}
    if not schema.coding.n_outputs or isinstance(state, FittedLayer):
        _transform(graph, state)
    elif schema.coding.kind == "regression":
        graph.output("prediction", _outputs(graph, state.model), "float64", *schema.coding.shape)
    else:
        _classify(graph, state)
        metadata["classes"] = _labels(schema.coding.labels).tolist()

    domains = {"": _OPSET} | {node.domain: _ML_OPSET for node in graph.nodes if node.domain}
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, name, graph.inputs, graph.outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in domains.items()],
        ir_version=_IR_VERSION,
        producer_name="gpuelm",
        producer_version=VERSION,
    )
    onnx.helper.set_model_props(proto, {key: json.dumps(item) for key, item in metadata.items()})
    return proto


def _transform(graph: Graph, state: Fitted | FittedLayer) -> None:
    layer = state.model.layer
    groups, links = features(graph, layer)
    groups += [] if links is None else [graph.cast(links, "float64", layer.dtype)]
    H = flag_bad_rows(graph, graph.cast(graph.join(groups), layer.dtype, "float64"))
    graph.output("hidden", H, "float64", layer.n_columns)
    if isinstance(state, Fitted):
        decoded = graph("Gemm", H, state.model.coef.T, state.model.intercept)
        errors = graph("Clip", graph("Sub", decoded, scaled(graph, layer)), -HARD_LIMIT, HARD_LIMIT)
        mean = graph("ReduceMean", graph("Mul", errors, errors), axes=[1])
        graph.output("score", graph("Neg", mean), "float64")


def _outputs(graph: Graph, model: Model) -> str:
    """``H @ coef.T + intercept`` in float64, (N, K)."""
    groups, links = features(graph, model.layer)
    readout = model.output_weights(CPU)
    total: Any = readout.intercept
    for H, coef in zip(groups, readout.groups, strict=True):
        part = graph.cast(graph("Gemm", H, coef, transB=1), model.layer.dtype, "float64")
        total = graph("Sum", part if readout.unit == 1 else graph("Mul", part, readout.unit), total)
    if links is not None:
        total = graph("Add", total, graph("Gemm", links, readout.further))
    if model.link == "log":
        total = graph("Exp", graph("Min", total, LARGEST_EXPONENT))
    if model.levels:
        ranks = np.argsort(np.argsort(model.levels))
        total = graph("Gather", graph.sorted(total, len(ranks)), ranks, axis=1)
    return flag_bad_rows(graph, total)


def _logits(graph: Graph, outputs: str, calibration: Calibration) -> str:
    """The calibration map: piecewise linear and through 0, as a sum of clipped ramps."""
    largest = np.finfo(np.float64).max
    lows, highs = [-largest, *calibration.knots], [*calibration.knots, largest]
    pieces = []
    for slope, low, high in zip(calibration.slopes, lows, highs, strict=True):
        piece = graph("Sub", graph("Clip", outputs, low, high), min(max(0.0, low), high))
        pieces.append(graph("Mul", piece, slope))
    return reduce(partial(graph, "Add"), pieces)


def _nested_logits(graph: Graph, outputs: str, calibration: Calibration, n_classes: int) -> str:
    """``Calibration.logits`` with classes that have their own maps."""

    def columns(values: str, *classes: int) -> str:
        return graph("Gather", values, np.array(classes, np.int64), axis=1)

    shared, own = _logits(graph, outputs, calibration), calibration.own
    common = columns(shared, *(k for k in range(n_classes) if k not in own))
    total = graph("ReduceLogSumExp", common, axes=[1])
    logits = graph.join(
        [
            graph("Add", total, _logits(graph, columns(outputs, k), own[k]))
            if k in own
            else columns(shared, k)
            for k in range(n_classes)
        ]
    )
    is_chosen = graph("Equal", graph("ArgMax", outputs, axis=1), np.arange(n_classes))
    shortfall = graph("Sub", graph("ReduceMax", logits, axes=[1]), logits)
    shortfall = graph("Mul", shortfall, 1 + 1e-9)  # the predicted class wins the tie
    return graph("Add", logits, graph("Mul", graph.cast(is_chosen, "bool", "float64"), shortfall))


def _classify(graph: Graph, state: Fitted) -> None:
    coding, labels = state.schema.coding, _labels(state.schema.coding.labels)
    assert isinstance(state.uncertainty, Calibration)
    outputs = _outputs(graph, state.model)
    if state.uncertainty.own:
        logits = _nested_logits(graph, outputs, state.uncertainty, len(labels))
    else:
        logits = _logits(graph, outputs, state.uncertainty)
    is_binary = coding.kind == "classes" and len(labels) == 2
    if coding.kind == "multilabel":
        graph.output("label", _is_positive(graph, outputs), "int64", len(labels))
        probabilities = _expit(graph, logits)
    elif is_binary:
        graph.output("label", graph("Gather", labels, _is_positive(graph, outputs)), labels.dtype)
        probabilities = _expit(graph, graph("Gemm", logits, np.array([[-1.0, 1.0]])))
    else:
        best = graph("ArgMax", outputs, axis=1)
        graph.output("label", graph("Gather", labels, best), labels.dtype)
        probabilities = graph("Softmax", logits, axis=1)
    graph.output("probabilities", probabilities, "float64", len(labels))
    graph.output("logits", logits, "float64", *(() if is_binary else (len(labels),)))


def _is_positive(graph: Graph, values: str) -> str:
    return graph.cast(graph("Greater", values, 0.0), "bool", "int64")


def _expit(graph: Graph, logits: str) -> str:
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
