"""Many filtered solutions at once, and their leave-one-out errors, from one decomposition."""

from dataclasses import dataclass

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import ValidationRows
from gpuelm.linalg.rounding import rounding_floor, shrinkage, spectral_floor
from gpuelm.linalg.selection import Errors, alpha_grid, left_out, residuals_of
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Shape


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``AᵀA == vectors @ diag(values) @ vectors.T``, with A centred if there is an intercept.

    `moments` is ``Yᵀ A vectors``, (K, r). `means`, (1, width), holds the weighted mean of each
    column of a block, or zeros without an intercept, and `weight`, (1, 1), the total weight. A
    solution is given by its filter factors, (1, r), which stand in for ``1 / values``. All are on
    the device, and all may have one more leading axis, for a batch of problems.
    """

    backend: Backend
    shape: Shape
    values: Array
    vectors: Array
    moments: Array
    means: Array
    weight: Array

    @classmethod
    def of(cls, backend: Backend, gram: Array, shape: Shape, *, check: bool = True) -> "Spectrum":
        n, xp = shape.n_columns, backend.xp
        sums = xp.concat([gram[..., n, : n + 1], gram[..., n + 1 :, n]], axis=-1)[..., None]
        weight = sums[..., n : n + 1, :]
        means = sums.mT * (float(shape.intercept) / weight)
        centred = gram[..., :n, :n] - sums[..., :n, :] * means[..., :n]
        factors = shrinkage(xp.linalg.diagonal(gram)[..., : n + 1], xp)[..., None]
        centred *= factors
        centred *= factors.mT
        values, vectors = backend.eigh(centred, check=check)
        vectors *= factors
        moments = (gram[..., n + 1 :, :n] - sums[..., n + 1 :, :] * means[..., :n]) @ vectors
        return cls(backend, shape, values, vectors, moments, means, weight)

    def ridges(self, gram: Array, length: int | None = None) -> tuple[Array, Array]:
        """The ridges of ``alpha_grid``, and a row of filter factors for each."""
        xp, shape = self.backend.xp, self.shape
        diagonal = xp.linalg.diagonal(gram)[..., : shape.n_unknowns]
        floor = rounding_floor(diagonal, shape.dtype, xp=xp)[..., : shape.n_columns]
        least, largest = spectral_floor(self.values, floor, xp), self.values[..., -1:]
        alphas = alpha_grid(self.backend, least, largest, length)
        return alphas, 1 / (xp.maximum(self.values, 0.0)[..., None, :] + alphas[..., None])

    def coef(self, filter_factors: Array) -> Array:
        n, coef = self.shape.n_columns, (self.moments * filter_factors) @ self.vectors.mT
        if not self.shape.intercept:
            return coef
        intercept = self.means[..., n + 1 :].mT - coef @ self.means[..., :n].mT
        return self.backend.xp.concat([coef, intercept], axis=-1)

    def leave_one_out(
        self, rows: ValidationRows, filter_factors: Array, block: Array | None = None
    ) -> tuple[Errors, Array]:
        """The rows' errors and leverages, (m, count), under each of `count` rows of factors.

        `block` holds the rows, if they are at hand already.
        """
        backend, shape, xp = self.backend, self.shape, self.backend.xp
        n, dtype, (*batch, count, rank) = shape.n_columns, shape.dtype, filter_factors.shape
        parts = self.vectors, self.means, self.moments, filter_factors, 1 / self.weight
        vectors, means, moments, filters, of_mean = (backend.cast(part, dtype) for part in parts)
        per_pass = max(1, min(shape.n_targets, n // count))  # bounds the size of `errors`

        def measure(block: Array) -> Array:
            root = block[..., n : n + 1]
            centred = block - root * means
            Z = centred[..., :n] @ vectors
            targets = backend.contiguous(centred[..., n + 1 :].mT)
            squares = backend.zeros((*batch, count, block.shape[-2]))
            for k in range(0, shape.n_targets, per_pass):
                stop = min(k + per_pass, shape.n_targets)
                weights = moments[..., k:stop, None, :] * filters[..., None, :, :]
                errors = xp.reshape(weights, (*batch, -1, rank)) @ Z.mT
                errors = xp.reshape(errors, (*batch, stop - k, count, -1))
                errors -= targets[..., k:stop, None, :]
                errors *= errors
                squares += xp.sum(errors, axis=-3)
            Z *= Z
            leverage = Z @ filters.mT + root**2 * (of_mean * float(shape.intercept))
            return xp.stack([squares.mT / shape.n_targets, backend.cast(leverage, "float64")])

        spare = rows.problem.budget.less(3 * square_bytes(shape) * rank / n)  # the matrices
        both = rows.problem.map_blocks(measure, spare, 5) if block is None else measure(block)
        residuals, leverage = xp.sqrt(both[0, ...]), both[1, ...]
        return Errors(rows, left_out(backend, residuals, leverage, dtype) ** 2), leverage


def left_out_by_leverage(rows: ValidationRows, coef: Array, leverage: Array) -> tuple[Array, Array]:
    """The rows' targets, and a linear smoother's leave-one-out residuals. `leverage` is (m, 1)."""
    problem, backend, shape = rows.problem, rows.problem.backend, rows.problem.shape
    coef = backend.cast(coef, shape.dtype)

    def measure(block: Array) -> Array:
        return backend.xp.stack(residuals_of(block, coef, shape))

    both = backend.cast(problem.map_blocks(measure, problem.budget.share(1 / 4)), "float64")
    return both[0, ...], left_out(backend, both[1, ...], leverage, shape.dtype)
