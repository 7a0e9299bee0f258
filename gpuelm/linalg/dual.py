"""Ridge regression in its N×N form, for fewer rows than columns.

With D the design matrix, e its column of ones and ``S = (D Dᵀ + alpha I)⁻¹``, let
``M = S - S e eᵀ S / (eᵀ S e)``, or S itself without an intercept. Then ``x = Aᵀ M y``, the
intercept is ``eᵀ S y / (eᵀ S e)``, and row i's leave-one-out residual is ``(M y)ᵢ / Mᵢᵢ``. That
needs no ``1 - leverage``, so it stays accurate when the fit interpolates.

If A is the rows' own kernel matrix, then it stands for ``A Aᵀ``, and ``x = M y``.
"""

import math

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.errors import Errors, pooled
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.problem import Problem, Solution, ValidationRows
from gpuelm.linalg.rounding import (
    ROUNDING_SHARE,
    checked_squares,
    rounding_floor,
    shrinkage,
    spectral_floor,
)
from gpuelm.linalg.selection import alpha_grid, by_ridge, for_each, held_out, usual_ridge
from gpuelm.linalg.trials import Trial, Trials
from gpuelm.planner.blocks import SWEEP_FLOPS
from gpuelm.planner.costs import SAFE_IN_FLOAT32, prefers_factors
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

_SIZING_ROWS, _ENTRIES_AT_A_TIME = 64, 1 << 15
_SAFE_RIDGE = 64  # times the rounding floor


class _Kernel:
    """``D Dᵀ`` and the right-hand sides ``[e | Y]ᵀ``. The validation rows are at `positions`."""

    def __init__(self, problem: Problem, rows: ValidationRows) -> None:
        self.backend, self.shape = backend, shape = problem.backend, problem.shape
        problem.progress.stage("Kernel matrix", shape.n_rows, "rows")
        self.block, self._is_given = problem.gather(), problem.is_kernel
        head = self.block[: min(_SIZING_ROWS, shape.n_rows), : shape.n_columns + 1]
        with np.errstate(over="ignore"):
            squares = backend.xp.sum(backend.cast(head, "float64") ** 2, axis=0)
        squares, positions = backend.fetch(squares, rows.positions)
        self.factors, self.positions = (
            shrinkage(checked_squares(squares)),
            positions.astype(np.int64),
        )
        if (self.factors < 1).any() and not self._is_given:
            self.block[:, : shape.n_columns] *= backend.upload(self.factors, shape.dtype)
        if not self._is_given:
            self.positions = _move_to_end(backend, self.block, self.positions)
        self.index = backend.upload(self.positions)
        self.matrix = self._multiply()
        problem.progress.advance(shape.n_rows)
        self.diagonal = diagonal_of(backend, self.matrix)
        self.floor = rounding_floor(self.diagonal, shape.dtype)
        self.sides = backend.contiguous(backend.cast(self.block[:, shape.n_columns :].T, "float64"))
        self.targets = backend.take(self.sides[1:, :].T, self.index)

    def _multiply(self) -> Array:
        backend, shape = self.backend, self.shape
        if self._is_given:
            root = self.block[:, shape.n_columns : shape.n_columns + 1]
            return (self.block[:, : shape.n_columns] + root * float(shape.intercept)) * root.T
        matrix = backend.zeros((shape.n_rows, shape.n_rows), shape.dtype)
        backend.syrk(self.block[:, : shape.n_unknowns], matrix, outer=True)
        return matrix

    def factor(self, penalty: np.ndarray, least: np.ndarray) -> Factor:
        """``Factor.of`` the matrix, which is used up. Should that fail, it is made again."""
        backend, dtype, ridge = self.backend, self.shape.dtype, np.maximum(penalty, least)
        lower = backend.cholesky(self.matrix, ridge, dtype, overwrite=True)
        del self.matrix
        if lower is None:
            return Factor.of(backend, self._multiply(), penalty, least, dtype)
        return Factor(backend, lower, ridge)

    def border(self, solved: Array, diagonal: Array) -> tuple[Array, Array, Array]:
        """Return ``M y``, the intercepts and the leave-one-out residuals of the validation rows.

        `solved` is S times the right-hand sides, and `diagonal` holds S's entries for those rows.
        Both may have a leading axis of ridges.
        """
        backend, xp, first = self.backend, self.backend.xp, solved[..., :1, :]
        dual, intercept = solved[..., 1:, :], solved[..., 1:, :0]
        if self.shape.intercept:
            products = solved @ self.sides[:1, :].T
            intercept, whole = products[..., 1:, :] / products[..., :1, :], diagonal
            dual = dual - intercept * first
            diagonal = whole - xp.take(first, self.index, axis=-1) ** 2 / products[..., :1, :]
            diagonal = xp.where(diagonal > 1e-12 * whole, diagonal, np.nan)  # the only row
        return (
            dual,
            intercept,
            backend.contiguous((xp.take(dual, self.index, axis=-1) / diagonal).mT),
        )

    def coef(self, dual: Array, intercept: Array) -> np.ndarray:
        backend, shape = self.backend, self.shape
        if self._is_given:
            return np.hstack(backend.fetch(dual * self.sides[0, :], intercept))
        weights = backend.cast(dual, shape.dtype)
        workers = backend.workers(SWEEP_FLOPS * shape.n_rows * shape.width)
        # All the columns, so that one worker takes the block as it lies.
        parts = backend.split(lambda i, j: weights @ self.block[:, i:j], shape.width, workers)
        *parts, intercept = backend.fetch(*parts, intercept)
        return np.hstack([np.hstack(parts)[:, : shape.n_columns] * self.factors, intercept])


