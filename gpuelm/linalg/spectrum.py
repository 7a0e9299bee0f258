"""Many filtered solutions at once, and their leave-one-out errors, from one decomposition."""

from dataclasses import dataclass

from gpuelm._cache import cached_property
from gpuelm.backend import Array, Backend
from gpuelm.linalg.errors import Errors, Training, pooled
from gpuelm.linalg.problem import ValidationRows
from gpuelm.linalg.rounding import rounding_floor, shrinkage, spectral_floor
from gpuelm.linalg.selection import alpha_grid, left_out, residuals_of
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Shape


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``AᵀA == vectors @ diag(values) @ vectors.T``, with A centred if there is an intercept.

    `moments` is ``Yᵀ A vectors``, (K, r), and `totals`, (K, 1), Y's sums of squares, centred alike.
    `means`, (1, width), holds the weighted mean of each column of a block, or zeros without an
    intercept, and `weight`, (1, 1), the total weight. A solution is given by its filter factors,
    (1, r) or (K, r), which stand in for ``1 / values``. All are on the device, and all may have one
    more leading axis, for a batch of problems.
    """

    backend: Backend
    shape: Shape
    values: Array
    vectors: Array
    moments: Array
    totals: Array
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
        totals = xp.linalg.diagonal(gram)[..., n + 1 :, None]
        totals = totals - sums[..., n + 1 :, :] * means[..., n + 1 :].mT
        return cls(backend, shape, values, vectors, moments, totals, means, weight)

    def floor(self, gram: Array) -> Array:
        """The size of the errors in the eigenvalues, where that Gram matrix was rounded."""
        xp, shape = self.backend.xp, self.shape
        diagonal = xp.linalg.diagonal(gram)[..., : shape.n_unknowns]
        floor = rounding_floor(diagonal, shape.dtype, xp=xp)[..., : shape.n_columns]
        return spectral_floor(self.values, floor, xp)

    def ridges(self, gram: Array, length: int | None = None) -> tuple[Array, Array]:
        """The ridges of ``alpha_grid``, and a row of filter factors for each."""
        xp = self.backend.xp
        alphas = alpha_grid(self.backend, self.floor(gram), self.values[..., -1:], length)
        return alphas, 1 / (xp.maximum(self.values, 0.0)[..., None, :] + alphas[..., None])

    def coef(self, filter_factors: Array) -> Array:
        n, coef = self.shape.n_columns, (self.moments * filter_factors) @ self.vectors.mT
        if not self.shape.intercept:
            return coef
        intercept = self.means[..., n + 1 :].mT - coef @ self.means[..., :n].mT
        return self.backend.xp.concat([coef, intercept], axis=-1)

    def squares(
        self, block: Array, filter_factors: Array, chosen: slice, outputs: str
    ) -> tuple[Array, Array]:
        """A block's squared residuals, (G, m, count), in the `chosen` outputs, and its leverages,
        (m, count), under each of `count` rows of factors."""
        backend, shape, xp = self.backend, self.shape, self.backend.xp
        n, dtype, (*batch, count, rank) = shape.n_columns, shape.dtype, filter_factors.shape
        parts = self.means, self.moments[..., chosen, :], filter_factors, 1 / self.weight
        means, moments, filters, of_mean = (backend.cast(part, dtype) for part in parts)
        root, K = block[..., n : n + 1], moments.shape[-2]
        centred = block - root * means
        Z = centred[..., :n] @ self._rounded_vectors
        targets = backend.contiguous(centred[..., n + 1 :][..., chosen].mT)
        squares = backend.zeros((*batch, 1 if outputs == "pooled" else K, count, block.shape[-2]))
        for k in range(0, K, per_pass := max(1, n // count)):  # bounds the size of `errors`
            some = slice(k, min(k + per_pass, K))
            weights = moments[..., some, None, :] * filters[..., None, :, :]
            errors = xp.reshape(weights, (*batch, -1, rank)) @ Z.mT
            errors = xp.reshape(errors, (*batch, some.stop - k, count, -1))
            errors -= targets[..., some, None, :]
            errors *= errors
            if outputs == "pooled":
                squares += backend.cast(xp.sum(errors, axis=-3, keepdims=True), "float64") / K
            else:
                squares[..., some, :, :] = backend.cast(errors, "float64")
        Z *= Z
        leverage = Z @ filters.mT + root**2 * (of_mean * float(shape.intercept))
        return squares.mT, backend.cast(leverage, "float64")

    @cached_property
    def _rounded_vectors(self) -> Array:
        return self.backend.cast(self.vectors, self.shape.dtype)

    def leave_one_out(
        self, rows: ValidationRows, filter_factors: Array, outputs: str = "pooled"
    ) -> tuple[Errors, Array]:
        """The rows' errors, and their leverages, (m, count), under each row of factors."""
        backend, shape, xp, leverage = self.backend, self.shape, self.backend.xp, None
        rank = filter_factors.shape[1]
        spare = rows.problem.budget.less(3 * square_bytes(shape) * rank / shape.n_columns)
        # The share of the targets along each eigenvector that a solution explains, over its value.
        explained = filter_factors * (2 - filter_factors * self.values)

        def errors_of(chosen: slice) -> Errors:
            nonlocal leverage

            def measure(block: Array) -> Array:
                squares, leverage = self.squares(block, filter_factors, chosen, outputs)
                return xp.concat([squares, leverage[None, ...]])

            both = rows.problem.map_blocks(measure, spare, 5)
            squares, leverage, training = both[:-1, ...], both[-1, ...], None
            if len(rows) < shape.n_rows:
                left = self.totals[chosen, :] - self.moments[chosen, :] ** 2 @ explained.T
                training = Training(squares, pooled(xp, left, outputs) / self.weight)
            return Errors.of(
                rows, squares * left_out(backend, 1.0, leverage, shape.dtype) ** 2, training
            )

        return Errors.in_parts(errors_of, shape.n_targets, outputs), leverage


def left_out_by_leverage(rows: ValidationRows, coef: Array, leverage: Array) -> tuple[Array, Array]:
    """The rows' targets, and a linear smoother's leave-one-out residuals.

    `leverage` is (m, 1), or (m, K) if the outputs have smoothers of their own.
    """
    problem, backend, shape = rows.problem, rows.problem.backend, rows.problem.shape
    coef = backend.cast(coef, shape.dtype)

    def measure(block: Array) -> Array:
        return backend.xp.stack(residuals_of(block, coef, shape))

    both = backend.cast(problem.map_blocks(measure, problem.budget.share(1 / 4)), "float64")
    return both[0, ...], left_out(backend, both[1, ...], leverage, shape.dtype)
