"""Restating a document of an earlier format in today's. What is malformed is left to the reader."""

from typing import Any

import numpy as np

from gpuelm.files.container import ModelFileError


def migrated(document: Any, version: int) -> Any:
    if version == 1 and isinstance(document, dict):
        _from_format_1(document)
    return document


def _part(document: Any, path: str) -> dict[str, Any]:
    """The record at a dotted path, or a spare one if it is not there."""
    for name in path.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _add(document: Any, path: str, **fields: Any) -> None:
    part = _part(document, path)
    if early := sorted(set(fields) & set(part)):
        raise ModelFileError(f"{path}.{early[0]} is no part of format 1")
    part |= fields


def _from_format_1(document: dict[str, Any]) -> None:
    _add(document, "solution", tensor_cores=False, link="identity")
    if "importances" in document:
        raise ModelFileError("importances is no part of format 1")
    document["importances"] = None
    _add(document, "inputs", types=None)
    scaling = _part(document, "layer.scaling")
    _part(document, "layer").pop("scaling", None)
    clip = {
        "stage": "clip",
        "soft": isinstance(kind := scaling.get("kind"), str) and kind == "robust",
    }
    _add(document, "layer", taper=None, stages=[scaling | {"stage": "scale"}, clip])
    for group in (
        groups if isinstance(groups := _part(document, "layer").get("nodes"), list) else ()
    ):
        _add({"nodes": group}, "nodes", stages=[])
    _add(document, "stream.frame", linear=None)
    _add(document, "stream.checkpoint", past=None)
    for path in "stream.statistics", "stream.checkpoint.statistics":
        _add(document, path, coverage=None, missing=None)
        _add(document, f"{path}.sample", boost=None, groups=None)
    if "centers" in (intervals := _part(document, "uncertainty")):
        side = {name: intervals.pop(name) for name in ("sizes", "quantiles") if name in intervals}
        _add(document, "uncertainty", lower=side, upper=side)
    selection = _part(document, "stream.checkpoint.selection")
    if type(selection.get("alpha")) is float:
        selection["alpha"] = np.array([selection["alpha"]])
