"""The NumPy backend."""

from collections.abc import Callable
from typing import Any, TypeVar

import array_api_compat.numpy
import numpy as np
import scipy.linalg

from gpuelm.backend import blas, cpu_features, threads
from gpuelm.backend.nodes import Array, Nodes
from gpuelm.backend.portable import Backend

T = TypeVar("T")

# Up to this many vectors, matrix-vector products beat one matrix product, which repacks the matrix.
_FEW_VECTORS = 5
# The second product of a sweep finds this much of the matrix still in cache.
_SWEEP_BYTES = 1 << 21
_SKETCH_BYTES = 1 << 18


class CpuBackend(Backend):
    block_bytes = 1 << 23

    def __init__(self) -> None:
        super().__init__(array_api_compat.numpy, "cpu")

    def empty(self, shape: tuple[int, ...], dtype: str = "float64") -> Array:
        return np.empty(shape, dtype)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def upload(self, array: np.ndarray, dtype: str | None = None) -> Array:
        return np.asarray(array, dtype=dtype, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def workers(self) -> int:
        return threads.permitted_threads()

    def split(self, task: Callable[[int, int], T], n_rows: int, workers: int) -> list[T]:
        return threads.split(task, n_rows, workers)

    def load_nodes(self, nodes: Nodes, dtype: str) -> Any:
        return cpu_features.load(nodes, dtype)

    def activate(self, products: Array, nodes: Any, squares: Array | None = None) -> Array:
        return cpu_features.activate(products, nodes, squares)

    def features(self, Z: Array, nodes: Any, out: Array, shift: Array | None = None) -> None:
        cpu_features.features(Z, nodes, out, shift)

    def predict(self, Z: Array, nodes: Any, coef: Array) -> Array:
        return cpu_features.predict(Z, nodes, coef)

    def syrk(self, A: Array, out: Array, *, outer: bool = False) -> None:
        blas.syrk(A, out, outer)

    # LAPACK is column-major. Handing it the transpose, and "upper" for "lower", saves a copy.

    def cholesky(self, A: Array, diagonal: np.ndarray, dtype: str) -> Array | None:
        work = A.astype(dtype, order="C")
        np.fill_diagonal(work, A.diagonal() + diagonal)
        potrf = scipy.linalg.get_lapack_funcs("potrf", (work,))
        factor, info = potrf(work.T, lower=False, clean=False, overwrite_a=True)
        return factor.T if info == 0 and np.isfinite(factor.diagonal()).all() else None

    def solve_triangular(self, factor: Array, B: Array, *, transposed: bool = False) -> Array:
        trsv, trsm = scipy.linalg.get_blas_funcs(("trsv", "trsm"), (factor,))
        upper, trans = np.ascontiguousarray(factor).T, int(not transposed)
        result = np.array(B, order="C")
        if result.size == 0:
            return result
        if len(B) > _FEW_VECTORS:
            return trsm(1.0, upper, result.T, trans_a=trans, overwrite_b=True).T
        return np.stack([trsv(upper, b, trans=trans, overwrite_x=True) for b in result])

    def eigh(self, A: Array) -> tuple[Array, Array]:
        values, vectors = np.linalg.eigh(A, UPLO="L")
        return values, vectors

    def qr(self, A: Array) -> Array:
        return np.linalg.qr(A, mode="r")

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        try:
            return super().svd(A)
        except np.linalg.LinAlgError:  # divide and conquer can fail where QR iteration does not
            U, s, Vt = scipy.linalg.svd(A, full_matrices=False, lapack_driver="gesvd")
            return U, s, Vt

    def sketch(self, S: Array, A: Array, buckets: np.ndarray, signs: np.ndarray) -> None:
        step = max(1, _SKETCH_BYTES // (A.shape[1] * A.itemsize))
        for ufunc, rows in (np.add, signs > 0), (np.subtract, signs < 0):
            chosen = np.flatnonzero(rows)
            for start in range(0, len(chosen), step):
                source = chosen[start : start + step]
                sums = S[buckets[source]]
                S[buckets[source]] = ufunc(sums, A[source], out=sums)

    def sweep(self, A: Array, V: Array, U: Array, scale: Array, mask: Array | None) -> Array:
        n_vectors, (n_rows, width) = len(V), A.shape
        few = n_vectors <= _FEW_VECTORS
        step = max(16 if few else 256, _SWEEP_BYTES // (width * A.itemsize))
        groups = list(range(n_vectors)) if few else [slice(None)]
        result = np.zeros((n_vectors, width + 1))
        U *= -scale[:, None]
        for start in range(0, n_rows, step):
            tile = A[start : start + step]
            for group in groups:
                p = U[group, start : start + step]
                p += V[group] @ tile.T
                if mask is not None:
                    p *= mask[group, start : start + step]
                result[group, :width] += p @ tile
        result[:, width] = np.einsum("ij,ij->i", U, U, dtype=np.float64)
        return result


CPU = CpuBackend()
