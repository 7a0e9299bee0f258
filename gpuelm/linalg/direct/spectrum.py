"""Many solutions at once, and their leave-one-out errors, from one eigendecomposition.

A solution is given by its filter factors, which take the place of ``1 / eigenvalue``: a ridge's are
``1 / (eigenvalue + alpha)``, and a truncated SVD's are 0 beyond its rank.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import Array, Backend
from gpuelm.linalg.choices import alpha_grid
from gpuelm.linalg.errors import Errors, Training, pooled
from gpuelm.linalg.leverage import left_out, measure_rows
from gpuelm.linalg.problem import ValidationRows
from gpuelm.linalg.rounding import checked_squares, rounding_floor, shrinkage, spectral_floor
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Outputs, Shape


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``AᵀA == vectors @ diag(values) @ vectors.T``, with A and Y centred if there is an intercept.

    Only `vectors`, (n_columns, r), is on the device.
    """

    backend: Backend
    shape: Shape
    values: np.ndarray
    vectors: Array
    #: ``Yᵀ A vectors``, (K, r), and Y's sums of squares, (K,).
    moments: np.ndarray
    target_squares: np.ndarray
    #: The weighted mean of each column of a block, (width,), or zeros without an intercept.
    means: np.ndarray
    total_weight: float
    #: The size of the rounding errors in the eigenvalues.
    floor: float = 0.0

    @classmethod
    def of(cls, backend: Backend, gram: Array, shape: Shape) -> "Spectrum":
        n = shape.n_columns
        diagonal, tail = backend.fetch(backend.xp.linalg.diagonal(gram), gram[n:, : n + 1])
        weight = checked_squares(diagonal)[n]
        sums = np.r_[tail[0], tail[1:, n]]
        means = sums * (shape.intercept / weight)
        centred = gram[:n, :n] - backend.upload(sums[:n, None]) * backend.upload(means[:n])
        factors = shrinkage(diagonal[: n + 1])
        on_device = backend.upload(factors[:, None])
        centred *= on_device
        centred *= on_device.T
        values, vectors = backend.eigh(backend.cast(centred, backend.dtype_of(gram)))
        vectors = backend.cast(vectors, "float64")
        vectors *= on_device
        products = backend.upload(tail[1:, :n] - sums[n + 1 :, None] * means[:n])
        values, moments = backend.fetch(values, products @ vectors)
        squares = diagonal[n + 1 :] - sums[n + 1 :] * means[n + 1 :]
        floors = rounding_floor(diagonal[: shape.n_unknowns], shape.dtype)
        floor = spectral_floor(values, floors[:n])
        return cls(backend, shape, values, vectors, moments, squares, means, weight, floor)

    def alphas(self) -> np.ndarray:
        return alpha_grid(self.floor, self.values[-1])

    def filters(self, alphas: np.ndarray) -> np.ndarray:
        """The filter factors of each ridge: (count, r)."""
        return 1 / (np.maximum(self.values, 0.0) + alphas[:, None])

    def coef(self, filters: np.ndarray) -> np.ndarray:
        """The solution, (K, n_unknowns), for filter factors (1, r) or (K, r)."""
        backend, n = self.backend, self.shape.n_columns
        coef = backend.to_host(backend.upload(self.moments * filters) @ self.vectors.T)
        if not self.shape.intercept:
            return coef
        return np.column_stack([coef, self.means[n + 1 :] - coef @ self.means[:n]])

    @cached_property
    def rotation(self) -> Array:
        """``[A | 1]`` times this, in the problem's dtype, is the centred A times `vectors`."""
        backend, n = self.backend, self.shape.n_columns
        rotation = backend.empty((n + 1, self.vectors.shape[1]))
        rotation[:n, :] = self.vectors
        rotation[n:, :] = backend.upload(-self.means[None, :n]) @ self.vectors
        return backend.cast(rotation, self.shape.dtype)

    def leave_one_out(
        self, rows: ValidationRows, filters: np.ndarray, outputs: Outputs
    ) -> tuple[Errors, np.ndarray]:
        """The rows' errors, and their leverages, (m, count), under each row of `filters`."""
        shape, leverage = self.shape, np.empty(0)
        held = 3 * square_bytes(shape) * filters.shape[1] / shape.n_columns
        # A solution lowers the targets' sum of squares by ``moments² @ explained``.
        explained = filters * (2 - filters * self.values)

        def errors_of(chosen: slice) -> Errors:
            nonlocal leverage

            def measure(block: Array) -> np.ndarray:
                path = Path(self, block, filters)
                return np.concatenate([path.squares(chosen, outputs), path.leverages()[None]])

            both = rows.problem.map_blocks(measure, rows.problem.budget.less(held), copies=5)
            squares, leverage, training = both[:-1], both[-1], None
            if len(rows) < shape.n_rows:
                left = self.target_squares[chosen, None] - self.moments[chosen] ** 2 @ explained.T
                training = Training(squares, pooled(left, outputs) / self.total_weight)
            return Errors.of(rows, squares * left_out(1.0, leverage, shape.dtype) ** 2, training)

        return Errors.in_parts(errors_of, shape.n_targets, outputs), leverage

    def choose(
        self, rows: ValidationRows, filters: np.ndarray, outputs: Outputs
    ) -> tuple[np.ndarray, np.ndarray, Errors, np.ndarray]:
        """The `coef` and `residuals` of a ``Solution``, at the best filters by leave-one-out error.

        Also returns the errors of all filters, and each curve's choice.
        """
        errors, leverage = self.leave_one_out(rows, filters, outputs)
        best = errors.best(outputs)
        coef = self.coef(filters[best])
        residuals = measure_rows(rows, coef, rows.problem.budget.share(1 / 4))[1]
        residuals = left_out(residuals, leverage[:, best], self.shape.dtype)
        return coef, rows.unweighted(residuals), errors, best


