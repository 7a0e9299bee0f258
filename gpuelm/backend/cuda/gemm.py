"""Products on tensor cores, through cuBLAS's ``gemmEx``.

CuPy's own ``@`` would round the result to float16, and takes TF32 from a setting of the whole
process. Its raw binding has neither limit, but checks nothing and is not documented.
"""

from typing import Any

import numpy as np

from gpuelm.backend.cuda.layout import has_dense_rows, stride
from gpuelm.backend.portable import HALF_PANEL, HALF_RUN, Array

_TYPES = {np.float32: 0, np.float16: 2}  # cudaDataType_t
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1
_SCALARS = np.array([0, 1], np.float32)  # cuBLAS reads alpha and beta from host memory
_ZERO, _ONE = _SCALARS.ctypes.data, _SCALARS[1:].ctypes.data


def _operand(matrix: Array) -> tuple[int, int, int]:
    """The address, type and leading dimension of a matrix's transpose, in column-major terms."""
    if matrix.size == 0 or not has_dense_rows(matrix):
        raise ValueError("gemmEx needs non-empty matrices with dense rows.")
    return matrix.data.ptr, _TYPES[matrix.dtype.type], max(stride(matrix), matrix.shape[1])


class Gemm:
    """The products of one GPU, which must be current. They sum in float32, and do not wait."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cuda = cupy.cuda
        self._has_tf32 = cupy.cuda.runtime.getDeviceProperties(index)["major"] >= 8

    def multiply(
        self, A: Array, B: Array, out: Array, *, transposed: bool = False, add: bool = False
    ) -> None:
        """Set `out` to, or `add` to it, ``A @ B``, or ``A.T @ B`` if `transposed`.

        A and B are both float16, or both float32 and then read as TF32. `out` is float32. Each may
        be a range of columns.
        """
        n_rows, depth = A.shape[::-1] if transposed else A.shape
        if B.shape[0] != depth or out.shape != (n_rows, B.shape[1]):
            raise ValueError(f"The shapes {A.shape}, {B.shape} and {out.shape} do not match.")
        if A.dtype != B.dtype or out.dtype != np.float32:
            raise ValueError(f"gemmEx cannot make {out.dtype} from {A.dtype} and {B.dtype}.")
        # To cuBLAS a C-ordered matrix is its transpose, so it is asked for outᵀ = Bᵀ op(A)ᵀ.
        self._cuda.cublas.gemmEx(
            self._cuda.get_cublas_handle(),
            *(0, int(transposed), B.shape[1], n_rows, depth),
            *(_ONE, *_operand(B), *_operand(A), _ONE if add else _ZERO, *_operand(out)),
            _COMPUTE_TF32 if A.dtype == np.float32 and self._has_tf32 else _COMPUTE_FLOAT32,
            _DEFAULT_ALGORITHM,
        )

    def half_syrk(self, A: Array, out: Array, run: int = HALF_RUN, panel: int = HALF_PANEL) -> None:
        """``Backend.half_syrk``: a product for each run of rows and each panel of the triangle."""
        for start in range(0, A.shape[0], run):
            rows = A[start : start + run, :]
            for low in range(0, A.shape[1], panel):
                high = min(low + panel, A.shape[1])
                target = out[low:high, :high]
                self.multiply(rows[:, low:high], rows[:, :high], target, transposed=True, add=True)
