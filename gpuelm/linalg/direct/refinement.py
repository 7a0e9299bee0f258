"""Iterative refinement of an answer that came from a rounded Gram matrix.

One pass over the rows gives the answer's true gradient, which bounds how far its objective is above
the minimum. While that is over `tol`, the Gram matrix's own Cholesky factor preconditions further
passes. They reach ridges below the Gram matrix's rounding floor, as the rows are far more precise.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.direct.ridge import RidgeFit
from gpuelm.linalg.gram import Factor, Rounding
from gpuelm.linalg.krylov.preconditioned import solve_preconditioned
from gpuelm.linalg.leverage import correct_high, left_out, leverages_of, measure_rows
from gpuelm.linalg.operators import operator_of
from gpuelm.linalg.problem import Problem, Solution, ValidationRows, mean_square
from gpuelm.linalg.rounding import ROUNDING_SHARE, lost_in_rounding
from gpuelm.linalg.walk import STEEP
from gpuelm.planner.blocks import keep
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Options

# After this many steps the refinement has stalled, and a finer Gram matrix is the quicker way.
_MOST_STEPS = 10
# The number of steps grows as sqrt(factor's ridge / alpha), so a larger ratio would stall.
_LARGEST_RATIO = 100
_USUAL_RATIO = 10.0
# If refining lowers the objective by over this share, alpha was chosen from inaccurate errors.
_MOST_GAIN = 0.005
# A fall in the error by this share of the targets' variance shows in the third decimal of R².
_VISIBLE_GAIN = 1e-3


def _largest_ratio(factor: Factor, alpha: float, n_columns: int) -> float:
    """How many times the factor's matrix M may exceed the true one, in any direction.

    A large column, such as a weighted direct link, has a rounding floor far above alpha. At worst
    M is too large by that ratio, which would hold the refinement to a far stricter bound than it
    needs. If the surplus ridge S of those few columns is at most λ M, it is only 1 / (1 - λ).
    """
    backend, ridge = factor.backend, factor.ridge[:n_columns]
    heavy = np.flatnonzero(ridge > _USUAL_RATIO * alpha)
    if not 0 < len(heavy) <= n_columns // 4:
        return np.inf
    roots = np.zeros((len(heavy), len(factor.ridge)))
    roots[np.arange(len(heavy)), heavy] = np.sqrt(ridge[heavy] - alpha)
    Z = factor.half_solve(backend.upload(roots))
    share = np.linalg.eigvalsh(backend.to_host(Z @ Z.T))[-1]
    # The factor of 2 leaves room for the rounding errors in M.
    return _USUAL_RATIO if share < 1 - 2 / _USUAL_RATIO else np.inf


def refine(
    problem: Problem,
    gram: Array,
    rows: ValidationRows,
    proposal: Solution,
    options: Options,
    rounding: Rounding,
) -> Solution:
    """The refined answer, which still `needs_precision` if the refinement was not enough.

    If the proposal chose the least ridge that rounding allowed, this goes a decade lower.
    """
    backend, shape, n = problem.backend, problem.shape, problem.shape.n_columns
    stalled = replace(proposal, needs_precision=True)
    if np.ptp(proposal.ridges):  # one factor serves one ridge
        return stalled
    first_alpha = float(proposal.ridges[0])
    goes_lower = options.alpha is None and proposal.needs_precision
    alpha = first_alpha / 10 if goes_lower else first_alpha
    ridge = RidgeFit(backend, gram, shape, first_alpha, rounding)
    factor = ridge.factor
    assert factor is not None
    share = alpha / float(np.median(factor.ridge[:n]))
    if share < 1 / _LARGEST_RATIO:
        return stalled

    problem.progress.stage("Refining", 2, "passes")
    spare = problem.budget.less(3 * square_bytes(shape))
    most_steps = min(options.max_iter or _MOST_STEPS, _MOST_STEPS)
    # A first pass that only checks the answer is usually the last, and so keeps nothing.
    keeps_rows = options.keeps_rows and proposal.needs_precision and shape.local
    operator = operator_of(problem, keep(shape, spare) if keeps_rows else None)
    tol = options.tol or (ROUNDING_SHARE if goes_lower else None)
    last = solve_preconditioned(
        operator,
        factor,
        ridge.diagonal,
        alpha,
        start=ridge.coef,
        tol=tol,
        max_steps=most_steps,
        largest_ratio=_largest_ratio(factor, alpha, n),
    )
    del operator
    norm = np.sqrt(ridge.diagonal[:n].sum())
    if not last.converged or lost_in_rounding(shape, norm, last.coef, last.objective.sum()):
        return stalled

    refined = replace(proposal, coef=last.coef, n_iter=2 + last.n_steps, needs_precision=False)
    if last.n_steps or goes_lower:
        leverages = leverages_of(backend, factor, shape.n_unknowns, options.seed)
        _, residuals, leverage = measure_rows(rows, last.coef, spare, leverages)
        correct_high(rows, factor, leverage, spare, share)
        residuals = rows.unweighted(left_out(residuals, leverage, shape.dtype))
        refined = replace(refined, residuals=residuals)
    if goes_lower:
        return _better_ridge(proposal, replace(refined, ridges=np.array([alpha])), rows)
    return stalled if options.alpha is None and last.gain > _MOST_GAIN else refined


def _better_ridge(upper: Solution, lower: Solution, rows: ValidationRows) -> Solution:
    """The better of two solutions whose ridges are a decade apart.

    If the lower ridge gains much, still lower ones may too, so the answer `needs_precision`.
    """
    assert upper.curve is not None
    old, new = (mean_square(solution.residuals, rows.represented) for solution in (upper, lower))
    alphas, errors = upper.curve["alpha"], upper.curve["error"]
    curve = {"alpha": np.r_[lower.ridges, alphas], "error": np.r_[errors[0] * new / old, errors]}
    keeps_falling = new < STEEP * old or old - new > _VISIBLE_GAIN * errors[-1]
    better = lower if new < old else upper
    return replace(better, curve=curve, n_iter=lower.n_iter, needs_precision=bool(keeps_falling))
