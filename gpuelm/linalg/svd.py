"""The pseudoinverse and truncated SVD, through a QR factorisation by row blocks."""

from functools import reduce

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.problem import Problem, Solution
from gpuelm.linalg.rounding import checked_squares, rank_tolerance
from gpuelm.linalg.selection import gcv, held_out, rank_grid
from gpuelm.linalg.spectrum import Spectrum, left_out_by_leverage
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options


def _triangle(problem: Problem) -> Array:
    """R of ``[A | 1 | Y] = Q R``. Each step factors the R so far, stacked on more rows."""
    backend, shape = problem.backend, problem.shape
    (workers, size), per_step = problem.passes().qr()

    def factor(parts: list[Array]) -> Array:
        return backend.qr(backend.xp.concat(parts, axis=0))

    def task(start: int, stop: int) -> Array:
        parts, pending = [], 0
        for first, block in problem.blocks(start, stop, size):
            parts.append(backend.xp.asarray(block, copy=True))
            pending += block.shape[0]
            if pending + size > per_step or first + block.shape[0] == stop:
                problem.progress.advance(pending)
                parts, pending = [factor(parts)], 0
        return parts[0]

    problem.progress.stage("QR factorisation", shape.n_rows, "rows")
    return reduce(lambda a, b: factor([a, b]), backend.split(task, shape.n_rows, workers))


def _decompose(problem: Problem) -> tuple[Spectrum, np.ndarray]:
    """The spectrum up to the numerical rank, and the residual sum of squares at each rank."""
    backend, shape, n = problem.backend, problem.shape, problem.shape.n_columns
    xp = backend.xp
    R = backend.cast(_triangle(problem), "float64")
    problem.progress.stage("Solving")
    largest = checked_squares(backend.to_host(xp.sum(R * R, axis=0)))[:n].max()
    weight = R[:, n : n + 1].T @ R[:, n : n + 1]
    means = (R[:, n] @ R) * (float(shape.intercept) / weight)
    R = R - R[:, n : n + 1] * means
    U, values, Vt = backend.svd(R[:, :n])
    projected, totals = R[:, n + 1 :].T @ U, xp.sum(R[:, n + 1 :] ** 2, axis=0)
    s, explained, total = backend.fetch(values, xp.sum(projected**2, axis=0), xp.sum(totals))
    # Centring leaves rounding errors at the scale that the columns had before.
    cutoff = rank_tolerance(shape.n_rows, n, shape.dtype) * max(s[0], np.sqrt(largest))
    rank = int(np.sum(s > max(cutoff, np.finfo(shape.dtype).tiny ** 0.4)))  # 1 / s² must exist
    kept, squares = max(rank, 1), np.maximum(total - np.cumsum([0, *explained[:rank]]), 0)
    values, moments = values[:kept] ** 2, projected[:, :kept] * values[:kept]
    parts = values, Vt[:kept, :].T, moments, totals[:, None], means, weight
    return Spectrum(backend, shape, *parts), squares


def solve_svd(problem: Problem, options: Options) -> Solution:
    """Keep the `rank` largest singular values, damped by `alpha`, in ``2 N L² + O(L³)``.

    With "auto", outputs that are not pooled get their own ranks, and the largest is reported.
    """
    backend, shape, alpha = problem.backend, problem.shape, options.alpha or 0.0
    spectrum, residual_squares = _decompose(problem)
    full_rank, curve = len(residual_squares) - 1, None
    if options.rank == "auto":
        ranks = rank_grid(full_rank)
    elif options.rank == "gcv":
        values, weight = backend.fetch(spectrum.values[:full_rank], spectrum.weight[0, 0])
        share = values / (values + alpha)
        regained = np.cumsum([0, *(-np.diff(residual_squares) * (1 - share) ** 2)])
        freedom = shape.intercept + np.cumsum([0, *share])
        scores = gcv(residual_squares + regained, freedom, shape.n_rows)
        ranks = np.array([np.argmin(scores)])
        curve = {"rank": np.arange(full_rank + 1), "error": scores / (weight * shape.n_targets)}
    else:
        ranks = np.array([full_rank if options.rank is None else min(int(options.rank), full_rank)])

    ranks, chooses = ranks.astype(np.int64), options.rank == "auto"
    kept = backend.arange(0, spectrum.values.shape[0]) < backend.upload(ranks[:, None])
    filter_factors = 1 / backend.xp.where(kept, spectrum.values + alpha, np.inf)
    rows = problem.validation_rows(SAMPLE_ROWS if chooses else calibration_rows(shape.n_rows))
    judged = options.outputs if chooses else "pooled"
    errors, leverage = spectrum.leave_one_out(rows, filter_factors, judged)
    best = errors.best()
    coef = spectrum.coef(backend.take(filter_factors, best))
    leverage = backend.xp.take(leverage, best, axis=1)
    outputs = held_out(rows, *left_out_by_leverage(rows, coef, leverage))
    if shape.is_wide and len(outputs) < len(rows):  # the fit interpolates: every leverage is 1
        outputs = solve_dual(problem, Options(alpha)).held_out
    coef, curves, best = backend.fetch(coef, errors.curve, best)
    if chooses:
        curve = {"rank": ranks, "error": curves.mean(axis=0)}
    return Solution(coef, outputs, alpha, int(ranks[int(best.max())]), curve=curve)
