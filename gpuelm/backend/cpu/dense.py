"""Rank-k updates, Cholesky factors and triangular solves, spread over our own threads.

OpenBLAS's threads spin for a tenth of a second after each call, and NumPy and SciPy each have a
pool. Spinning would halve the speed of our own workers, so a fit never wakes those pools.
"""

import numpy as np

from gpuelm.backend.cpu import blas, threads

_PANEL = 256
_COPY_FLOPS = 50  # the time to copy an entry to fresh memory


def matmul(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    out = np.empty((len(A), B.shape[1]), np.result_type(A, B))
    workers = threads.workers_for(A.size * B.shape[1] * out.itemsize / 2)
    threads.split(lambda i, j: np.matmul(A[i:j], B, out=out[i:j]), len(A), workers)
    return out


def eigh_in_float32(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """NumPy would compute in float64, which takes half as long again."""
    n, vectors = len(A), np.array(A, order="C")
    values, work = np.empty(n, np.float32), np.empty(1 + 64 * n + 2 * n * n, np.float32)
    integers = np.empty(3 + 5 * n, np.int64)
    room = blas.Address(work), len(work), blas.Address(integers), len(integers)
    if blas.call("syevd", vectors, b"V", b"U", n, vectors, blas.Address(values), *room, 0).value:
        raise np.linalg.LinAlgError("Eigenvalues did not converge")
    return values, vectors.T


def syrk(A: np.ndarray, out: np.ndarray, *, outer: bool = False, sign: float = 1.0) -> None:
    """``out += sign * A.T @ A``, or ``A @ A.T``. Each worker fills a band of the lower triangle."""
    A = blas.addressable(A)
    n, k = A.shape if outer else A.shape[::-1]
    if out.shape != (n, n):
        raise ValueError(f"syrk needs an output of the shape {(n, n)}, not {out.shape}")
    flags = (b"T", b"N") if outer else (b"N", b"T")
    workers = min(threads.workers_for(A.size * n), 1 + n // 128)
    edges = threads.triangle_edges(n, workers)

    def add_band(i: int, j: int) -> None:
        start, stop = edges[i], edges[j]
        band, before = (A[start:stop], A[:start]) if outer else (A[:, start:stop], A[:, :start])
        size, rows = stop - start, out[start:stop]
        blas.call("syrk", out, b"U", flags[0], size, k, sign, band, 1.0, rows[:, start:stop])
        if start:
            blas.call("gemm", out, *flags, start, size, k, sign, before, band, 1.0, rows[:, :start])

    if A.size:
        threads.split(add_band, workers, workers)


def solve_rows(lower: np.ndarray, B: np.ndarray, transposed: bool) -> None:
    """Replace each row b of B by ``lower⁻¹ b``, or ``lower⁻ᵀ b``."""
    lower, n = blas.addressable(lower), B.shape[1]
    if lower.shape != (n, n):
        raise ValueError(f"the factor must have the shape {(n, n)}, not {lower.shape}")
    flags = b"U", b"N" if transposed else b"T", b"N"

    def solve(start: int, stop: int) -> None:
        if stop - start > 3:
            blas.call("trsm", B, b"L", *flags, n, stop - start, 1.0, lower, B[start:stop])
        else:  # trsm repacks the factor, which costs more than a few solves
            for b in B[start:stop]:
                blas.call("trsv", B, *flags, n, lower, b)

    if n:
        threads.split(solve, len(B), threads.workers_for(B.size * n))


def lower_triangle(A: np.ndarray, dtype: str) -> np.ndarray:
    """A copy that is right on and below the diagonal."""
    copy, workers = np.zeros(A.shape, dtype), threads.workers_for(_COPY_FLOPS * A.size)
    edges = threads.triangle_edges(len(A), workers)

    def copy_band(i: int, j: int) -> None:
        for start in range(edges[i], edges[j], _PANEL):
            stop = min(start + _PANEL, edges[j])
            copy[start:stop, :stop] = A[start:stop, :stop]

    threads.split(copy_band, workers, workers)
    return copy


def cholesky(A: np.ndarray) -> bool:
    """Blocked Cholesky of a lower triangle, in place. Return whether A is positive definite."""
    for start in range(0, len(A), _PANEL):
        stop = start + _PANEL
        corner, below = A[start:stop, start:stop], A[stop:, start:stop]
        if blas.call("potrf", corner, b"U", min(corner.shape), corner, 0).value != 0:  # info
            return False
        if len(below):
            solve_rows(corner, below, transposed=False)
            syrk(below, A[stop:, stop:], outer=True, sign=-1.0)
    return bool(np.isfinite(A.diagonal()).all())


def invert(factor: np.ndarray) -> np.ndarray:
    """The inverse of the matrix that has this Cholesky factor, which is overwritten."""
    blas.call("potri", factor, b"U", len(factor), factor, 0)
    return np.where(np.tri(len(factor), dtype=bool), factor, factor.T)
