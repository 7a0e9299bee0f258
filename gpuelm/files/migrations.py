"""Upgrading an older document to the current format, in place. The reader validates it later."""

from typing import Any

import numpy as np

from gpuelm.files.container import ModelFileError


def _part(document: Any, path: str) -> dict[str, Any]:
    """The record at a dotted path, or a throwaway dict if it is missing."""
    for name in filter(None, path.split(".")):
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _items(document: Any, path: str, name: str) -> list[dict[str, Any]]:
    """The records in the list `name` of the record at `path`."""
    items = _part(document, path).get(name)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _add(document: Any, path: str, **fields: Any) -> None:
    part = _part(document, path)
    if too_new := sorted(set(fields) & set(part)):
        raise ModelFileError(f"{path}.{too_new[0]} is no part of this file's format".lstrip("."))
    part |= fields


def _from_format_1(document: Any) -> None:
    _add(document, "solution", tensor_cores=False, link="identity")
    _add(document, "", importances=None)
    _add(document, "inputs", types=None)
    layer, scaling = _part(document, "layer"), _part(document, "layer.scaling")
    layer.pop("scaling", None)
    kind = scaling.get("kind")
    clip = {"stage": "clip", "soft": isinstance(kind, str) and kind == "robust"}
    _add(document, "layer", taper=None, stages=[scaling | {"stage": "scale"}, clip])
    if isinstance(layer.get("nodes"), list):
        for group in layer["nodes"]:
            _add({"nodes": group}, "nodes", stages=[])
    _add(document, "stream.frame", linear=None)
    _add(document, "stream.checkpoint", past=None)
    for path in "stream.statistics", "stream.checkpoint.statistics":
        _add(document, path, coverage=None, missing=None)
        _add(document, f"{path}.sample", boost=None, groups=None)
    intervals = _part(document, "uncertainty")
    if "centers" in intervals:  # they were symmetric
        side = {name: intervals.pop(name) for name in ("sizes", "quantiles") if name in intervals}
        _add(document, "uncertainty", lower=side, upper=side)
    selection = _part(document, "stream.checkpoint.selection")
    if type(selection.get("alpha")) is float:
        selection["alpha"] = np.array([selection["alpha"]])


def _empty_parts_of_a_coder() -> dict[str, Any]:
    columns, none = np.zeros(0, np.int64), np.zeros(0)
    far = {"columns": columns, "sides": none, "bounds": none, "fills": none}
    calendar = {"columns": columns, "periods": none, "harmonics": none, "has_offsets": none > 0}
    return {"far": far, "calendar": calendar}


def _from_format_2(document: Any) -> None:
    for path in "layer", "stream.checkpoint.past.layer":
        _add(document, path, beyond=None, effects=[])
        for stage in _items(document, path, "stages"):
            if isinstance(stage.get("stage"), str) and stage["stage"] == "code":
                _add(stage, "", **_empty_parts_of_a_coder())
        _add(document, f"{path}.taper", cap=1e15)
    for column in _items(document, "inputs", "types"):
        _add(column, "", order=None, zone=None, is_format_2=True)
    _add(document, "inputs", n_channels=None)
    _add(document, "solution", levels=None)
    _add(document, "stream", level_rows=None)
    _add(document, "stream.checkpoint", n_since=0)
    for path in "stream", "stream.checkpoint", "stream.checkpoint.past":
        _add(document, f"{path}.settings", balances=False)
        _add(document, f"{path}.statistics", n_forgotten=0, is_estimated=False)
    if "knots" in _part(document, "uncertainty"):
        _add(document, "uncertainty", own=[])
    else:
        _add(document, "uncertainty", n_errors=None, spread=None)
    _add(document, "", background=None)


def upgrade(document: Any, version: int) -> None:
    if isinstance(document, dict):
        for migrate in (_from_format_1, _from_format_2)[version - 1 :]:
            migrate(document)
