"""Leave-one-out residuals ``r / (1 - h)``, from the leverages ``h = ‖F⁻¹ d‖²`` of rows d.

F is a factor of the Gram matrix plus its ridge.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.gram import Factor
from gpuelm.linalg.problem import ValidationRows
from gpuelm.linalg.rounding import has_unit_leverage
from gpuelm.planner.budget import Budget

#: From m rows of the design matrix, on the device, to their leverages, (m,), likewise.
Leverages = Callable[[Array], Array]
#: The rows' weighted targets and residuals, (m, K), and leverages, (m, 1), on the host.
Measures = tuple[np.ndarray, np.ndarray, np.ndarray]

# An estimate comes from this many random directions, which leaves each about 25% off.
_DIRECTIONS = 32
#: An estimated leverage cannot tell this from 1.
LARGEST_ESTIMATE = 0.9
# Above this, an error in a leverage matters to ``1 - leverage``.
_HIGH = 0.35


def _squared_norms(backend: Backend, Z: Array) -> Array:
    Z *= Z
    return backend.xp.sum(Z, axis=1)


def leverages_of(backend: Backend, factor: Any, order: int, seed: int | None) -> Leverages:
    """Exact leverages, or with a `seed` estimated ones where that saves time."""
    if seed is None or order <= 4 * _DIRECTIONS:
        return lambda D: _squared_norms(backend, factor.half_solve(D))
    signs = np.random.default_rng(seed).integers(0, 2, (_DIRECTIONS, order)) * 2 - 1
    probes = factor.half_solve(backend.upload(signs / np.sqrt(_DIRECTIONS)), transposed=True)
    return lambda D: _squared_norms(backend, D @ backend.cast(probes, backend.dtype_of(D)).T)


def _exact_leverages(factor: Factor, D: Array, share: float) -> np.ndarray:
    """For a ridge of this `share` of the factor's.

    Lowering it by δ takes h to about ``h / (1 - δ ‖(F Fᵀ)⁻¹ d‖² / h)``, the one-point Gauss rule,
    which is exact for a row that is orthogonal to the others.
    """
    backend, Z = factor.backend, factor.half_solve(D)
    if share == 1:
        return backend.fetch(_squared_norms(backend, Z))[0]
    X = factor.half_solve(Z, transposed=True)
    X *= backend.upload(np.sqrt((1 - share) * factor.ridge), backend.dtype_of(X))
    leverage, rise = backend.fetch(_squared_norms(backend, Z), _squared_norms(backend, X))
    return leverage / np.maximum(1 - rise / leverage, share)


def correct_high(
    rows: ValidationRows, factor: Factor, leverage: np.ndarray, budget: Budget, share: float = 1.0
) -> None:
    """Replace the high ones among estimated leverages, (m, 1), by ``_exact_leverages``."""
    backend, is_high = factor.backend, leverage[:, 0] > _HIGH * share

    def correct(first: int, block: Array) -> None:
        high = np.flatnonzero(is_high[first : first + block.shape[0]])
        if len(high):
            D = backend.take(block, backend.upload(high))[:, : len(factor.ridge)]
            leverage[first + high, 0] = _exact_leverages(factor, D, share)

    if is_high.any():
        rows.problem.each_block(correct, budget)


def queue_measures(
    rows: ValidationRows, coef: Array, budget: Budget, leverages: Leverages | None
) -> list[Array]:
    """Each block's three ``Measures``, on the device and with no wait for it."""
    backend, shape = rows.problem.backend, rows.problem.shape
    coef = backend.cast(coef, shape.dtype)

    def measure(_: int, block: Array) -> list[Array]:
        D, Y = block[:, : shape.n_unknowns], block[:, shape.n_columns + 1 :]
        leverage = leverages(D) if leverages else backend.zeros((D.shape[0],))
        # The targets are copied, since the next block may overwrite this one.
        return [backend.xp.astype(Y, backend.xp.float64), Y - D @ coef.T, leverage]

    return [array for three in rows.problem.each_block(measure, budget) for array in three]


def join_measures(fetched: list[np.ndarray]) -> Measures:
    targets, residuals, leverage = (np.concatenate(fetched[i::3]) for i in range(3))
    return targets, residuals, leverage[:, None]


def measure_rows(
    rows: ValidationRows, coef: np.ndarray, budget: Budget, leverages: Leverages | None = None
) -> Measures:
    """In one pass and one wait."""
    backend = rows.problem.backend
    queued = queue_measures(rows, backend.upload(coef), budget, leverages)
    return join_measures(backend.fetch(*queued))


def left_out(residuals: Any, leverage: np.ndarray, dtype: str) -> np.ndarray:
    """Divide residuals by ``1 - leverage``. NaN marks where rounding hides the answer."""
    return residuals / np.where(has_unit_leverage(leverage, dtype), np.nan, 1 - leverage)