def _move_to_end(backend: Backend, block: Array, rows: np.ndarray) -> np.ndarray:
    """Put a few rows last, where their leave-one-out errors cost least. Return their positions."""
    n_rows, width = block.shape
    if 2 * len(rows) > n_rows:
        return rows
    order = backend.upload(np.concatenate([np.delete(np.arange(n_rows), rows), rows]))
    workers = backend.workers(SWEEP_FLOPS * n_rows * width)
    step = max(16, min(backend.block_bytes // (32 * n_rows), n_rows // workers))

    def task(start: int, stop: int) -> None:
        for first in range(start, stop, step):
            columns = slice(first, min(first + step, stop))
            block[:, columns] = backend.xp.take(block[:, columns], order, axis=0)

    backend.split(task, width, workers)
    return np.arange(n_rows - len(rows), n_rows)


def solve_dual(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``N² L + O(N³)`` operations."""
    shape, alpha = problem.shape, options.alpha
    rows = problem.validation_rows(SAMPLE_ROWS if alpha is None else calibration_rows(shape.n_rows))
    kernel = _Kernel(problem, rows)
    problem.progress.stage("Solving")
    if alpha is None and prefers_factors(shape, problem.backend):
        return _choose_by_factors(kernel, rows, options.outputs)
    if alpha is None or (shape.dtype == "float64" and alpha <= 4 * np.median(kernel.floor)):
        return _by_eigenvectors(kernel, options, rows)
    return _by_cholesky(kernel, alpha, rows)


def _by_cholesky(kernel: _Kernel, alpha: float, rows: ValidationRows) -> Solution:
    backend, xp = kernel.backend, kernel.backend.xp
    # Errors near the ridge's own size would move the fitted values as far as the residuals reach.
    least = kernel.floor * np.where(alpha < 4 * kernel.floor, _SAFE_RIDGE, 1)
    factor = kernel.factor(np.full(kernel.shape.n_rows, alpha), least)
    dual, intercept, residuals = _solve(kernel, factor)
    outputs = held_out(rows, kernel.targets, residuals)
    # Errors E in the kernel matrix move the fitted values by E times the dual coefficients.
    floor = np.where(factor.ridge > alpha, factor.ridge, kernel.floor)
    squares, weight = backend.fetch(xp.mean(dual**2, axis=0), xp.sum(kernel.sides[0, :] ** 2))
    moved = squares @ floor**2 * max(1, np.median(floor) / max(alpha, 1e-30))
    coarse = moved > ROUNDING_SHARE**2 * outputs.error * weight
    return Solution(kernel.coef(dual, intercept), outputs, alpha, coarse=bool(coarse))


def _choose_by_factors(kernel: _Kernel, rows: ValidationRows, outputs: str) -> Solution:
    backend, floor = kernel.backend, np.median(kernel.floor)
    trials = Trials(rows, kernel.diagonal, outputs)

    def attempt(alpha: float) -> Trial | None:
        ridge = np.maximum(alpha, kernel.floor)
        dtype = kernel.shape.dtype if alpha > SAFE_IN_FLOAT32 * floor else "float64"
        if (lower := backend.cholesky(kernel.matrix, ridge, dtype)) is None:
            return None
        *found, residuals = _solve(kernel, Factor(backend, lower, ridge))
        return trials.add(alpha, found, kernel.targets, residuals)

    weight = float(backend.xp.sum(kernel.sides[0, :] ** 2))
    usual = usual_ridge(kernel.diagonal, weight * kernel.shape.n_columns / kernel.shape.n_rows)
    trials.search(attempt, 10 * floor, usual)
    return trials.choose(attempt, lambda found: kernel.coef(*found))


def _solve(kernel: _Kernel, factor: Factor) -> tuple[Array, Array, Array]:
    return kernel.border(factor.solve(kernel.sides), _inverse_diagonal(factor, kernel.positions))


def _inverse_diagonal(factor: Factor, positions: np.ndarray) -> Array:
    """Entries of the inverse's diagonal. Row i's needs only the factor's corner from i on."""
    backend, lower, order, parts = factor.backend, factor.lower, np.argsort(positions), []
    for part in np.array_split(positions[order], 1 + len(positions) // 300):
        first = int(part[0])
        units = backend.upload(part[:, None]) == backend.arange(first, lower.shape[0])
        Z = backend.solve_triangular(lower[first:, first:], backend.xp.astype(units, lower.dtype))
        parts.append(backend.cast(backend.xp.sum(Z * Z, axis=1), "float64"))
    return backend.take(backend.xp.concat(parts), backend.upload(np.argsort(order)))


def _by_eigenvectors(kernel: _Kernel, options: Options, rows: ValidationRows) -> Solution:
    backend, xp, targets, alpha = kernel.backend, kernel.backend.xp, kernel.targets, options.alpha
    values, vectors = backend.eigh(backend.cast(kernel.matrix, "float64"))
    floor = spectral_floor(values, backend.upload(kernel.floor), xp)
    values = xp.maximum(values, 0.0)
    projected, squares = kernel.sides @ vectors, backend.take(vectors, kernel.index) ** 2

    def at(filter_factors: Array, sides: Array = projected) -> tuple[Array, Array, Array]:
        filtered = sides * filter_factors
        solved = xp.reshape(filtered, (-1, values.shape[0])) @ vectors.T
        return kernel.border(xp.reshape(solved, filtered.shape), filter_factors @ squares.T)

    if alpha is not None:
        dual, intercept, _ = at(1 / xp.where(values + alpha > 4 * floor, values + alpha, np.inf))
        residuals = at(1 / (values + 4 * floor))[2]
        return Solution(kernel.coef(dual, intercept), held_out(rows, targets, residuals), alpha)

    alphas = backend.to_host(alpha_grid(backend, 10 * floor, values[-1:]))

    def errors_of(chosen: slice) -> Errors:
        sides = xp.concat([projected[:1, :], projected[1:, :][chosen, :]])
        step, parts = max(1, _ENTRIES_AT_A_TIME // math.prod(sides.shape)), []
        for some in np.split(alphas, range(step, len(alphas), step)):
            residuals = at(1 / (values + backend.upload(some[:, None, None])), sides)[2]
            parts.append(pooled(xp, xp.permute_dims(residuals**2, (2, 1, 0)), options.outputs))
        return Errors.of(rows, xp.concat(parts, axis=2))

    def solve(number: int) -> tuple[np.ndarray, Array]:
        *found, residuals = at(1 / (values + float(alphas[int(number)])))
        return kernel.coef(*found), residuals

    errors = Errors.in_parts(errors_of, kernel.shape.n_targets, options.outputs)
    curves, best = backend.fetch(errors.curve, errors.best(options.outputs))
    coef, residuals = for_each(backend, best, solve)
    return by_ridge(coef, held_out(rows, targets, residuals), alphas, curves, best)
