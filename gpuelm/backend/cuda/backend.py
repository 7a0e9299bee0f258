"""The CUDA backend: for each hot operation, the choice of a kernel or the portable version.

The portable version runs on the same GPU, through cuBLAS. It handles shapes on which a kernel is no
faster, empty arrays, layouts that a kernel cannot update, and kernels that fail their self-check.
"""

import math
import threading
import warnings
from functools import partial
from typing import Any

import numpy as np

from gpuelm.backend.columns import ColumnCodes, ColumnMap
from gpuelm.backend.cuda import layout
from gpuelm.backend.cuda.card import rates_of
from gpuelm.backend.cuda.columns import ColumnLaunchers
from gpuelm.backend.cuda.decompositions import DecomposingBackend
from gpuelm.backend.cuda.gemm import Gemm
from gpuelm.backend.cuda.launchers import sweep_columns
from gpuelm.backend.cuda.layout import MAX_GRID_YZ, MAX_NODES, is_writable_as
from gpuelm.backend.cuda.selfcheck import KernelError, find_fault
from gpuelm.backend.errors import DeviceFallbackWarning, cuda_is_required
from gpuelm.backend.filters import Filters
from gpuelm.backend.moments import Moments
from gpuelm.backend.nodes import Rescaling
from gpuelm.backend.portable import Array

#: The most inputs of a fused feature kernel. Above it, gemm and a second pass over H are faster.
NARROW = 64
#: The most recurrences of a fused sweep. Beyond it, two matrix products read A less often.
MAX_FUSED_VECTORS = 4


