"""Rank-k updates, Cholesky factors and triangular solves, spread over our own threads.

OpenBLAS's threads spin for a tenth of a second after each call, and NumPy and SciPy each have a
pool. Spinning would halve the speed of our own workers, so a fit never wakes those pools.
"""

import numpy as np

from gpuelm.backend.cpu import blas, threads

_PANEL = 384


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
