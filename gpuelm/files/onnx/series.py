"""A layer on time series as ONNX operators, for series of one length with no gaps."""

from typing import cast

import numpy as np

from gpuelm.backend.filters import BANK, TAPS, THRESHOLDS, Filters
from gpuelm.files.onnx.graph import Graph
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import HARD_LIMIT
from gpuelm.hidden.series import FilterNodes, Summary


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def add_series_input(graph: Graph, layer: Layer) -> None:
    nodes, n_channels = cast(FilterNodes, layer.groups[0]), layer.n_channels
    if not nodes.is_fixed_length:
        raise ValueError(
            "to_onnx needs a model that was fitted on series of one length, with no gaps. Resample "
            "them so, or use model.save."
        )
    shape = (n_channels, nodes.length) if n_channels > 1 else (nodes.length,)
    graph.inputs = [graph.tensor("X", "float64", *shape)]
    graph.X = graph("Reshape", "X", _integers(-1, n_channels, nodes.length))
    graph.must_be_finite = graph("Flatten", "X")


def _pooled(graph: Graph, is_above: str, n_times: int) -> list[str]:
    """The three poolings, (N, m) each, of zeros and ones, (N, m, `n_times`)."""
    axis, n, one = _integers(2), np.float32(n_times), np.float32(1)
    clock = np.arange(1, n_times + 1, dtype=np.float32)
    # A run's length is the time since the last one below. That is a running maximum, by doubling.
    earlier = graph("Mul", graph("Sub", one, is_above), clock)
    for power in range((n_times - 1).bit_length()):
        delayed = graph("Pad", earlier, _integers(0, 0, 2**power, 0, 0, 0))
        earlier = graph(
            "Max", earlier, graph("Slice", delayed, _integers(0), _integers(n_times), axis)
        )
    runs = graph("Sub", clock, earlier)
    share = graph("Div", graph("ReduceSum", is_above, axis, keepdims=0), n)
    starts = graph.cast(graph("Equal", runs, one), "bool", "float32")
    return [
        graph("Sub", graph("Sqrt", share), graph("Sqrt", graph("Sub", one, share))),
        graph("Div", graph("ReduceSum", starts, axis, keepdims=0), n),
        graph("Sqrt", graph("Div", graph("ReduceMax", runs, axes=[2], keepdims=0), n)),
    ]


def _bank(graph: Graph, Z: str, filters: Filters, bank: int, length: int) -> list[str]:
    weights = np.bincount(filters.channels[bank], filters.mix[bank], filters.n_channels)
    signal = graph("Conv", Z, weights.astype(np.float32).reshape(1, -1, 1))
    if filters.differences[bank]:
        steps = [-1, 1] if length > 1 else [0]
        signal, length = graph("Conv", signal, np.array([[steps]], np.float32)), max(1, length - 1)
    dilation = int(filters.dilations[bank])
    margin = TAPS // 2 * dilation
    padding = margin if filters.are_padded[bank] or length <= 2 * margin else 0
    taps = np.tile(filters.taps[bank].T, (THRESHOLDS, 1))[:, None, :]
    outputs = graph("Conv", signal, taps, dilations=[dilation], pads=[padding, padding])
    is_above = graph("Greater", outputs, filters.thresholds[bank].reshape(THRESHOLDS * BANK, 1))
    return _pooled(graph, graph.cast(is_above, "bool", "float32"), length + 2 * (padding - margin))


def _summary(graph: Graph, Z: str, summary: Summary, length: int) -> str:
    latest = graph("Gather", Z, length - 1 - np.arange(summary.n_lags), axis=2)
    mean = graph("ReduceMean", Z, axes=[2])
    deviations = graph("Sub", Z, mean)
    spread = graph("Sqrt", graph("ReduceMean", graph("Mul", deviations, deviations), axes=[2]))
    values = graph("Transpose", graph("Concat", latest, mean, spread, axis=2), perm=[0, 2, 1])
    return graph("Mul", graph("Flatten", values), np.full(summary.size, summary.weight))


def series_features(graph: Graph, layer: Layer) -> list[str]:
    """Both groups' outputs, in the layer's dtype."""
    nodes, summary = cast(tuple[FilterNodes, Summary], layer.groups)
    filters, scaler = nodes.filters, layer.scaler
    Z = graph("Div", graph("Sub", scaler.center[:, None], graph.X), -scaler.scale[:, None])
    Z = graph("Clip", Z, -HARD_LIMIT, HARD_LIMIT)
    rounded = graph.cast(Z, "float64", "float32")
    banks = (_bank(graph, rounded, filters, i, nodes.length) for i in range(len(filters.taps)))
    H = graph.join([part for bank in banks for part in bank])
    H = graph("Slice", H, _integers(0), _integers(filters.size), _integers(1))
    H = graph.cast(graph("Mul", H, filters.scale), "float32", layer.dtype)
    return [H, graph.cast(_summary(graph, Z, summary, nodes.length), "float64", layer.dtype)]
