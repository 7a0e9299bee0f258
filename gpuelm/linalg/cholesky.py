"""Cholesky factors of a Gram matrix plus a ridge, sound when the matrix is singular."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.rounding import checked_squares


def diagonal_of(backend: Backend, gram: Array) -> np.ndarray:
    return checked_squares(backend.to_host(backend.xp.linalg.diagonal(gram)))


@dataclass(frozen=True, eq=False)
class Factor:
    """``lower @ lower.T == gram + diag(ridge)``."""

    backend: Backend
    lower: Array
    ridge: np.ndarray

    @classmethod
    def of(
        cls, backend: Backend, gram: Array, penalty: np.ndarray, floor: np.ndarray, dtype: str
    ) -> "Factor":
        """Factor with a ridge of at least `penalty` and `floor`, and more if rounding needs it."""
        for attempt in range(48):
            ridge = np.maximum(penalty, floor * 2.0**attempt)
            if attempt and np.array_equal(ridge, penalty):
                continue
            lower = backend.cholesky(gram, ridge, dtype)
            if lower is not None:
                return cls(backend, lower, ridge)
        raise np.linalg.LinAlgError("The Gram matrix has no Cholesky factor at any ridge.")

    def half_solve(self, B: Array, *, transposed: bool = False) -> Array:
        """``lower⁻¹ b``, or ``lower⁻ᵀ b``, for each row b, in the factor's dtype."""
        B = self.backend.cast(B, self.backend.dtype_of(self.lower))
        return self.backend.solve_triangular(self.lower, B, transposed=transposed)

    def solve(self, B: Array) -> Array:
        return self.backend.cast(self.half_solve(self.half_solve(B), transposed=True), "float64")
