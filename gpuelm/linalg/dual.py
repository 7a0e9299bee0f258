"""Ridge regression in its N×N form, for fewer rows than columns.

With D the design matrix, e its column of ones and ``S = (D Dᵀ + alpha I)⁻¹``, let
``M = S - S e eᵀ S / (eᵀ S e)``, or S itself without an intercept. Then ``x = Aᵀ M y``, the
intercept is ``eᵀ S y / (eᵀ S e)``, and row i's leave-one-out residual is ``(M y)ᵢ / Mᵢᵢ``. That
needs no ``1 - leverage``, so it stays accurate when the fit interpolates.
"""

import numpy as np

from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.cholesky import Factor, diagonal_of
from gpuelm.linalg.operators import SWEEP_FLOPS
from gpuelm.linalg.problem import Problem, Solution, ValidationRows
from gpuelm.linalg.rounding import checked_squares, rounding_floor, shrinkage, spectral_floor
from gpuelm.linalg.selection import (
    ROUNDING_SHARE,
    SELECTION_ROWS,
    Errors,
    alpha_grid,
    calibration_rows,
    held_out,
    still_falling,
)

_SIZING_ROWS = 64
_SAFE_RIDGE = 64  # times the rounding floor


class _Kernel:
    """``D Dᵀ`` and the right-hand sides ``[e | Y]ᵀ`` of a problem. The probe's are its `rows`."""

    def __init__(self, problem: Problem, probe: ValidationRows) -> None:
        self.backend, self.shape = backend, shape = problem.backend, problem.shape
        problem.progress.stage("Kernel matrix", shape.n_rows)
        self.block = problem.gather()
        head = backend.to_host(self.block[: min(_SIZING_ROWS, shape.n_rows), : shape.n_columns + 1])
        self.factors = shrinkage(
            checked_squares(np.einsum("ij,ij->j", head, head, dtype=np.float64))
        )[:-1]
        if (self.factors < 1).any():
            self.block[:, : shape.n_columns] *= backend.upload(self.factors, shape.dtype)
        self.rows = _move_to_end(backend, self.block, probe.positions)
        self.matrix = self._multiply()
        problem.progress.advance(shape.n_rows)
        self.floor = rounding_floor(diagonal_of(backend, self.matrix), shape.dtype)
        self.sides = backend.to_host(self.block[:, shape.n_columns :]).T.astype(np.float64)
        self.targets = self.sides[1:, self.rows].T

    def _multiply(self) -> Array:
        backend, shape = self.backend, self.shape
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

    def border(self, solved: np.ndarray, diagonal: np.ndarray) -> tuple:
        """Return ``M y``, the intercepts and the leave-one-out residuals of the probe's rows.

        `solved` is S times the right-hand sides, and `diagonal` holds S's entries for those rows.
        """
        dual, intercept = solved[1:], np.zeros((len(solved) - 1, 0))
        if self.shape.intercept:
            norm = solved[0] @ self.sides[0]
            intercept = (dual @ self.sides[0] / norm)[:, None]
            dual, whole = dual - intercept * solved[0], diagonal
            diagonal = whole - solved[0, self.rows] ** 2 / norm
            diagonal = np.where(diagonal > 1e-12 * whole, diagonal, np.nan)  # a lone row
        return dual, intercept, (dual[:, self.rows] / diagonal).T

    def coef(self, dual: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        backend, shape = self.backend, self.shape
        weights = backend.upload(dual, shape.dtype)
        parts = backend.split(
            lambda start, stop: backend.to_host(weights @ self.block[:, start:stop]),
            shape.width,  # so that a lone worker takes the block as it lies
            backend.workers(SWEEP_FLOPS * shape.n_rows * shape.width),
        )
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


def solve_dual(problem: Problem, alpha: float | None) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``N² L + O(N³)`` operations."""
    shape = problem.shape
    probe = problem.probe(SELECTION_ROWS if alpha is None else calibration_rows(shape.n_rows))
    kernel = _Kernel(problem, probe)
    problem.progress.stage("Solving")
    if alpha is None or (shape.dtype == "float64" and alpha <= 4 * np.median(kernel.floor)):
        return _by_eigenvectors(kernel, alpha, probe)
    return _by_cholesky(kernel, alpha, probe)


def _by_cholesky(kernel: _Kernel, alpha: float, probe: ValidationRows) -> Solution:
    backend, n_rows = kernel.backend, kernel.shape.n_rows
    # Errors near the ridge's own size would move the fitted values as far as the residuals reach.
    least = kernel.floor * np.where(alpha < 4 * kernel.floor, _SAFE_RIDGE, 1)
    factor = kernel.factor(np.full(n_rows, alpha), least)
    solved = backend.to_host(factor.solve(backend.upload(kernel.sides)))
    dual, intercept, residuals = kernel.border(solved, _inverse_diagonal(factor, kernel.rows))
    outputs = held_out(probe, kernel.targets, residuals)
    # Errors E in the kernel matrix move the fitted values by E times the dual coefficients.
    floor = np.where(factor.ridge > alpha, factor.ridge, kernel.floor)
    moved = np.mean(dual**2 @ (floor**2 * np.maximum(1, np.median(floor) / max(alpha, 1e-30))))
    coarse = moved > ROUNDING_SHARE**2 * outputs.error * np.sum(kernel.sides[0] ** 2)
    return Solution(kernel.coef(dual, intercept), outputs, alpha, coarse=bool(coarse))


def _inverse_diagonal(factor: Factor, rows: np.ndarray) -> np.ndarray:
    """Entries of the inverse's diagonal. Row i's needs only the factor's corner from i on."""
    backend, n_rows = factor.backend, factor.lower.shape[0]
    diagonal = np.empty(len(rows))
    for part in np.array_split(np.argsort(rows), 1 + len(rows) // 300):
        first = int(rows[part[0]])
        units = np.zeros((len(part), n_rows - first), backend.dtype_of(factor.lower))
        units[np.arange(len(part)), rows[part] - first] = 1
        Z: Array = backend.solve_triangular(factor.lower[first:, first:], backend.upload(units))
        diagonal[part] = backend.to_host(backend.xp.sum(Z * Z, axis=1))
    return diagonal


def _by_eigenvectors(kernel: _Kernel, alpha: float | None, probe: ValidationRows) -> Solution:
    backend, targets = kernel.backend, kernel.targets
    values, vectors = (
        backend.to_host(array) for array in backend.eigh(backend.cast(kernel.matrix, "float64"))
    )
    floor = spectral_floor(values, kernel.floor)
    values = np.maximum(values, 0)
    projected, squares = kernel.sides @ vectors, vectors[kernel.rows] ** 2

    def at(gains: np.ndarray) -> tuple:
        return kernel.border((projected * gains) @ vectors.T, squares @ gains)

    if alpha is not None:
        visible = values + alpha > 4 * floor
        dual, intercept, _ = at(visible / np.where(visible, values + alpha, 1))
        residuals = at(1 / (values + 4 * floor))[2]
        return Solution(kernel.coef(dual, intercept), held_out(probe, targets, residuals), alpha)

    alphas = alpha_grid(10 * floor, values[-1])
    squared = [np.mean(at(1 / (values + value))[2] ** 2, axis=1) for value in alphas]
    errors = Errors(probe, np.column_stack(squared))
    best = errors.best()
    dual, intercept, residuals = at(1 / (values + alphas[best]))
    return Solution(
        kernel.coef(dual, intercept),
        held_out(probe, targets, residuals),
        float(alphas[best]),
        curve={"alpha": alphas[::-1], "error": errors.curve[::-1]},
        coarse=still_falling(alphas, errors.curve, best),
    )