class CudaBackend(DecomposingBackend):
    block_bytes = 1 << 28
    sync_interval = 8
    memory_share = 0.8
    cache_bytes = 64 * 10**9

    def __init__(self, cupy: Any, index: int) -> None:
        super().__init__(cupy, index)
        self.rates = rates_of(cupy.cuda.runtime.getDeviceProperties(index))
        self._kernels, self._gemm = ColumnLaunchers(cupy, index), Gemm(cupy, index)
        self._faults: dict[tuple[str, str, Any], str | None] = {}
        self._lock = threading.Lock()

    def _verified(self, operation: str, dtype: str, variant: Any = None) -> bool:
        """Whether a kernel passes its self-check, which runs at first use. A failure warns once."""
        key, is_first_use = (operation, dtype, variant), False
        if key not in self._faults:
            with self._lock:
                if key not in self._faults:
                    self._faults[key] = find_fault(self._cupy, self._kernels, *key)
                    is_first_use = True
        fault = self._faults[key]
        if fault is not None and cuda_is_required():
            raise KernelError(f"{fault} GPUELM_REQUIRE_CUDA forbids the portable version.")
        if fault is not None and is_first_use:
            message = f"{fault} The portable version takes its place, on the same GPU."
            warnings.warn(message, DeviceFallbackWarning, stacklevel=3)
        return fault is None

    def _floating(self, X: Array) -> Array:
        return self.cast(X, self.dtype_of(X))

    def measure_columns(self, X: Array) -> Moments:
        X = self._floating(X)
        if layout.is_readable(X) and self._verified("measure_columns", X.dtype.name):
            return self._kernels.measure_columns(X)
        return super().measure_columns(X)

    def all_finite(self, X: Array) -> bool:
        """By ``measure_columns``, since CuPy's ``all`` takes seconds to compile."""
        if X.size == 0:
            return True
        found = self.measure_columns(X)
        return not found.missing.any() and bool(np.isfinite([found.minimum, found.maximum]).all())

    def code_columns(self, X: Array, codes: ColumnCodes) -> Array:
        X = self._floating(X)
        if layout.is_readable(X) and codes.width and self._verified("code_columns", X.dtype.name):
            return self._kernels.code_columns(X, codes)
        return super().code_columns(X, codes)

    def map_columns(self, X: Array, steps: ColumnMap, out: Array | None = None) -> Array:
        X = self._floating(X)
        if out is None:
            out = self.empty(X.shape if steps.levels is None else (len(X), len(steps.levels)))
        fits = layout.is_readable(X) and is_writable_as(out.dtype.name, out)
        if not (fits and self._verified("map_columns", out.dtype.name, X.dtype.name)):
            return super().map_columns(X, steps, out)
        self._kernels.map_columns(X, steps, out)
        return out

    def activate(self, products: Array, nodes: Any, squares: Array | None = None) -> Array:
        dtype = nodes.vector.dtype.name
        fits = products.size > 0 and nodes.size <= MAX_NODES
        if fits and self._verified("activate", dtype, nodes.activation):
            out = self._cupy.ascontiguousarray(products, dtype=dtype)
            self._kernels.activate(None, nodes, squares, out, None)
            return out
        return super().activate(products, nodes, squares)

    def features(self, Z: Array, nodes: Any, out: Array, shift: Array | None = None) -> None:
        dtype, is_narrow = nodes.vector.dtype.name, Z.shape[1] <= NARROW
        operation = "features" if is_narrow else "activate"
        fits = is_writable_as(dtype, out) and nodes.size <= MAX_NODES
        if not (fits and self._verified(operation, dtype, nodes.activation)):
            super().features(Z, nodes, out, shift)
        elif is_narrow:
            self._kernels.features(Z, nodes, out, shift)
        else:
            Z = self._cupy.ascontiguousarray(Z, dtype=dtype)
            squares = (Z * Z).sum(axis=1) if nodes.activation.is_radial else None
            # CuPy's gemm has no leading dimension, so a strided `out` needs a temporary.
            products = None if out.flags.c_contiguous else self.empty(out.shape, dtype)
            self._cublas.gemm("N", "N", Z, nodes.matrix, out=out if products is None else products)
            self._kernels.activate(products, nodes, squares, out, shift)

    def predict(self, Z: Array, nodes: Any, coef: Array) -> Array:
        dtype = nodes.vector.dtype.name
        if Z.shape[0] == 0 or coef.size == 0:
            return self.zeros((Z.shape[0], coef.shape[0]), dtype)
        fits = Z.shape[1] <= NARROW and coef.shape[0] <= layout.MAX_OUTPUTS and Z.dtype == dtype
        if fits and self._verified("predict", dtype, nodes.activation):
            return self._kernels.predict(Z, nodes, coef)
        return super().predict(Z, nodes, coef)

    def load_filters(self, filters: Filters) -> tuple[Filters, Filters]:
        """On the device for the kernel, and on the host for the portable version."""
        return filters.to(self.upload), filters

    def convolve(
        self, Z: Array, lengths: Array, filters: Any, out: Array, shift: Array | None = None
    ) -> None:
        on_device, on_host = filters
        fits = is_writable_as("float32", out) and on_host.size <= MAX_NODES
        if fits and self._verified("convolve", "float32"):
            self._kernels.convolve(Z, lengths, on_device, out, shift)
        else:
            super().convolve(Z, lengths, on_host, out, shift)

    def has_tensor_cores(self) -> bool:
        return math.isfinite(self.rates.half) and self._verified("gemmEx", "float16")

    def half_features(self, Z: Array, nodes: Any, out: Array, rescaling: Rescaling) -> None:
        is_narrow = Z.shape[1] <= NARROW
        operation = "half_features" if is_narrow else "half_activate"
        fits = layout.takes_halves(out) and nodes.size <= MAX_NODES
        fits = fits and (is_narrow or self._verified("gemmEx", "float32"))
        if not (fits and self._verified(operation, "float16", nodes.activation)):
            super().half_features(Z, nodes, out, rescaling)
        elif is_narrow:
            self._kernels.half_features(Z, nodes, out, rescaling)
        else:
            Z, W = (self._cupy.ascontiguousarray(M, dtype="float32") for M in (Z, nodes.matrix))
            squares = (Z * Z).sum(axis=1) if nodes.activation.is_radial else None
            multiply = partial(self._gemm.multiply, Z, W)
            self._kernels.half_activate(multiply, nodes, squares, out, rescaling)

    def half_syrk(self, A: Array, out: Array) -> None:
        if self.has_tensor_cores():
            self._gemm.half_syrk(A, out)
        else:
            super().half_syrk(A, out)

    def sketch(self, S: Array, A: Array, buckets: np.ndarray, signs: np.ndarray) -> None:
        if A.size == 0:
            return
        if buckets.min() < 0 or buckets.max() >= S.shape[0]:
            raise IndexError(f"A bucket lies outside the sketch's {S.shape[0]} rows.")
        dtype = A.dtype.name
        if is_writable_as(dtype, S) and self._verified("sketch", dtype):
            self._kernels.sketch(S, A, self.upload(buckets, "int64"), self.upload(signs, dtype))
        else:
            super().sketch(S, A, buckets, signs)

    def sweep(self, A: Array, V: Array, U: Array, scale: Array, mask: Array | None) -> Array:
        dtype, columns = A.dtype.name, sweep_columns(A.shape[1])
        fits = A.size > 0 and columns is not None and V.shape[0] <= MAX_FUSED_VECTORS
        if fits and is_writable_as(dtype, U) and self._verified("sweep", dtype, columns):
            return self._kernels.sweep(A, V, U, scale, mask)
        return super().sweep(A, V, U, scale, mask)

    def next_direction(self, swept: Array, V: Array, floor: Array) -> tuple[Array, Array]:
        if V.size and V.shape[0] <= MAX_GRID_YZ and self._verified("next_direction", "float64"):
            return self._kernels.next_direction(swept, V, floor)
        return super().next_direction(swept, V, floor)

    def orthonormalize(
        self, basis: Array, count: int, vectors: Array, floor: Array
    ) -> tuple[Array, Array]:
        dtype = basis.dtype.name
        fits = basis.shape[0] <= MAX_GRID_YZ and is_writable_as(dtype, basis)
        if fits and self._verified("orthonormalize", dtype):
            return self._kernels.orthonormalize(basis, count, vectors, floor)
        return super().orthonormalize(basis, count, vectors, floor)

    def greville_update(self, q: Array, residual: Array, leverage: Array) -> Array:
        dtype = q.dtype.name
        if is_writable_as(dtype, residual, leverage) and self._verified("greville_update", dtype):
            return self._kernels.greville_update(q, residual, leverage)
        return super().greville_update(q, residual, leverage)
