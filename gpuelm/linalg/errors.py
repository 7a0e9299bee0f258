"""Curves of out-of-sample error, and which of their models to take.

Outputs are judged apart, or pooled as one. G is the number of curves: K, or 1 if pooled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.problem import ValidationRows

#: A signal is weak if the best model leaves more than this share of the constant's error.
WEAK = 0.75
# With fewer rows than this, a standard error means nothing.
_FEWEST_TESTED = 20
# The share of its variance that an output may lose to the ridge of least total error.
_TOLERATED_REGRET = 0.01
_OUTPUTS_AT_A_TIME = 16


class Training(NamedTuple):
    """In-sample errors: of the validation rows, (G, m, n), and their mean over all rows, (G, n)."""

    squares: Array
    mean: Array


@dataclass(frozen=True, eq=False)
class Errors:
    """The mean errors, (..., G, n), of n ever freer models, of which the first is the constant.

    `doubt` is the standard error of each one's gain over the first. Nothing here reads the device.
    """

    xp: Any
    curve: Array
    doubt: Array

    @classmethod
    def of(cls, rows: ValidationRows, squares: Array, training: Training | None = None) -> "Errors":
        """From the rows' weighted squared out-of-sample errors, (..., G, m, n).

        A sample cannot see a weak signal that all the rows can. There, given `training`, it only
        measures the optimism of the exact training error, which is far less noisy.
        """
        xp, shares = rows.problem.backend.xp, rows.shares
        # A row of leverage 1 has no leave-one-out error. If under 1% do, use the constant model's.
        unknown = xp.isnan(squares)
        few = xp.sum(xp.astype(unknown, xp.int32), axis=-2, keepdims=True) <= len(rows) // 100
        squares = xp.where(unknown & few, squares[..., :1], squares)
        with np.errstate(all="ignore"):
            curve = shares @ squares
            unit = xp.where(curve[..., :1] > 0, curve[..., :1], 1.0)
            gains = (squares[..., :1] - squares) * (shares[:, None] / unit[..., None])
            gains -= xp.mean(gains, axis=-2, keepdims=True)
            gains *= gains
            curve, variance = xp.where(xp.isnan(curve), np.inf, curve), xp.sum(gains, axis=-2)
            if training is not None:
                is_weak = xp.min(curve, axis=-1, keepdims=True) > WEAK * curve[..., :1]
                curve = xp.where(is_weak, curve - shares @ training.squares + training.mean, curve)
                variance = xp.where(is_weak, (rows.weight / rows.represented) @ gains, variance)
            return cls(xp, curve, xp.sqrt(variance) * unit * float(len(rows) >= _FEWEST_TESTED))

    @classmethod
    def in_parts(cls, errors_of: Callable[[slice], "Errors"], count: int, outputs: str) -> "Errors":
        """Join the errors of a few of `count` outputs at a time, which bounds their memory."""
        step = count if outputs == "pooled" else _OUTPUTS_AT_A_TIME
        parts = [errors_of(slice(k, min(k + step, count))) for k in range(0, count, step)]
        xp, curves, doubts = parts[0].xp, [p.curve for p in parts], [p.doubt for p in parts]
        return cls(xp, xp.concat(curves, axis=-2), xp.concat(doubts, axis=-2))

    def best(self, outputs: str = "each") -> Array:
        """Each curve's model, (..., G): that of least error, or the constant if that is doubtful.

        Among many models one beats the constant by chance, even on pure noise. So a gain of under a
        tenth must exceed two standard errors.
        """
        xp, curve, constant = self.xp, self.curve, self.curve[..., :1]
        best, least = (
            xp.argmin(curve, axis=-1, keepdims=True),
            xp.min(curve, axis=-1, keepdims=True),
        )
        doubt = xp.take_along_axis(self.doubt, best, axis=-1)
        learns = (least < 0.9 * constant) | (least + 2 * doubt < constant)
        if outputs == "shared" and curve.shape[-2] > 1:
            best = self._shared(learns, least)
            learns = learns & (xp.take(curve, best, axis=-1) < constant)
        return xp.where(learns, best, 0)[..., 0]

    def _shared(self, learns: Array, least: Array) -> Array:
        """The model of least total error or, if that spoils an output, of least greatest regret.

        An output's regret is the share of its variance that it loses beside its own best model. It
        can always fall back on the constant.
        """
        xp, constant = self.xp, self.curve[:, :1]
        with np.errstate(all="ignore"):
            regret = xp.where(learns, (xp.minimum(self.curve, constant) - least) / constant, 0.0)
        worst = xp.max(regret, axis=0)
        usual = xp.argmin(xp.sum(xp.where(learns, self.curve, 0.0), axis=0), keepdims=True)
        is_tolerated = xp.take(worst, usual) <= _TOLERATED_REGRET
        return xp.where(is_tolerated, usual, xp.argmin(worst, keepdims=True))


def pooled(xp: Any, values: Array, outputs: str, axis: int = 0) -> Array:
    """The outputs' values, or if they are pooled their mean, along an axis that is kept."""
    return xp.mean(values, axis=axis, keepdims=True) if outputs == "pooled" else values


def is_significant(xp: Any, gains: Array, standard_errors: float) -> Array:
    """Whether the mean along the last axis, which is kept, is so many standard errors above 0."""
    error = xp.std(gains, axis=-1, keepdims=True) / gains.shape[-1] ** 0.5
    return xp.mean(gains, axis=-1, keepdims=True) > standard_errors * error
