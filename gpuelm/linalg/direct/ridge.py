"""Ridge regression from the Gram matrix of ``[A | 1 | Y]``, at a given ridge or the best one."""

from dataclasses import replace

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import Array, Backend
from gpuelm.linalg.choices import at_best_ridges
from gpuelm.linalg.direct.spectrum import Spectrum
from gpuelm.linalg.gram import Factor, Rounding, diagonal_of
from gpuelm.linalg.leverage import Measures, left_out, leverages_of, measure_rows
from gpuelm.linalg.problem import Solution, ValidationRows, mean_square
from gpuelm.linalg.rounding import ROUNDING_SHARE, VISIBLE, rounding_floor
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import SAFE_IN_A_TRIAL, SAFE_IN_FLOAT32
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Outputs, Shape


class RidgeFit:
    """The solution `coef`, (K, n_unknowns), at one ridge.

    If alpha is below the rounding floor, float64 drops the eigenvectors whose eigenvalues are
    rounding noise, which at alpha = 0 gives the minimum-norm solution. float32 raises the ridge to
    the floor, and doubles it until Cholesky succeeds. The Gram matrix's `rounding` may move
    that floor.

    A trial is given the Gram matrix's `diagonal`, makes one attempt and does not wait for it. A
    failure raises ``LinAlgError``, or leaves a `coef` that is not finite.
    """

    def __init__(
        self,
        backend: Backend,
        gram: Array,
        shape: Shape,
        alpha: float,
        rounding: Rounding = Rounding(),  # noqa: B008  (immutable)
        *,
        diagonal: np.ndarray | None = None,
    ) -> None:
        n, p, is_trial = shape.n_columns, shape.n_unknowns, diagonal is not None
        self._backend, self._shape, self._alpha = backend, shape, alpha
        self.diagonal = diagonal_of(backend, gram) if diagonal is None else diagonal
        floor = rounding_floor(self.diagonal[:p], shape.dtype, self.diagonal[n])
        typical_floor = np.median(floor[:n])
        self._floor = rounding.floor(floor)
        self.factor: Factor | None = None
        if shape.dtype == "float64" and alpha <= VISIBLE * typical_floor and not is_trial:
            self._spectrum = Spectrum.of(backend, gram, shape)
            values = self._spectrum.values + alpha
            self._filters = 1 / np.where([values > VISIBLE * self._spectrum.floor], values, np.inf)
            self.coef = self._spectrum.coef(self._filters)
            return
        penalty = np.where(np.arange(p) < n, alpha, 0.0)
        safe = SAFE_IN_A_TRIAL if is_trial else SAFE_IN_FLOAT32
        dtype = shape.dtype if alpha > safe * typical_floor else "float64"
        if is_trial:
            factor = Factor.queued(backend, gram[:p, :p], np.maximum(penalty, self._floor), dtype)
        else:
            factor = Factor.of(backend, gram[:p, :p], penalty, self._floor, dtype)
        self._floor = np.where(factor.ridge > penalty, factor.ridge, self._floor)
        self.queued_coef = factor.solve(gram[n + 1 :, :p])
        self.factor = replace(factor, lower=backend.cast(factor.lower, shape.dtype))

    @cached_property
    def coef(self) -> np.ndarray:
        return self._backend.to_host(self.queued_coef)

    def measure(self, rows: ValidationRows) -> Measures:
        if self.factor is None:
            leverage = self._spectrum.leave_one_out(rows, self._filters, Outputs.POOLED)[1]
            return *measure_rows(rows, self.coef, spare_memory(rows))[:2], leverage
        leverages = leverages_of(self._backend, self.factor, self._shape.n_unknowns, seed=None)
        return measure_rows(rows, self.coef, spare_memory(rows), leverages)

    def needs_precision(self, error: float) -> bool:
        """Whether rounding has raised the objective by a notable share of this mean squared error.

        Errors E in the Gram matrix raise it by about ``‖E x‖² / alpha``.
        """
        n, floor = self._shape.n_columns, self._floor[: self._shape.n_columns]
        excess = np.mean(self.coef[:, :n] ** 2 @ (floor**2 / np.maximum(self._alpha, floor)))
        return bool(excess > ROUNDING_SHARE * error * self.diagonal[n])


def spare_memory(rows: ValidationRows) -> Budget:
    """The memory that the Gram matrix and its factor leave."""
    return rows.problem.budget.less(2 * square_bytes(rows.problem.shape))


def solve_at_ridge(
    gram: Array, shape: Shape, rows: ValidationRows, alpha: float, rounding: Rounding
) -> Solution:
    ridge = RidgeFit(rows.problem.backend, gram, shape, alpha, rounding)
    _, residuals, leverage = ridge.measure(rows)
    residuals = rows.unweighted(left_out(residuals, leverage, shape.dtype))
    needs_precision = ridge.needs_precision(mean_square(residuals, rows.represented))
    return Solution(ridge.coef, residuals, np.array([alpha]), needs_precision=needs_precision)


def choose_by_spectrum(
    gram: Array, shape: Shape, rows: ValidationRows, outputs: Outputs
) -> Solution:
    """Solve at the ridge of least leave-one-out error, from one eigendecomposition."""
    spectrum = Spectrum.of(rows.problem.backend, gram, shape)
    alphas = spectrum.alphas()
    coef, residuals, errors, best = spectrum.choose(rows, spectrum.filters(alphas), outputs)
    return at_best_ridges(coef, residuals, alphas, errors.curve, best)
