"""What a job costs at its backend's ``Rates``, and the choices that follow from that."""

import math

from gpuelm.backend import Backend
from gpuelm.planner.blocks import keep
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import SKETCH_SIZES, direct_bytes, sketch_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options, Shape

#: How far above its minimum the sketch solver's objective may stay, relatively.
TOLERANCES = {"float32": 1e-3, "float64": 1e-10}
_RIDGES_TRIED = 3.5
_LEVERAGE_FLOPS = 400  # for each entry of the validation rows, where leverages are estimated
# With fewer rows, many have leverages near 1, which a sketch cannot resolve to choose alpha by.
_ROWS_PER_COLUMN = 4
#: Below this many operations a fit takes a few hundredths of a second in float64.
WORTH_FLOAT32 = 5e9


def fit_flops(n_rows: int, n_features: int, n_hidden: int) -> float:
    return float(n_rows) * n_hidden * (min(n_rows, n_hidden) + 2 * n_features)


def mapping_flops(backend: Backend, n_features: int, n_hidden: int) -> float:
    """Making one row of H."""
    return n_hidden * (backend.rates.entry + 2 * n_features)


def _direct_cost(shape: Shape, options: Options, backend: Backend, entry: float) -> float:
    n_rows, order, rates = shape.n_rows, min(shape.n_rows, shape.width), backend.rates
    wide = 1 if shape.dtype == "float32" else rates.float64
    gram = wide * n_rows * shape.width * (entry + order + rates.syrk_entry)
    if options.alpha is None:
        eigh = rates.eigh * order**3 + rates.eigh_column * order
        return gram + eigh + wide * 3.5 * min(n_rows, SAMPLE_ROWS) * order**2
    return gram + rates.cholesky * order**3 + wide * 1.5 * calibration_rows(n_rows) * order**2


def _expected_steps(shape: Shape, size: int, tol: float | None) -> float:
    """Each step multiplies the excess of the objective by about columns / size, or less."""
    if size >= shape.n_rows:
        return 1.0
    rate = 0.7 * shape.n_unknowns * (1 / size - 1 / shape.n_rows)
    return 1 + max(1.0, math.log(tol or TOLERANCES[shape.dtype]) / math.log(min(rate, 0.9)))


def _sketch_cost(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float, size: int
) -> float:
    width, K, rates = shape.width, shape.n_targets, backend.rates
    entries, read = shape.n_rows * width, 4 * rates.byte
    kept = keep(shape, budget.less(sketch_bytes(shape, options, size))).n_rows / shape.n_rows
    products = min(read * (0.9 + 0.6 * K), 2 * read + 4 * K)
    one_pass = (entries + width**2) * products + (1 - kept) * entries * entry
    passes = 1 + _expected_steps(shape, size, options.tol)
    if options.alpha and shape.dtype == "float32":
        # A ridge below the factor's rounding floor, for columns of variance 0.1, slows each step.
        floor = 0.15 * shape.eps * math.sqrt(width) * shape.n_rows
        passes *= 1 + 0.5 * math.log10(max(1, floor / options.alpha))
    validated, ridges = calibration_rows(shape.n_rows), 1.0
    if options.alpha is None:  # each later ridge starts from the solution before it
        validated, ridges, passes = SAMPLE_ROWS, _RIDGES_TRIED, 1.7 * passes
    passes += ridges * (backend.sync_interval - 1) / 2  # steps taken before the host has looked
    leverage = 1.3 * width if size >= shape.n_rows else _LEVERAGE_FLOPS
    validation = min(validated, shape.n_rows) * width * (entry + leverage)
    first_pass = entries * (entry + read * (2 + kept)) + shape.n_rows * rates.sketched_row
    gram = min(size, shape.n_rows) * width * (width + 8 * read)
    solves = ridges * (rates.cholesky / 2 * width**3 + validation)
    return shape.itemsize / 4 * (first_pass + gram + solves + passes * (one_pass + rates.step))


def sketch_size(
    shape: Shape, options: Options, backend: Backend, budget: Budget, *, is_stored: bool = False
) -> int:
    """The cheapest number of sketch rows. A larger sketch costs more, and saves passes."""
    entry = 0 if is_stored else 1.5 * backend.rates.entry
    sizes = [n * shape.width for n in SKETCH_SIZES]
    sizes = [n for n in sizes if budget.holds(2 * sketch_bytes(shape, options, n))] or sizes[:1]
    return min(sizes, key=lambda size: _sketch_cost(shape, options, backend, budget, entry, size))


def choose_solver(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float
) -> str:
    """Return "direct" or "sketch": whichever fits in memory and should be faster."""
    if not shape.local or options.alpha == 0 or not budget.holds(sketch_bytes(shape, options)):
        return "direct"
    if not budget.holds(direct_bytes(shape, options)):
        return "sketch"
    if options.alpha is None and shape.n_rows < _ROWS_PER_COLUMN * shape.width:
        return "direct"
    size = sketch_size(shape, options, backend, budget)
    sketch = _sketch_cost(shape, options, backend, budget, entry, size)
    # The direct solver is exact, so it keeps the close calls.
    faster = size < shape.n_rows and sketch < 0.85 * _direct_cost(shape, options, backend, entry)
    return "sketch" if faster else "direct"
