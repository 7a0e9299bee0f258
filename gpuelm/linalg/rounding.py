"""What a dtype can hold and resolve: units, overflow, and the size of rounding errors."""

import numpy as np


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


def power_of_two(size: float) -> float:
    """A power of two near `size`, or 1 for 0. Dividing by it rounds nothing."""
    return float(2.0 ** np.clip(np.floor(np.log2(size)), -1000, 1000)) if size else 1.0


def safe_unit(size: float) -> float:
    """What to divide a matrix by, if products of its entries might leave the dtype's range."""
    return 1.0 if 1e-8 < size < 1e8 else power_of_two(size)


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


def spectral_floor(values: np.ndarray, floor: np.ndarray) -> float:
    """The size of the errors in ascending eigenvalues. The most negative one shows it directly."""
    return max(np.median(floor), -2 * values[0], 2 * np.finfo(np.float64).eps * values[-1])


def rank_tolerance(n_rows: int, n_columns: int, dtype: str) -> float:
    """Singular values below this share of the largest count as zero.

    In float64 it is ``numpy.linalg.lstsq``'s. In float32 that rule would drop most of a tall
    matrix's spectrum, so the probable rounding error takes the place of the worst.
    """
    size = max(n_rows, n_columns) if dtype == "float64" else 4 * np.sqrt(min(n_rows, n_columns))
    return float(np.finfo(dtype).eps * size)


def shrinkage(squares: np.ndarray) -> np.ndarray:
    """Factors for columns with these sums of squares, the last being the column of ones.

    A column over a thousand times the usual size, such as an unscaled direct link, would drown the
    others in a decomposition. Shrunk to that size, its penalty is still a millionth of theirs.
    """
    cap = 1e6 * max(np.median(squares), squares[-1], 1e-300)
    return np.sqrt(cap / np.maximum(squares, cap))


def has_unit_leverage(leverage: np.ndarray, dtype: str) -> np.ndarray:
    """Which rows alone decide their own fit, as far as rounding lets one tell."""
    return ~(1 - leverage.astype(np.float64) > np.finfo(dtype).eps ** 0.6)
