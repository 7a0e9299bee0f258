"""The sketch solver: the ridge solution in a few passes over the rows, and the choice of ridge."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.portable import Array
from gpuelm.linalg.costs import sketch_size, sketch_solver_bytes
from gpuelm.linalg.operators import BlockOperator
from gpuelm.linalg.preconditioned import Iterate, SketchedRidge
from gpuelm.linalg.problem import HeldOut, Options, Problem, Solution, ValidationRows
from gpuelm.linalg.selection import (
    SELECTION_ROWS,
    Errors,
    calibration_rows,
    held_out,
    left_out,
    lost_in_rounding,
    residuals_of,
    still_falling,
)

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
    squares: np.ndarray
    outputs: HeldOut
    error: float


class _Trials:
    """Solves at one ridge after another, and estimates each one's leave-one-out error."""

    def __init__(self, problem: Problem, options: Options, probe: ValidationRows) -> None:
        shape = problem.shape
        size = sketch_size(shape, options, problem.backend, problem.budget)
        operator = BlockOperator(problem, sketch_solver_bytes(shape, size))
        self.ridge = SketchedRidge(operator, size, options.seed)
        self.passes, self.converged = 1, True
        self._options, self._probe, self._spare = options, probe, operator.spare
        problem.progress.stage("Iterating", unit="passes")

    def at(self, alpha: float, near: _Trial | None = None) -> _Trial:
        options, probe = self._options, self._probe
        found = self.ridge.solve(alpha, near and near.coef, options.tol, options.max_iter)
        self.passes += 1 + found.n_steps
        self.converged &= found.converged
        targets, residuals = self._leave_one_out(found)
        squares = np.mean(residuals**2, axis=1)
        error = float(Errors(probe, squares[:, None]).curve[0])
        outputs = held_out(probe, targets, residuals)
        return _Trial(alpha, found.coef, found.objective, squares, outputs, error)

    def _leave_one_out(self, found: Iterate) -> tuple[np.ndarray, np.ndarray]:
        """The probe's targets and leave-one-out residuals, with leverages from the sketch."""
        backend, shape = self.ridge.operator.backend, self.ridge.operator.shape
        probe, p, exact = self._probe, shape.n_unknowns, self.ridge.size == shape.n_rows
        coef, directions = backend.cast(found.coef, shape.dtype), None
        if not exact and p > 2 * _DIRECTIONS:
            rng = np.random.default_rng(self._options.seed)
            signs = rng.integers(0, 2, (_DIRECTIONS, p)) * 2 - 1
            signs = backend.upload(signs / np.sqrt(_DIRECTIONS))
            directions = found.factor.half_solve(signs, transposed=True)

        def measure(block: Array) -> np.ndarray:
            D = block[:, :p]
            Z = found.factor.half_solve(D) if directions is None else D @ directions.T
            leverage = backend.xp.sum(Z * Z, axis=1, keepdims=True)
            columns = backend.xp.concat([leverage, *residuals_of(block, coef, shape)], axis=1)
            return backend.to_host(columns).astype(np.float64)

        measured = np.concatenate(probe.problem.map_blocks(measure, self._spare))
        leverage, (targets, residuals) = measured[:, :1], np.hsplit(measured[:, 1:], 2)
        if not exact:
            # The inverse of a sketched Gram matrix is too large by 1 / (1 - freedom / size).
            freedom = (probe.represented / probe.weight) @ np.minimum(leverage[:, 0], 2)
            leverage = leverage / (1 + freedom * (1 / self.ridge.size - 1 / shape.n_rows))
            leverage = np.minimum(leverage, _LARGEST_LEVERAGE)
        return targets, left_out(residuals, leverage, shape.dtype)

    def walk(self) -> list[_Trial]:
        """Step by decades, downward and then upward, for as long as the error falls."""
        n = self.ridge.operator.shape.n_columns
        trace, least = self.ridge.diagonal[:n].sum(), self.ridge.least_ridge / 10
        # Good ridges lie near 1 for nodes of ordinary spread and rows of weight 1.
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

    def constant(self, near: _Trial) -> tuple[float, np.ndarray]:
        """A ridge that leaves only the intercept, and the constant's squared errors."""
        shape, probe, targets = self.ridge.operator.shape, self._probe, near.outputs.targets
        huge = 1e4 * max(self.ridge.diagonal[: shape.n_columns].sum(), near.alpha)
        if len(targets) < len(probe.weight):
            return huge, np.full(len(probe.weight), np.inf)
        mean = np.average(targets, axis=0, weights=probe.represented) * shape.intercept
        return huge, probe.weight * np.mean((targets - mean) ** 2, axis=1)


def solve_sketch(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``O(L³)`` operations and a few passes."""
    shape, curve, falling = problem.shape, None, False
    size = SELECTION_ROWS if options.alpha is None else calibration_rows(shape.n_rows)
    probe = problem.probe(size)
    trials = _Trials(problem, options, probe)
    if options.alpha is not None:
        chosen = trials.at(options.alpha)
    else:
        tried = trials.walk()
        huge, squares = trials.constant(tried[0])
        alphas = np.array([huge, *(trial.alpha for trial in tried)])
        errors = Errors(probe, np.column_stack([squares, *(trial.squares for trial in tried)]))
        best = errors.best()
        chosen = tried[best - 1] if best else trials.at(huge)
        curve = {"alpha": alphas[::-1], "error": errors.curve[::-1]}
        at_floor = chosen.alpha < trials.ridge.least_ridge
        falling = at_floor and still_falling(alphas, errors.curve, best)
    coef = problem.backend.to_host(chosen.coef)
    norm = np.sqrt(trials.ridge.diagonal[: shape.n_columns].sum())
    return Solution(
        coef,
        chosen.outputs,
        chosen.alpha,
        n_iter=trials.passes,
        curve=curve,
        coarse=falling or lost_in_rounding(shape, norm, coef, chosen.objective),
        converged=trials.converged,
    )
