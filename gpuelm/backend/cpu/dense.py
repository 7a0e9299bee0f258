"""Rank-k updates, Cholesky factors and triangular solves, spread over our own threads.

OpenBLAS's threads spin for a tenth of a second after each call, and NumPy and SciPy each have a
set. Mixed with our row workers they would halve their speed, so a fit leaves them asleep.
"""

import numpy as np

from gpuelm.backend.cpu import blas, threads

_PANEL = 384


def syrk(A: np.ndarray, out: np.ndarray, *, outer: bool = False, sign: float = 1.0) -> None:
    A, n = blas.addressable(A), len(out)
    workers = min(threads.workers_for(A.size * n), 1 + n // 128)
    edges = [round(n * np.sqrt(i / workers)) for i in range(workers + 1)]  # bands of equal area
    threads.split(
        lambda i, j: blas.syrk_rows(A, out, edges[i], edges[j], outer, sign), workers, workers
    )


def solve_rows(lower: np.ndarray, B: np.ndarray, transposed: bool) -> None:
    lower, workers = blas.addressable(lower), threads.workers_for(B.size * len(lower))
    threads.split(lambda i, j: blas.solve_rows(lower, B[i:j], transposed), len(B), workers)


def cholesky(A: np.ndarray) -> bool:
    """Factor a lower triangle in place, one panel of columns after another."""
    for start in range(0, len(A), _PANEL):
        stop = start + _PANEL
        corner, below = A[start:stop, start:stop], A[stop:, start:stop]
        if not blas.cholesky(corner):
            return False
        if len(below):
            solve_rows(corner, below, False)
            syrk(below, A[stop:, stop:], outer=True, sign=-1.0)
    return bool(np.isfinite(A.diagonal()).all())
