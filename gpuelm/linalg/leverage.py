"""The leverages ``‖F⁻¹ d‖²`` of rows d, for a factor F of the Gram matrix and its ridge."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend

# An estimate comes from this many random directions, which leaves each about 12% off.
_DIRECTIONS = 128
#: An estimated leverage cannot tell this from 1.
LARGEST_ESTIMATE = 0.9


def leverage_of(
    backend: Backend, factor: Any, order: int, seed: int | None
) -> Callable[[Array], Array]:
    """The function from a block to its rows' leverages, (m, 1). A `seed` estimates them."""
    directions = None
    if seed is not None and order > 2 * _DIRECTIONS:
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
