"""Memory-bound products of a large matrix with a few vectors."""

from itertools import chain, repeat

import numpy as np

from gpuelm.backend.cpu import threads, variants
from gpuelm.backend.cpu.compiled import can_write
from gpuelm.backend.nodes import Array

try:
    from scipy.sparse._sparsetools import csc_matvecs
except ImportError:
    csc_matvecs = None

# Up to this many multiply-adds, OpenBLAS's AVX-512 kernels skip repacking their operands.
_SMALL_PRODUCT = 10**6
# A sweep's tile, which must still be in cache for the second product. Smaller tiles would fit a
# faster cache, but the threads would lose the gain in contention for the GIL.
_SWEEP_BYTES = 1 << 20
_TILES_IN_A_SUM = 512  # summed in A's dtype before they are added to the float64 total
# While a row and the vector fit the L1 cache, a dot product per row reads memory faster than gemv,
# which reads four rows at a time. NumPy's dot does one per row if the array has three dimensions.
_SHORT_ROW_BYTES = 12_000
_TILE_ROWS = 256  # for matrix products


def multiply(A: np.ndarray, B: np.ndarray, out: np.ndarray) -> np.ndarray:
    """``out <- A @ B``. Where B is small, A is cut into pieces that BLAS need not repack."""
    max_rows = _SMALL_PRODUCT // B.size
    if not 8 <= max_rows < len(A) or not threads.has_wide_vectors():
        return np.matmul(A, B, out=out)
    rows = 1 << (max_rows.bit_length() - 1)
    done = len(A) // rows * rows
    np.matmul(A[:done].reshape(-1, rows, len(B)), B, out=out[:done].reshape(-1, rows, B.shape[1]))
    if done < len(A):
        np.matmul(A[done:], B, out=out[done:])
    return out


def sketch(S: np.ndarray, A: Array, buckets: np.ndarray, signs: np.ndarray) -> None:
    """``Backend.sketch``: compiled, or else as a sparse matrix times A.

    SciPy's loop for that adds in place and without the GIL, which none of its public functions do.
    It validates nothing, so any other layout, dtype or index falls back to NumPy's indexing.
    """
    if (kernels := variants.current()) and can_write(S):
        kernels.sketch(S, A, buckets, signs)
        return
    n_rows, width = A.shape
    if (
        csc_matvecs is None
        or not (S.flags.carray and S.dtype == A.dtype == signs.dtype and S.shape[1] == width)
        or not (len(buckets) == len(signs) == n_rows > 0)
        or not (0 <= buckets.min() <= buckets.max() < len(S))
    ):
        S[buckets] += A * signs[:, None]
        return
    columns = np.arange(n_rows + 1, dtype=buckets.dtype)
    csc_matvecs(len(S), n_rows, width, columns, buckets, signs, A.ravel(), S.ravel())


def sweep(
    A: Array, V: np.ndarray, U: np.ndarray, scale: np.ndarray, mask: np.ndarray | None
) -> np.ndarray:
    """``Backend.sweep``: both products on one tile of A after another."""
    result = np.zeros((len(V), A.shape[1] + 1))
    U *= -scale[:, None]
    kernels, max_vectors = variants.current(), 3 if threads.has_wide_vectors() else 6
    if kernels and can_write(U):
        result[:, :-1] = kernels.sweep(A, V, U, mask)
    elif len(V) <= max_vectors:
        _sweep_vectors(A, V, U, mask, total=result[:, :-1])
    else:
        _sweep_matrix(A, V, U, mask, total=result[:, :-1])
    result[:, -1] = np.einsum("ij,ij->i", U, U, dtype=np.float64)
    return result


def _sweep_vectors(
    A: np.ndarray, V: np.ndarray, U: np.ndarray, mask: np.ndarray | None, total: np.ndarray
) -> None:
    """A sweep by matrix-vector products. Slicing holds the GIL, so the inner loop does none."""
    (n_vectors, width), start = V.shape, 0
    step = max(16, _SWEEP_BYTES // (width * A.itemsize) // 8 * 8)
    max_tiles = min(1 + len(A) // step, 4 * step, _TILES_IN_A_SUM)
    parts = np.empty((n_vectors, max_tiles, width), A.dtype)
    by_rows = width * A.itemsize <= _SHORT_ROW_BYTES
    while start < len(A):
        height = min(step, len(A) - start)
        count = min((len(A) - start) // height, max_tiles)
        rows = slice(start, start + count * height)
        start = rows.stop
        tiles, product = A[rows].reshape(count, height, width), np.empty(height, A.dtype)
        reads, out = (tiles[:, None], product[None]) if by_rows else (tiles, product)
        recurrences = [
            zip(
                tiles,
                reads,
                repeat(V[k]),
                U[k, rows].reshape(count, height),
                repeat(None) if mask is None else mask[k, rows].reshape(count, height),
                parts[k],
                strict=False,
            )
            for k in range(n_vectors)
        ]
        for tile, read, v, u, u_mask, part in chain.from_iterable(zip(*recurrences, strict=True)):
            read.dot(v, out)  # unlike @, dot releases the GIL for a short result
            u += product
            if u_mask is not None:
                u *= u_mask
            u.dot(tile, part)
        total += parts[:, :count].sum(axis=1)


def _sweep_matrix(
    A: np.ndarray, V: np.ndarray, U: np.ndarray, mask: np.ndarray | None, total: np.ndarray
) -> None:
    step = _TILE_ROWS if threads.has_wide_vectors() else 2 * _TILE_ROWS
    columns, part = np.ascontiguousarray(V.T), np.empty(V.shape, A.dtype)
    product = np.empty((min(step, len(A)), len(V)), A.dtype)
    for start in range(0, len(A), step):
        tile, u = A[start : start + step], U[:, start : start + step]
        u += multiply(tile, columns, product[: len(tile)]).T
        if mask is not None:
            u *= mask[:, start : start + step]
        total += multiply(tile.T, u.T, part.T).T


def greville_update(q: np.ndarray, residual: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """``Backend.greville_update``, with no temporary of the residual's size."""
    t, n_rows = residual @ q, len(leverage)
    step = max(1, _SWEEP_BYTES // 4 // q.nbytes)
    for start in range(0, len(t), step):
        residual[start : start + step] -= t[start : start + step, None] * q
    leverage += np.square(q[:n_rows])
    squares = np.einsum("ij,ij->j", residual[:, :n_rows], residual[:, :n_rows], dtype=np.float64)
    divisor = np.subtract(1, leverage, dtype=np.float64)
    divisor.clip(np.finfo(q.dtype).eps, np.inf, out=divisor)
    divisor *= divisor
    return np.array([*t, squares.sum(), np.divide(squares, divisor, out=divisor).sum()], np.float64)
