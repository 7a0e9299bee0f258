"""The activations. A new one needs an entry here, in both kinds of kernel, in files and in ONNX."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend import Activation, Array

# exp is slow where its result is subnormal, so its argument stays above these bounds.
_LEAST_EXPONENT = {"float32": -80.0, "float64": -700.0}


def _sigmoid(xp: Any, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))
    return xp.where(x >= 0, xp.ones_like(small), small) / (1 + small)


def _expit(halves: np.ndarray, out: np.ndarray) -> None:
    """The sigmoid from ``x / 2``. ``tanh(x / 2) / 2 + 1 / 2`` is inaccurate in the lower tail."""
    halves *= -2
    with np.errstate(over="ignore"):
        np.exp(halves, out=halves)
    halves += 1
    np.reciprocal(halves, out=out)


def _exp(x: np.ndarray, out: np.ndarray) -> None:
    np.exp(x.clip(_LEAST_EXPONENT[x.dtype.name], 0, out=x), out=out)


def _laplacian(x: np.ndarray, out: np.ndarray) -> None:
    np.sqrt(np.abs(x, out=x), out=x)  # rounding may have left it just above 0
    _exp(np.negative(x, out=x), out)


def _cauchy(x: np.ndarray, out: np.ndarray) -> None:
    np.abs(x, out=x)
    x += 1
    np.reciprocal(x, out=out)


def _relu(x: np.ndarray, out: np.ndarray) -> None:
    x.clip(0, np.inf, out=out)


def _tanh_derivatives(steepness: float) -> tuple[Callable[[Any, Array], Array], ...]:
    """The first two derivatives of ``c tanh(c x)``. With c = 1/2 they are the sigmoid's."""

    def first(xp: Any, x: Array) -> Array:
        return steepness**2 * (1 - xp.tanh(steepness * x) ** 2)

    return first, lambda xp, x: -2 * steepness * xp.tanh(steepness * x) * first(xp, x)


def _laplacian_slope(xp: Any, x: Array) -> Array:
    """At its centre, a cusp, it is taken as 0."""
    r = xp.sqrt(xp.maximum(-x, 1e-30))
    return xp.where(-x > 64 * float(xp.finfo(x.dtype).eps), xp.exp(-r) / (2 * r), 0.0)


def _portable_exp(xp: Any, x: Array) -> Array:
    return xp.exp(x)


#: Their order is part of what a seed means to a growing layer, so new ones go last.
ACTIVATIONS = {
    g.name: g
    for g in (
        Activation(
            "sigmoid",
            _sigmoid,
            _expit,
            _tanh_derivatives(0.5),
            input_scale=0.5,
            centred=np.tanh,
            usual_gain=2.0,
        ),
        Activation(
            "rbf", _portable_exp, _exp, (_portable_exp,) * 2, is_radial=True, usual_gain=2.0
        ),
        Activation("tanh", lambda xp, x: xp.tanh(x), np.tanh, _tanh_derivatives(1.0)),
        Activation(
            "relu",
            lambda xp, x: xp.clip(x, min=0.0),
            _relu,
            (lambda xp, x: xp.astype(x > 0, x.dtype),),
            is_homogeneous=True,
        ),
        Activation(
            "sine",
            lambda xp, x: xp.sin(x),
            np.sin,
            (lambda xp, x: xp.cos(x), lambda xp, x: -xp.sin(x)),
        ),
        Activation(
            "laplacian",
            lambda xp, x: xp.exp(-xp.sqrt(-x)),
            _laplacian,
            (_laplacian_slope,),
            is_radial=True,
        ),
        Activation(
            "cauchy",
            lambda xp, x: 1 / (1 - x),
            _cauchy,
            (lambda xp, x: 1 / (1 - x) ** 2,),
            is_radial=True,
            usual_gain=2.0,
        ),
    )
}
#: What the parameter ``activation`` takes.
CHOICES = "sigmoid", "rbf", "tanh", "relu", "sine"
ADDITIVE = tuple(name for name in CHOICES if not ACTIVATIONS[name].is_radial)
#: What ``kernel`` takes, each with the p of ``gamma = 1 / width ** p``.
KERNELS = {"rbf": 2, "laplacian": 1, "cauchy": 2}
