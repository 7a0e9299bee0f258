"""Partial Lanczos bidiagonalization, with the number of steps as the regulariser.

Beside the recurrences on all rows run others that leave rows out, and for GCV others on a perturbed
target. All share each pass over the matrix, so choosing k needs no second run. They come in groups
of K: all rows, each fold, and last the perturbed targets.
"""

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.krylov import KrylovSolver
from gpuelm.linalg.operators import BlockOperator
from gpuelm.linalg.problem import Problem, Solution, ValidationRows
from gpuelm.linalg.projected import Monitor
from gpuelm.linalg.rounding import lost_in_rounding
from gpuelm.linalg.selection import Errors, gcv, held_out
from gpuelm.planner import lanczos as plan
from gpuelm.planner.shape import Options

# The perturbation that measures degrees of freedom, relative to the target's spread.
_PERTURBATION = 0.01
# The curve is flat once it has not fallen by this share for max(30, 0.6 k) steps after step k.
_FLAT = 0.003


def _folds(size: int, n_rows: int) -> np.ndarray:
    """The fold of each validation row, or -1. A fold takes a fifth of all rows or half of these."""
    n_folds = plan.n_folds(n_rows) if size > 1 else 0
    period = n_folds if n_folds > 1 else max(2, round(plan.FOLDS * size / n_rows))
    fold = np.arange(size) % period
    return np.where(fold < n_folds, fold, -1)


class _CrossValidation:
    """The recurrences, and the errors of the rows that they leave out, followed on the device."""

    _monitor: Monitor

    def __init__(self, problem: Problem, options: Options) -> None:
        self._backend, self._shape = backend, shape = problem.backend, problem.shape
        xp, K, count = backend.xp, shape.n_targets, plan.n_recurrences(shape, options)
        sample = problem.validation_rows(plan.validated_rows(shape, options, problem.budget))
        steps, of_sample, kept = plan.share_memory(shape, options, problem.budget, len(sample))
        self._sampled, self._alpha = BlockOperator(sample.problem, of_sample), options.alpha or 0.0
        fold = _folds(len(sample), shape.n_rows)
        chosen = backend.upload(np.flatnonzero(fold >= 0))
        parts = sample.positions, sample.weight, sample.represented
        self.rows = ValidationRows(sample.problem, *(backend.take(part, chosen) for part in parts))
        self.total_weight = float(xp.sum(sample.represented))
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
        #: The squared errors after every step, and the residuals after each of the latest.
        self.squares: list[Array] = []
        self.residuals: dict[int, Array] = {}

    def _at_rows(self, images: Array) -> Array:
        """Each row's entries, (m, K), in the recurrences that left it out."""
        xp, shape = self._backend.xp, (len(self.rows), self._shape.n_targets)
        return xp.reshape(self._backend.take(xp.reshape(images, (-1,)), self._watched), shape)

    def watch(self, V: Array, scalars: Array) -> Array:
        """The held-out error and the degrees of freedom after each of these steps."""
        backend, xp, K = self._backend, self._backend.xp, self._shape.n_targets
        outputs = self._sampled.product(xp.reshape(self.solver.lift(V), (-1, self._shape.width)))
        outputs = xp.reshape(backend.cast(outputs, "float64"), (*V.shape[:2], -1))
        steps = xp.concat([scalars, outputs, xp.vecdot(V, self._slope)[..., None]], axis=2)
        self.residuals, along = {}, []
        for step in xp.unstack(steps):
            if self.squares:
                self._monitor.advance(step)
            else:
                self._monitor = Monitor(backend, step, self._alpha)
            images = self._monitor.images
            self.residuals[len(self.squares)] = residuals = self.centred - self._at_rows(images)
            self.squares.append(xp.mean(residuals**2, axis=1))
            along.append(images[-K:, -1] - images[:K, -1])
        errors = xp.vecdot(xp.stack(self.squares[-len(along) :]), self.rows.shares)
        return xp.stack([errors, xp.mean(xp.stack(along) / self._size**2, axis=1)], axis=1)


def solve_lanczos(problem: Problem, options: Options) -> Solution:
    """Fit in the Krylov subspace of `rank` dimensions, in one pass over the rows for each."""
    backend, shape, K = problem.backend, problem.shape, problem.shape.n_targets
    problem.progress.stage("Lanczos", unit="passes")
    folds, chooses = _CrossValidation(problem, options), isinstance(options.rank, str)
    scores: list[float] = []
    best, last_gain, finished = 0, 0, False
    for k, monitor, (error, freedom) in folds.solver.projection.run(folds.watch):
        if options.rank == "gcv":
            mean_square = monitor.objective[:K].mean() / folds.total_weight
            error = gcv(mean_square, np.maximum(freedom, k) + shape.intercept, shape.n_rows)
        scores.append(float(error))
        if k == 0 or scores[k] < scores[best] or not chooses:
            best, residuals, objective = k, folds.residuals[k], monitor.objective[:K].sum()
        if scores[k] < (1 - _FLAT) * scores[last_gain]:
            last_gain = k
        flat = chooses and k - last_gain >= max(30, 0.6 * last_gain)
        if flat or monitor.solved(options.tol or shape.eps)[:K].all():
            finished = True
            break

    if options.rank == "auto" and best:
        squares = backend.xp.stack([folds.squares[0], folds.squares[best]], axis=1)
        if int(Errors(folds.rows, squares).best()[0]) == 0:
            best, residuals = 0, folds.centred
    coef = backend.to_host(folds.solver.solution(best, K))[:, : shape.n_unknowns]
    return Solution(
        coef,
        held_out(folds.rows, folds.targets, residuals),
        options.alpha or 0.0,
        rank=best,
        n_iter=max(k, 1),
        curve={"rank": np.arange(k + 1), "error": np.array(scores)} if chooses else None,
        coarse=lost_in_rounding(shape, monitor.norm.max(), coef, objective),
        converged=finished or k == plan.max_steps(shape, Options(rank=options.rank)),
    )
