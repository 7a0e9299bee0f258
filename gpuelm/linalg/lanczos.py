"""PL-ELM: partial Lanczos bidiagonalization, with the number of steps as the regulariser.

Beside the recurrences on all rows run others that leave rows out, and for GCV others on a perturbed
target. All share each pass over the matrix, so choosing k needs no second run.
"""

from bisect import bisect_right
from functools import partial

import numpy as np

from gpuelm.backend.portable import Array
from gpuelm.linalg.krylov import KrylovSolver
from gpuelm.linalg.operators import BlockOperator, kept_rows
from gpuelm.linalg.problem import Options, Problem, Shape, Solution, ValidationRows
from gpuelm.linalg.selection import SELECTION_ROWS, Errors, gcv, held_out, lost_in_rounding

_FOLDS = 5
# With more rows than this, one fold is enough to judge by.
_FEW_ROWS = 2500
# The perturbation that measures degrees of freedom, relative to the target's spread.
_PERTURBATION = 0.01
# The curve is flat once it has not fallen by this share for max(30, 0.6 k) steps after step k.
_FLAT = 0.003
_USUAL_STEPS = 256
_FEWEST_PROBED = 50


def _n_folds(n_rows: int) -> int:
    return 0 if n_rows < 2 else 1 if n_rows > _FEW_ROWS else min(_FOLDS, n_rows)


def _n_recurrences(shape: Shape, options: Options) -> int:
    return shape.n_targets * (1 + _n_folds(shape.n_rows) + (options.rank == "gcv"))


def _max_steps(shape: Shape, options: Options) -> int:
    limits = [shape.n_rows - shape.intercept, shape.n_columns, options.max_iter, options.rank]
    return min(limit for limit in limits if isinstance(limit, int))


def _least_steps(shape: Shape, options: Options) -> int:
    steps = _max_steps(shape, options)
    return min(steps, _USUAL_STEPS) if isinstance(options.rank, str) else steps


