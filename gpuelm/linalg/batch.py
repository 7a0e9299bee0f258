"""Several small ridge problems with the same rows and targets, solved together on the device."""

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.half import half_gram
from gpuelm.linalg.problem import ArrayProblem
from gpuelm.linalg.selection import pick
from gpuelm.linalg.spectrum import Spectrum
from gpuelm.planner.shape import Shape

# Enough ridges to reach from the rounding floor to well above a column's sum of squares.
_RIDGES = {"float32": 29, "float64": 55}


def solve_batch(
    backend: Backend, blocks: Array, Y: Array, weight: Array, first: int = 0, is_half: bool = False
) -> tuple[Array, Array]:
    """Fit Y with an intercept, at each problem's ridge of least leave-one-out error.

    `blocks` is (C, N, n + 1 + K), with each matrix in its first n columns, and is overwritten.
    Returns the coefficients, (C, K, n + 1), and the weighted squared errors of the rows from
    `first` on, which are NaN where unknown. Unless N <= n, nothing is read from the device.
    With `is_half`, the Gram matrices are made on tensor cores, and nothing checks them.
    """
    xp, (_, n_rows, width), dtype = backend.xp, blocks.shape, backend.dtype_of(blocks)
    n = width - 1 - Y.shape[1]
    shape = Shape(n_rows, n, Y.shape[1], True, dtype)
    blocks[..., n:] = backend.cast(xp.concat([xp.ones_like(Y[:, :1]), Y], axis=1), dtype)
    blocks[..., :n] -= xp.mean(blocks[..., :n], axis=1, keepdims=True)
    each = xp.unstack(blocks)
    problems = [ArrayProblem(backend, block[:, :n], Y, shape, weight, first) for block in each]
    if shape.is_wide:
        coefs, squares = zip(*map(_solve_wide, problems), strict=True)
        return xp.stack(coefs), xp.stack(squares)
    blocks *= backend.cast(xp.sqrt(weight)[:, None], dtype)
    if is_half:
        grams = [half_gram(backend, block, n_rows) for block in xp.unstack(blocks)]
    else:
        grams = [backend.zeros((width, width), dtype) for _ in problems]
        for block, gram in zip(xp.unstack(blocks), grams, strict=True):
            backend.syrk(block, gram)
    gram = backend.cast(xp.stack(grams), "float64")
    spectrum = Spectrum.of(backend, gram, shape, check=False)
    factors, rows = spectrum.ridges(gram, _RIDGES[dtype])[1], problems[0].validation_rows(n_rows)
    errors = spectrum.leave_one_out(rows, factors, blocks[:, first:, :])[0]
    best = errors.best()
    return spectrum.coef(pick(xp, factors.mT, best)[:, None, :]), pick(xp, errors.squares, best)


def _solve_wide(problem: ArrayProblem) -> tuple[Array, Array]:
    backend, rows = problem.backend, problem.validation_rows(problem.shape.n_rows)
    found = solve_dual(problem, None)
    coef, outputs = backend.upload(found.coef), found.held_out
    if len(outputs) < len(rows):
        return coef, rows.weight * np.nan
    return coef, rows.weight * backend.xp.mean((outputs.targets - outputs.outputs) ** 2, axis=1)
