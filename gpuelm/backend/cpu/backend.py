"""The NumPy backend."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.linalg

from gpuelm._cache import cached_property
from gpuelm.backend.cpu import dense, features, products, threads, variants
from gpuelm.backend.cpu.compiled import PanelNodes, can_write
from gpuelm.backend.cpu.features import CpuNodes
from gpuelm.backend.portable import Array, Backend, Rates

# As in ``Rates``. Both were measured on Zen 3.
_COMPILED_ENTRY, _FRESH_BYTE = 45, 15
_LARGEST_SYEVD = 30_000  # the size of its workspace must fit 32 bits


def _threads_for(A: np.ndarray) -> AbstractContextManager[None]:
    """Use BLAS's threads only for a large factorisation: they keep spinning after each call."""
    return threads.threaded_blas() if A.size * min(A.shape[-2:]) > 5e8 else nullcontext()


class CpuBackend(Backend):
    block_bytes = 1 << 23

    split = staticmethod(threads.split)
    exclusive = staticmethod(threads.serial_blas)
    load_nodes = staticmethod(CpuNodes)
    activate = staticmethod(features.activate)
    predict = staticmethod(features.predict)
    features = staticmethod(features.features)
    invert = staticmethod(dense.invert)
    matmul = staticmethod(dense.matmul)
    syrk = staticmethod(dense.syrk)
    sketch = staticmethod(products.sketch)
    sweep = staticmethod(products.sweep)
    greville_update = staticmethod(products.greville_update)

    def __init__(self) -> None:
        super().__init__(np, "cpu")

    def __reduce__(self) -> str:
        return "CPU"

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(dtype, copy=False)

    def upload(self, array: np.ndarray, dtype: str | None = None) -> Array:
        return np.asarray(array, dtype=dtype, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def fetch(self, *arrays: Array) -> list[np.ndarray]:
        return [np.asarray(array, np.float64) for array in arrays]

    def take(self, array: Array, rows: Array) -> Array:
        return array[rows]  # numpy.take would first copy a strided array whole

    def bincount(self, codes: Array, weight: Array, n_bins: int) -> Array:
        return np.bincount(codes, weight, n_bins)

    def interp(self, x: Array, knots: Array, values: Array) -> Array:
        return np.interp(x, knots, values)

    @cached_property
    def rates(self) -> Rates:
        # Above four cores, memory bandwidth is assumed to grow only as sqrt(cores).
        byte = 9.0 if threads.has_wide_vectors() else Backend.rates.byte
        rates = replace(Backend.rates, byte=byte * max(1.0, threads.usable_cores() / 4) ** 0.5)
        rates = replace(rates, fresh_byte=_FRESH_BYTE)
        if kernels := variants.current():
            int16, int8 = variants.VARIANTS[kernels.variant]
            return replace(rates, entry=_COMPILED_ENTRY, int16=int16, int8=int8)
        return rates

    def fusable(self, nodes: CpuNodes) -> PanelNodes | None:
        return nodes.panels if nodes.are_fused else None

    def convolve(
        self, Z: Array, lengths: Array, filters: Any, out: Array, shift: Array | None = None
    ) -> None:
        kernels = variants.for_filters()
        convolve = kernels.convolve if kernels and can_write(out) else super().convolve

        def task(start: int, stop: int) -> None:
            convolve(Z[start:stop], lengths[start:stop], filters, out[start:stop], shift)

        self.split(task, len(Z), self.workers(4.0 * lengths.sum() * filters.size))

    def integer_syrk(self, A: Array, out: Array, bits: int) -> Array:
        if kernels := variants.current():
            return kernels.integer_syrk(A, out, bits)
        return super().integer_syrk(A, out, bits)

    def workers(self, flops: float = math.inf) -> int:
        return threads.workers_for(min(flops, 1e18))

    def cholesky(
        self, A: Array, diagonal: np.ndarray, dtype: str, *, overwrite: bool = False
    ) -> Array | None:
        work = A
        if not (overwrite and A.dtype == dtype and A.flags.carray):
            work = dense.lower_triangle(A, dtype)
        np.fill_diagonal(work, A.diagonal() + diagonal)
        return work if dense.cholesky(work) else None

    def solve_triangular(self, factor: Array, B: Array, *, transposed: bool = False) -> Array:
        result = np.array(B, order="C")
        dense.solve_rows(factor, result, transposed)
        return result

    def eigh(self, A: Array) -> tuple[Array, Array]:
        with _threads_for(A):
            if A.dtype == np.float32 and 0 < len(A) <= _LARGEST_SYEVD:
                return dense.eigh_in_float32(A)
            values, vectors = np.linalg.eigh(A, UPLO="L")
        return values, vectors

    def qr(self, A: Array) -> Array:
        with _threads_for(A):
            return np.linalg.qr(A, mode="r")

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        with _threads_for(A):
            try:
                return super().svd(A)
            except np.linalg.LinAlgError:  # divide and conquer can fail where QR iteration does not
                return scipy.linalg.svd(A, full_matrices=False, lapack_driver="gesvd")


CPU = CpuBackend()
