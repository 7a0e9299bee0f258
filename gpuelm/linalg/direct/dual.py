"""Ridge regression in its N×N form, for fewer rows than columns.

With D the design matrix, e its column of ones and ``S = (D Dᵀ + alpha I)⁻¹``, let
``M = S - S e eᵀ S / (eᵀ S e)``, or S itself without an intercept. Then ``x = Aᵀ M y``, the
intercept is ``eᵀ S y / (eᵀ S e)``, and row i's leave-one-out residual is ``(M y)ᵢ / Mᵢᵢ``. That
needs no ``1 - leverage``, so it stays accurate when the fit interpolates.

If A is the rows' own kernel matrix, then it stands for ``A Aᵀ``, and ``x = M y``.
"""

from typing import NamedTuple

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.choices import alpha_grid, at_best_ridges, for_each, usual_ridge
from gpuelm.linalg.errors import Errors, pooled
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.problem import Problem, Solution, ValidationRows, mean_square
from gpuelm.linalg.rounding import (
    ROUNDING_SHARE,
    VISIBLE,
    checked_squares,
    rounding_floor,
    shrinkage,
    spectral_floor,
)
from gpuelm.linalg.trials import Trials
from gpuelm.planner.blocks import SWEEP_FLOPS
from gpuelm.planner.costs import SAFE_IN_FLOAT32, prefers_factors
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

_SIZING_ROWS = 64
_ENTRIES_AT_A_TIME = 1 << 15
_MOST_CORNERS = 16
_SAFE_RIDGE = 64  # times the rounding floor


class _Dual(NamedTuple):
    weights: np.ndarray  # ``M y``, (K, N)
    intercept: np.ndarray  # (K, 0 or 1)
    residuals: np.ndarray  # leave-one-out, (m, K)


class _Kernel:
    """``D Dᵀ`` on the device, and the right-hand `sides` ``[e | Y]ᵀ`` on the host.

    The validation rows are at `positions`.
    """

    def __init__(self, problem: Problem, rows: ValidationRows) -> None:
        self.backend, self.shape = backend, shape = problem.backend, problem.shape
        n = shape.n_columns
        problem.progress.stage("Kernel matrix", shape.n_rows, "rows")
        self.block, self._is_given = problem.gather(), problem.is_kernel
        (head,) = backend.fetch(self.block[: min(_SIZING_ROWS, shape.n_rows), : n + 1])
        with np.errstate(over="ignore"):
            self._factors = shrinkage(checked_squares(np.sum(head**2, axis=0)))
        self.positions = rows.positions
        if not self._is_given:
            if (self._factors < 1).any():
                self.block[:, :n] *= backend.upload(self._factors, shape.dtype)
            self.positions = _move_to_end(backend, self.block, rows.positions)
        self.matrix = self._multiply()
        problem.progress.advance(shape.n_rows)
        self.diagonal = diagonal_of(backend, self.matrix)
        self.floor = rounding_floor(self.diagonal, shape.dtype)
        self.sides = np.ascontiguousarray(backend.fetch(self.block[:, n:])[0].T)
        self.total_weight = float(self.sides[0] @ self.sides[0])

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

    def finish(self, solved: np.ndarray, diagonal: np.ndarray) -> _Dual:
        """From S times the right-hand sides, and S's diagonal entries for the validation rows.

        Both may have a leading axis of ridges, and then so do the results.
        """
        ones, dual, intercept = solved[..., :1, :], solved[..., 1:, :], solved[..., 1:, :0]
        if self.shape.intercept:
            products = solved @ self.sides[:1].T
            intercept = products[..., 1:, :] / products[..., :1, :]
            dual = dual - intercept * ones
            reduced = diagonal - ones[..., self.positions] ** 2 / products[..., :1, :]
            # Mᵢᵢ is 0 if row i is the only row: nothing is left to predict it from.
            diagonal = np.where(reduced > 1e-12 * diagonal, reduced, np.nan)
        return _Dual(dual, intercept, (dual[..., self.positions] / diagonal).mT)

    def solve(self, factor: Factor) -> _Dual:
        solved = self.backend.to_host(factor.solve(self.backend.upload(self.sides)))
        return self.finish(solved, _inverse_diagonal(factor, self.positions))

    def coef(self, answer: _Dual) -> np.ndarray:
        backend, shape = self.backend, self.shape
        if self._is_given:
            return np.hstack([answer.weights * self.sides[0], answer.intercept])
        weights = backend.upload(answer.weights, shape.dtype)
        workers = backend.workers(SWEEP_FLOPS * shape.n_rows * shape.width)
        # Y's columns are multiplied too and then dropped: the whole block is contiguous.
        parts = backend.split(lambda i, j: weights @ self.block[:, i:j], shape.width, workers)
        coef = np.hstack(backend.fetch(*parts))[:, : shape.n_columns]
        return np.hstack([coef * self._factors, answer.intercept])


def _move_to_end(backend: Backend, block: Array, rows: np.ndarray) -> np.ndarray:
    """Put some rows last, where their leave-one-out errors cost least. Return their positions."""
    n_rows, width = block.shape
    if len(rows) > 0.8 * n_rows:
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
    if alpha is None and prefers_factors(shape, problem.backend, options.outputs):
        return _choose_by_factors(kernel, rows, options)
    if alpha is None or (shape.dtype == "float64" and alpha <= VISIBLE * np.median(kernel.floor)):
        return _by_eigenvectors(kernel, options, rows)
    return _by_cholesky(kernel, alpha, rows)


