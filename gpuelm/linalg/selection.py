"""The ridges and ranks to choose among, and a solver's out-of-sample residuals and outputs."""

from collections.abc import Callable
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


def usual_ridge(diagonal: np.ndarray, weight: float) -> float:
    """Where a search starts: ten times a column's variance, from the Gram matrix's diagonal."""
    return float(10 * np.median(diagonal) / weight)


def rank_grid(full_rank: int) -> np.ndarray:
    """Every rank up to 50, and then steps of 2%."""
    ranks = np.minimum([*range(50), *(50 * 1.02 ** np.arange(500))], full_rank)
    return np.unique(ranks.astype(np.int64))


def left_out(backend: Backend, residuals: Array, leverage: Array, dtype: str) -> Array:
    """Divide float64 residuals by ``1 - leverage``. NaN marks where rounding hides the answer."""
    leverage = backend.cast(leverage, "float64")
    return residuals / backend.xp.where(has_unit_leverage(leverage, dtype), np.nan, 1 - leverage)


def held_out(rows: ValidationRows, targets: Array, residuals: Array) -> HeldOut:
    """Out-of-sample outputs, from the rows' weighted targets and out-of-sample residuals."""
    backend, xp = rows.problem.backend, rows.problem.backend.xp
    (known,) = xp.nonzero(xp.all(xp.isfinite(residuals), axis=1))
    root = xp.sqrt(rows.weight)[:, None]
    targets = targets / root if rows.offset is None else targets / root + rows.offset
    parts: tuple[Array, ...] = targets, targets - residuals / root, rows.represented, rows.positions
    parts += () if rows.offset is None else (rows.offset,)
    return HeldOut(backend, *(backend.take(part, known) for part in parts))


def residuals_of(block: Array, coef: Array, shape: Shape) -> tuple[Array, Array]:
    """A block's targets, and its residuals under coefficients of its dtype."""
    targets = block[:, shape.n_columns + 1 :]
    return targets, targets - block[:, : shape.n_unknowns] @ coef.T


def for_each(
    backend: Backend, choices: np.ndarray, solve: Callable[[Any], tuple[np.ndarray, Array]]
) -> tuple[np.ndarray, Array]:
    """Each output's coefficients and residuals, (m, K), from ``solve`` at its own choice."""
    first, *others = np.unique(choices).tolist()
    coef, residuals = solve(first)
    for choice in others:
        (more, theirs), is_own = solve(choice), choices == choice
        coef = np.where(is_own[:, None], more, coef)
        residuals = backend.xp.where(backend.upload(is_own), theirs, residuals)
    return coef, residuals


def by_ridge(
    coef: np.ndarray, outputs: HeldOut, alphas: np.ndarray, curves: np.ndarray, best: np.ndarray
) -> Solution:
    """The solution at each curve's `best` of falling ridges: coarse if one falls at the last."""
    best, rows = best.astype(np.int64), np.arange(len(curves))
    last = np.flatnonzero(np.isfinite(curves).all(axis=0)).max(initial=0)
    decade_up = np.argmin(np.abs(np.log10(alphas / alphas[best, None]) - 1), axis=1)
    falls = curves[rows, decade_up] > (1 + 2 * ROUNDING_SHARE) * curves[rows, best]
    tried, ridges = {"alpha": alphas[::-1], "error": curves.mean(axis=0)[::-1]}, alphas[best]
    coarse = bool((falls & (best == last)).any())
    return Solution(coef, outputs, float(ridges.min()), curve=tried, coarse=coarse, ridges=ridges)


def gcv(residual_squares: np.ndarray, freedom: np.ndarray, n_rows: int) -> np.ndarray:
    """Generalised cross-validation scores; infinite where the model uses up all the rows."""
    slack = 1 - GCV_INFLATION * freedom / n_rows
    return np.where(slack > 0, residual_squares / np.maximum(slack, 1e-9) ** 2, np.inf)
