"""The layer of a model on time series in a document."""

from typing import Any, cast

import numpy as np

from gpuelm.backend.filters import BANK, MIXED, TAPS, THRESHOLDS, Filters, banks_for
from gpuelm.data.series import LONGEST_SERIES
from gpuelm.files.record import Record
from gpuelm.hidden.layer import Layer, series_layer
from gpuelm.hidden.series import ChannelScaler, FilterNodes, Summary

_ARRAYS = "taps thresholds channels mix dilations differences are_padded scale"


def write_series_layer(layer: Layer) -> dict[str, Any]:
    nodes, summary = cast(tuple[FilterNodes, Summary], layer.groups)
    filters = {name: getattr(nodes.filters, name) for name in _ARRAYS.split()}
    for name in "taps", "thresholds":  # a file's arrays have at most two axes
        filters[name] = filters[name].reshape(-1, BANK)
    return {
        "center": layer.scaler.center,
        "scale": layer.scaler.scale,
        "filters": filters,
        "length": nodes.length,
        "is_fixed_length": nodes.is_fixed_length,
        "n_lags": summary.n_lags,
        "summary_weight": summary.weight,
        "dtype": layer.dtype,
        "init": layer.init,
    }


def _read_filters(record: Record, n_channels: int) -> Filters:
    """The kernels trust these shapes and ranges."""

    def numbers(name: str, *shape: int | None) -> np.ndarray:
        values = record.array(name, *shape, kinds="f")
        if values.dtype != np.float32 or not values.size:
            record.refuse(name, "must hold float32 numbers")
        return values

    def integers(name: str, *shape: int, low: int = 0, high: int = 1) -> np.ndarray:
        values = record.array(name, n_banks, *shape, kinds="i", at_least=low)
        if values.max() > high:
            record.refuse(name, f"must be at most {high}")
        return values.astype(np.int64)

    scale = numbers("scale", None)
    n_banks = banks_for(len(scale))
    return Filters(
        n_channels=n_channels,
        taps=numbers("taps", n_banks * TAPS, BANK).reshape(n_banks, TAPS, BANK),
        thresholds=numbers("thresholds", n_banks * THRESHOLDS, BANK).reshape(n_banks, -1, BANK),
        channels=integers("channels", MIXED, high=n_channels - 1),
        mix=numbers("mix", n_banks, MIXED),
        dilations=integers("dilations", low=1, high=LONGEST_SERIES),
        differences=integers("differences"),
        are_padded=integers("are_padded"),
        scale=scale,
    )


def read_series_layer(root: Record, n_channels: int) -> Layer:
    fields = "center scale filters length is_fixed_length n_lags summary_weight dtype init"
    layer = root.child("layer", fields)
    center, scale = layer.array("center", n_channels), layer.array("scale", n_channels, above=0)
    length, n_lags = layer.integer("length", 1), layer.integer("n_lags", 1)
    if not n_lags <= length <= LONGEST_SERIES:
        layer.refuse("length", f"must be from n_lags to {LONGEST_SERIES}")
    filters = _read_filters(layer.child("filters", _ARRAYS), n_channels)
    nodes = FilterNodes(filters, length, layer.choice("is_fixed_length", (False, True)))
    summary = Summary(n_channels, n_lags, layer.number("summary_weight", positive=True))
    dtype = layer.choice("dtype", ("float32", "float64"))
    whole = series_layer(ChannelScaler("robust", center, scale), nodes, summary, dtype)
    return whole.fixed() if layer.choice("init", ("rows", "fixed")) == "fixed" else whole