def _by_cholesky(kernel: _Kernel, alpha: float, rows: ValidationRows) -> Solution:
    # With alpha near the rounding floor, the fit's errors would be as large as its residuals.
    least = kernel.floor * np.where(alpha < VISIBLE * kernel.floor, _SAFE_RIDGE, 1)
    factor = kernel.factor(np.full(kernel.shape.n_rows, alpha), least)
    answer = kernel.solve(factor)
    residuals = rows.unweighted(answer.residuals)
    # Errors E in the kernel matrix move the fitted values by E times the dual coefficients.
    floor = np.where(factor.ridge > alpha, factor.ridge, kernel.floor)
    amplification = max(1, np.median(floor) / max(alpha, 1e-30))
    moved = np.mean(answer.weights**2, axis=0) @ floor**2 * amplification
    allowed = ROUNDING_SHARE**2 * mean_square(residuals, rows.represented) * kernel.total_weight
    coef = kernel.coef(answer)
    return Solution(coef, residuals, np.array([alpha]), needs_precision=bool(moved > allowed))


def _choose_by_factors(kernel: _Kernel, rows: ValidationRows, options: Options) -> Solution:
    backend, shape, floor = kernel.backend, kernel.shape, float(np.median(kernel.floor))
    trials = Trials(rows, kernel.diagonal, options.outputs)
    targets = kernel.sides[1:, kernel.positions].T

    def attempt(alpha: float) -> bool:
        ridge = np.maximum(alpha, kernel.floor)
        dtype = shape.dtype if alpha > SAFE_IN_FLOAT32 * floor else "float64"
        lower = backend.cholesky(kernel.matrix, ridge, dtype)
        if lower is not None:
            answer = kernel.solve(Factor(backend, lower, ridge))
            trials.add(alpha, answer, targets, answer.residuals)
        return lower is not None

    usual = usual_ridge(kernel.diagonal, kernel.total_weight * shape.n_columns / shape.n_rows)
    trials.search(attempt, least=10 * floor, start=options.start_alpha or usual)
    return trials.choose(attempt, kernel.coef)


def _inverse_diagonal(factor: Factor, positions: np.ndarray) -> np.ndarray:
    """Entries of the inverse's diagonal. Row i's needs only the factor's corner from i on."""
    backend, lower, order = factor.backend, factor.lower, np.argsort(positions)

    def entries(rows: np.ndarray) -> Array:
        first = int(rows[0])
        units = backend.upload(rows[:, None]) == backend.arange(first, lower.shape[0])
        Z = backend.solve_triangular(lower[first:, first:], backend.xp.astype(units, lower.dtype))
        return backend.xp.sum(Z * Z, axis=1)

    ranges = np.array_split(positions[order], min(1 + len(positions) // 80, _MOST_CORNERS))
    parts = backend.map(entries, ranges, len(positions) * lower.shape[0] ** 2)
    return np.concatenate(backend.fetch(*parts))[np.argsort(order)]


def _by_eigenvectors(kernel: _Kernel, options: Options, rows: ValidationRows) -> Solution:
    backend, alpha, n_rows = kernel.backend, options.alpha, kernel.shape.n_rows
    values, vectors = backend.eigh(backend.cast(kernel.matrix, "float64"))
    values, projected = backend.fetch(values, backend.upload(kernel.sides) @ vectors)
    floor = spectral_floor(values, kernel.floor)
    values = np.maximum(values, 0.0)
    squares = backend.take(vectors, backend.upload(kernel.positions)) ** 2

    def at(filters: np.ndarray, sides: np.ndarray = projected) -> _Dual:
        """For filter factors (N,) or (count, 1, N)."""
        filtered = sides * filters
        solved, diagonal = backend.fetch(
            backend.upload(filtered.reshape(-1, n_rows)) @ vectors.T,
            backend.upload(filters.reshape(-1, n_rows)) @ squares.T,
        )
        diagonal = diagonal.reshape(*filters.shape[:-1], -1)
        return kernel.finish(solved.reshape(filtered.shape), diagonal)

    if alpha is not None:
        answer = at(1 / np.where(values + alpha > VISIBLE * floor, values + alpha, np.inf))
        residuals = at(1 / (values + VISIBLE * floor)).residuals
        return Solution(kernel.coef(answer), rows.unweighted(residuals), np.array([alpha]))

    alphas = alpha_grid(10 * floor, values[-1])

    def errors_of(chosen: slice) -> Errors:
        sides, parts = np.vstack([projected[:1], projected[1:][chosen]]), []
        step = max(1, _ENTRIES_AT_A_TIME // sides.size)
        for some in np.split(alphas, range(step, len(alphas), step)):
            residuals = at(1 / (values + some[:, None, None]), sides).residuals
            parts.append(pooled(residuals.T**2, options.outputs))
        return Errors.of(rows, np.concatenate(parts, axis=2))

    def solve(number: int) -> tuple[np.ndarray, np.ndarray]:
        answer = at(1 / (values + alphas[number]))
        return kernel.coef(answer), answer.residuals

    errors = Errors.in_parts(errors_of, kernel.shape.n_targets, options.outputs)
    best = errors.best(options.outputs)
    coef, residuals = for_each(best, solve)
    return at_best_ridges(coef, rows.unweighted(residuals), alphas, errors.curve, best)