def _bytes(shape: Shape, options: Options, steps: int, n_probed: int) -> int:
    """The working memory besides H and its blocks."""
    count = _n_recurrences(shape, options)
    vectors = 3 * count * shape.n_rows * shape.itemsize  # each recurrence's u, mask and start
    basis = 8 * count * shape.n_columns * (steps + 1)
    passing = max(basis // 2, 80 * steps**2)  # the basis before it grew, or the last SVD
    # Each probed row has outputs for the steps between two looks, and an error for every step.
    return vectors + basis + passing + n_probed * (400 * count + 24 * steps)


def lanczos_bytes(shape: Shape, options: Options) -> int:
    """The least working memory."""
    return _bytes(shape, options, _least_steps(shape, options), 0)


def _share_memory(
    problem: Problem, options: Options
) -> tuple[ValidationRows, BlockOperator, BlockOperator, int]:
    """Return the probe, the operators of its rows and of all rows, and the most steps.

    Beyond the least memory, the probe takes up to two thirds. More steps take up to half of what
    is then left beside a whole H, and the rows that are kept get the rest.
    """
    shape, budget, least = problem.shape, problem.budget, _least_steps(problem.shape, options)
    reserved = lanczos_bytes(shape, options)
    affordable = (budget.limit - reserved) / 1.5 // (_bytes(shape, options, least, 1) - reserved)
    probe = problem.probe(int(np.clip(affordable, _FEWEST_PROBED, SELECTION_ROWS)))
    needed = partial(_bytes, shape, options, n_probed=len(probe.positions))
    sampled = BlockOperator(probe.problem, 0.8 * budget.limit + 0.2 * needed(least))
    left = budget.less(needed(least) + sampled.kept_bytes)
    if kept_rows(shape, left) == shape.n_rows:
        left = left.less(shape.n_rows * shape.width * shape.itemsize)
    more = range(least + 1, _max_steps(shape, options) + 1)
    steps = least + bisect_right(more, needed(least) + left.limit // 2, key=needed)
    operator = BlockOperator(problem, needed(steps) + sampled.kept_bytes)
    sampled.spare = min(sampled.spare, operator.spare)  # their blocks take turns in one space
    return probe, sampled, operator, steps


def _folds(probe: ValidationRows, n_rows: int) -> np.ndarray:
    """The fold of each probe row, or -1. A fold takes a fifth of the rows or half the probe."""
    size, n_folds = len(probe.positions), _n_folds(n_rows)
    if size < 2:
        return np.full(size, -1)
    period = n_folds if n_folds > 1 else max(2, round(_FOLDS * size / n_rows))
    fold = np.arange(size) % period
    return np.where(fold < n_folds, fold, -1)


def _perturbation(
    problem: Problem, probe: ValidationRows, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """A small random ±size vector for each output, (K, N), and the sizes."""
    shape, backend = problem.shape, problem.backend
    parts = probe.problem.map_blocks(
        lambda block: backend.to_host(block[:, shape.n_columns + 1 :]).copy(), problem.budget.limit
    )
    size = _PERTURBATION * np.concatenate(parts).std(axis=0, dtype=np.float64) + 1e-30
    signs = np.random.default_rng(seed).integers(0, 2, shape.n_rows) * 2 - 1
    return size[:, None] * signs, size


def solve_lanczos(problem: Problem, options: Options) -> Solution:
    """Fit in the Krylov subspace of `rank` dimensions, in one pass over the rows for each."""
    shape, backend, xp = problem.shape, problem.backend, problem.backend.xp
    K, alpha, by_gcv = shape.n_targets, options.alpha or 0.0, options.rank == "gcv"
    count = _n_recurrences(shape, options)
    probe, sampled, operator, max_steps = _share_memory(problem, options)
    fold = _folds(probe, shape.n_rows)
    rows = np.flatnonzero(fold >= 0)
    # Recurrences come in groups of K: all rows, each fold, and last the perturbed targets.
    watched = (1 + fold[rows, None]) * K + np.arange(K), rows[:, None]
    mask = np.ones((count, shape.n_rows), shape.dtype)
    mask[watched[0], probe.positions[rows, None]] = 0
    noise = np.zeros_like(mask)
    if by_gcv:
        noise[-K:], size = _perturbation(problem, probe, options.seed)

    problem.progress.stage("Lanczos", unit="passes")
    solver = KrylovSolver(
        operator,
        np.arange(count) % K,
        max_steps,
        alpha,
        backend.upload(mask),
        backend.upload(noise),
    )
    del mask, noise
    # Aᵀz for the perturbation z. Then zᵀA (x' - x) / size² estimates the degrees of freedom.
    slope = xp.tile(solver.started[count - K :, :-1] - solver.started[:K, :-1], (count // K, 1))

    def watch(V: Array) -> Array:
        outputs = sampled.product(xp.reshape(solver.lift(V), (-1, shape.width)))
        along = backend.cast(xp.sum(V * slope, axis=2, keepdims=True), shape.dtype)
        return xp.concat([xp.reshape(outputs, (V.shape[0], count, -1)), along], axis=2)

    selector = backend.upload(np.eye(K, shape.width, shape.n_columns + 1))
    columns = backend.to_host(sampled.product(xp.concat([solver.starts, selector], axis=0)))
    centred, targets = columns[watched], columns[count:, rows].T.astype(np.float64)
    shares = probe.take(rows).shares
    squares, scores = [], []
    best, last_gain, finished = 0, 0, False
    for k, monitor in solver.run(watch):
        residuals = centred - monitor.images[watched]
        squares.append(np.mean(residuals**2, axis=1))
        if by_gcv:
            freedom = np.mean((monitor.images[-K:, -1] - monitor.images[:K, -1]) / size**2)
            total = monitor.objective[:K].mean() / probe.represented.sum()
            scores.append(float(gcv(total, np.maximum(freedom, k) + shape.intercept, shape.n_rows)))
        else:
            scores.append(float(shares @ squares[-1]))
        if k == 0 or scores[k] < scores[best] or not isinstance(options.rank, str):
            best, best_residuals, objective = k, residuals, monitor.objective[:K].sum()
        if scores[k] < (1 - _FLAT) * scores[last_gain]:
            last_gain = k
        flat = isinstance(options.rank, str) and k - last_gain >= max(30, 0.6 * last_gain)
        if flat or monitor.solved(options.tol or shape.eps)[:K].all():
            finished = True
            break

    if options.rank == "auto" and Errors(probe.take(rows), np.array(squares).T).best() == 0:
        best, best_residuals = 0, centred
    coef = backend.to_host(solver.solution(best, K))[:, : shape.n_unknowns]
    curve = {"rank": np.arange(k + 1), "error": np.array(scores)}
    return Solution(
        coef,
        held_out(probe.take(rows), targets, best_residuals),
        alpha,
        rank=best,
        n_iter=max(k, 1),
        curve=curve if isinstance(options.rank, str) else None,
        coarse=lost_in_rounding(shape, monitor.norm.max(), coef, objective),
        converged=finished or k == _max_steps(shape, Options(rank=options.rank)),
    )
