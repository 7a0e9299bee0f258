"""The activations. A new one needs an entry here, in kernels/nodes.cuh, in files and in ONNX."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend.nodes import Activation
from gpuelm.backend.portable import Array

# exp is slow where its result is subnormal, so its argument stays above these bounds.
_LEAST_EXPONENT = {"float32": -80.0, "float64": -700.0}


@dataclass(frozen=True, eq=False)
class Function(Activation):
    """The search starts at `usual_gain`, and leaves it there if g(c x) is c g(x)."""

    usual_gain: float = 1.0
    is_homogeneous: bool = False


def _sigmoid(xp: Any, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))
    return xp.where(x >= 0, xp.ones_like(small), small) / (1 + small)


def _sigmoid_in_place(halves: np.ndarray, out: np.ndarray) -> None:
    """To full relative accuracy, which ``tanh(x / 2) / 2 + 1 / 2`` lacks in the lower tail."""
    halves *= -2
    with np.errstate(over="ignore"):
        np.exp(halves, out=halves)
    halves += 1
    np.reciprocal(halves, out=out)


def _exp_in_place(x: np.ndarray, out: np.ndarray) -> None:
    np.exp(x.clip(_LEAST_EXPONENT[x.dtype.name], 0, out=x), out=out)


#: Their order is part of what a seed means to a growing layer, so new ones go last.
ACTIVATIONS = {
    function.name: function
    for function in (
        Function(
            "sigmoid", _sigmoid, _sigmoid_in_place, input_scale=0.5, centred=np.tanh, usual_gain=2.0
        ),
        Function("rbf", lambda xp, x: xp.exp(x), _exp_in_place, is_radial=True, usual_gain=2.0),
        Function("tanh", lambda xp, x: xp.tanh(x), np.tanh),
        Function(
            "relu",
            lambda xp, x: xp.clip(x, min=0.0),
            lambda x, out: x.clip(0, np.inf, out=out),
            is_homogeneous=True,
        ),
        Function("sine", lambda xp, x: xp.sin(x), np.sin),
    )
}
