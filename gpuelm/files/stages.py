"""A layer's chain of stages in a document."""

from typing import Any

import numpy as np

from gpuelm.files.record import Record
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.metric import Projection, Ramps
from gpuelm.hidden.scaling import Clip, Scaler
from gpuelm.hidden.stages import Stage

_CODER = "complete quantities fills flags waves periods phases indicators levels shares categories"


def _read_coder(stage: Record, width: int) -> tuple[Stage, int]:
    arrays = {"complete": stage.array("complete", width, kinds="b")}
    for run in (
        "quantities fills",
        "flags",
        "waves periods phases",
        "indicators levels shares",
        "categories",
    ):
        first, *others = run.split()
        columns = arrays[first] = stage.array(first, None, kinds="i", at_least=0)
        if columns.max(initial=0) >= width:
            stage.refuse(first, "refers to a column that does not exist")
        for name in others:
            arrays[name] = stage.array(name, len(columns), above=0 if name == "periods" else None)
    if not np.isin(arrays["indicators"], arrays["categories"]).all():
        stage.refuse("indicators", "refers to a column that is not among the categories")
    return (coder := Coder(**arrays)), len(coder.sources)


def _read_scaler(stage: Record, width: int) -> tuple[Stage, int]:
    kind = stage.choice("kind", ("robust", "shared", "standard", "minmax", None))
    return Scaler(kind, stage.array("center", width), stage.array("scale", width, above=0)), width


def _read_clip(stage: Record, width: int) -> tuple[Stage, int]:
    return Clip(stage.choice("soft", (False, True))), width


def _read_inputs(stage: Record, width: int) -> np.ndarray:
    if (inputs := stage.array("inputs", None, kinds="i", at_least=0)).max(initial=-1) >= width:
        stage.refuse("inputs", "refers to an input that does not exist")
    return inputs


def _read_ramps(stage: Record, width: int) -> tuple[Stage, int]:
    n = len(inputs := _read_inputs(stage, width))
    return Ramps(inputs, stage.array("starts", n), stage.array("lengths", n, above=0)), width + n


def _read_projection(stage: Record, width: int) -> tuple[Stage, int]:
    inputs, matrix = _read_inputs(stage, width), stage.array("matrix", width, None)
    center = stage.array("center", len(inputs) + matrix.shape[1])
    return Projection(inputs, stage.array("weights", len(inputs)), matrix, center), len(center)


#: Each stage's name, class, fields and reader.
_STAGES: dict[str, tuple[type, str, Any]] = {
    "code": (Coder, _CODER, _read_coder),
    "scale": (Scaler, "kind center scale", _read_scaler),
    "clip": (Clip, "soft", _read_clip),
    "ramps": (Ramps, "inputs starts lengths", _read_ramps),
    "project": (Projection, "inputs weights matrix center", _read_projection),
}


def write_stages(stages: tuple[Stage, ...]) -> list[dict[str, Any]]:
    names = {kind: (name, own.split()) for name, (kind, own, _) in _STAGES.items()}
    return [
        {"stage": names[type(stage)][0]} | {f: getattr(stage, f) for f in names[type(stage)][1]}
        for stage in stages
    ]


def read_stages(parent: Record, width: int, *orders: str) -> tuple[tuple[Stage, ...], int]:
    """The stages, in one of these `orders`, for rows of this width, and the width after them."""
    stored, stages = parent["stages"], []
    names = (
        [s.get("stage") if isinstance(s, dict) else s for s in stored]
        if isinstance(stored, list)
        else None
    )
    if (
        names is None
        or not all(isinstance(name, str) for name in names)
        or " ".join(map(str, names)) not in orders
    ):
        parent.refuse("stages", f"must be the stages {' or '.join(map(repr, orders))}")
    for i, name in enumerate(names):
        _, own, read = _STAGES[str(name)]
        stage, width = read(
            Record(stored[i], f"{parent.path('stages')}[{i}]", f"stage {own}"), width
        )
        stages.append(stage)
    return tuple(stages), width
