"""The activations. A new one needs an entry here, in kernels/nodes.cuh, in files and in ONNX."""

from typing import Any

import numpy as np

from gpuelm.backend import Activation, Array

# exp is slow where its result is subnormal, so its argument stays above these bounds.
_LEAST_EXPONENT = {"float32": -80.0, "float64": -700.0}


def _sigmoid(xp: Any, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))
    return xp.where(x >= 0, xp.ones_like(small), small) / (1 + small)


def _expit(halves: np.ndarray, out: np.ndarray) -> None:
    """To full relative accuracy, which ``tanh(x / 2) / 2 + 1 / 2`` lacks in the lower tail."""
    halves *= -2
    with np.errstate(over="ignore"):
        np.exp(halves, out=halves)
    halves += 1
    np.reciprocal(halves, out=out)


def _exp(x: np.ndarray, out: np.ndarray) -> None:
    np.exp(x.clip(_LEAST_EXPONENT[x.dtype.name], 0, out=x), out=out)


def _relu(x: np.ndarray, out: np.ndarray) -> None:
    x.clip(0, np.inf, out=out)


#: Their order is part of what a seed means to a growing layer, so new ones go last.
ACTIVATIONS = {
    g.name: g
    for g in (
        Activation("sigmoid", _sigmoid, _expit, input_scale=0.5, centred=np.tanh, usual_gain=2.0),
        Activation("rbf", lambda xp, x: xp.exp(x), _exp, is_radial=True, usual_gain=2.0),
        Activation("tanh", lambda xp, x: xp.tanh(x), np.tanh),
        Activation("relu", lambda xp, x: xp.clip(x, min=0.0), _relu, is_homogeneous=True),
        Activation("sine", lambda xp, x: xp.sin(x), np.sin),
    )
}
