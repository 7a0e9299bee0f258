"""BLAS and LAPACK in place, on parts of C-ordered matrices, without the GIL.

NumPy's ``A.T @ A`` allocates and mirrors a whole matrix for each block, and SciPy's Python
wrappers hold the GIL and copy strided input. So this calls the functions that SciPy exports to
Cython, through ctypes. They are column-major: each sees our matrices transposed, and our lower
triangle as the upper.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import cython_blas, cython_lapack


@cache
def _routine(name: str) -> tuple[Any, Any]:
    """The exported routine, and its integer type, which depends on how SciPy was built."""
    module = cython_lapack if name.endswith("potrf") else cython_blas
    capsule = module.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    address = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * signature.count(b" *"))(address)
    narrow = b" int *" in signature
    if not narrow and b"int64" not in signature:
        raise RuntimeError(f"SciPy exports {name} with an unknown signature, {signature!r}.")
    return routine, ctypes.c_int if narrow else ctypes.c_int64


def _leading_dimension(A: np.ndarray) -> int | None:
    """The distance between rows in elements, if BLAS can address A as it lies."""
    (n_rows, n_columns), (down, across) = A.shape, A.strides
    if not A.flags.aligned or (n_columns > 1 and across != A.itemsize):
        return None
    if n_rows <= 1:
        return max(n_columns, 1)
    distance, rest = divmod(down, A.itemsize)
    return distance if rest == 0 and max(n_columns, 1) <= distance < 2**31 else None


def addressable(A: np.ndarray) -> np.ndarray:
    """A itself if BLAS can address it, and otherwise a copy."""
    return A if _leading_dimension(A) else np.array(A, order="C")


def _call(name: str, out: np.ndarray, *arguments: Any) -> Any:
    """Call a routine that writes to `out`. Returns the last argument as the routine left it.

    A matrix stands for its address and leading dimension, and a vector for its address and 1.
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
        elif isinstance(value, float):
            values.append(ctypes.c_float(value) if single else ctypes.c_double(value))
        else:
            values.append(value if isinstance(value, bytes) else integer(value))
    routine(*(v if isinstance(v, bytes | int) else ctypes.byref(v) for v in values))
    return values[-1]


def syrk_rows(
    A: np.ndarray, out: np.ndarray, start: int, stop: int, outer: bool, sign: float
) -> None:
    """These rows of ``out += sign * A.T @ A``, or ``A @ A.T``, in the lower triangle."""
    n, k = A.shape if outer else A.shape[::-1]
    if out.shape != (n, n):
        raise ValueError(f"syrk needs an output of the shape {(n, n)}, not {out.shape}")
    size, flags = stop - start, (b"T", b"N") if outer else (b"N", b"T")
    if size == 0 or k == 0:
        return
    band, before = (A[start:stop], A[:start]) if outer else (A[:, start:stop], A[:, :start])
    _call("syrk", out, b"U", flags[0], size, k, sign, band, 1.0, out[start:stop, start:stop])
    if start:
        _call("gemm", out, *flags, start, size, k, sign, before, band, 1.0, out[start:stop, :start])


def solve_rows(lower: np.ndarray, B: np.ndarray, transposed: bool) -> None:
    """Replace each row b of B by ``lower⁻¹ b``, or ``lower⁻ᵀ b``."""
    (count, n), flags = B.shape, (b"U", b"N" if transposed else b"T", b"N")
    if lower.shape != (n, n):
        raise ValueError(f"the factor must have the shape {(n, n)}, not {lower.shape}")
    if count > 3 and n:
        _call("trsm", B, b"L", *flags, n, count, 1.0, lower, B)
    elif n:  # trsm repacks the factor, which costs more than a few solves
        for b in B:
            _call("trsv", B, *flags, n, lower, b)


def cholesky(A: np.ndarray) -> bool:
    """Replace the lower triangle of a square matrix by its factor. Returns whether there is one."""
    return _call("potrf", A, b"U", min(A.shape), A, 0).value == 0
