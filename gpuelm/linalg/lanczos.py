"""Partial Lanczos bidiagonalization, with the number of steps as the regulariser.

Beside the recurrences on all rows run others that leave rows out, and for GCV others on a perturbed
target. All share each pass over the matrix, so choosing k needs no second run. They come in groups
of K: all rows, each fold, and last the perturbed targets.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.errors import WEAK, Errors, pooled
from gpuelm.linalg.krylov import KrylovSolver
from gpuelm.linalg.operators import BlockOperator
from gpuelm.linalg.problem import HeldOut, Problem, Solution
from gpuelm.linalg.projected import Monitor
from gpuelm.linalg.rounding import lost_in_rounding
from gpuelm.linalg.selection import gcv, held_out
from gpuelm.planner import lanczos as plan
from gpuelm.planner.shape import Options

# The perturbation that measures degrees of freedom, relative to the target's spread.
_PERTURBATION = 0.01
# The curve is flat once it has not fallen by this share for max(30, 0.6 k) steps after step k.
_FLAT = 0.003
# Above this many rows, GCV sees a weak signal that the held-out rows cannot. Its outputs are better
# too, as a fold may take a good part of a rare class.
_MANY_ROWS = 10_000


def _folds(groups: np.ndarray, n_rows: int, sampled: float) -> np.ndarray:
    """The fold of each validation row, or -1. A fold takes half of them, or a fifth of all rows of
    the kind that is most often `sampled`."""
    n_folds = plan.n_folds(n_rows) if len(groups) > 1 else 0
    period = n_folds if n_folds > 1 else max(2, round(plan.FOLDS * sampled))
    fold = groups % period
    return np.where(fold < n_folds, fold, -1)


class _CrossValidation:
    """The recurrences, and the errors of the rows that they leave out, followed on the device."""

    _monitor: Monitor

    def __init__(self, problem: Problem, options: Options, groups: np.ndarray | None) -> None:
        self._backend, self._shape = backend, shape = problem.backend, problem.shape
        xp, K, count = backend.xp, shape.n_targets, plan.n_recurrences(shape, options)
        sample = problem.validation_rows(plan.validated_rows(shape, options, problem.budget))
        steps, of_sample, kept = plan.share_memory(shape, options, problem.budget, len(sample))
        self._sampled, self._alpha = BlockOperator(sample.problem, of_sample), options.alpha or 0.0
        found = xp.sum(sample.represented), xp.max(sample.weight / sample.represented)
        self.total_weight, sampled = map(float, backend.fetch(*found))
        fold = _folds(np.arange(len(sample)) if groups is None else groups, shape.n_rows, sampled)
        self._sample = sample
        self._outputs = options.outputs
        chosen = backend.upload(np.flatnonzero(fold >= 0))
        self.rows = sample.at(chosen)
        without = backend.upload(K * (1 + fold[fold >= 0, None])) + backend.arange(0, K)
        self._watched = xp.reshape(without * (len(sample) + 1) + chosen[:, None], (-1,))
        omitted = xp.reshape(without * shape.n_rows + self.rows.positions[:, None], (-1,))
        noise = backend.zeros((count, shape.n_rows), shape.dtype)
        zeros = backend.zeros(omitted.shape, shape.dtype)
        mask = xp.reshape(backend.put(xp.reshape(noise + 1, (-1,)), omitted, zeros), noise.shape)

        targets = self._sampled.product(backend.upload(np.eye(K, shape.width, shape.n_columns + 1)))
        self.targets = backend.cast(backend.take(targets.T, chosen), "float64")
        self._size = _PERTURBATION * xp.std(backend.cast(targets, "float64"), axis=1) + 1e-30
        if options.rank == "gcv":
            signs = np.random.default_rng(options.seed).integers(0, 2, shape.n_rows) * 2 - 1
            size = backend.cast(self._size[:, None], shape.dtype)
            noise[-K:, :] = size * backend.cast(backend.upload(signs, "int8"), shape.dtype)
        operator, outputs = BlockOperator(problem, kept), np.arange(count) % K
        self.solver = solver = KrylovSolver(operator, outputs, steps, self._alpha, mask, noise)
        # Aᵀz for the perturbation z. Then zᵀA (x' - x) / size² estimates the degrees of freedom.
        self._slope = xp.tile(solver.started[-K:, :-1] - solver.started[:K, :-1], (count // K, 1))
        starts = backend.cast(self._sampled.product(solver.starts), "float64")
        self.centred = self._at_rows(xp.concat([starts, starts[:, :1]], axis=1))
        #: The residuals after each of the latest steps.
        self.residuals: dict[int, Array] = {}

    def _at_rows(self, images: Array) -> Array:
        """Each row's entries, (m, K), in the recurrences that left it out."""
        xp, shape = self._backend.xp, (len(self.rows), self._shape.n_targets)
        return xp.reshape(self._backend.take(xp.reshape(images, (-1,)), self._watched), shape)

    def watch(self, V: Array, scalars: Array) -> Array:
        """The held-out errors and the degrees of freedom after each step: (steps, 2, G)."""
        backend, xp, K = self._backend, self._backend.xp, self._shape.n_targets
        outputs = self._sampled.product(xp.reshape(self.solver.lift(V), (-1, self._shape.width)))
        outputs = xp.reshape(backend.cast(outputs, "float64"), (*V.shape[:2], -1))
        steps = xp.concat([scalars, outputs, xp.vecdot(V, self._slope)[..., None]], axis=2)
        first, along = max(self.residuals, default=-1) + 1, []
        self.residuals = {}
        for k, step in enumerate(xp.unstack(steps), first):
            if k:
                self._monitor.advance(step)
            else:
                self._monitor = Monitor(backend, step, self._alpha)
            images = self._monitor.images
            self.residuals[k] = self.centred - self._at_rows(images)
            along.append(images[-K:, -1] - images[:K, -1])
        errors = self.rows.shares @ xp.stack([*self.residuals.values()]) ** 2
        both = xp.stack([errors, xp.stack(along) / self._size**2], axis=1)
        return pooled(xp, both, self._outputs, axis=2)

    def learns(self, residuals: Array) -> np.ndarray:
        """Which outputs gain enough over the constant, with these residuals."""
        xp = self._backend.xp
        squares = xp.stack([self.centred.T, residuals.T], axis=2) ** 2
        return (
            self._backend.to_host(Errors.of(self.rows, pooled(xp, squares, self._outputs)).best())
            > 0
        )

    def by_freedom(self, coef: Array, freedom: np.ndarray) -> HeldOut:
        """Out-of-sample outputs as GCV has them, with one leverage for all validation rows."""
        backend, xp, shape = self._backend, self._backend.xp, self._shape
        picks = backend.upload(np.eye(shape.n_targets))
        V = xp.concat([xp.concat([c, picks], axis=1) for c in (0 * coef, -coef)])
        both = backend.cast(self._sampled.product(V), "float64").T
        targets, residuals = both[:, : shape.n_targets], both[:, shape.n_targets :]
        slack = np.maximum(1 - freedom / shape.n_rows, 0.1)
        return held_out(self._sample, targets, residuals / backend.upload(slack))

    def mixed(self, which: np.ndarray, these: Array, others: Array) -> Array:
        """The residuals of `these` in the outputs `which`, and otherwise of the `others`."""
        if which.all() or not which.any():
            return these if which.any() else others
        return self._backend.xp.where(self._backend.upload(which), these, others)


