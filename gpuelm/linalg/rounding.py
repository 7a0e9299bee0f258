"""What a dtype can hold and resolve: units, overflow, and the size of rounding errors."""

import numpy as np

from gpuelm.backend import Array
from gpuelm.planner.shape import Shape

#: The share of the squared error that rounding may cost before an answer needs more precision.
ROUNDING_SHARE = 0.01
#: An eigenvalue or a ridge under this many times the rounding floor is lost in its noise.
VISIBLE = 4


class PrecisionError(OverflowError, ValueError):
    """Sums of squares do not fit the dtype."""


def checked_squares(squares: np.ndarray) -> np.ndarray:
    """Return sums of squares in float64, unless one has overflowed."""
    if not np.isfinite(squares).all():
        raise PrecisionError(
            "The squares of the matrix's entries overflow. Scale the data, or compute in float64."
        )
    return squares.astype(np.float64)


def nonzero_or_one(values: Array) -> np.ndarray:
    """A divisor on the host: 1 for each entry that is not above 0."""
    return np.where(values > 0, values, 1.0)


def power_of_two(size: float) -> float:
    """A power of two near `size`, or 1 for 0. Dividing by it rounds nothing."""
    return float(2.0 ** np.clip(np.floor(np.log2(size)), -1000, 1000)) if size else 1.0


def safe_unit(size: float) -> float:
    """What to divide a matrix by, if products of its entries might leave the dtype's range."""
    return 1.0 if 1e-8 < size < 1e8 else power_of_two(size)


def rounding_floor(diagonal: np.ndarray, dtype: str, ones: float = np.inf) -> np.ndarray:
    """For each column, the ridge that outweighs the rounding errors of a Gram matrix G.

    Entry (i, j) is off by about ``eps * sqrt(G_ii G_jj)``, and an n×n matrix of such independent
    errors has a norm about sqrt(n) times that. No column's floor is far below the typical one's,
    since the columns were rounded at a common scale before they were centred. But that must not
    penalise the intercept, whose column has the sum of squares `ones`.
    """
    typical = np.median(diagonal) or diagonal.max() or 1.0
    scale = np.maximum(diagonal, min(1e-3 * typical, ones))
    return 0.5 * float(np.finfo(dtype).eps) * (len(diagonal) + 16) ** 0.5 * scale


def spectral_floor(values: np.ndarray, floor: np.ndarray) -> float:
    """The size of the errors in ascending eigenvalues. The most negative one shows it directly."""
    return float(max(np.median(floor), -2 * values[0], 2 * np.finfo(np.float64).eps * values[-1]))


def rank_tolerance(n_rows: int, n_columns: int, dtype: str) -> float:
    """Singular values below this share of the largest count as zero.

    In float64 it is ``numpy.linalg.lstsq``'s. In float32 that rule would drop most of a tall
    matrix's spectrum, so the probable rounding error takes the place of the worst.
    """
    size = max(n_rows, n_columns) if dtype == "float64" else 4 * np.sqrt(min(n_rows, n_columns))
    return float(np.finfo(dtype).eps * size)


def shrinkage(squares: np.ndarray) -> np.ndarray:
    """Factors for the columns with these sums of squares, but for the last, which is of ones.

    A column over a thousand times the usual size would drown the others in a decomposition. Shrunk
    to that size, its penalty is still a millionth of theirs.
    """
    cap = 1e6 * max(np.median(squares), squares[-1], 1e-300)
    return np.sqrt(cap / np.maximum(squares[:-1], cap))


def lost_in_rounding(shape: Shape, norm: float, coef: np.ndarray, residual_squares: float) -> bool:
    """Whether rounding a matrix of this norm moves ``A @ coef`` by a fair part of the residual."""
    return bool((8 * shape.eps * norm) ** 2 * np.sum(coef**2) > ROUNDING_SHARE * residual_squares)


def has_unit_leverage(leverage: Array, dtype: str) -> Array:
    """Which of these float64 leverages are 1, as far as rounding in `dtype` lets one tell."""
    return ~(1 - leverage > float(np.finfo(dtype).eps) ** 0.6)
