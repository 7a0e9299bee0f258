"""The sketch solver: the ridge solution in a few passes over the rows, and the choice of ridge."""

from dataclasses import replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.leverage import LARGEST_ESTIMATE, leverage_of
from gpuelm.linalg.norm import WhitenedOperator
from gpuelm.linalg.operators import BlockOperator
from gpuelm.linalg.preconditioned import Iterate, SketchedRidge
from gpuelm.linalg.problem import Problem, Solution, ValidationRows
from gpuelm.linalg.rounding import lost_in_rounding
from gpuelm.linalg.selection import held_out, left_out, residuals_of, usual_ridge
from gpuelm.linalg.trials import Trial, Trials
from gpuelm.planner.blocks import keep
from gpuelm.planner.costs import TOLERANCES, sketch_size
from gpuelm.planner.memory import sketch_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

# The walk over ridges goes on while a step gains this share of the error, or thrice that of what
# the model explains.
_WORTH_A_STEP = 0.002
# The usual tolerance would be as large as a weak signal.
_WEAK_TOLERANCE = 1e-5
# After this many steps, a factor from float16 has stalled.
_MOST_HALF_STEPS = 30


class _Walk:
    """Solves at one ridge after another, and estimates each one's leave-one-out error."""

    def __init__(self, problem: Problem, options: Options, rows: ValidationRows) -> None:
        shape = problem.shape
        size = sketch_size(shape, options, problem.backend, problem.budget)
        kept = keep(shape, problem.budget.less(sketch_bytes(shape, options, size)))
        raw, norm = problem.unwhitened()
        operator = (
            WhitenedOperator(BlockOperator(raw, kept), norm) if norm else BlockOperator(raw, kept)
        )
        self.ridge = SketchedRidge(operator, size, options.seed, options.tensor_cores)
        self.trials = Trials(rows, self.ridge.diagonal[: shape.n_columns], options.outputs)
        self.passes, self.converged = 1, True
        self.objectives: dict[float, float] = {}
        self._totals: tuple[float, np.ndarray] | None = None
        self._options, self._rows, self._spare = options, rows, kept.spare
        problem.progress.stage("Iterating", 10, "passes")

    def at(self, alpha: float, near: Trial | None = None) -> Trial:
        options = self._options
        most = options.max_iter or (_MOST_HALF_STEPS if options.tensor_cores else None)
        found = self.ridge.solve(alpha, near and near.found, options.tol, most)
        self.passes += 1 + found.n_steps
        self.converged &= found.converged
        self.objectives[alpha] = float(found.objective.sum())
        trial = self.trials.add(alpha, found.coef, *self._leave_one_out(found))
        if self._totals is not None:
            (weight, constant), operator = self._totals, self.ridge.operator
            coef = operator.backend.to_host(found.coef)[:, : operator.shape.n_columns]
            left = found.objective - alpha * np.sum(coef**2, axis=1)
            self.trials.add_training(found.coef, left / weight, constant)
        return trial

    def _look_closer(self, start: Trial) -> Trial:
        """Begin again for a weak signal: to a finer tolerance, and with exact training errors."""
        operator, options = self.ridge.operator, self._options
        backend, shape, n = operator.backend, operator.shape, operator.shape.n_columns
        count = 1 + shape.n_targets
        columns = backend.upload(np.eye(count, shape.width, n))
        sums = operator.sweep(columns, operator.vectors(count), backend.zeros((count,)))
        sums, squares = backend.fetch(sums[:, n], sums[:, -1])
        means = shape.intercept * sums[1:] / sums[0]
        self._totals = sums[0], squares[1:] / sums[0] - means**2
        self._options = replace(
            options, tol=options.tol or min(_WEAK_TOLERANCE, TOLERANCES[shape.dtype])
        )
        self.passes += 1
        self.trials.tried.clear()
        return self.at(start.alpha, start)

    def _has_gained(self) -> bool:
        """Whether the last trial is worth its step to any output."""
        curves = self.trials.curves
        before = curves[:, 1:-1].min(axis=1)
        with np.errstate(invalid="ignore"):
            worth = _WORTH_A_STEP * np.minimum(before, 3 * np.abs(curves[:, 0] - before))
            return bool((curves[:, -1] < np.nan_to_num(before - worth, nan=np.inf)).any())

    def _leave_one_out(self, found: Iterate) -> tuple[Array, Array]:
        """The rows' targets and leave-one-out residuals, with leverages from the sketch."""
        backend, shape = self.ridge.operator.backend, self.ridge.operator.shape
        rows, p, exact = self._rows, shape.n_unknowns, self.ridge.size == shape.n_rows
        xp, coef = backend.xp, backend.cast(found.coef, shape.dtype)
        of_block = leverage_of(backend, found.factor, p, None if exact else self._options.seed)

        def measure(block: Array) -> Array:
            return xp.concat([of_block(block), *residuals_of(block, coef, shape)], axis=1)

        measured = backend.cast(rows.problem.map_blocks(measure, self._spare), "float64")
        leverage, K = measured[:, :1], shape.n_targets
        if not exact:
            # The inverse of a sketched Gram matrix is too large by 1 / (1 - freedom / size).
            freedom = xp.sum(rows.represented / rows.weight * xp.minimum(leverage[:, 0], 2.0))
            leverage = leverage / (1 + freedom * (1 / self.ridge.size - 1 / shape.n_rows))
            leverage = xp.minimum(leverage, LARGEST_ESTIMATE)
        return measured[:, 1:-K], left_out(backend, measured[:, -K:], leverage, shape.dtype)

    def run(self) -> None:
        """Step by decades, downward and then upward, for as long as the error falls."""
        n = self.ridge.operator.shape.n_columns
        trace, least = self.ridge.diagonal[:n].sum(), self.ridge.least_ridge / 10
        spread = usual_ridge(self.ridge.diagonal[:n], self.ridge.operator.shape.n_rows)
        first = 10.0 ** round(float(np.log10(max(spread, 30 * least))))
        start = self.at(first)
        if (
            self.converged
            and self.trials.is_weak
            and len(self._rows) < self.ridge.operator.shape.n_rows
        ):
            start = self._look_closer(start)
        for factor in 0.1, 10.0:
            trial = start
            while self.converged and least <= trial.alpha * factor <= 100 * trace:
                trial = self.at(trial.alpha * factor, trial)
                if not self._has_gained():
                    break
            if self.trials.curves[:, 1:].argmin(axis=1).all():  # every output is better off below
                break


def solve_sketch(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``O(L³)`` operations and a few passes."""
    backend, shape, alpha = problem.backend, problem.shape, options.alpha
    rows = problem.validation_rows(SAMPLE_ROWS if alpha is None else calibration_rows(shape.n_rows))
    walk = _Walk(problem, options, rows.stored() if alpha is None else rows)
    if alpha is None:
        walk.run()
        found = walk.trials.choose(walk.at, backend.to_host)
    else:
        trial = walk.at(alpha)
        outputs = held_out(rows, trial.targets, trial.residuals)
        found = Solution(backend.to_host(trial.found), outputs, alpha)
    norm = np.sqrt(walk.ridge.diagonal[: shape.n_columns].sum())
    coarse = found.coarse and found.alpha < walk.ridge.least_ridge
    coarse = coarse or lost_in_rounding(shape, norm, found.coef, walk.objectives[found.alpha])
    found = replace(found, n_iter=walk.passes, coarse=coarse, converged=walk.converged)
    return replace(found, tensor_cores=options.tensor_cores)
