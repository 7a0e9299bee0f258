"""The parts of a document that prediction needs: the columns, the layer and the output weights."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from gpuelm.data import Coding, Schema, Types, distinct_labels
from gpuelm.data.column_types import KINDS, NUMBER, Column
from gpuelm.data.dates import ORDERS
from gpuelm.data.zones import known_zone
from gpuelm.files.record import Record
from gpuelm.files.series import read_series_layer, write_series_layer
from gpuelm.files.stages import read_stages, write_stage
from gpuelm.files.values import read_value, write_value
from gpuelm.hidden.calendar import Calendar
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.effects import LevelEffects
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes, kind_of, make_nodes
from gpuelm.hidden.scaling import Scaler, Taper
from gpuelm.prediction.state import Model

Document = dict[str, Any]

_INITS = "normal", "uniform", "pairs", "adaptive", "given", "rows", "fixed"
_ACTIVATIONS = ("sigmoid", "rbf", "tanh", "relu", "sine", "laplacian", "cauchy")


def write_inputs(schema: Schema) -> Document:
    names = None if schema.names is None else [str(name) for name in schema.names]
    types: Any = None if schema.types is None else []
    for j, column in sorted((schema.types or {}).items()):
        levels, codes = list(column.levels), np.array(list(column.levels.values()), np.int64)
        fields = {name: getattr(column, name) for name in ("kind", "order", "zone", "is_format_2")}
        types.append({"column": int(j), **fields, "levels": levels, "codes": codes})
    sizes = {"n_features": int(schema.n_features), "n_channels": int(schema.n_channels) or None}
    return sizes | {"names": names, "types": types}


def _read_column(column: Record) -> Column:
    levels = column.texts("levels")
    codes = column.array("codes", len(set(levels)), kinds="i", at_least=0).tolist()
    if len(set(codes)) != len(levels):
        column.refuse("codes", "must be distinct, as must the levels")
    if column.has("zone") and not known_zone(column.text("zone")):
        column.refuse("zone", "is not in this machine's time zone database. Install tzdata")
    kind = column.choice("kind", tuple(KINDS)[1:])  # plain numbers are not listed
    if kind not in ("time", "zoned"):
        column.absent("order")
    if kind != "zoned":
        column.absent("zone")
    return Column(
        kind=kind,
        levels=dict(zip(levels, codes, strict=True)),
        order=column.choice("order", tuple(ORDERS)),
        zone=column["zone"],
        is_format_2=column.choice("is_format_2", (False, True)),
    )


def read_schema(root: Record, coding: Coding) -> Schema:
    inputs = root.child("inputs", "n_features n_channels names types")
    names = types = None
    n_features = inputs.integer("n_features", 1)
    if root["estimator"].startswith("Sequence"):
        inputs.absent("names", "types")
        return Schema(n_features, None, coding, n_channels=inputs.integer("n_channels", 1))
    inputs.absent("n_channels")
    if inputs.has("names"):
        names = np.array(inputs.texts("names"), object)
        if len(names) != n_features:
            inputs.refuse("names", f"has {len(names)} entries for {n_features} columns")
    if inputs.has("types"):
        types = {}
        for column in inputs.children("types", "column kind order zone is_format_2 levels codes"):
            j = column.integer("column")
            if j >= n_features or j in types:
                column.refuse("column", "does not exist, or is named twice")
            types[j] = _read_column(column)
    return Schema(n_features, names, coding, types)


def write_targets(coding: Coding) -> Document:
    classes = write_value(coding.classes, "classes_")
    return {"task": coding.kind, "n_columns": int(sum(coding.shape)) or None, "classes": classes}


def read_targets(root: Record, tasks: tuple[str, ...]) -> Coding:
    targets = root.child("targets", "task n_columns classes")
    task = targets.choice("task", tasks)
    if task == "regression":
        targets.absent("classes")
        return Coding(task, (targets.integer("n_columns", 1),) if targets.has("n_columns") else ())
    if task == "multilabel":
        n_columns = targets.integer("n_columns", 1)
        return Coding(task, (n_columns,), targets.array("classes", n_columns, kinds="i"))
    targets.absent("n_columns")
    classes = read_value(targets["classes"], targets.path("classes"))
    with suppress(ValueError, TypeError, ArithmeticError):
        is_vector = isinstance(classes, np.ndarray) and classes.ndim == 1 and len(classes)
        if is_vector and np.array_equal(distinct_labels(classes), classes):
            return Coding(task, (), classes)
    targets.refuse("classes", "must be an array of distinct labels in ascending order")


def write_layer(layer: Layer) -> Document:
    if layer.n_channels:
        return write_series_layer(layer)
    return {
        "stages": list(map(write_stage, layer.stages)),
        "nodes": list(map(_write_nodes, layer.array_groups)),
        "direct_links": bool(layer.direct_links),
        "taper": _write_taper(layer.taper),
        "beyond": _write_taper(layer.beyond),
        "effects": [dict(vars(table)) for table in layer.effects],
        "dtype": layer.dtype,
        "init": layer.init,
        "gain": float(layer.gain),
    }


def _write_taper(taper: Taper | None) -> Document | None:
    if taper is None:
        return None
    return {"weight": float(taper.weight), "limit": taper.limit, "cap": float(taper.cap)}


def _write_nodes(group: Nodes) -> Document:
    arrays = {"weights": group.arrays.matrix, "bias": group.arrays.vector}
    return {
        "stages": list(map(write_stage, group.stages)),
        "activation": group.activation,
        **arrays,
    }


def read_layer(root: Record, schema: Schema) -> Layer:
    if schema.n_channels:
        return read_series_layer(root, schema.n_channels)
    layer = root.child("layer", "stages nodes direct_links taper beyond effects dtype init gain")
    order = "scale hold clip" if layer.has("beyond") else "scale clip"
    stages, n_features = read_stages(layer, schema.n_features, order, f"code {order}")
    if isinstance(stages[0], Coder):
        _check_calendar(layer, stages[0].calendar, schema.types or {})
    kind = next(stage.kind for stage in stages if isinstance(stage, Scaler))
    if getattr(stages[-1], "soft", None) != (kind == "robust"):
        layer.refuse("stages", "must clip softly after a robust scaling, and after no other")
    beyond = _read_taper(layer, "beyond", None)
    if beyond and not 0 < len(beyond.limit) <= n_features:
        layer.refuse("beyond", f"must have from 1 to {n_features} limits")
    groups = layer.children("nodes", "stages activation weights bias")
    if not groups:
        layer.refuse("nodes", "is empty")
    return Layer(
        stages=stages,
        groups=tuple(_read_nodes(group, n_features) for group in groups),
        direct_links=layer.choice("direct_links", (False, True)),
        dtype=layer.choice("dtype", ("float32", "float64")),
        init=layer.choice("init", _INITS),
        gain=layer.number("gain", positive=True),
        taper=_read_taper(layer, "taper", n_features),
        extrapolates=beyond is not None and layer["init"] != "fixed",
        beyond=beyond,
        effects=_read_effects(layer, stages[0]),
    )


def _check_calendar(layer: Record, calendar: Calendar, types: Types) -> None:
    for j, has_offsets in zip(calendar.columns.tolist(), calendar.has_offsets, strict=True):
        column = types.get(j, NUMBER)
        if column.kind not in ("time", "zoned") or column.has_offsets != has_offsets:
            layer.refuse("stages", f"has a calendar for column {j} that disagrees with its type")


def _read_effects(layer: Record, first_stage: Any) -> tuple[LevelEffects, ...]:
    tables: list[LevelEffects] = []
    for table in layer.children("effects", "column levels effects"):
        j, levels = table.integer("column"), table.ascending("levels", None)
        if not (isinstance(first_stage, Coder) and j in first_stage.categories):
            table.refuse("column", "is no category")
        if j in (earlier.column for earlier in tables):
            table.refuse("column", "is named twice")
        if (levels[1:] == levels[:-1]).any():
            table.refuse("levels", "must be distinct")
        effects = table.array(
            "effects", len(levels), tables[0].effects.shape[1] if tables else None
        )
        if not effects.size:
            table.refuse("effects", "is empty")
        tables.append(LevelEffects(j, levels, effects))
    return tuple(tables)


def _read_taper(layer: Record, name: str, width: int | None) -> Taper | None:
    if not layer.choice("direct_links", (False, True)):
        layer.absent(name)
    if not layer.has(name):
        return None
    taper = layer.child(name, "weight limit cap")
    weight, cap = (taper.number(field, positive=True) for field in ("weight", "cap"))
    return Taper(weight, taper.array("limit", width, above=0), cap)


def _read_nodes(group: Record, n_features: int) -> Nodes:
    stages, n_features = read_stages(
        group, n_features, "", "ramps", "ramps project", "stretch project"
    )
    activation = group.choice("activation", _ACTIVATIONS)
    bias = group.array("bias", None, above=kind_of(activation).vector_above)
    if not len(bias):
        group.refuse("bias", "is empty")
    weights = group.array("weights", n_features, len(bias))
    return replace(make_nodes(activation, weights, bias), stages=stages)


def read_device(root: Record) -> str:
    device = root.text("fitted_on")
    if not re.fullmatch(r"cpu|cuda:\d+", device):
        root.refuse("fitted_on", f"is {device!r:.60}, which is no device")
    return device


def write_curve(curve: dict[str, np.ndarray] | None) -> Document | None:
    if curve is None:
        return None
    parameter = "alpha" if "alpha" in curve else "rank"
    return {"parameter": parameter, "values": curve[parameter], "errors": curve["error"]}


def read_curve(parent: Record) -> dict[str, np.ndarray] | None:
    if not parent.has("curve"):
        return None
    curve = parent.child("curve", "parameter values errors")
    values = curve.array("values", None, kinds="if", finite=False)
    errors = curve.array("errors", len(values), kinds="f", finite=False)
    return {curve.choice("parameter", ("alpha", "rank")): values, "error": errors}


def write_solution(model: Model) -> Document:
    return {
        "coef": model.coef,
        "intercept": model.intercept,
        "solver": model.solver,
        "alpha": model.alpha if np.ndim(model.alpha) else float(model.alpha),
        "rank": None if model.rank is None else int(model.rank),
        "n_iter": int(model.n_iter),
        "curve": write_curve(model.curve),
        "tensor_cores": model.tensor_cores,
        "link": model.link,
        "levels": np.array(model.levels) if model.levels else None,
    }


def read_solution(root: Record, layer: Layer, n_outputs: int, solvers: tuple[str, ...]) -> Model:
    fields = "coef intercept solver alpha rank n_iter curve tensor_cores link levels"
    part, levels = root.child("solution", fields), ()
    if part.has("levels"):
        levels = tuple(part.array("levels", n_outputs, above=0).tolist())
        if max(levels) >= 1 or not root["estimator"].endswith("Regressor"):
            part.refuse("levels", "must be quantiles of a regressor, below 1")
    per_output = isinstance(part["alpha"], np.ndarray)
    links = ("identity", "log") if root["estimator"].endswith("ELMRegressor") else ("identity",)
    return Model(
        layer=layer,
        coef=part.array("coef", n_outputs, layer.n_columns),
        intercept=part.array("intercept", n_outputs),
        solver=part.choice("solver", solvers),
        device=read_device(root),
        alpha=part.array("alpha", n_outputs, at_least=0) if per_output else part.number("alpha"),
        rank=part.integer("rank") if part.has("rank") else None,
        n_iter=part.integer("n_iter"),
        curve=read_curve(part),
        tensor_cores=part.choice("tensor_cores", (False, True)),
        link=part.choice("link", links),
        levels=levels,
    )
