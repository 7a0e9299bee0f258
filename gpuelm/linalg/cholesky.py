"""Cholesky factors of a Gram matrix plus a ridge, sound when the matrix is singular."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.nodes import Array
from gpuelm.backend.portable import Backend


class PrecisionError(OverflowError, ValueError):
    """Sums of squares do not fit the dtype."""


def checked_squares(squares: np.ndarray) -> np.ndarray:
    """Return sums of squares in float64, unless one has overflowed."""
    if not np.isfinite(squares).all():
        raise PrecisionError(
            "The squares of the matrix's entries overflow. Scale the data (the estimators do "
            "with scaling='robust'), or compute in float64."
        )
    return squares.astype(np.float64)


def diagonal_of(backend: Backend, gram: Array) -> np.ndarray:
    return checked_squares(backend.to_host(backend.xp.linalg.diagonal(gram)))


def rounding_floor(diagonal: np.ndarray, dtype: str, ones: float = np.inf) -> np.ndarray:
    """For each column, the ridge that outweighs the rounding errors of a Gram matrix.

    Entry (i, j) is off by about ``eps * sqrt(G_ii G_jj)``, and an n×n matrix of such independent
    errors has a norm about sqrt(n) times that. No column's floor is far below the typical one's,
    since the columns were rounded at a common scale before they were centred. But that must not
    penalise the intercept, whose column has the sum of squares `ones`.
    """
    typical = np.median(diagonal) or diagonal.max(initial=0) or 1.0
    scale = np.maximum(diagonal, min(1e-3 * typical, ones))
    return 0.5 * float(np.finfo(dtype).eps) * np.sqrt(len(diagonal) + 16) * scale


def shrinkage(squares: np.ndarray) -> np.ndarray:
    """Factors for columns with these sums of squares, the last being the column of ones.

    A column over a thousand times the usual size, such as an unscaled direct link, would drown the
    others in a decomposition. Shrunk to that size, its penalty is still a millionth of theirs.
    """
    cap = 1e6 * max(np.median(squares), squares[-1], 1e-300)
    return np.sqrt(cap / np.maximum(squares, cap))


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
