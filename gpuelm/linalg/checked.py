"""The direct solver on tensor cores: float16 proposes, and the problem's own dtype checks.

The Gram matrix from float16 gives an answer. One pass over the rows gives its true gradient, which
bounds how far its objective is above the minimum. While that is over `tol`, the same factor
preconditions further steps.
"""

from dataclasses import replace

import numpy as np

from gpuelm.linalg.direct import choose_ridge, left_out_by_factor
from gpuelm.linalg.gram import Factor
from gpuelm.linalg.half import gather_half_gram
from gpuelm.linalg.operators import RereadOperator
from gpuelm.linalg.preconditioned import PreconditionedRidge
from gpuelm.linalg.problem import Problem, Solution
from gpuelm.linalg.rounding import lost_in_rounding
from gpuelm.linalg.selection import held_out
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

# After this many steps the factor has stalled, and a Gram matrix in float32 is the quicker way.
_MOST_STEPS = 10
# If the steps gain more than this share, the errors that chose the ridge were not the true ones.
_MOST_GAIN = 0.005


def solve_checked(problem: Problem, options: Options) -> Solution:
    """As ``solve_direct``, for N > L and a ridge above 0. Discard it if coarse or not converged."""
    backend, shape = problem.backend, problem.shape
    gram, n_half_parts = gather_half_gram(problem)
    problem.progress.stage("Solving")
    chosen = None if options.alpha else choose_ridge(problem, gram, options.outputs, options.near)
    if chosen and (chosen.coarse or np.any(chosen.ridges != chosen.alpha)):
        return replace(chosen, coarse=True)  # the check is for one ridge
    alpha, start = (chosen.alpha, backend.upload(chosen.coef)) if chosen else (options.alpha, None)
    assert alpha is not None

    ridge = PreconditionedRidge(RereadOperator(problem), gram, is_half=True)
    problem.progress.stage("Checking", 2, "passes")
    found = ridge.solve(
        alpha, start, options.tol, min(options.max_iter or _MOST_STEPS, _MOST_STEPS)
    )
    coef, n_half_parts = backend.fetch(found.coef, n_half_parts)
    norm = np.sqrt(ridge.diagonal[: shape.n_columns].sum())
    coarse = lost_in_rounding(shape, norm, coef, found.objective.sum())
    if chosen and not found.n_steps:
        outputs = chosen.held_out
    else:
        assert isinstance(found.factor, Factor)
        rows = problem.validation_rows(SAMPLE_ROWS if chosen else calibration_rows(shape.n_rows))
        outputs = held_out(rows, *left_out_by_factor(rows, found.factor, found.coef))
    coarse = coarse or (chosen is not None and found.gain > _MOST_GAIN)
    return Solution(
        coef,
        outputs,
        alpha,
        n_iter=2 + found.n_steps,
        curve=chosen.curve if chosen else None,
        coarse=coarse,
        converged=found.converged,
        tensor_cores=bool(n_half_parts),
    )