def solve_lanczos(problem: Problem, options: Options, groups: np.ndarray | None = None) -> Solution:
    """Fit in the Krylov subspace of `rank` dimensions, in one pass over the rows for each.

    Outputs that are not pooled choose their own ranks, and the largest is reported. `groups`
    numbers the rows that are to be left out together, and needs every row to be a validation row.
    """
    backend, shape, K = problem.backend, problem.shape, problem.shape.n_targets
    problem.progress.stage("Lanczos", 100, "passes")
    folds, chooses = _CrossValidation(problem, options, groups), isinstance(options.rank, str)
    scores: list[np.ndarray] = []
    best, residuals, objective = np.zeros(1, np.int64), folds.centred, np.zeros(K)
    least, last_gain, finished = np.array([np.inf]), 0, False
    spent = np.zeros(1)  # degrees of freedom
    marks = least  # each output's error when it last gained
    for k, monitor, (error, freedom) in folds.solver.projection.run(folds.watch):
        if options.rank == "gcv":
            mean_square = pooled(np, monitor.objective[:K], options.outputs) / folds.total_weight
            error = gcv(mean_square, np.maximum(freedom, k) + shape.intercept, shape.n_rows)
        scores.append(error)
        is_best = (error < least) | (k == 0 or not chooses)
        best, least = np.where(is_best, k, best), np.where(is_best, error, least)
        spent = np.where(is_best, np.maximum(freedom, k) + shape.intercept, spent)
        objective = np.where(is_best, monitor.objective[:K], objective)
        residuals = folds.mixed(is_best, folds.residuals[k], residuals)
        if (gains := error < (1 - _FLAT) * marks).any():
            last_gain, marks = k, np.where(gains, error, marks)
        flat = chooses and k - last_gain >= max(30, 0.6 * last_gain)
        if flat or monitor.solved(options.tol or shape.eps)[:K].all():
            finished = True
            break

    if options.rank == "auto":
        is_weak = (least > WEAK * scores[0]).any()
        if is_weak and groups is None and shape.n_rows > _MANY_ROWS:
            del folds
            return solve_lanczos(problem, replace(options, rank="gcv"))
        if best.any():
            best = best * folds.learns(residuals)
            residuals = folds.mixed(best > 0, residuals, folds.centred)
    solution = folds.solver.solution(best, K)
    if options.rank == "gcv" and shape.n_rows > _MANY_ROWS:
        outputs = folds.by_freedom(solution, spent)
    else:
        outputs = held_out(folds.rows, folds.targets, residuals)
    coef = backend.to_host(solution)[:, : shape.n_unknowns]
    return Solution(
        coef,
        outputs,
        options.alpha or 0.0,
        rank=int(best.max()),
        ranks=best,
        n_iter=max(k, 1),
        curve={"rank": np.arange(k + 1), "error": np.mean(scores, axis=1)} if chooses else None,
        coarse=lost_in_rounding(shape, monitor.norm.max(), coef, objective.sum()),
        converged=finished or k == plan.max_steps(shape, Options(rank=options.rank)),
    )
