"""The direct solver: gather the Gram matrix, solve from it, and refine the answer if need be."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.direct.dual import solve_dual
from gpuelm.linalg.direct.factors import choose_by_factors
from gpuelm.linalg.direct.refinement import refine
from gpuelm.linalg.direct.ridge import choose_by_spectrum, solve_at_ridge
from gpuelm.linalg.gram import Rounding, gather_gram, gather_int8_gram, gather_integer_gram
from gpuelm.linalg.half import gather_half_gram
from gpuelm.linalg.problem import Problem, Solution, ValidationRows, mean_square
from gpuelm.linalg.rounding import ROUNDING_SHARE
from gpuelm.planner.costs import prefers_factors, sums_in_int16
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options


def _gram_of(problem: Problem, options: Options) -> Array:
    if sums_in_int16(problem.shape.width, problem.shape.dtype, options, problem.backend.rates):
        return problem.total(partial(gather_integer_gram, bits=16))[:-1, :]
    return problem.total(gather_gram)


def _noise_sways_the_choice(
    rounding: Rounding, solution: Solution, rows: ValidationRows, gram: Array
) -> bool:
    """Whether rounding the rows has moved any output's residuals by a notable share of their size.

    Refinement would mend the answer at the chosen ridge, but not the errors that chose it.
    """
    if rounding.noise is None or solution.coef is None:
        return False
    n = rows.problem.shape.n_columns
    moved = solution.coef[:, :n] ** 2 @ rounding.noise[:n] + rounding.noise[n + 1 :]
    errors = [mean_square(column[:, None], rows.represented) for column in solution.residuals.T]
    return not (moved <= ROUNDING_SHARE * float(gram[n, n]) * np.array(errors)).all()


def solve_direct(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``N L² + O(L³)`` operations."""
    backend, shape, alpha = problem.backend, problem.shape, options.alpha
    if shape.is_wide or problem.is_kernel:
        return solve_dual(problem, options)
    rows = problem.validation_rows(SAMPLE_ROWS if alpha is None else calibration_rows(shape.n_rows))
    has_start = options.start_alpha is not None
    by_factors = alpha is None and prefers_factors(shape, backend, options.outputs, has_start)
    validates_all = by_factors and len(rows) == shape.n_rows
    rows = rows.stored() if validates_all else rows

    rounding, gram_dtype = Rounding(), options.gram_dtype
    if problem.known_gram is not None:
        gram, gram_dtype = backend.upload(problem.known_gram), None
    elif gram_dtype == "int8":
        gram, rounding = gather_int8_gram(rows.problem if validates_all else problem)
    elif gram_dtype:
        gram, is_half = gather_half_gram(problem)
        gram_dtype = gram_dtype if is_half else None
    elif validates_all:  # so A is made only once
        gram = _gram_of(rows.problem, options)
    else:
        gram, rounding = _gram_of(problem, options), Rounding.averaged(problem)

    problem.progress.stage("Solving")
    if alpha is not None:
        solution = solve_at_ridge(gram, shape, rows, alpha, Rounding(noise=rounding.noise))
    elif by_factors:
        rows = rows if validates_all else rows.stored()
        try:
            solution = choose_by_factors(gram, shape, rows, options, rounding)
        except np.linalg.LinAlgError:  # the rounding errors of large, collinear columns can add up
            solution = choose_by_spectrum(gram, shape, rows, options.outputs)
    else:
        solution = choose_by_spectrum(gram, shape, rows, options.outputs)
    if alpha is None and _noise_sways_the_choice(rounding, solution, rows, gram):
        return replace(solution, needs_precision=True)
    if options.gram_dtype or (options.refines and solution.needs_precision):
        solution = refine(problem, gram, rows, solution, options, rounding)
    return replace(solution, gram_dtype=gram_dtype)
