"""The sketch solver: the ridge solution in a few passes over the rows, and the choice of ridge."""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.operators import BlockOperator
from gpuelm.linalg.preconditioned import Iterate, SketchedRidge
from gpuelm.linalg.problem import Problem, Solution, ValidationRows
from gpuelm.linalg.rounding import lost_in_rounding
from gpuelm.linalg.selection import Errors, by_ridge, held_out, left_out, residuals_of
from gpuelm.planner.blocks import keep
from gpuelm.planner.costs import sketch_size
from gpuelm.planner.memory import sketch_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

# Leverages come from this many random directions, which leaves each about 12% off.
_DIRECTIONS = 128
# An estimated leverage cannot tell 0.9 from 1.
_LARGEST_LEVERAGE = 0.9
# The walk over ridges goes on while a step gains this share of the error.
_WORTH_A_STEP = 0.002


@dataclass(frozen=True, eq=False)
class _Trial:
    alpha: float
    coef: Array
    objective: float
    targets: Array
    residuals: Array
    squares: Array
    error: float


class _Trials:
    """Solves at one ridge after another, and estimates each one's leave-one-out error."""

    def __init__(self, problem: Problem, options: Options, rows: ValidationRows) -> None:
        shape = problem.shape
        size = sketch_size(shape, options, problem.backend, problem.budget)
        kept = keep(shape, problem.budget.less(sketch_bytes(shape, options, size)))
        self.ridge = SketchedRidge(BlockOperator(problem, kept), size, options.seed)
        self.passes, self.converged = 1, True
        self._options, self._rows, self._spare = options, rows, kept.spare
        problem.progress.stage("Iterating", unit="passes")

    def at(self, alpha: float, near: _Trial | None = None) -> _Trial:
        options, rows = self._options, self._rows
        found = self.ridge.solve(alpha, near and near.coef, options.tol, options.max_iter)
        self.passes += 1 + found.n_steps
        self.converged &= found.converged
        targets, residuals = self._leave_one_out(found)
        squares = rows.problem.backend.xp.mean(residuals**2, axis=1, keepdims=True)
        error = float(Errors(rows, squares).curve[0])
        return _Trial(alpha, found.coef, found.objective, targets, residuals, squares, error)

    def _leave_one_out(self, found: Iterate) -> tuple[Array, Array]:
        """The rows' targets and leave-one-out residuals, with leverages from the sketch."""
        backend, shape = self.ridge.operator.backend, self.ridge.operator.shape
        rows, p, exact = self._rows, shape.n_unknowns, self.ridge.size == shape.n_rows
        xp, coef, directions = backend.xp, backend.cast(found.coef, shape.dtype), None
        if not exact and p > 2 * _DIRECTIONS:
            rng = np.random.default_rng(self._options.seed)
            signs = rng.integers(0, 2, (_DIRECTIONS, p)) * 2 - 1
            signs = backend.upload(signs / np.sqrt(_DIRECTIONS))
            directions = found.factor.half_solve(signs, transposed=True)

        def measure(block: Array) -> Array:
            D = block[:, :p]
            Z = found.factor.half_solve(D) if directions is None else D @ directions.T
            leverage = xp.sum(Z * Z, axis=1, keepdims=True)
            return xp.concat([leverage, *residuals_of(block, coef, shape)], axis=1)

        measured = backend.cast(rows.problem.map_blocks(measure, self._spare), "float64")
        leverage, K = measured[:, :1], shape.n_targets
        if not exact:
            # The inverse of a sketched Gram matrix is too large by 1 / (1 - freedom / size).
            freedom = xp.sum(rows.represented / rows.weight * xp.minimum(leverage[:, 0], 2.0))
            leverage = leverage / (1 + freedom * (1 / self.ridge.size - 1 / shape.n_rows))
            leverage = xp.minimum(leverage, _LARGEST_LEVERAGE)
        return measured[:, 1:-K], left_out(backend, measured[:, -K:], leverage, shape.dtype)

    def walk(self) -> list[_Trial]:
        """Step by decades, downward and then upward, for as long as the error falls."""
        n = self.ridge.operator.shape.n_columns
        trace, least = self.ridge.diagonal[:n].sum(), self.ridge.least_ridge / 10
        # Good ridges lie near 1 for columns of ordinary spread and rows of weight 1.
        spread = 10 * np.median(self.ridge.diagonal[:n]) / self.ridge.operator.shape.n_rows
        first = 10.0 ** round(float(np.log10(max(spread, 30 * least))))
        trials = [self.at(first)]
        for factor in 0.1, 10.0:
            best = trials[0]
            while self.converged and least <= best.alpha * factor <= 100 * trace:
                trials.append(self.at(best.alpha * factor, best))
                if not trials[-1].error < (1 - _WORTH_A_STEP) * best.error:
                    break
                best = trials[-1]
            if min(trial.error for trial in trials) < trials[0].error:
                break
        return sorted(trials, key=lambda trial: -trial.alpha)

    def constant(self, near: _Trial) -> tuple[float, Array]:
        """A ridge that leaves only the intercept, and the constant's squared errors."""
        shape, rows, xp = self.ridge.operator.shape, self._rows, self.ridge.operator.backend.xp
        huge = 1e4 * max(self.ridge.diagonal[: shape.n_columns].sum(), near.alpha)
        root = xp.sqrt(rows.weight)[:, None]
        mean = rows.shares @ (near.targets * root) * float(shape.intercept)
        squares = xp.mean((near.targets - root * mean) ** 2, axis=1, keepdims=True)
        return huge, xp.where(xp.any(xp.isnan(near.squares)), np.inf, squares)


def solve_sketch(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``O(L³)`` operations and a few passes."""
    backend, shape, alpha = problem.backend, problem.shape, options.alpha
    rows = problem.validation_rows(SAMPLE_ROWS if alpha is None else calibration_rows(shape.n_rows))
    trials = _Trials(problem, options, rows)
    if alpha is not None:
        chosen = trials.at(alpha)
    else:
        tried = trials.walk()
        huge, squares = trials.constant(tried[0])
        errors = Errors(rows, backend.xp.concat([squares, *(t.squares for t in tried)], axis=1))
        best, alphas = int(errors.best()[0]), np.array([huge, *(t.alpha for t in tried)])
        chosen = tried[best - 1] if best else trials.at(huge)
    coef, outputs = backend.to_host(chosen.coef), held_out(rows, chosen.targets, chosen.residuals)
    found = Solution(coef, outputs, chosen.alpha)
    if alpha is None:
        found = by_ridge(coef, outputs, alphas, backend.to_host(errors.curve), best)
    norm = np.sqrt(trials.ridge.diagonal[: shape.n_columns].sum())
    at_floor = found.coarse and chosen.alpha < trials.ridge.least_ridge
    coarse = bool(at_floor) or lost_in_rounding(shape, norm, coef, chosen.objective)
    return replace(found, n_iter=trials.passes, coarse=coarse, converged=trials.converged)