class Path:
    """A block of m rows under each of a spectrum's solutions, `filters` (count, r)."""

    def __init__(self, spectrum: Spectrum, block: Array, filters: np.ndarray) -> None:
        self._backend, self._shape = spectrum.backend, spectrum.shape
        self._moments, self._filters = spectrum.moments, filters
        self._intercept_leverage = spectrum.shape.intercept / spectrum.total_weight
        n = spectrum.shape.n_columns
        self._root = block[:, n : n + 1]
        self._Z = self._backend.matmul(block[:, : n + 1], spectrum.rotation)
        targets = block[:, n + 1 :] - self._root * self._upload(spectrum.means[n + 1 :])
        self._targets = self._backend.contiguous(targets.T)

    def _upload(self, array: np.ndarray) -> Array:
        return self._backend.upload(array, self._shape.dtype)

    def squares(self, chosen: slice, outputs: Outputs) -> np.ndarray:
        """The squared residuals in the `chosen` outputs: (G, m, count)."""
        xp, (count, rank) = self._backend.xp, self._filters.shape
        parts: list[Array] = []
        step = max(1, self._shape.n_columns // count)  # keeps `errors` within the block's size
        for start in range(chosen.start, chosen.stop, step):
            some = slice(start, min(start + step, chosen.stop))
            weights = self._upload(self._moments[some, None, :] * self._filters)
            errors = xp.reshape(weights, (-1, rank)) @ self._Z.T
            errors = xp.reshape(errors, (some.stop - start, count, -1))
            errors -= self._targets[some, None, :]
            errors *= errors
            if outputs is Outputs.POOLED:
                errors = xp.sum(errors, axis=0, keepdims=True) / self._shape.n_targets
                parts = [sum(parts, errors)]
            else:
                parts.append(errors)
        return self._backend.fetch(xp.concat(parts))[0].transpose(0, 2, 1)

    def leverages(self) -> np.ndarray:
        """(m, count)"""
        leverage, root = self._backend.fetch(self._Z**2 @ self._upload(self._filters).T, self._root)
        return leverage + root**2 * self._intercept_leverage

    def residuals(self, best: np.ndarray) -> np.ndarray:
        """All outputs' residuals, (m, K), each under its `best` filter."""
        weights = self._upload(self._moments * self._filters[best])
        return self._backend.to_host(self._targets.T - self._Z @ weights.T)
