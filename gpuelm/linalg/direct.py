"""Ridge regression from the Gram matrix, with the ridge chosen by leave-one-out error."""

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.gram import Factor, diagonal_of, gather_gram, rounding_averaged
from gpuelm.linalg.leverage import leverage_of, refined_leverage_of
from gpuelm.linalg.problem import HeldOut, Problem, Solution, ValidationRows
from gpuelm.linalg.rounding import ROUNDING_SHARE, rounding_floor, spectral_floor
from gpuelm.linalg.selection import by_ridge, held_out, usual_ridge
from gpuelm.linalg.spectrum import Spectrum, left_out_by_leverage
from gpuelm.linalg.trials import Trial, Trials
from gpuelm.planner.costs import (
    SAFE_IN_A_TRIAL,
    SAFE_IN_FLOAT32,
    estimates_leverages,
    prefers_factors,
)
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options, Shape


def solve_direct(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``N L² + O(L³)`` operations."""
    if problem.shape.is_wide or problem.is_kernel:
        return solve_dual(problem, options)
    if options.alpha is None:
        return choose_ridge(problem, None, options.outputs, options.near)
    gram = problem.total(gather_gram)
    problem.progress.stage("Solving")
    ridge = RidgeFit(problem.backend, gram, problem.shape, options.alpha)
    rows = problem.validation_rows(calibration_rows(problem.shape.n_rows))
    outputs = held_out(rows, *ridge.left_out(rows))
    return Solution(ridge.coef, outputs, options.alpha, coarse=ridge.is_coarse(outputs))


def choose_ridge(
    problem: Problem, gram: Array | None, outputs: str, near: float | None = None
) -> Solution:
    """Solve at the ridge of least leave-one-out error. `gram`, if given, is that of all rows."""
    backend, xp, rows = problem.backend, problem.backend.xp, problem.validation_rows(SAMPLE_ROWS)
    by_factors, finer = prefers_factors(problem.shape, backend, near is not None), 1.0
    if gram is None and by_factors and len(rows) == problem.shape.n_rows:
        rows = rows.stored()  # they are all the rows, so H is made only once
        gram = gather_gram(rows.problem)
    elif gram is None:
        gram, finer = problem.total(gather_gram), rounding_averaged(problem)
    problem.progress.stage("Solving")
    diagonal = diagonal_of(backend, gram)  # refuses an overflow
    if by_factors:
        return _choose_by_factors(problem, gram, diagonal, rows.stored(), outputs, near, finer)
    spectrum = Spectrum.of(backend, gram, problem.shape)
    alphas, filter_factors = spectrum.ridges(gram)
    errors, leverage = spectrum.leave_one_out(rows, filter_factors, outputs)
    best = errors.best(outputs)
    coef = spectrum.coef(backend.take(filter_factors, best))
    unseen = held_out(rows, *left_out_by_leverage(rows, coef, xp.take(leverage, best, axis=1)))
    coef, *choice = backend.fetch(coef, alphas, errors.curve, best)
    return by_ridge(coef, unseen, *choice)


def _choose_by_factors(
    problem: Problem,
    gram: Array,
    diagonal: np.ndarray,
    rows: ValidationRows,
    outputs: str,
    near: float | None,
    finer: float,
) -> Solution:
    """The matrix's rounding errors are `finer` times smaller than is usual for the dtype."""
    backend, shape, n = problem.backend, problem.shape, problem.shape.n_columns
    trials, moments = Trials(rows, diagonal[:n], outputs), backend.to_host(gram[n + 1 :, : n + 1])
    weight, squares = diagonal[n], diagonal[n + 1 :]
    constant = (squares - shape.intercept * moments[:, n] ** 2 / weight) / weight
    floor = rounding_floor(diagonal[: shape.n_unknowns], shape.dtype)[: shape.n_columns] / finer

    seed = 0 if estimates_leverages(shape) else None
    near = near or usual_ridge(diagonal[:n], weight)

    def attempt(alpha: float) -> Trial | None:
        if (ridge := RidgeFit(backend, gram, shape, alpha, SAFE_IN_A_TRIAL, finer)).was_raised:
            return None
        trial = trials.add(alpha, coef := ridge.coef, *ridge.left_out(rows, seed))
        if len(rows) < shape.n_rows and trials.is_weak:
            objective = squares - np.sum(coef * moments[:, : shape.n_unknowns], axis=1)
            left = objective - alpha * np.sum(coef[:, :n] ** 2, axis=1)
            trials.add_training(backend.upload(coef), left / weight, constant)
        return trial

    # In float64, a ridge closer to the floor would take an eigendecomposition after all.
    trials.search(attempt, float(np.median(floor)) * (1 if shape.dtype == "float32" else 5), near)
    return trials.choose(attempt, np.asarray)


def left_out_by_factor(
    rows: ValidationRows, factor: Factor, coef: Array, seed: int | None = None
) -> tuple[Array, Array]:
    """The rows' targets and leave-one-out residuals, which with a `seed` are estimated."""
    backend, shape = factor.backend, rows.problem.shape
    factor = Factor(backend, backend.cast(factor.lower, shape.dtype), factor.ridge)
    spare = rows.problem.budget.less(2 * square_bytes(shape))  # the matrix and its factor
    job = backend, factor, shape.n_unknowns
    measure = leverage_of(*job, None) if seed is None else refined_leverage_of(*job, seed)
    leverage = rows.problem.map_blocks(measure, spare)
    return left_out_by_leverage(rows, coef, leverage)


class RidgeFit:
    """The solution at one ridge.

    Where the ridge is below the rounding floor, float64 drops the directions that rounding has
    drowned, which gives the minimum-norm solution at 0. float32 raises the ridge to the floor.
    `was_raised` says that a factor needed more than that.
    """

    def __init__(
        self,
        backend: Backend,
        gram: Array,
        shape: Shape,
        alpha: float,
        safe: float = SAFE_IN_FLOAT32,
        finer: float = 1.0,
    ) -> None:
        n, p = shape.n_columns, shape.n_unknowns
        self._shape, self._alpha = shape, alpha
        self._diagonal = diagonal_of(backend, gram)
        self._floor = rounding_floor(self._diagonal[:p], shape.dtype, self._diagonal[n])
        typical_floor = np.median(self._floor[:n])
        self._floor /= finer  # a factor in float32 would still have the usual errors
        self._factor: Factor | None = None
        self.was_raised = False
        if shape.dtype == "float64" and alpha <= 4 * typical_floor:
            self._spectrum = Spectrum.of(backend, gram, shape)
            values = backend.to_host(self._spectrum.values)
            visible = values + alpha > 4 * spectral_floor(values, self._floor[:n])
            self._filter_factors = backend.upload(1 / np.where([visible], values + alpha, np.inf))
            self._coef = self._spectrum.coef(self._filter_factors)
        else:
            penalty = np.where(np.arange(p) < n, alpha, 0.0)
            dtype = shape.dtype if alpha > safe * typical_floor else "float64"
            self._factor = Factor.of(backend, gram[:p, :p], penalty, self._floor, dtype)
            self.was_raised = bool(
                (self._factor.ridge > np.maximum(penalty, self._floor))[:n].any()
            )
            self._floor = np.where(self._factor.ridge > penalty, self._factor.ridge, self._floor)
            self._coef = self._factor.solve(gram[n + 1 :, :p])
        self.coef = backend.to_host(self._coef)

    def left_out(self, rows: ValidationRows, seed: int | None = None) -> tuple[Array, Array]:
        """As ``left_out_by_factor``."""
        if self._factor is not None:
            return left_out_by_factor(rows, self._factor, self._coef, seed)
        leverage = self._spectrum.leave_one_out(rows, self._filter_factors)[1]
        return left_out_by_leverage(rows, self._coef, leverage)

    def is_coarse(self, outputs: HeldOut) -> bool:
        """Whether rounding errors E have raised the objective, by about ``‖E x‖² / alpha``."""
        n, floor = self._shape.n_columns, self._floor[: self._shape.n_columns]
        excess = np.mean(self.coef[:, :n] ** 2 @ (floor**2 / np.maximum(self._alpha, floor)))
        return bool(excess > ROUNDING_SHARE * outputs.error * self._diagonal[n])
