"""A symmetric rank-k update that accumulates in place and releases the GIL.

NumPy's ``A.T @ A`` allocates and mirrors a whole matrix for each block, and SciPy's Python
wrappers hold the GIL and copy strided input. So this calls the function that SciPy exports to
Cython, through ctypes.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas

_POINTER = ctypes.c_void_p


@cache
def _routine(name: str) -> Any:
    """The exported routine, or None unless its signature is the one with 32-bit integers."""
    capsule = cython_blas.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(_POINTER, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if not signature.startswith(b"void (char *, char *, int *, int *, "):
        return None
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    return ctypes.CFUNCTYPE(None, *[_POINTER] * 10)(address)


def _leading_dimension(A: np.ndarray) -> int | None:
    """The distance between rows in elements, if BLAS can address A as it lies."""
    rows, columns = A.strides
    if columns == A.itemsize and rows % A.itemsize == 0 and rows >= A.shape[1] * A.itemsize:
        return rows // A.itemsize if A.flags.aligned else None
    return None


def syrk(A: np.ndarray, out: np.ndarray, outer: bool) -> None:
    """``out += A.T @ A``, or ``A @ A.T`` if `outer`, in the lower triangle."""
    n, k = A.shape if outer else A.shape[::-1]
    if out.shape != (n, n) or out.dtype != A.dtype or A.dtype not in (np.float32, np.float64):
        raise ValueError("syrk needs a square output of the input's dtype, float32 or float64")
    single = A.dtype == np.float32
    routine = _routine("ssyrk" if single else "dsyrk")
    lda, ldc = _leading_dimension(A), _leading_dimension(out)
    if routine is None or not lda or not ldc or A.size == 0 or max(k, lda) >= 2**31:
        out += A @ A.T if outer else A.T @ A
        return
    # BLAS is column-major: it sees each matrix transposed, and our lower triangle as the upper.
    one = ctypes.byref(ctypes.c_float(1) if single else ctypes.c_double(1))
    n_, k_, lda_, ldc_ = (ctypes.byref(ctypes.c_int(size)) for size in (n, k, lda, ldc))
    routine(
        b"U", b"T" if outer else b"N", n_, k_, one, A.ctypes.data, lda_, one, out.ctypes.data, ldc_
    )
