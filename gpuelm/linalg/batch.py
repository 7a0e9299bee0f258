"""Several small ridge problems with the same rows and targets, solved together on the device."""

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.errors import Errors
from gpuelm.linalg.half import half_gram
from gpuelm.linalg.problem import ArrayProblem
from gpuelm.linalg.selection import left_out
from gpuelm.linalg.spectrum import Spectrum
from gpuelm.planner.shape import Options, Shape

# Enough ridges to reach from the rounding floor to well above a column's sum of squares.
_RIDGES = {"float32": 29, "float64": 55}


def solve_batch(
    backend: Backend,
    blocks: Array,
    Y: Array,
    weight: Array,
    first: int = 0,
    options: Options = Options(),  # noqa: B008
) -> tuple[Array, Array]:
    """Fit Y with an intercept, at each problem's ridge of least leave-one-out error.

    `blocks` is (C, N, n + 1 + K), with each matrix in its first n columns, and is overwritten.
    Returns the coefficients, (C, K, n + 1), and the weighted squared errors of the rows from
    `first` on, which are NaN where unknown. Unless the outputs are pooled, each has its own ridge.
    One that is best left to the constant has coefficients of 0. Unless N <= n, nothing is read from
    the device. With ``options.tensor_cores`` nothing checks the Gram matrices.
    """
    xp, (_, n_rows, width), dtype = backend.xp, blocks.shape, backend.dtype_of(blocks)
    n = width - 1 - Y.shape[1]
    shape = Shape(n_rows, n, Y.shape[1], True, dtype)
    blocks[..., n:] = backend.cast(xp.concat([xp.ones_like(Y[:, :1]), Y], axis=1), dtype)
    blocks[..., :n] -= xp.mean(blocks[..., :n], axis=1, keepdims=True)
    each = xp.unstack(blocks)
    problems = [ArrayProblem(backend, block[:, :n], Y, shape, weight, first) for block in each]
    outputs = "pooled" if options.outputs == "pooled" else "each"
    if shape.is_wide:
        coefs, squares = zip(*(_solve_wide(p, outputs) for p in problems), strict=True)
        return xp.stack(coefs), xp.stack(squares)
    blocks *= backend.cast(xp.sqrt(weight)[:, None], dtype)
    if options.tensor_cores:
        grams = [half_gram(backend, block, n_rows) for block in xp.unstack(blocks)]
    else:
        grams = [backend.zeros((width, width), dtype) for _ in problems]
        for block, gram in zip(xp.unstack(blocks), grams, strict=True):
            backend.syrk(block, gram)
    gram = backend.cast(xp.stack(grams), "float64")
    spectrum = Spectrum.of(backend, gram, shape, check=False)
    factors, rows = spectrum.ridges(gram, _RIDGES[dtype])[1], problems[0].validation_rows(n_rows)
    factors = xp.concat([factors[:, :1, :], factors[:, 1::2, :]], axis=1)  # every other one will do
    squares, leverage = spectrum.squares(blocks[:, first:, :], factors, slice(None), outputs)
    squares = squares * left_out(backend, 1.0, leverage[:, None, :, :], dtype) ** 2
    best = Errors.of(rows, squares).best()[..., None]
    factors = xp.where(best > 0, xp.take_along_axis(factors, best, axis=1), 0.0)
    squares = xp.take_along_axis(squares, best[..., None], axis=-1)[..., 0]
    return spectrum.coef(factors), xp.mean(squares, axis=1)


def _solve_wide(problem: ArrayProblem, kind: str) -> tuple[Array, Array]:
    backend, rows = problem.backend, problem.validation_rows(problem.shape.n_rows)
    found = solve_dual(problem, Options(outputs=kind))
    assert found.curve is not None and found.ridges is not None
    is_constant = found.ridges[:, None] == found.curve["alpha"][-1]
    is_weight = np.arange(problem.shape.n_unknowns) < problem.shape.n_columns
    coef, outputs = backend.upload(found.coef * ~(is_constant & is_weight)), found.held_out
    if len(outputs) < len(rows):
        return coef, rows.weight * np.nan
    return coef, rows.weight * backend.xp.mean((outputs.targets - outputs.outputs) ** 2, axis=1)
