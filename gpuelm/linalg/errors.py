"""Curves of out-of-sample error, and which of their models to take. All of it is on the host.

G is the number of curves: one for each of the K outputs, or 1 if they are pooled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuelm.linalg.problem import ValidationRows
from gpuelm.planner.shape import Outputs

#: A signal is weak if the best model leaves more than this share of the constant model's error.
WEAK = 0.75
# The share of its variance that an output may lose to the ridge of least total error.
_TOLERATED_REGRET = 0.01
_OUTPUTS_AT_A_TIME = 16


class Training(NamedTuple):
    """In-sample errors: of the validation rows, (G, m, n), and their mean over all rows, (G, n)."""

    squares: np.ndarray
    mean: np.ndarray


class Summary(NamedTuple):
    """All that ``Errors`` needs of the rows, (G, n) each. A column depends on no other model."""

    curve: np.ndarray
    #: The same from the training errors, for a weak signal.
    weak_curve: np.ndarray

    @classmethod
    def of(
        cls,
        rows: ValidationRows,
        squares: np.ndarray,
        constant: np.ndarray,
        training: Training | None,
    ) -> "Summary":
        """As ``Errors.of``. `constant`, (G, m, 1), has the constant model's squares."""
        shares = rows.shares
        # A row of leverage 1 has no leave-one-out error. If under 1% do, use the constant model's.
        is_unknown = np.isnan(squares)
        are_few = is_unknown.sum(axis=1, keepdims=True) <= len(rows) // 100
        squares = np.where(is_unknown & are_few, constant, squares)
        with np.errstate(all="ignore"):
            curve = shares @ squares
            curve[np.isnan(curve)] = np.inf
            if training is None or not rows.are_typical:
                return cls(curve, curve)
            return cls(curve, curve - shares @ training.squares + training.mean)


@dataclass(frozen=True, eq=False)
class Errors:
    """The mean errors, (G, n), of n models in order of falling regularisation.

    The first model is the constant.
    """

    curve: np.ndarray

    @classmethod
    def of(
        cls, rows: ValidationRows, squares: np.ndarray, training: Training | None = None
    ) -> "Errors":
        """From the rows' weighted squared out-of-sample errors, (G, m, n).

        A sample cannot see a weak signal that all the rows can. There, given `training`, the error
        is the exact training error plus its optimism on the sample, which is far less noisy.
        """
        return cls.joined([Summary.of(rows, squares, squares[..., :1], training)])

    @classmethod
    def joined(cls, summaries: list[Summary]) -> "Errors":
        """From the summaries of the models, in order."""
        whole = Summary(*(np.hstack(parts) for parts in zip(*summaries, strict=True)))
        is_weak = whole.curve.min(axis=1, keepdims=True) > WEAK * whole.curve[:, :1]
        return cls(np.where(is_weak, whole.weak_curve, whole.curve))

    @classmethod
    def in_parts(
        cls, errors_of: Callable[[slice], "Errors"], n_outputs: int, outputs: Outputs
    ) -> "Errors":
        """Join the errors of a few outputs at a time, which bounds their memory."""
        step = n_outputs if outputs is Outputs.POOLED else _OUTPUTS_AT_A_TIME
        parts = [errors_of(slice(k, min(k + step, n_outputs))) for k in range(0, n_outputs, step)]
        return cls(np.vstack([part.curve for part in parts]))

    def best(self, outputs: Outputs = Outputs.EACH) -> np.ndarray:
        """Each curve's model, (G,): that of least error, or a shared one if it beats the mean."""
        best = self.curve.argmin(axis=1)
        if outputs is not Outputs.SHARED or not best.any():
            return best
        shared = _shared_model(self.curve[best > 0])
        return np.where(self.curve[:, shared] < self.curve[:, 0], shared, 0)


def _shared_model(curve: np.ndarray) -> np.ndarray:
    """The model of least total error or, if that spoils an output, of least greatest regret.

    An output's regret is the share of its variance that it loses beside its own best model, times
    the share that this explains, since a small gain may be chance. It can always stay constant.
    """
    constant = curve[:, :1]
    with np.errstate(all="ignore"):
        regret = (np.minimum(curve, constant) - curve.min(axis=1, keepdims=True)) / constant
        regret *= 1 - curve.min(axis=1, keepdims=True) / constant
    worst, usual = np.nan_to_num(regret).max(axis=0), curve.sum(axis=0).argmin()
    return np.asarray(usual if worst[usual] <= _TOLERATED_REGRET else worst.argmin())


def pooled(values: np.ndarray, outputs: Outputs) -> np.ndarray:
    """The outputs' values, or if they are pooled their mean. The first axis is kept."""
    return values.mean(axis=0, keepdims=True) if outputs is Outputs.POOLED else values
