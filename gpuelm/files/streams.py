"""The part of a document that lets ``partial_fit`` go on.

Whatever a stream works out when it is read is stored worked out, so that neither another machine's
rounding nor another release's nodes change what it has already answered.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuelm._cache import Memo
from gpuelm.data.survey import Columns, Survey
from gpuelm.files.network import Document, read_curve, write_curve
from gpuelm.files.record import Record
from gpuelm.files.rows import BATCH_FIELDS, read_batch, read_sample, write_batch, write_sample
from gpuelm.files.values import read_value, write_value
from gpuelm.hidden.nodes import Nodes
from gpuelm.training.centering import Centering
from gpuelm.training.settings import Settings, read_settings
from gpuelm.training.state import Fitted
from gpuelm.training.streams.stream import Accumulating, Buffering, Checkpoint, Stream
from gpuelm.training.streams.totals import Totals

_PARAMETERS = (
    "n_hidden activation init gain scaling direct_links fit_intercept alpha forgetting dtype "
    "memory_limit"
)
# The parameters that a stream's results do not depend on.
_IDLE = {"solver": "direct", "rank": "auto", "tol": None, "max_iter": None, "resumable": True}


def write_stream(stream: Stream) -> Document:
    checkpoint, selection = stream.checkpoint, None
    if stream.settings.options.alpha is None:
        alpha, curve = checkpoint.selection
        selection = {"alpha": float(alpha), "curve": write_curve(curve)}
    content, later = checkpoint.content, stream.held
    is_newer = later is not content
    return {
        "settings": _write_settings(stream.settings),
        "frame": _write_centering(checkpoint.totals),
        "checkpoint": {
            "settings": _write_settings(checkpoint.settings),
            "rows": None if isinstance(content, Totals) else write_batch(content),
            "statistics": _write_statistics(checkpoint.totals),
            "selection": selection,
        },
        "statistics": _write_statistics(later) if is_newer else None,
        "pending": [write_batch(chunk) for chunk in stream.pending],
    }


def read_stream(root: Record, fitted: Fitted, device: str) -> Stream:
    stream = root.child("stream", "settings frame checkpoint statistics pending")
    schema, centering = fitted.schema, _read_centering(stream, fitted)
    checkpoint = _read_checkpoint(stream, fitted, centering, device)
    settings, held = _read_settings(stream, fitted, centering, device), checkpoint.content
    pending = tuple(read_batch(batch, schema) for batch in stream.children("pending", BATCH_FIELDS))
    if not isinstance(held, Totals):
        stream.absent("statistics")
    elif stream.has("statistics"):
        held = _read_statistics(stream, fitted, centering)
        if held.n_rows < checkpoint.content.n_rows:
            stream.refuse("statistics", "covers fewer rows than the checkpoint")
    state: Any = Accumulating if isinstance(held, Totals) else Buffering
    memo = Memo({"model": fitted.model, "uncertainty": fitted.uncertainty})
    return state(schema, settings, checkpoint, held, pending, fitted.model.device, memo=memo)


def _read_checkpoint(
    stream: Record, fitted: Fitted, centering: Centering, device: str
) -> Checkpoint:
    checkpoint = stream.child("checkpoint", "settings rows statistics selection")
    settings = _read_settings(checkpoint, fitted, centering, device)
    totals = _read_statistics(checkpoint, fitted, centering)
    known: dict[Any, Any] = {}
    if checkpoint.has("selection"):
        selection = checkpoint.child("selection", "alpha curve")
        known["selection"] = selection.number("alpha"), read_curve(selection)
    if not checkpoint.has("rows"):
        return Checkpoint(fitted.schema, settings, totals, Memo(known))
    rows = read_batch(checkpoint.child("rows", BATCH_FIELDS), fitted.schema)
    if rows.n_rows != totals.n_rows:
        checkpoint.refuse("rows", f"has {rows.n_rows} rows, but the statistics {totals.n_rows}")
    return Checkpoint(fitted.schema, settings, rows, Memo(known | {"totals": totals}))


def _write_settings(settings: Settings) -> Document:
    """The parameters as they were at a batch, which ``set_params`` may have changed since."""

    def auto(value: Any) -> Any:
        return "auto" if value is None else value

    spec = settings.layer
    init: Any = spec.init
    if isinstance(init, Nodes):
        init = {key: getattr(init, key) for key in init.keys}
    parameters = {
        "n_hidden": spec.n_hidden,
        "activation": spec.activations,
        "init": init,
        "gain": auto(spec.gain),
        "scaling": spec.scaling,
        "direct_links": auto(spec.direct_links),
        "fit_intercept": settings.intercept,
        "alpha": auto(settings.options.alpha),
        "forgetting": settings.forgetting,
        "dtype": settings.dtype,
        "memory_limit": auto(settings.resources.memory_limit),
        "seed": settings.options.seed,
    }
    return {name: write_value(value, name) for name, value in parameters.items()}


def _read_settings(parent: Record, fitted: Fitted, centering: Centering, device: str) -> Settings:
    stored = parent.child("settings", f"{_PARAMETERS} seed")
    parameters = {name: read_value(stored[name], stored.path(name)) for name in _PARAMETERS.split()}
    try:
        settings = read_settings(
            SimpleNamespace(**parameters, **_IDLE, device=device, verbose=False)
        )
    except (ValueError, TypeError, ArithmeticError) as error:
        parent.refuse("settings", f"is not valid ({error!s:.200})")
    spec, layer = settings.layer, fitted.model.layer
    if (
        spec.n_hidden != layer.n_nodes
        or spec.scaling != layer.scaler.kind
        or (isinstance(spec.init, Nodes) and spec.init.n_features != layer.n_features)
    ):
        parent.refuse("settings", "does not describe the layer")
    if settings.intercept != (centering.shift is not None):
        stored.refuse("fit_intercept", "disagrees with stream.frame.shift")
    return settings.seeded(stored.integer("seed"))


def _write_centering(totals: Totals) -> Document:
    centering, n_outputs = totals.centering, totals.survey.sample.coding.n_outputs
    return {
        "shift": centering.shift,
        "target_shift": np.full(n_outputs, centering.target_shift, np.float64),
        "target_unit": np.full(n_outputs, centering.target_unit, np.float64),
        "weight_unit": float(centering.weight_unit),
    }


def _read_centering(stream: Record, fitted: Fitted) -> Centering:
    centering = stream.child("frame", "shift target_shift target_unit weight_unit")
    coding = fitted.schema.coding
    target_shift = centering.array("target_shift", coding.n_outputs)
    if coding.kind != "regression" and target_shift.any():
        centering.refuse("target_shift", "must be 0 in a classifier")
    target_unit = centering.array("target_unit", coding.n_outputs)
    if (target_unit <= 0).any() or (coding.kind != "regression" and (target_unit != 1).any()):
        centering.refuse("target_unit", "must be above 0, and 1 in a classifier")
    return Centering(
        centering.array("shift", fitted.model.layer.n_columns) if centering.has("shift") else None,
        target_shift if target_shift.any() else 0.0,  # a number also suits classes still to come
        float(target_unit[0]) if np.ptp(target_unit) == 0 else target_unit,
        centering.number("weight_unit", positive=True),
    )


def _write_statistics(totals: Totals) -> Document:
    columns, gram = totals.survey.columns, totals.gram
    return {
        "n_rows": int(columns.count),
        "gram": np.concatenate([row[: i + 1] for i, row in enumerate(gram)]),
        "minimum": columns.minimum,
        "maximum": columns.maximum,
        "mean": columns.mean,
        "std": columns.std,
        "largest_target": float(totals.survey.target_size),
        "sample": write_sample(totals.survey.sample),
    }


def _read_statistics(parent: Record, fitted: Fitted, centering: Centering) -> Totals:
    statistics = parent.child(
        "statistics", "n_rows gram minimum maximum mean std largest_target sample"
    )
    schema, layer = fitted.schema, fitted.model.layer
    width = layer.n_columns + 1 + schema.coding.n_outputs
    triangle = statistics.array("gram", width * (width + 1) // 2)
    gram = np.zeros((width, width))
    for i, row in enumerate(gram):
        row[: i + 1] = triangle[i * (i + 1) // 2 :][: i + 1]
    if gram.diagonal()[: layer.n_columns + 1].min() < 0:
        statistics.refuse("gram", "has a negative sum of squares")
    sample = read_sample(statistics, schema)
    columns = Columns(
        statistics.integer("n_rows", sample.n_rows),
        statistics.array("minimum", schema.n_features),
        statistics.array("maximum", schema.n_features),
        statistics.array("mean", schema.n_features),
        statistics.array("std", schema.n_features, at_least=0),
    )
    survey = Survey(columns, statistics.number("largest_target"), sample)
    return Totals(layer, centering, gram, survey)
