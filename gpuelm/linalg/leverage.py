"""The leverages ``‖F⁻¹ d‖²`` of rows d, for a factor F of the Gram matrix and its ridge."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend

# An estimate comes from this many random directions, which leaves each about 18% off.
_DIRECTIONS = 64
#: An estimated leverage cannot tell this from 1.
LARGEST_ESTIMATE = 0.9
# Above this, an error in a leverage matters to ``1 - leverage``.
_HIGH = 0.35


def leverage_of(
    backend: Backend, factor: Any, order: int, seed: int | None
) -> Callable[[Array], Array]:
    """The function from a block to its rows' leverages, (m, 1). A `seed` estimates them."""
    directions = None
    if seed is not None and order > 4 * _DIRECTIONS:
        signs = np.random.default_rng(seed).integers(0, 2, (_DIRECTIONS, order)) * 2 - 1
        directions = factor.half_solve(
            backend.upload(signs / np.sqrt(_DIRECTIONS)), transposed=True
        )

    def measure(block: Array) -> Array:
        D = block[:, :order]
        Z = (
            factor.half_solve(D)
            if directions is None
            else D @ backend.cast(directions, backend.dtype_of(D)).T
        )
        Z *= Z
        return backend.xp.sum(Z, axis=1, keepdims=True)

    return measure


def refined_leverage_of(
    backend: Backend, factor: Any, order: int, seed: int
) -> Callable[[Array], Array]:
    """As ``leverage_of``: an estimate where that is low, and elsewhere the exact value."""
    estimate, exact = (leverage_of(backend, factor, order, own) for own in (seed, None))

    def measure(block: Array) -> Array:
        leverage = backend.contiguous(estimate(block)[:, 0])
        (high,) = backend.xp.nonzero(leverage > _HIGH)
        if high.shape[0]:
            found = backend.xp.astype(exact(backend.take(block, high))[:, 0], leverage.dtype)
            leverage = backend.put(leverage, high, found)
        return leverage[:, None]

    return measure
