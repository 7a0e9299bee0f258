"""The check of a kernel or a raw cuBLAS call, before its first use in a process."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend.columns import GAP, ColumnCodes, ColumnMap
from gpuelm.backend.cuda.gemm import Gemm
from gpuelm.backend.cuda.launchers import SPAN, SWEEP_THREADS, Launchers
from gpuelm.backend.cuda.probe import summary
from gpuelm.backend.errors import has_run_out_of_memory
from gpuelm.backend.filters import filters_to_check
from gpuelm.backend.nodes import NodeArrays, Rescaling
from gpuelm.backend.portable import Backend

# Far above rounding error on these inputs, and far below the effect of a wrong index.
_TOLERANCE = {"float16": 3e-3, "float32": 1e-3, "float64": 1e-10}


class KernelError(RuntimeError):
    """A kernel did not compile, or did not agree with the portable version."""


def _exercise_columns(
    target: Any, upload: Callable[[np.ndarray], Any], operation: str, dtype: str, variant: Any
) -> list[Any]:
    """``_exercise`` for ``columns.cu``. The variant of ``map_columns`` is its input's dtype."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-9, 9, (1031, 35)).astype(variant or dtype)
    if operation == "map_columns":
        center, scale, reach = rng.uniform(1, 2, (3, 35))
        low, high = rng.uniform(1, 8, (2, 35))  # some within the limit of 5, and some beyond
        steps = ColumnMap(None, center, scale, -low, high, 5.0, 3.0, reach, 2.0).to(upload)
        out = upload(np.ones((11, 37), dtype))
        target.map_columns(upload(X[:11]), steps, out[:, 1:-1])
        return [out]
    X[::3, 1:3] = np.nan
    if operation == "measure_columns":
        return list(target.measure_columns(upload(X)))
    codes = ColumnCodes(
        quantities=np.array([0, 1]),
        fills=np.array([3.0, 4.0]),
        flags=np.array([1]),
        waves=np.array([34]),
        rates=np.array([2.0]),
        phases=np.array([0.5]),
        indicators=np.array([2, 2]),
        levels=np.array([GAP, X[1, 2]], np.float64),
        slack=None,
        shares=np.array([0.25, 0.75]),
        categories=np.array([2]),
        members=np.array([0, 1]),
        starts=np.array([0, 2]),
    )
    return [target.code_columns(upload(X[:11]), codes.to(upload))]


def _exercise(
    target: Any, upload: Callable[[np.ndarray], Any], operation: str, dtype: str, variant: Any
) -> list[Any]:
    """Run an operation of `target` on small, fixed, ragged inputs. Return all that it wrote."""
    if operation.endswith("_columns"):
        return _exercise_columns(target, upload, operation, dtype, variant)
    if operation == "convolve":
        Z, lengths, filters, shift = filters_to_check()
        out = upload(np.ones((len(Z), filters.size + 2), np.float32))
        target.convolve(upload(Z), upload(lengths), filters.to(upload), out[:, 1:-1], upload(shift))
        return [out]
    rng = np.random.default_rng(0)

    def draw(*shape: int, low: float = -1.0, high: float = 1.0) -> Any:
        values = rng.uniform(low, high, shape)
        return upload(values.astype("float32" if dtype == "float16" else dtype))

    if dtype == "float16":  # the inputs are float32, and the output's columns are not aligned
        Z, nodes = draw(67, 19), NodeArrays(variant, draw(19, 263), draw(263, low=2, high=3))
        out = upload(np.ones((67, 272), np.float16))
        rescaling = Rescaling(draw(263), draw(263), draw(67))

        def multiply(products: Any) -> None:
            products[...] = Z @ nodes.matrix

        if operation == "half_activate" and isinstance(target, Launchers):
            target.half_activate(multiply, nodes, (Z * Z).sum(axis=1), out[:, 3:266], rescaling)
        else:
            target.half_features(Z, nodes, out[:, 3:266], rescaling)
        return [out]

    if operation in ("features", "activate", "predict"):
        Z, nodes = draw(67, 19), NodeArrays(variant, draw(19, 131), draw(131, low=2, high=3))
        if operation == "predict":
            return [target.predict(Z, nodes, draw(3, 131))]
        out = draw(67, 133)
        if operation == "features":
            target.features(Z, nodes, out[:, 1:-1], draw(131))
            return [out]
        squares = draw(67, low=0)
        if not isinstance(target, Launchers):
            return [target.activate(out[:, 1:-1], nodes, squares)]
        target.activate(None, nodes, squares, out[:, 1:-1], None)
        return [out.get()[:, 1:-1]]
    if operation == "sketch":
        S, buckets = draw(13, 131), rng.permutation(13)[:11]
        signs = rng.choice([-1, 1], 11).astype(dtype)
        if isinstance(target, Launchers):
            buckets, signs = upload(buckets), upload(signs)
        target.sketch(S, draw(11, 131), buckets, signs)
        return [S]
    if operation == "sweep":
        width = variant * SWEEP_THREADS // 2 + 1  # too wide for the next smaller instance
        U, mask = draw(2, 11), upload((rng.random((2, 11)) < 0.8).astype(dtype))
        swept = target.sweep(draw(11, width), draw(2, width), U, draw(2), mask)
        return [U, swept[:, :-1], swept[:, -1]]
    if operation == "next_direction":
        floor = upload(np.array([0.0, 9.0]))  # the second recurrence breaks down
        return list(target.next_direction(draw(2, 300, low=1, high=2), draw(2, 299), floor))
    written = []
    for length in (SPAN + 4, SPAN + 5):  # with 16-byte loads and without
        if operation == "orthonormalize":
            basis, floor = draw(2, 3, length, low=-0.03, high=0.03), np.array([0, 1e9], dtype)
            written += [*target.orthonormalize(basis, 2, draw(2, length), upload(floor)), basis]
        else:
            q, residual = draw(length, low=-0.03, high=0.03), draw(2, length)
            leverage = draw(length - 9, low=0, high=0.5)
            result = target.greville_update(q, residual, leverage)
            written += [result[:2], result[2:], residual, leverage]
    return written


