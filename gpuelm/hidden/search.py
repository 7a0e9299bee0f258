"""Settling init, gain and direct_links."""

from typing import Any

from gpuelm.backend.nodes import Nodes
from gpuelm.hidden.draw import Drawer


def choose_drawer(spec: Any, scaler: Any, survey: Any, coding: Any, seed: int, memory: int) -> Any:
    Z = scaler.transform(survey.sample.X[: max(64, 4_000_000 // len(scaler.center))])
    if isinstance(spec.init, Nodes):
        return Drawer("given", spec.gain or 1.0, scaler, Z, spec.init), bool(spec.direct_links)
    init = "normal" if spec.init == "auto" else spec.init
    gain = spec.gain or (1.0 if init == "uniform" else 2.0)
    return Drawer(init, gain, scaler, Z), bool(spec.direct_links)
