"""Out-of-sample errors, and the choice of a ridge or a rank from them."""

from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import HeldOut, Solution, ValidationRows
from gpuelm.linalg.rounding import ROUNDING_SHARE, has_unit_leverage
from gpuelm.planner.shape import Shape

#: Plain GCV undersmooths, so each degree of freedom counts this much.
GCV_INFLATION = 1.4
STEPS_PER_DECADE = 3


def alpha_grid(backend: Backend, floor: Array, largest: Array, length: int | None = None) -> Array:
    """Ridges, falling from one that leaves only the intercept to the least that rounding allows.

    `floor` and the `largest` eigenvalue are (..., 1). A given `length` spares the wait for them:
    the grid then counts from the floor, and repeats its top or stops short of it.
    """
    xp, steps = backend.xp, STEPS_PER_DECADE
    low, high = (xp.ceil(steps * xp.log10(end)) for end in (floor, xp.maximum(largest, floor)))
    length = length or int(xp.max(high - low)) + steps + 1
    above = length - 1 - backend.cast(backend.arange(0, length), "float64")
    exponents = xp.concat([high + 4 * steps, xp.minimum(low + above, high + steps)], axis=-1)
    return 10.0 ** (exponents / steps)


def left_out(backend: Backend, residuals: Array, leverage: Array, dtype: str) -> Array:
    """Divide float64 residuals by ``1 - leverage``. NaN marks where rounding hides the answer."""
    leverage = backend.cast(leverage, "float64")
    return residuals / backend.xp.where(has_unit_leverage(leverage, dtype), np.nan, 1 - leverage)


def held_out(rows: ValidationRows, targets: Array, residuals: Array) -> HeldOut:
    """Out-of-sample outputs, from the rows' weighted targets and out-of-sample residuals."""
    backend, xp = rows.problem.backend, rows.problem.backend.xp
    (known,) = xp.nonzero(xp.all(xp.isfinite(residuals), axis=1))
    root = xp.sqrt(rows.weight)[:, None]
    parts = targets / root, (targets - residuals) / root, rows.represented
    return HeldOut(backend, *(backend.take(part, known) for part in parts))


def residuals_of(block: Array, coef: Array, shape: Shape) -> tuple[Array, Array]:
    """A block's targets, and its residuals under coefficients of its dtype."""
    targets = block[:, shape.n_columns + 1 :]
    return targets, targets - block[:, : shape.n_unknowns] @ coef.T


class Errors:
    """Squared out-of-sample errors of the validation rows, (..., m, n), under n ever freer models.

    The rows are weighted, and the mean over the outputs is taken. The first model is the constant.
    `curve` is each model's mean error. Nothing here waits for the device.
    """

    def __init__(self, rows: ValidationRows, squares: Array) -> None:
        self._xp = xp = rows.problem.backend.xp
        # A row of leverage 1 has no leave-one-out error. If under 1% do, use the constant model's.
        unknown = xp.isnan(squares)
        few = xp.sum(xp.astype(unknown, xp.int32), axis=-2, keepdims=True) <= len(rows) // 100
        self._terms = rows.shares[:, None] * xp.where(unknown & few, squares[..., :1], squares)
        curve = xp.sum(self._terms, axis=-2)
        self.squares, self.curve = squares, xp.where(xp.isnan(curve), np.inf, curve)

    def best(self) -> Array:
        """The model of least error, (..., 1), or the constant if the gain is small and doubtful.

        Among many models one beats the constant by chance, even on pure noise. So a gain of under a
        tenth must exceed two standard errors.
        """
        xp, curve = self._xp, self.curve
        best = xp.argmin(curve, axis=-1, keepdims=True)
        is_large = xp.min(curve, axis=-1, keepdims=True) < 0.9 * curve[..., :1]
        with np.errstate(all="ignore"):
            gains = (self._terms[..., 0] - pick(xp, self._terms, best)) / curve[..., :1]
            return xp.where(is_large | is_significant(xp, gains, 2), best, 0)


def pick(xp: Any, table: Array, column: Array) -> Array:
    """A column, (..., 1), of each table, (..., m, n), with no wait for its number."""
    return xp.take_along_axis(table, column[..., None], axis=-1)[..., 0]


def is_significant(xp: Any, gains: Array, standard_errors: float) -> Array:
    """Whether the mean along the last axis, which is kept, is so many standard errors above 0."""
    error = xp.std(gains, axis=-1, keepdims=True) / gains.shape[-1] ** 0.5
    return xp.mean(gains, axis=-1, keepdims=True) > standard_errors * error


def by_ridge(
    coef: np.ndarray, outputs: HeldOut, alphas: np.ndarray, curve: np.ndarray, best: int
) -> Solution:
    """The solution at the `best` of falling ridges: coarse if the error still falls at the last."""
    last = np.flatnonzero(np.isfinite(curve)).max(initial=0)
    decade_up = int(np.argmin(np.abs(np.log10(alphas / alphas[best]) - 1)))
    falling = bool(best == last and curve[decade_up] > (1 + 2 * ROUNDING_SHARE) * curve[best])
    tried = {"alpha": alphas[::-1], "error": curve[::-1]}
    return Solution(coef, outputs, float(alphas[best]), curve=tried, coarse=falling)


def gcv(residual_squares: np.ndarray, freedom: np.ndarray, n_rows: int) -> np.ndarray:
    """Generalised cross-validation scores; infinite where the model uses up all the rows."""
    slack = 1 - GCV_INFLATION * freedom / n_rows
    return np.where(slack > 0, residual_squares / np.maximum(slack, 1e-9) ** 2, np.inf)
