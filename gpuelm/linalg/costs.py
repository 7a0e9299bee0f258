"""What the direct and the sketch solver cost, in float32 operations of a rank-k update.

Time spent waiting for memory is converted at the backend's ``flops_per_byte``. The constants are
fitted to bench/test_auto_solver.py.
"""

import math

from gpuelm.backend.memory import Budget
from gpuelm.backend.portable import Backend
from gpuelm.linalg.operators import kept_rows
from gpuelm.linalg.preconditioned import expected_steps
from gpuelm.linalg.problem import Options, Shape
from gpuelm.linalg.selection import SELECTION_ROWS, calibration_rows

#: Making one entry of the matrix, besides the product with the inputs.
ENTRY_FLOPS = 80
_SIZES = (2, 3, 4, 6, 8, 12, 16)  # sketch rows for each column
_CHOLESKY, _EIGH = 0.9, 16.0  # times L³, in float64
_SYRK_OVERHEAD = 200  # for each entry: packing, and the blocks on the diagonal
_RIDGES_TRIED = 3.5
_LEVERAGE_FLOPS = 400  # for each entry of the probe, where leverages are estimated
_STEP_OVERHEAD, _ROW_OVERHEAD = 2e8, 1.5e4


def sketch_solver_bytes(shape: Shape, size: int) -> int:
    """The sketch, its Gram matrix and factor, the vectors u and their basis."""
    matrices = shape.width * (min(size, shape.n_rows) + 2 * shape.width)
    return shape.itemsize * (matrices + shape.n_targets * (shape.n_rows + 128 * shape.width))


def sketch_bytes(shape: Shape, options: Options) -> int:
    """The least working memory of the sketch solver."""
    return sketch_solver_bytes(shape, _SIZES[0] * shape.width)


def direct_cost(shape: Shape, options: Options, entry_flops: float) -> float:
    n_rows, width, wide = shape.n_rows, shape.width, shape.itemsize / 4
    order = min(n_rows, width)
    cost = wide * n_rows * width * (entry_flops + order + _SYRK_OVERHEAD)
    if options.alpha is None:
        return cost + _EIGH * order**3 + wide * 3.5 * min(n_rows, SELECTION_ROWS) * order**2
    return cost + _CHOLESKY * order**3 + wide * 1.5 * calibration_rows(n_rows) * order**2


def sketch_cost(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry_flops: float, size: int
) -> float:
    width, K, wide = shape.width, shape.n_targets, shape.itemsize / 4
    entries, read = shape.n_rows * width, 4 * backend.flops_per_byte
    kept = kept_rows(shape, budget.less(sketch_solver_bytes(shape, size))) / shape.n_rows
    products = min(read * (0.9 + 0.6 * K), 2 * read + 4 * K)
    one_pass = (entries + width**2) * products + (1 - kept) * entries * entry_flops
    passes = 1 + expected_steps(shape, size, options.tol)
    if options.alpha and shape.dtype == "float32":
        # A ridge below the factor's rounding floor, for nodes of variance 0.1, slows each step.
        floor = 0.15 * shape.eps * math.sqrt(width) * shape.n_rows
        passes *= 1 + 0.5 * math.log10(max(1, floor / options.alpha))
    probed, ridges = calibration_rows(shape.n_rows), 1.0
    if options.alpha is None:  # each later ridge starts from the solution before it
        probed, ridges, passes = SELECTION_ROWS, _RIDGES_TRIED, 1.7 * passes
    leverage = 1.3 * width if size >= shape.n_rows else _LEVERAGE_FLOPS
    one_ridge = _CHOLESKY / 2 * width**3 + min(probed, shape.n_rows) * width * (
        entry_flops + leverage
    )
    first_pass = entries * (entry_flops + read * (2 + kept)) + shape.n_rows * _ROW_OVERHEAD
    gram = min(size, shape.n_rows) * width * (width + 8 * read)
    return wide * (first_pass + gram + ridges * one_ridge + passes * (one_pass + _STEP_OVERHEAD))


def sketch_size(
    shape: Shape,
    options: Options,
    backend: Backend,
    budget: Budget,
    entry_flops: float = 1.5 * ENTRY_FLOPS,
) -> int:
    """The cheapest number of sketch rows. A larger sketch costs more, and saves passes."""
    sizes = [factor * shape.width for factor in _SIZES]
    sizes = [
        size for size in sizes if 2 * sketch_solver_bytes(shape, size) <= budget.limit
    ] or sizes[:1]
    return min(
        sizes, key=lambda size: sketch_cost(shape, options, backend, budget, entry_flops, size)
    )
