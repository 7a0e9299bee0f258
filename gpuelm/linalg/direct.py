"""Ridge regression from the Gram matrix, with the ridge chosen by leave-one-out error."""

from collections.abc import Callable

import numpy as np

from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.cholesky import Factor, diagonal_of
from gpuelm.linalg.dual import solve_dual
from gpuelm.linalg.gram import gather_gram, gram_bytes
from gpuelm.linalg.problem import HeldOut, Options, Problem, Shape, Solution, ValidationRows
from gpuelm.linalg.rounding import rounding_floor, shrinkage, spectral_floor
from gpuelm.linalg.selection import (
    ROUNDING_SHARE,
    SELECTION_ROWS,
    alpha_grid,
    calibration_rows,
    still_falling,
)
from gpuelm.linalg.spectrum import Spectrum, outputs_by_leverage

# A float32 factor is good enough where the ridge is this many times the rounding floor.
_SAFE_IN_FLOAT32 = 100


def is_wide(shape: Shape) -> bool:
    """Whether the N×N form is the smaller one."""
    return shape.local and shape.n_rows < shape.n_unknowns


def gram_solver_bytes(shape: Shape, options: Options) -> int:
    """The least working memory of the L×L form."""
    # Beside the matrix: its factor and a GPU's copy, or its centred copy and what eigh needs.
    return max(gram_bytes(shape), shape.width**2 * (24 if options.alpha else 40))


def direct_bytes(shape: Shape, options: Options) -> int:
    """The least working memory of ``solve_direct``."""
    if not is_wide(shape):
        return gram_solver_bytes(shape, options)
    squares = 3 * shape.itemsize if options.alpha else 40
    return shape.n_rows * (shape.width * shape.itemsize + shape.n_rows * squares)


def solve_direct(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``N L² + O(L³)`` operations."""
    if is_wide(problem.shape):
        return solve_dual(problem, options.alpha)
    gram = problem.total(gather_gram)
    problem.progress.stage("Solving")
    return solve_gram(problem.backend, gram, problem.shape, options.alpha, problem.probe)


def solve_gram(
    backend: Backend,
    gram: Array,
    shape: Shape,
    alpha: float | None,
    probe: Callable[[int], ValidationRows],
) -> Solution:
    """Solve from the Gram matrix of all rows and a sample of them. None chooses `alpha`."""
    if alpha is None:
        return _choose_alpha(backend, gram, shape, probe(SELECTION_ROWS))
    ridge = RidgeFit(backend, gram, shape, alpha)
    outputs = ridge.held_out(probe(calibration_rows(shape.n_rows)))
    return Solution(ridge.coef, outputs, alpha, coarse=ridge.is_coarse(outputs))


class RidgeFit:
    """The solution at one ridge.

    Where the ridge is below the rounding floor, float64 drops the directions that rounding has
    drowned, which gives the minimum-norm solution at 0. float32 raises the ridge to the floor.
    """

    def __init__(self, backend: Backend, gram: Array, shape: Shape, alpha: float) -> None:
        n, p = shape.n_columns, shape.n_unknowns
        self._shape, self._alpha = shape, alpha
        self._diagonal = diagonal_of(backend, gram)
        self._floor = rounding_floor(self._diagonal[:p], shape.dtype, self._diagonal[n])
        typical_floor = np.median(self._floor[:n])
        self._factor: Factor | None = None
        if shape.dtype == "float64" and alpha <= 4 * typical_floor:
            self._spectrum = spectrum = _decompose(backend, gram, shape)
            visible = spectrum.values + alpha > 4 * spectral_floor(spectrum.values, self._floor[:n])
            self._gains = visible / np.where(visible, spectrum.values + alpha, 1)
            self.coef = spectrum.coef(self._gains)
            return
        penalty = np.where(np.arange(p) < n, alpha, 0.0)
        dtype = shape.dtype if alpha > _SAFE_IN_FLOAT32 * typical_floor else "float64"
        self._factor = Factor.of(backend, gram[:p, :p], penalty, self._floor, dtype)
        self._floor = np.where(self._factor.ridge > penalty, self._factor.ridge, self._floor)
        self.coef = backend.to_host(self._factor.solve(gram[n + 1 :, :p]))

    def held_out(self, probe: ValidationRows) -> HeldOut:
        """The exact leave-one-out outputs of the probe's rows."""
        if self._factor is None:
            leverage = self._spectrum.leave_one_out(probe, self._gains[None, :])[1][:, 0]
            return outputs_by_leverage(probe, self.coef, leverage)
        backend, shape = self._factor.backend, self._shape
        factor = Factor(backend, backend.cast(self._factor.lower, shape.dtype), self._factor.ridge)

        def measure(block: Array) -> np.ndarray:
            Z = factor.half_solve(block[:, : shape.n_unknowns])
            Z *= Z
            return backend.to_host(backend.xp.sum(Z, axis=1))

        spare = probe.problem.budget.limit - 16 * shape.width**2
        leverage = np.concatenate(probe.problem.map_blocks(measure, spare))
        return outputs_by_leverage(probe, self.coef, leverage)

    def is_coarse(self, outputs: HeldOut) -> bool:
        """Whether rounding errors E have raised the objective, by about ``‖E x‖² / alpha``."""
        n, floor = self._shape.n_columns, self._floor[: self._shape.n_columns]
        excess = np.mean(self.coef[:, :n] ** 2 @ (floor**2 / np.maximum(self._alpha, floor)))
        return bool(excess > ROUNDING_SHARE * outputs.error * self._diagonal[n])


def _decompose(backend: Backend, gram: Array, shape: Shape) -> Spectrum:
    n, xp = shape.n_columns, backend.xp
    sums = xp.concat([gram[n, : n + 1], gram[n + 1 :, n]])
    weight = float(sums[n])
    means = sums * (shape.intercept / weight)
    centred = gram[:n, :n] - sums[:n, None] * means[:n]
    factors = backend.upload(shrinkage(diagonal_of(backend, gram)[: n + 1])[:n, None])
    centred *= factors
    centred *= factors.T
    values, vectors = backend.eigh(centred)
    vectors *= factors
    moments = (gram[n + 1 :, :n] - sums[n + 1 :, None] * means[:n]) @ vectors
    values, moments, means = (backend.to_host(array) for array in (values, moments, means))
    return Spectrum(backend, shape, values, vectors, moments, means, weight)


def _choose_alpha(backend: Backend, gram: Array, shape: Shape, probe: ValidationRows) -> Solution:
    floor = rounding_floor(diagonal_of(backend, gram)[: shape.n_unknowns], shape.dtype)
    spectrum = _decompose(backend, gram, shape)
    least = spectral_floor(spectrum.values, floor[: shape.n_columns])
    alphas = alpha_grid(least, spectrum.values[-1])
    gains = 1 / (np.maximum(spectrum.values, 0) + alphas[:, None])
    errors, leverage = spectrum.leave_one_out(probe, gains)
    best = errors.best()
    coef = spectrum.coef(gains[best])
    return Solution(
        coef,
        outputs_by_leverage(probe, coef, leverage[:, best]),
        float(alphas[best]),
        curve={"alpha": alphas[::-1], "error": errors.curve[::-1]},
        coarse=still_falling(alphas, errors.curve, best),
    )