def _check_gemm(cupy: Any, gemm: Gemm, dtype: str) -> None:
    """The entries are small integers, so their products and sums are exact in every format.

    The Gram matrix overflows float16, which exposes a sum that is not accumulated in float32.
    """
    rng = np.random.default_rng(0)
    A, B = (rng.integers(-99, 100, shape).astype(np.float64) for shape in ((77, 192), (192, 45)))
    if dtype == "float16":
        out = cupy.asarray(np.ones((192, 192), np.float32))
        gemm.half_syrk(cupy.asarray(A.astype(dtype)), out, run=48, panel=128)
        actual, expected = np.tril(out.get()), np.tril(1 + A.T @ A)
    else:
        out = cupy.asarray(np.ones((77, 56), np.float32))
        gemm.multiply(cupy.asarray(A.astype(dtype)), cupy.asarray(B.astype(dtype)), out[:, 3:48])
        actual, expected = out.get(), np.pad(A @ B, ((0, 0), (3, 8)), constant_values=1)
    _require_close(actual, expected, 1e-6)


def _require_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise KernelError(f"it differs from the portable version by {error:.1e}")


def compare(cupy: Any, launchers: Launchers, operation: str, dtype: str, variant: Any) -> None:
    """Raise unless the kernels of an operation agree with the portable version on the host."""
    if operation == "gemmEx":
        _check_gemm(cupy, Gemm(cupy, launchers.index), dtype)
        return
    expected = _exercise(Backend(np, "cpu"), np.asarray, operation, dtype, variant)
    actual = _exercise(launchers, cupy.asarray, operation, dtype, variant)
    for output, reference in zip(actual, expected, strict=True):
        output = output if isinstance(output, np.ndarray) else output.get()
        _require_close(output, reference, _TOLERANCE[dtype])


def find_fault(
    cupy: Any, kernels: Launchers, operation: str, dtype: str, variant: Any
) -> str | None:
    """Say why ``compare`` fails, or return None. `variant` is an activation, a count or a dtype."""
    try:
        with cupy.cuda.Device(kernels.index):
            compare(cupy, kernels, operation, dtype, variant)
    except Exception as error:
        if has_run_out_of_memory(error):  # says nothing about the kernel
            raise
        instance = dtype if variant is None else f"{dtype}, {getattr(variant, 'name', variant)}"
        subject = "The cuBLAS call" if operation == "gemmEx" else "The CUDA kernel for"
        return f"{subject} {operation} ({instance}) failed its check: {summary(error)}."
    return None
