"""BLAS and LAPACK in place, on parts of C-ordered matrices, without the GIL.

NumPy's ``A.T @ A`` allocates and mirrors a whole matrix for each block, and SciPy's Python
wrappers hold the GIL and copy strided input. So this calls the functions that SciPy exports to
Cython, through ctypes. They are column-major: each sees our matrices transposed, and our lower
triangle as the upper.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import cython_blas, cython_lapack


class Address(NamedTuple):
    """A contiguous array that a routine takes without a stride."""

    array: np.ndarray


@cache
def _routine(name: str) -> tuple[Any, Any]:
    """The exported routine, and its integer type, which depends on how SciPy was built."""
    module = cython_lapack if name.endswith(("potrf", "potri", "syevd")) else cython_blas
    capsule = module.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * signature.count(b" *"))(address)
    is_int32 = b" int *" in signature
    if not is_int32 and b"int64" not in signature:
        raise RuntimeError(f"SciPy exports {name} with an unknown signature, {signature!r}.")
    return routine, ctypes.c_int if is_int32 else ctypes.c_int64


def _leading_dimension(A: np.ndarray) -> int | None:
    """The distance between rows in elements, or None if BLAS cannot address A in place."""
    (n_rows, n_columns), (row_stride, column_stride) = A.shape, A.strides
    if not A.flags.aligned or (n_columns > 1 and column_stride != A.itemsize):
        return None
    if n_rows <= 1:
        return max(n_columns, 1)
    distance, rest = divmod(row_stride, A.itemsize)
    return distance if rest == 0 and max(n_columns, 1) <= distance < 2**31 else None


def addressable(A: np.ndarray) -> np.ndarray:
    """A itself if BLAS can address it, and otherwise a copy."""
    return A if _leading_dimension(A) else np.array(A, order="C")


def call(name: str, out: np.ndarray, *arguments: Any) -> Any:
    """Call a routine that writes to `out`. Returns the last argument as the routine left it.

    A matrix is passed as its address and leading dimension, and a vector as its address and 1.
    """
    if out.dtype not in (np.float32, np.float64) or not out.flags.writeable:
        raise ValueError("BLAS needs a writeable float32 or float64 output")
    single = out.dtype == np.float32
    routine, integer = _routine(("s" if single else "d") + name)
    values: list[Any] = []
    for value in arguments:
        if isinstance(value, np.ndarray):
            distance = _leading_dimension(value if value.ndim == 2 else value[None, :])
            if not distance or value.dtype != out.dtype or max(value.shape) >= 2**31:
                raise ValueError("BLAS needs matrices of one dtype, with contiguous rows")
            values += [value.ctypes.data, integer(distance if value.ndim == 2 else 1)]
        elif isinstance(value, Address):
            values.append(value.array.ctypes.data)
        elif isinstance(value, float):
            values.append(ctypes.c_float(value) if single else ctypes.c_double(value))
        else:
            values.append(value if isinstance(value, bytes) else integer(value))
    routine(*(v if isinstance(v, bytes | int) else ctypes.byref(v) for v in values))
    return values[-1]
