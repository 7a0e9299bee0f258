"""A growing estimator's parameters, checked."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm._checks import check_number
from gpuelm.data import Schema
from gpuelm.hidden.sampler import INITS
from gpuelm.training.settings import (
    Settings,
    read_bound,
    read_count,
    read_flag,
    read_predictor_settings,
)
from gpuelm.training.state import Grown

#: What is left open is settled for a layer of this size, so that ``max_hidden`` has no say in it.
PLANNED_NODES = 400


@dataclass(frozen=True, eq=False, kw_only=True)
class GrowthSettings(Settings):
    """An `n_candidates` of None is open. `target` is an accuracy if `classify`."""

    max_hidden: int
    initial_hidden: int
    step: int
    n_candidates: int | None
    classify: bool
    target: float | None
    prune: bool
    warm_start: bool


def read_growth(estimator: Any, classify: bool) -> GrowthSettings:
    max_hidden = read_count(estimator, "max_hidden")
    initial_hidden = read_count(estimator, "initial_hidden")
    if initial_hidden > max_hidden:
        raise ValueError(
            f"initial_hidden={initial_hidden} is above max_hidden={max_hidden}. Lower the first, "
            "or raise the second."
        )
    if not isinstance(estimator.init, str):
        raise ValueError(
            f"A growing layer draws its own nodes, so init must be one of {('auto', *INITS)}. "
            "ELMRegressor and ELMClassifier take given nodes."
        )
    name, high = ("target_accuracy", 1) if classify else ("target_rmse", np.inf)
    target = getattr(estimator, name)
    target = check_number(name, target, low=0, high=high, strict=classify, other=(None,))
    n_candidates = read_count(estimator, "n_candidates", ("auto",))
    common = read_predictor_settings(estimator, PLANNED_NODES)
    if target is not None and common.options.outputs == "each":
        raise ValueError(
            f"alpha='each' does not work with {name}={target!r}, as the ridges are chosen after "
            f"growing. Use alpha='auto' or a number, or leave {name} at None."
        )
    return GrowthSettings(
        **vars(replace(common, dtype="float64" if common.dtype == "auto" else common.dtype)),
        max_hidden=max_hidden,
        initial_hidden=initial_hidden,
        step=read_bound(estimator, "step"),
        n_candidates=None if n_candidates == "auto" else n_candidates,
        classify=classify,
        target=target,
        prune=read_flag(estimator, "prune"),
        warm_start=read_flag(estimator, "warm_start"),
    )


def check_continuation(settings: GrowthSettings, earlier: Grown, schema: Schema) -> None:
    """Refuse a warm start that cannot go on from the fitted nodes."""
    layer, spec, cure = earlier.model.layer, settings.layer, "or set warm_start=False to start anew"
    if settings.max_hidden < layer.n_nodes:
        raise ValueError(
            f"max_hidden={settings.max_hidden} is below the {layer.n_nodes} fitted nodes that "
            f"warm_start=True goes on from. Raise it, {cure}."
        )
    for name, given, fitted, is_open in (
        ("scaling", spec.scaling, layer.scaler.kind, spec.scaling == "auto"),
        ("init", spec.init, layer.init, spec.init == "auto"),
        ("gain", spec.gain, layer.gain, spec.gain is None),
        ("direct_links", spec.direct_links, layer.direct_links, spec.direct_links is None),
    ):
        if not is_open and given != fitted:
            raise ValueError(
                f"warm_start=True goes on from a layer with {name}={fitted!r}, but now "
                f"{name}={given!r}. Change it back, {cure}."
            )
    before, now = earlier.schema.coding, schema.coding
    if settings.classify and not np.array_equal(before.labels, now.labels):
        raise ValueError(
            f"warm_start=True goes on from a model of the classes {before.labels.tolist()}, but y "
            f"holds {now.labels.tolist()}. Pass the same classes, {cure}."
        )
