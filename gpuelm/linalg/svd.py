"""The pseudoinverse and truncated SVD, through a QR factorisation by row blocks."""

from functools import reduce

import numpy as np

from gpuelm.backend.portable import Array
from gpuelm.linalg.direct import is_wide
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.problem import Options, Problem, Shape, Solution
from gpuelm.linalg.rounding import checked_squares, rank_tolerance
from gpuelm.linalg.selection import SELECTION_ROWS, calibration_rows, gcv
from gpuelm.linalg.spectrum import Spectrum, outputs_by_leverage


def svd_bytes(shape: Shape, options: Options) -> int:
    """The least working memory: R, its SVD and LAPACK's workspace."""
    return 64 * shape.width * min(shape.width, shape.n_rows)


def _triangle(problem: Problem) -> Array:
    """R of ``[A | 1 | Y] = Q R``. Each step factors the R so far, stacked on more rows."""
    backend, shape = problem.backend, problem.shape
    row = 40 * shape.width  # the blocks, their stack, and copies inside the factorisation
    held = row * min(shape.width, shape.n_rows)
    workers, size = problem.plan(2 * shape.width**2, 2 * held, problem.budget.limit)
    fitting = (problem.budget.limit / workers - held) // (2 * row + problem.row_bytes)
    per_step = int(max(1, min(fitting, max(8 * shape.width, size))))
    size = min(size, per_step)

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

    problem.progress.stage("QR factorisation", shape.n_rows)
    workers = min(workers, 1 + shape.n_rows // (4 * shape.width))
    return reduce(lambda a, b: factor([a, b]), backend.split(task, shape.n_rows, workers))


def _decompose(problem: Problem) -> tuple[Spectrum, np.ndarray]:
    """The spectrum up to the numerical rank, and the residual sum of squares at each rank."""
    backend, shape, n = problem.backend, problem.shape, problem.shape.n_columns
    R = backend.cast(_triangle(problem), "float64")
    problem.progress.stage("Solving")
    largest = checked_squares(backend.to_host(backend.xp.sum(R * R, axis=0)))[:n].max()
    weight = float(R[:, n] @ R[:, n])
    means = (R[:, n] @ R) * (shape.intercept / weight)
    R = R - R[:, n : n + 1] * means
    U, s, Vt = backend.svd(R[:, :n])
    s, means = backend.to_host(s), backend.to_host(means)
    # Centring leaves rounding errors at the scale that the columns had before.
    cutoff = rank_tolerance(shape.n_rows, n, shape.dtype) * max(s[0], np.sqrt(largest))
    rank = int(np.sum(s > max(cutoff, np.finfo(shape.dtype).tiny ** 0.4)))  # 1 / s² must exist
    kept = max(rank, 1)
    projected = backend.to_host(R[:, n + 1 :].T @ U[:, :kept])
    total = float(backend.xp.sum(R[:, n + 1 :] ** 2))
    squares = np.maximum(total - np.cumsum([0, *np.sum(projected**2, axis=0)[:rank]]), 0)
    s = s[:kept]
    return Spectrum(backend, shape, s**2, Vt[:kept, :].T, projected * s, means, weight), squares


def solve_svd(problem: Problem, options: Options) -> Solution:
    """Keep the `rank` largest singular values, damped by `alpha`, in ``2 N L² + O(L³)``."""
    shape, alpha = problem.shape, options.alpha or 0.0
    spectrum, residual_squares = _decompose(problem)
    full_rank, curve = len(residual_squares) - 1, None

    def gains(ranks: np.ndarray) -> np.ndarray:
        kept = np.arange(len(spectrum.values)) < ranks[:, None]
        return kept / np.where(kept, spectrum.values + alpha, 1)

    if options.rank == "auto":
        # Every rank up to 50, then steps of 2%.
        ranks = np.unique(np.minimum([*range(50), *(50 * 1.02 ** np.arange(500))], full_rank) // 1)
        ranks = ranks.astype(np.int64)
        probe = problem.probe(SELECTION_ROWS)
        errors, leverages = spectrum.leave_one_out(probe, gains(ranks))
        best = errors.best()
        rank, leverage = int(ranks[best]), leverages[:, best]
        curve = {"rank": ranks, "error": errors.curve}
    else:
        if options.rank == "gcv":
            ranks, values = np.arange(full_rank + 1), spectrum.values[:full_rank]
            share = values / (values + alpha)
            regained = np.cumsum([0, *(-np.diff(residual_squares) * (1 - share) ** 2)])
            freedom = shape.intercept + np.cumsum([0, *share])
            scores = gcv(residual_squares + regained, freedom, shape.n_rows)
            rank = int(np.argmin(scores))
            curve = {"rank": ranks, "error": scores / (spectrum.weight * shape.n_targets)}
        else:
            rank = full_rank if options.rank is None else min(int(options.rank), full_rank)
        probe = problem.probe(calibration_rows(shape.n_rows))
        leverage = spectrum.leave_one_out(probe, gains(np.array([rank])))[1][:, 0]

    coef = spectrum.coef(gains(np.array([rank]))[0])
    outputs = outputs_by_leverage(probe, coef, leverage)
    if is_wide(shape) and len(outputs.weight) < len(leverage):
        outputs = solve_dual(problem, alpha).held_out  # the fit interpolates: every leverage is 1
    return Solution(coef, outputs, alpha, rank, curve=curve)
