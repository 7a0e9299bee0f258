"""Checks of the parameters that several estimators have."""

import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from gpuelm._checks import LARGEST_COUNT, check_choice, check_number
from gpuelm.hidden.activations import CHOICES
from gpuelm.hidden.nodes import Nodes, kind_of
from gpuelm.hidden.sampler import INITS
from gpuelm.hidden.scaling import SCALINGS
from gpuelm.hidden.spec import LayerSpec, given_nodes
from gpuelm.linalg.convex.losses import Huber, Pinball, Tweedie
from gpuelm.planner.shape import Options, Outputs
from gpuelm.training.job import Settings

LOSSES = "squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"


def read_memory_limit(value: Any) -> int | None:
    """``memory_limit`` in bytes, or None for "auto"."""
    if not isinstance(value, str):
        return int(check_number("memory_limit", value, low=1, other=("auto",)))
    if value == "auto":
        return None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b?)\s*", value.lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        if 1 <= (size := float(match[1]) * (1024 if match[3] else 1000) ** power) < math.inf:
            return int(size)
    raise ValueError(
        f"memory_limit must be 'auto', a number of bytes or text such as '2GB', not {value!r}."
    )


def _read_nodes(init: Mapping[str, Any], activations: tuple[str, ...]) -> Nodes:
    if len(set(activations)) != 1:
        raise ValueError(
            f"Nodes given as init need one activation, but activation={activations!r}."
        )
    keys = kind_of(activations[0]).keys
    if set(init) != set(keys):
        raise ValueError(
            f"With activation={activations[0]!r}, init needs the keys {keys}, not {tuple(init)}."
        )
    return given_nodes(activations[0], *(init[key] for key in keys))


def read_layer(estimator: Any, n_hidden: int) -> LayerSpec:
    names = estimator.activation
    names = names if isinstance(names, tuple | list) and names else (names,)
    activations = tuple(check_choice("activation", name, CHOICES) for name in names)
    init: str | Nodes
    if isinstance(estimator.init, Mapping):
        init = _read_nodes(estimator.init, activations)
        n_hidden, activations = init.size, activations[:1]
    else:
        init = check_choice("init", estimator.init, ("auto", *INITS))
    gain = check_number("gain", estimator.gain, low=0, strict=True, other=("auto",))
    scaling = read_scaling(estimator)
    if scaling == "auto" and (isinstance(init, Nodes) or init == "uniform"):
        scaling = "robust"
    links = check_choice("direct_links", estimator.direct_links, ("auto", True, False))
    gain, links = (None if value == "auto" else value for value in (gain, links))
    return LayerSpec(n_hidden, activations, init, gain, scaling, links)


def read_count(estimator: Any, name: str, other: tuple[Any, ...] = ()) -> Any:
    """Check a parameter that counts nodes or candidates: an integer from 1, or one of `other`."""
    value = getattr(estimator, name)
    return check_number(name, value, low=1, high=LARGEST_COUNT, integer=True, other=other)


def read_scaling(estimator: Any) -> str | None:
    return check_choice("scaling", estimator.scaling, ("auto", *SCALINGS))


def read_flag(estimator: Any, name: str) -> bool:
    return check_choice(name, getattr(estimator, name), (True, False))


def _read_levels(value: Any) -> tuple[float, ...]:
    """The parameter ``quantile``, which is a number or several."""
    levels = list(value) if np.iterable(value) and not isinstance(value, str) else [value]
    for level in levels or [value]:
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"quantile must be a number above 0 and below 1, not {level!r:.80}.")
        if levels.count(level) > 1:
            raise ValueError(f"quantile holds the level {level} more than once. Remove the repeat.")
    return tuple(map(float, levels))


def _read_power(value: Any) -> float:
    if not (isinstance(value, Real) and math.isfinite(value)) or 0 < float(value) < 1:
        raise ValueError(
            f"No Tweedie distribution has power={value!r:.80}. The power must be at least 1, such "
            "as 1.5 for amounts with zeros, or at most 0."
        )
    return float(value)


def _read_loss(estimator: Any) -> dict[str, Any]:
    """The fields of ``Settings`` for the loss."""
    if not hasattr(estimator, "loss"):
        return {}
    name, levels = check_choice("loss", estimator.loss, LOSSES), _read_levels(estimator.quantile)
    powers = {"poisson": 1.0, "gamma": 2.0, "tweedie": _read_power(estimator.power)}
    if name in powers:
        return {"loss": Tweedie(power=powers[name])}
    if name == "quantile":
        is_list = not isinstance(estimator.quantile, Real)
        return {"loss": Pinball(levels=levels), "levels": levels if is_list else ()}
    return {"loss": Huber() if name == "huber" else None}


def read_settings(estimator: Any, layer: LayerSpec, **particular: Any) -> Settings:
    """Check the common parameters. One that the estimator lacks takes its default."""

    def read(name: str, default: Any, *others: Any) -> Any:
        return check_choice(name, getattr(estimator, name, default), (default, *others))

    dtype, tensor_cores = read("dtype", "auto", "float32", "float64"), False
    if hasattr(estimator, "tensor_cores"):
        tensor_cores = read("tensor_cores", "auto", True, False)
    if tensor_cores is True and dtype == "float64":
        raise ValueError(
            "tensor_cores=True does not work with dtype='float64', as their answer is checked in "
            "float32. Use dtype='auto' or 'float32', or leave tensor_cores at its default."
        )
    choices = ("auto",) if hasattr(estimator, "transform") else ("auto", "each")
    alpha = check_number("alpha", getattr(estimator, "alpha", "auto"), low=0, other=choices)
    # A classifier's outputs are compared with each other, so they are judged as one.
    outputs = Outputs.SHARED if isinstance(estimator, RegressorMixin) else Outputs.POOLED
    outputs = Outputs.EACH if alpha == "each" else outputs
    leaves_precision = dtype == "auto" and particular.get("solver", "auto") == "auto"
    return Settings(
        layer=layer,
        dtype=dtype,
        resources=estimator._resources(),
        intercept=read("fit_intercept", True, False),
        options=Options(
            None if alpha in choices else alpha, outputs=outputs, allows_integers=leaves_precision
        ),
        verbose=hasattr(estimator, "verbose") and read("verbose", "auto", True, False, 0, 1),
        tensor_cores=tensor_cores,
        **_read_loss(estimator),
        **particular,
    )
