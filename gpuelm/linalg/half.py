"""Gram matrices from float16, on tensor cores. They are proposals, which a solver must check.

float16 holds sizes from 6e-5 to 65,504 with eleven bits. So each column is scaled for its largest
known entry to be 128, and the Gram matrix is scaled back. An entry that is 500 times larger still
becomes infinite, and so does its column's sum of squares, which every solver refuses.
"""

from functools import partial

import numpy as np

from gpuelm.backend import Array, Backend, Rescaling
from gpuelm.backend.portable import HALF_RUN
from gpuelm.linalg.gram import gather_gram, sum_blocks
from gpuelm.linalg.problem import Problem
from gpuelm.linalg.rounding import median

_LARGEST = 128.0
_SIZING_ROWS = 1024
# A column that is small on the sizing rows may be rare, and as large as the others elsewhere.
_LEAST_SHARE = 1 / 64
# The products of runs are added with rounding to nearest, so that a few cost little.
_FLUSH_ROWS = 16 * HALF_RUN


def _sizes(backend: Backend, block: Array) -> Array:
    xp = backend.xp
    return xp.maximum(xp.max(block, axis=0, keepdims=True), -xp.min(block, axis=0, keepdims=True))


def _scale(backend: Backend, sizes: Array) -> Array:
    return backend.cast(_LARGEST / backend.xp.maximum(sizes, 1e-20), "float32")


def _unscaled(gram: Array, scale: Array) -> Array:
    gram = gram[: scale.shape[0], : scale.shape[0]]
    with np.errstate(all="ignore"):  # the solver reports an overflow
        gram /= scale
        gram /= scale[:, None]
    return gram


def half_gram(backend: Backend, A: Array, step: int) -> Array:
    """The lower triangle of ``AᵀA`` for a stored float32 matrix, rounded `step` rows at a time."""
    (n_rows, width), scale = A.shape, _scale(backend, _sizes(backend, A)[0, :])
    buffer = backend.half_block(min(step, n_rows), width)
    gram = backend.zeros((buffer.shape[1],) * 2, "float32")
    for start in range(0, n_rows, step):
        rows = A[start : start + step, :]
        backend.store_half(rows, buffer[: rows.shape[0], :width], Rescaling(scale))
        backend.half_syrk(buffer[: rows.shape[0], :], gram)
    return _unscaled(gram, scale)


def gather_half_gram(problem: Problem) -> tuple[Array, Array]:
    """``gather_gram`` of all the problem's parts, and how many of them had tensor cores."""
    backend, xp, n = problem.backend, problem.backend.xp, problem.shape.n_columns
    rows = problem.validation_rows(_SIZING_ROWS).problem
    sizes = xp.max(rows.map_blocks(partial(_sizes, backend), rows.budget.share(1 / 2)), axis=0)
    usual = xp.where(backend.arange(0, sizes.shape[0]) < n, median(sizes[:n], xp), sizes[n])
    gram = problem.total(_part, _scale(backend, xp.maximum(sizes, _LEAST_SHARE * usual)))
    return gram, gram[0, -1]


def _part(problem: Problem, scale: Array) -> Array:
    """One part's Gram matrix. Its top right corner, which is free, says how it was made."""
    backend = problem.backend
    if has_tensor_cores := backend.has_tensor_cores():
        plan, order = problem.passes().half_gram(), backend.half_width(problem.shape.width)
        blocks = partial(problem.half_blocks, scale=scale)
        gram = sum_blocks(problem, plan, blocks, backend.half_syrk, order, _FLUSH_ROWS)
        gram = _unscaled(gram, scale)
    else:
        gram = gather_gram(problem)
    gram[0, -1] = float(has_tensor_cores)
    return gram
