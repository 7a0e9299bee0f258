"""The part of a document that lets ``partial_fit`` go on.

A stream computes its nodes and alpha lazily. They are computed before saving, so that neither
another machine's rounding nor another release's nodes change what it has already answered.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm._cache import Memo
from gpuelm.data import Columns, Sample, Schema, Survey
from gpuelm.files.container import is_storable
from gpuelm.files.network import Document, read_curve, read_layer, write_curve, write_layer
from gpuelm.files.record import Record
from gpuelm.files.values import read_value, write_value
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.spec import LayerSpec
from gpuelm.planner.shape import Outputs
from gpuelm.prediction.state import Fitted
from gpuelm.training.inputs.targets import TargetScaler
from gpuelm.training.job import Settings
from gpuelm.training.models.streams.buffer import Chunk
from gpuelm.training.models.streams.coverage import Coverage
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.stream import Checkpoint, Stream
from gpuelm.training.models.streams.totals import Totals
from gpuelm.training.readout.centering import Centering
from gpuelm.training.readout.result import Readout

_PARAMETERS = (
    "n_hidden activation init gain scaling direct_links fit_intercept alpha forgetting dtype "
    "memory_limit"
)
_BATCH_FIELDS = "X y weight decay"
_COVERAGE = "low high awake n_rows quiet_until"
_COLUMNS = "minimum", "maximum", "mean", "std"


def write_stream(stream: Stream) -> Document:
    checkpoint, selection = stream.checkpoint, None
    if stream.settings.options.alpha is None:
        chosen = checkpoint.selection
        selection = {"alpha": chosen.ridges, "curve": write_curve(chosen.curve)}
    content, held = checkpoint.content, stream.held
    newer = _write_statistics(held) if isinstance(held, Totals) and held is not content else None
    level_rows = stream.level_rows.coded_as(stream.schema.coding) if stream.level_rows else None
    return {
        "settings": _write_settings(stream.settings),
        "frame": _write_centering(checkpoint.totals),
        "checkpoint": {
            "settings": _write_settings(checkpoint.settings),
            "rows": None if isinstance(content, Totals) else _write_batch(content),
            "statistics": _write_statistics(checkpoint.totals),
            "selection": selection,
            "past": checkpoint.past and _write_past(checkpoint.past),
            "n_since": int(checkpoint.n_since),
        },
        "statistics": newer,
        "pending": [_write_batch(chunk) for chunk in stream.pending],
        "level_rows": None if level_rows is None else list(map(_write_batch, level_rows)),
    }


def read_stream(root: Record, fitted: Fitted, estimator: Any) -> Stream:
    stream = root.child("stream", "settings frame checkpoint statistics pending level_rows")
    schema, layer = fitted.schema, fitted.model.layer.as_solved()
    centering = _read_centering(stream, schema, layer)
    checkpoint = _read_checkpoint(stream, fitted, centering, estimator)
    settings, held = _read_settings(stream, fitted, centering, estimator), checkpoint.content
    batches = stream.children("pending", _BATCH_FIELDS)
    pending = tuple(_read_batch(batch, schema) for batch in batches)
    if not isinstance(held, Totals):
        stream.absent("statistics")
    elif stream.has("statistics"):
        held = _read_statistics(stream, schema, layer, centering)
        if held.n_rows < checkpoint.content.n_rows:
            stream.refuse("statistics", "covers fewer rows than the checkpoint")
    known = "model", "uncertainty", "importances", "background"
    memo = Memo({name: getattr(fitted, name) for name in known})
    level_rows = None
    if stream.has("level_rows"):
        batches = stream.children("level_rows", _BATCH_FIELDS)
        level_rows = LevelRows(tuple(_read_batch(batch, schema) for batch in batches))
    device = fitted.model.device
    return Stream(schema, settings, checkpoint, held, pending, level_rows, device, memo=memo)


def _read_checkpoint(
    stream: Record, fitted: Fitted, centering: Centering, estimator: Any
) -> Checkpoint:
    checkpoint = stream.child("checkpoint", "settings rows statistics selection past n_since")
    settings = _read_settings(checkpoint, fitted, centering, estimator)
    layer = fitted.model.layer.as_solved()
    totals = _read_statistics(checkpoint, fitted.schema, layer, centering)
    known: dict[Any, Any] = {}
    n_since = checkpoint.integer("n_since")
    if checkpoint.has("selection"):
        selection = checkpoint.child("selection", "alpha curve")
        ridges = selection.array("alpha", None, at_least=0)
        if len(ridges) not in (1, fitted.schema.coding.n_outputs):
            selection.refuse("alpha", "must have one entry, or one for each output")
        known["selection"] = Readout(ridges, read_curve(selection))
    if not checkpoint.has("rows"):
        checkpoint.absent("past")
        return Checkpoint(fitted.schema, settings, totals, None, Memo(known), n_since)
    rows = _read_batch(checkpoint.child("rows", _BATCH_FIELDS), fitted.schema)
    past = _read_past(checkpoint, fitted.schema) if checkpoint.has("past") else None
    if (n_rows := rows.n_rows + (past.n_kept if past else 0)) != totals.n_kept:
        checkpoint.refuse("rows", f"has {n_rows} rows, but the statistics {totals.n_kept}")
    return Checkpoint(
        fitted.schema, settings, rows, past, Memo(known | {"totals": totals}), n_since
    )


def _write_past(past: Totals) -> Document:
    layer, frame = write_layer(past.layer), _write_centering(past)
    return {"layer": layer, "frame": frame, "statistics": _write_statistics(past)}


def _read_past(checkpoint: Record, schema: Schema) -> Totals:
    past = checkpoint.child("past", "layer frame statistics")
    layer = read_layer(past, schema).as_solved()
    return _read_statistics(past, schema, layer, _read_centering(past, schema, layer))


def _write_settings(settings: Settings) -> Document:
    """The parameters as they were at a batch, which ``set_params`` may have changed since."""
    spec = settings.layer
    init: Any = spec.init
    if isinstance(init, Nodes):
        init = {key: getattr(init, key) for key in init.keys}
    chosen = "each" if settings.options.outputs is Outputs.EACH else "auto"
    parameters = {
        "n_hidden": spec.n_hidden,
        "activation": spec.activations,
        "init": init,
        "gain": spec.gain or "auto",
        "scaling": spec.scaling,
        "direct_links": "auto" if spec.direct_links is None else spec.direct_links,
        "fit_intercept": settings.intercept,
        "alpha": chosen if settings.options.alpha is None else settings.options.alpha,
        "forgetting": settings.forgetting,
        "dtype": settings.dtype,
        "memory_limit": settings.resources.memory_limit or "auto",
        "seed": settings.options.seed,
        "balances": settings.balances,
    }
    return {name: write_value(value, name) for name, value in parameters.items()}


def _read_settings(
    parent: Record, fitted: Fitted, centering: Centering, estimator: Any
) -> Settings:
    stored = parent.child("settings", f"{_PARAMETERS} seed balances")
    parameters = {name: read_value(stored[name], stored.path(name)) for name in _PARAMETERS.split()}
    known = {
        name: parameters[name] for name in estimator.get_params(deep=False).keys() & parameters
    }
    as_it_was = type(estimator)(**known, resumable=True, device=estimator.device, verbose=False)
    try:
        settings = as_it_was._settings()
    except (ValueError, TypeError, ArithmeticError) as error:
        parent.refuse("settings", f"is not valid ({error!s:.200})")
    spec, layer = settings.layer, fitted.model.layer
    settings = replace(settings, balances=stored.choice("balances", (False, True)))
    if settings.balances and fitted.schema.coding.kind != "classes":
        stored.refuse("balances", "needs classes")
    if layer.init == "fixed":
        settings = replace(settings, layer=LayerSpec.of_layer(layer))
    elif (
        spec.n_hidden != (layer.groups[0].size if layer.n_channels else layer.n_nodes)
        or spec.scaling not in ("auto", layer.scaler.kind)
        or (isinstance(spec.init, Nodes) and spec.init.depth != layer.n_inputs)
    ):
        parent.refuse("settings", "does not describe the layer")
    if settings.intercept != (centering.shift is not None):
        stored.refuse("fit_intercept", "disagrees with stream.frame.shift")
    return settings.with_options(seed=stored.integer("seed"))


def _write_centering(totals: Totals) -> Document:
    centering, n_outputs = totals.centering, totals.survey.sample.coding.n_outputs
    return {
        "shift": centering.shift,
        "target_shift": np.full(n_outputs, centering.targets.center, np.float64),
        "target_unit": np.full(n_outputs, centering.targets.unit, np.float64),
        "weight_unit": float(centering.weight_unit),
        "linear": centering.linear,
    }


def _read_centering(stream: Record, schema: Schema, layer: Layer) -> Centering:
    centering = stream.child("frame", "shift target_shift target_unit weight_unit linear")
    coding = schema.coding
    target_shift = centering.array("target_shift", coding.n_outputs)
    if coding.kind != "regression" and target_shift.any():
        centering.refuse("target_shift", "must be 0 in a classifier")
    target_unit = centering.array("target_unit", coding.n_outputs)
    if (target_unit <= 0).any() or (coding.kind != "regression" and (target_unit != 1).any()):
        centering.refuse("target_unit", "must be above 0, and 1 in a classifier")
    if not layer.direct_links or coding.kind != "regression":
        centering.absent("linear")
    shape = coding.n_outputs, layer.n_inputs
    return Centering(
        centering.array("shift", layer.n_columns) if centering.has("shift") else None,
        TargetScaler(target_shift, target_unit) if coding.kind == "regression" else TargetScaler(),
        centering.number("weight_unit", positive=True),
        centering.array("linear", *shape) if centering.has("linear") else None,
    )


def _write_statistics(totals: Totals) -> Document:
    columns, gram = totals.survey.columns, totals.gram
    return {
        "n_rows": int(columns.count),
        "n_forgotten": int(totals.n_forgotten),
        "is_estimated": totals.is_estimated,
        "gram": np.concatenate([row[: i + 1] for i, row in enumerate(gram)]),
        **{name: getattr(columns, name) for name in _COLUMNS},
        "missing": columns.missing,
        "largest_target": float(totals.survey.target_size),
        "sample": _write_sample(totals.survey.sample),
        "coverage": {name: getattr(totals.coverage, name) for name in _COVERAGE.split()},
    }


def _read_statistics(parent: Record, schema: Schema, layer: Layer, centering: Centering) -> Totals:
    fields = f"n_rows gram {' '.join(_COLUMNS)} missing largest_target sample coverage"
    statistics = parent.child("statistics", f"{fields} n_forgotten is_estimated")
    width = layer.n_columns + 1 + schema.coding.n_outputs
    triangle = statistics.array("gram", width * (width + 1) // 2)
    gram = np.zeros((width, width))
    for i, row in enumerate(gram):
        row[: i + 1] = triangle[i * (i + 1) // 2 :][: i + 1]
    if gram.diagonal()[: layer.n_columns + 1].min() < 0:
        statistics.refuse("gram", "has a negative sum of squares")
    sample, n_columns = _read_sample(statistics, schema), schema.n_channels or schema.n_features
    arrays = {name: statistics.array(name, n_columns) for name in _COLUMNS[:-1]}
    arrays["std"] = statistics.array("std", n_columns, at_least=0)
    missing = np.zeros(n_columns, np.int64)
    if statistics.has("missing"):
        missing = statistics.array("missing", n_columns, kinds="i", at_least=0)
    n_forgotten = statistics.integer("n_forgotten")
    n_rows = statistics.integer("n_rows", max(n_forgotten + sample.n_rows, missing.max()))
    columns = Columns(n_rows, **arrays, missing=missing)
    survey = Survey(columns, statistics.number("largest_target"), sample)
    coverage = _read_coverage(statistics, layer, survey)
    is_estimated = statistics.choice("is_estimated", (False, True))
    return Totals(layer, centering, gram, survey, coverage, n_forgotten, is_estimated)


def _read_coverage(statistics: Record, layer: Layer, survey: Survey) -> Coverage:
    if not statistics.has("coverage"):
        return Coverage.of_layer(survey, layer, survey.columns.count)
    coverage, n = statistics.child("coverage", _COVERAGE), len(survey.columns.mean)
    low, high = (coverage.array(name, n) for name in ("low", "high"))
    awake = coverage.array("awake", 2, n, kinds="i", at_least=-1)
    n_rows = coverage.integer("n_rows", 1)
    if n_rows > survey.columns.count:
        coverage.refuse("n_rows", "is above that of the statistics")
    return Coverage(low, high, awake, n_rows, coverage.integer("quiet_until"))


def _numbers(array: np.ndarray) -> np.ndarray:
    """An array in its own dtype, except that long doubles become what they are computed in."""
    return array if is_storable(array) else array.astype(np.float64)


def _write_rows(rows: Chunk | Sample) -> Document:
    X, y = rows.X, np.asarray(rows.y)
    if scipy.sparse.issparse(X):
        X = {"data": _numbers(X.data), "indices": X.indices, "indptr": X.indptr}
    else:
        X = _numbers(X)
    y = y.astype(np.int64) if rows.coding.kind == "classes" else _numbers(y)
    return {"X": X, "y": y, "weight": _numbers(rows.weight)}


def _read_rows(rows: Record, schema: Schema) -> tuple[Any, np.ndarray, np.ndarray]:
    weight, coding = rows.array("weight", None, kinds="biuf", at_least=0), schema.coding
    shape = len(weight), schema.n_features
    if not len(weight):
        rows.refuse("weight", "is empty")
    if schema.n_channels:
        X = rows.array("X", len(weight), None, kinds="biuf", finite=False)
        if X.shape[1] % schema.n_channels or np.isnan(X).all(axis=1).any():
            rows.refuse("X", "must hold a series in each row")
    elif isinstance(rows["X"], dict):
        X = _read_sparse(rows.child("X", "data indices indptr"), *shape)
    else:
        X = rows.array("X", *shape, kinds="biuf", finite=False)
    values = X.data if scipy.sparse.issparse(X) else X
    takes_gaps = schema.types is not None or schema.n_channels
    if np.isinf(values).any() or (not takes_gaps and np.isnan(values).any()):
        rows.refuse("X", "holds NaN or infinity")
    if coding.kind != "classes":
        return X, rows.array("y", len(weight), *coding.shape, kinds="biuf"), weight
    codes = rows.array("y", len(weight), kinds="i", at_least=0)
    if codes.max() >= len(coding.labels):
        rows.refuse("y", "refers to a class that does not exist")
    return X, codes, weight


def _read_sparse(matrix: Record, n_rows: int, n_features: int) -> Any:
    data = matrix.array("data", None, kinds="biuf", finite=False)
    indices = matrix.array("indices", len(data), kinds="i", at_least=0)
    indptr = matrix.array("indptr", n_rows + 1, kinds="i")
    if data.dtype == np.float16:
        matrix.refuse("data", "cannot have the dtype float16")
    if indices.max(initial=0) >= n_features:
        matrix.refuse("indices", "refers to a column that does not exist")
    if indptr[0] != 0 or indptr[-1] != len(data) or (indptr[1:] < indptr[:-1]).any():
        matrix.refuse("indptr", "must ascend from 0 to the number of entries")
    return scipy.sparse.csr_array((data, indices, indptr), shape=(n_rows, n_features))


def _write_batch(chunk: Chunk) -> Document:
    return _write_rows(chunk) | {"decay": float(chunk.decay)}


def _read_batch(batch: Record, schema: Schema) -> Chunk:
    if (decay := batch.number("decay")) > 1:
        batch.refuse("decay", "must be at most 1")
    X, y, weight = _read_rows(batch, schema)
    return Chunk(X, y, weight, schema.coding, decay=decay)


def _write_sample(sample: Sample) -> Document:
    drawn: Document = {"positions": sample.numbers, "priority": sample.priority}
    drawn |= {"boost": sample.boost, "groups": sample.groups}
    return _write_rows(sample) | drawn | {"threshold": float(sample.threshold)}


def _read_sample(statistics: Record, schema: Schema) -> Sample:
    sample = statistics.child("sample", "X y weight positions priority threshold boost groups")
    X, y, weight = _read_rows(sample, schema)
    numbers = sample.array("positions", len(weight), kinds="i", at_least=0)
    priority = sample.array("priority", len(weight), at_least=0)
    threshold = sample.number("threshold")
    boost = sample.array("boost", len(weight), at_least=1) if sample.has("boost") else None
    groups = sample.array("groups", len(weight), kinds="i") if sample.has("groups") else None
    is_weighted = bool((weight != 1).any())
    return Sample(
        X, y, weight, numbers, priority, threshold, schema.coding, is_weighted, boost, groups
    )
