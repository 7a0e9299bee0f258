"""Which build of the compiled kernels this process uses, and its check at first use."""

import math
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuelm._checks import warn_caller
from gpuelm.backend.cpu.compiled import Kernels
from gpuelm.backend.cpu.library import FLOAT64_ACTIVATIONS, open_library
from gpuelm.backend.errors import DeviceFallbackWarning
from gpuelm.backend.filters import filters_to_check
from gpuelm.backend.kernel_files import folder
from gpuelm.backend.nodes import Activation, FusedBlock, NodeArrays
from gpuelm.backend.portable import Backend

SETTING = "GPUELM_CPU_KERNELS"
# Far above rounding error on the checks' inputs, and far below the effect of a wrong index.
_TOLERANCE = 1e-3


class IntegerRates(NamedTuple):
    """The time of a Gram matrix from integers, over that of BLAS. Infinity: no faster."""

    int16: float = math.inf
    int8: float = math.inf


#: From the best variant down.
VARIANTS = {
    "avx512_vnni": IntegerRates(0.65, 0.35),
    "avx512": IntegerRates(),
    "avx2_vnni": IntegerRates(0.6, 0.35),
    "avx2": IntegerRates(0.6),
    "neon_dot": IntegerRates(int8=0.35),
    "neon": IntegerRates(),
    "baseline": IntegerRates(),
}


def _path(variant: str) -> Path:
    return folder() / "cpu" / f"{variant}.abi3.so"


def runnable() -> list[str]:
    """The variants that were built and that this processor runs, from the best down."""
    built = [variant for variant in VARIANTS if _path(variant).exists()]
    if "baseline" not in built:
        return []
    supports = open_library(_path("baseline")).supports
    return [variant for variant in built if supports(variant.encode())]


def _require_close(actual: np.ndarray, expected: np.ndarray, what: str) -> None:
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise ArithmeticError(f"{what} differs from the portable version by {error:.1e}")


def _drawing() -> Callable[..., np.ndarray]:
    rng = np.random.default_rng(0)
    return lambda *shape: rng.uniform(-1, 1, shape).astype(np.float32)


def _check_nodes(kernels: Kernels, g: Activation) -> None:
    draw, portable = _drawing(), Backend(np, "cpu")
    Z, shift, coef = draw(31, 5), draw(71), draw(4, 71)
    nodes, H = NodeArrays(g, draw(5, 71), 2 + draw(71)), draw(31, 71)
    loaded, out = kernels.load_nodes(nodes), draw(31, 73)
    portable.features(Z, nodes, H)
    kernels.fill(FusedBlock(Z, loaded, shift, Z[:, :0]), out[:, 1:-1])
    _require_close(out[:, 1:-1], H - shift, f"features ({g.name})")
    _require_close(kernels.predict(Z, loaded, coef), H @ coef.T, f"predict ({g.name})")
    for dtype in ("float32", "float64") if g.name in FLOAT64_ACTIVATIONS else ("float32",):
        x, out = -np.abs(draw(3, 71), dtype=dtype), np.empty((3, 71), dtype)
        kernels.activate(g, x, out, shift)
        _require_close(out, g.portable(np, x) - shift, f"activate ({dtype}, {g.name})")


def _check_passes(kernels: Kernels) -> None:
    draw, portable = _drawing(), Backend(np, "cpu")
    A, V, U, S = draw(31, 71), draw(4, 71), np.zeros((4, 31), np.float32), draw(40, 71)
    _require_close(kernels.sweep(A, V, U, None), V @ A.T @ A, "sweep")
    buckets, signs, expected = np.arange(33, 2, -1), np.sign(draw(31)), S.copy()
    portable.sketch(expected, A, buckets, signs)
    kernels.sketch(S, A, buckets, signs)
    _require_close(S, expected, "sketch")
    A = np.round(127 * A / np.abs(A).max(axis=0))  # so that rounding to 8 bits changes nothing
    for bits in 8, 16:
        gram = np.ones((71, 71), np.float32)
        kernels.integer_syrk(A, gram, bits)
        _require_close(np.tril(gram), np.tril(1 + A.T @ A), f"the {bits}-bit Gram matrix")


def _check_filters(kernels: Kernels) -> None:
    Z, lengths, filters, shift = filters_to_check()
    actual, expected = np.zeros((2, len(Z), filters.size), np.float32)
    kernels.convolve(Z, lengths, filters, actual, shift)
    Backend(np, "cpu").convolve(Z, lengths, filters, expected, shift)
    _require_close(actual, expected, "convolve")


def _unless_faulty(check: Callable[..., Any], *arguments: Any) -> Any:
    """What `check` returns, or None and a warning if it fails."""
    try:
        return check(*arguments)
    except (OSError, AttributeError, ArithmeticError) as error:
        warn_caller(
            f"The compiled CPU kernels failed their check, so NumPy is used, which is slower: "
            f"{error}. Reinstall gpuelm.",
            DeviceFallbackWarning,
        )
        return None


def _load(wanted: str) -> Kernels | None:
    variants = runnable()
    if wanted != "auto" and wanted not in variants:
        offered = ", ".join(["auto", "none", *variants])
        raise ValueError(f"{SETTING} is {wanted!r}, but here it must be one of: {offered}.")
    if not variants:
        return None
    variant = variants[0] if wanted == "auto" else wanted
    kernels = Kernels(variant, open_library(_path(variant)))
    _check_passes(kernels)
    return kernels


@cache
def current() -> Kernels | None:
    """The kernels in use, or None for the NumPy path."""
    wanted = os.environ.get(SETTING) or "auto"
    return None if wanted == "none" else _unless_faulty(_load, wanted)


def _checked(check: Callable[..., None], *arguments: Any) -> Kernels | None:
    """``current``, if it passes one more check."""

    def passing(kernels: Kernels) -> Kernels:
        check(kernels, *arguments)
        return kernels

    kernels = current()
    return kernels and _unless_faulty(passing, kernels)


@cache
def for_activation(g: Activation) -> Kernels | None:
    return _checked(_check_nodes, g)


@cache
def for_filters() -> Kernels | None:
    return _checked(_check_filters)
