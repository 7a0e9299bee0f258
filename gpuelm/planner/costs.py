"""What a job costs at its backend's ``Rates``, and the choices that follow from that."""

import math
from dataclasses import replace

from gpuelm.backend import CPU, Backend
from gpuelm.backend.portable import HALF_PANEL, Rates
from gpuelm.planner.blocks import keep
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import SKETCH_SIZES, direct_bytes, sketch_bytes
from gpuelm.planner.rows import PILOT_NODES, SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options, Outputs, Shape

#: How far above its minimum the sketch solver's objective may stay, relatively.
TOLERANCES = {"float32": 1e-3, "float64": 1e-10}
#: A float32 factor is good enough where the ridge is this many times the rounding floor.
SAFE_IN_FLOAT32 = 100
#: The same for a trial ridge, where less will do, as its measured error includes the rounding.
SAFE_IN_A_TRIAL = 10
_RIDGES_TRIED = 3.5  # by the sketch solver
_FACTORS_TRIED = 5  # in a search for alpha without an eigendecomposition
_MOST_AT_ONCE = 3  # a walk seldom goes down further
# Many outputs lengthen that search. Many classes make a weak signal, which is scanned for, and
# outputs with curves of their own have minima all over the grid.
_MANY_TARGETS, _MANY_POOLED_TRIED, _MANY_CURVES_TRIED = 64, 10, 24
_CHECK_PASSES = {"float16": 1.5, "int8": 3.0}  # over the rows, after a Gram matrix from these
_ROUNDING_FLOPS = 50  # to round an entry to an integer, and pack it
_LEVERAGE_FLOPS = 300  # for each entry of the validation rows, where leverages are estimated
# With fewer rows, many have leverages near 1, which a sketch cannot resolve to choose alpha by.
ROWS_PER_COLUMN = 4
# Direct links are not chosen where the linear problem alone would be of a larger order.
_MOST_LINKS = 5000
#: Below this many operations a fit takes a few hundredths of a second in float64. Choosing alpha
#: takes several times the work of one solve.
WORTH_FLOAT32, WORTH_FLOAT32_TO_CHOOSE = 5e9, 1e9
# Each gigabyte of rows that are kept, and could be fused, must save 15% of the time.
_SAVING_PER_BYTE = 0.15 / 10**9
_WORTH_A_DEVICE = 5e9


def fit_flops(n_rows: int, n_features: int, n_hidden: int) -> float:
    return float(n_rows) * n_hidden * (min(n_rows, n_hidden) + 2 * n_features)


def mapping_flops(backend: Backend, n_features: int, n_hidden: int) -> float:
    """Making one row of H."""
    return n_hidden * (backend.rates.entry + 2 * n_features)


def pilot_backend(backend: Backend, flops: float) -> Backend:
    """The job's device, if this work on the sample repays sending it there, and else the host."""
    return backend if flops > _WORTH_A_DEVICE else CPU


def _arithmetic(shape: Shape, rates: Rates) -> float:
    """One operation in the problem's dtype."""
    return 1 if shape.dtype == "float32" else rates.float64


def sums_in_int16(order: int, dtype: str, options: Options, rates: Rates) -> bool:
    """Whether to sum a Gram matrix of this order from 16-bit integers, in place of float32."""
    is_quicker = rates.int16 * order + 2 * _ROUNDING_FLOPS < order
    return options.allows_integers and dtype == "float32" and is_quicker


def _gram_entry(order: int, shape: Shape, options: Options, rates: Rates) -> float:
    """What an entry of a block adds to the arithmetic of a Gram matrix of this order."""
    if options.gram_dtype == "float16":  # in rectangular panels, which overlap the diagonal
        return rates.half * (order + min(order, HALF_PANEL))
    if options.gram_dtype == "int8":
        return rates.int8 * order
    if sums_in_int16(order, shape.dtype, options, rates) and not shape.is_wide:
        return rates.int16 * order
    return _arithmetic(shape, rates) * order


def _product_entry(shape: Shape, rates: Rates) -> float:
    """The cost for each entry of A of ``Aᵀ(A v)``, with one v for each target.

    It is for 4-byte entries, and is the cheaper of one fused pass and two matrix products.
    """
    read, K = 4 * rates.byte, shape.n_targets
    return min(
        read * (0.9 + 0.6 * K), 2 * read + 4 * K * _arithmetic(shape, rates) * 4 / shape.itemsize
    )


def _usual_floor(shape: Shape) -> float:
    """About the rounding floor of a Gram matrix, for columns of variance 0.1."""
    return 0.05 * shape.eps * math.sqrt(shape.width) * shape.n_rows


def estimates_leverages(shape: Shape) -> bool:
    """Whether most leverages are low, so that an estimate of them does."""
    return shape.n_rows > 2 * shape.width


def trials_at_once(shape: Shape, backend: Backend) -> int:
    """How many ridges to factor before a wait. A spare one must cost less than the wait would."""
    rates = backend.rates
    spare = int(rates.step // (rates.cholesky * shape.width**3))
    return min(1 + spare, backend.sync_interval, _MOST_AT_ONCE)


def _choice_costs(
    shape: Shape, backend: Backend, n_tried: int = _FACTORS_TRIED
) -> tuple[float, float]:
    """Choosing alpha from a Gram matrix: by one eigendecomposition, or by Cholesky factors."""
    order, rates = min(shape.n_rows, shape.width), backend.rates
    entries = _arithmetic(shape, rates) * min(shape.n_rows, SAMPLE_ROWS) * order
    eigh = rates.eigh * order**3 + rates.eigh_column * order + 3.5 * entries * order
    if shape.order > backend.largest_eigh:
        eigh = math.inf
    factor = rates.cholesky * order**3 + rates.eigh_column / 10 * order
    leverage = min(order, _LEVERAGE_FLOPS if estimates_leverages(shape) else math.inf)
    leverage = 1.2 * order if shape.is_wide else leverage
    return eigh, n_tried * (factor + entries * leverage + rates.step)


def prefers_factors(
    shape: Shape, backend: Backend, outputs: Outputs, has_start: bool = False
) -> bool:
    """Whether Cholesky factors choose alpha sooner than an eigendecomposition does."""
    if shape.n_targets <= _MANY_TARGETS:
        eigh, factors = _choice_costs(shape, backend)
        return has_start or factors < eigh
    n_tried = _MANY_POOLED_TRIED if outputs is Outputs.POOLED else _MANY_CURVES_TRIED
    eigh, factors = _choice_costs(shape, backend, n_tried)
    return factors < eigh


def direct_cost(shape: Shape, options: Options, backend: Backend, entry: float) -> float:
    n_rows, order, rates = shape.n_rows, min(shape.n_rows, shape.width), backend.rates
    entries, arithmetic = n_rows * shape.width, _arithmetic(shape, rates)
    cost = entries * _gram_entry(order, shape, options, rates)
    cost += entries * shape.itemsize / 4 * (entry + rates.syrk_entry)
    factor = rates.cholesky * order**3
    if options.gram_dtype:
        passes = _CHECK_PASSES[options.gram_dtype]
        cost += passes * (entries * (entry + _product_entry(shape, rates)) + rates.step)
    if options.alpha is None:
        preconditioner = factor / rates.float64 if options.gram_dtype else 0
        return cost + min(_choice_costs(shape, backend)) + preconditioner
    if options.gram_dtype or options.alpha > SAFE_IN_FLOAT32 * _usual_floor(shape):
        factor *= arithmetic / rates.float64
    return cost + factor + arithmetic * 1.5 * calibration_rows(n_rows) * order**2


def _expected_steps(shape: Shape, size: int, tol: float | None) -> float:
    """Each step multiplies the excess of the objective by about columns / size, or less."""
    if size >= shape.n_rows:
        return 1.0
    rate = 0.7 * shape.n_unknowns * (1 / size - 1 / shape.n_rows)
    return 1 + max(1.0, math.log(tol or TOLERANCES[shape.dtype]) / math.log(min(rate, 0.9)))


def sketch_cost(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float, size: int
) -> float:
    width, rates = shape.width, backend.rates
    entries, read = shape.n_rows * width, 4 * rates.byte
    kept = keep(shape, budget.less(sketch_bytes(shape, options, size))).n_rows / shape.n_rows
    one_pass = (entries + width**2) * _product_entry(shape, rates) + (1 - kept) * entries * entry
    passes = 1 + _expected_steps(shape, size, options.tol)
    if options.alpha and shape.dtype == "float32":
        # A ridge below the factor's rounding floor slows each step.
        passes *= 1 + 0.5 * math.log10(max(1, 3 * _usual_floor(shape) / options.alpha))
    validated, ridges = calibration_rows(shape.n_rows), 1.0
    if options.alpha is None:  # each later ridge starts from the solution before it
        validated, ridges, passes = SAMPLE_ROWS, _RIDGES_TRIED, 2.6 * passes
    passes += ridges * (backend.sync_interval - 1) / 2  # steps taken before the host has looked
    leverage = 1.3 * width if size >= shape.n_rows else _LEVERAGE_FLOPS
    validated, sketched = min(validated, shape.n_rows) * width, min(size, shape.n_rows) * width
    first_pass = entries * (entry + read * (2 + kept)) + shape.n_rows * rates.sketched_row
    first_pass += entries * kept * 4 * rates.fresh_byte
    moving = first_pass + 8 * read * sketched + ridges * validated * entry
    moving += passes * (one_pass + rates.step)
    solves = ridges * (rates.cholesky / rates.float64 * width**3 + validated * leverage)
    gram = sketched * _gram_entry(width, shape, options, rates)
    return shape.itemsize / 4 * moving + gram + _arithmetic(shape, rates) * solves


def sketch_size(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float
) -> int:
    """The cheapest number of sketch rows. A larger sketch costs more, and saves passes."""
    sizes = [n * shape.width for n in SKETCH_SIZES]
    sizes = [n for n in sizes if budget.holds(2 * sketch_bytes(shape, options, n))] or sizes[:1]
    return min(sizes, key=lambda size: sketch_cost(shape, options, backend, budget, entry, size))


def cache_budget(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float
) -> Budget:
    """The sketch solver's budget, without its cache unless keeping the rows saves enough time."""
    without = budget.keeping(0)
    kept, remade = (
        min(sketch_cost(shape, options, backend, b, entry, n * shape.width) for n in SKETCH_SIZES)
        for b in (budget, without)
    )
    least_saving = _SAVING_PER_BYTE * keep(shape, budget).size
    return budget if kept < (1 - least_saving) * remade else without


def choose_solver(
    shape: Shape, options: Options, backend: Backend, budget: Budget, entry: float
) -> str:
    """Return "direct" or "sketch": whichever fits in memory and should be faster."""
    if not shape.local or options.alpha == 0 or not budget.holds(sketch_bytes(shape, options)):
        return "direct"
    if not budget.holds(direct_bytes(shape, options, backend)):
        return "sketch"
    if options.alpha is None and shape.n_rows < ROWS_PER_COLUMN * shape.width:
        return "direct"
    size = sketch_size(shape, options, backend, budget, entry)
    sketch = sketch_cost(shape, options, backend, budget, entry, size)
    # The direct solver is exact, so it keeps the close calls.
    faster = size < shape.n_rows and sketch < 0.85 * direct_cost(shape, options, backend, entry)
    return "sketch" if faster else "direct"


def plan_proposal(
    gram_dtype: str,
    solver: str,
    shape: Shape,
    options: Options,
    backend: Backend,
    budget: Budget,
    entry: float,
    *,
    insists: bool,
) -> str | None:
    """The solver to try `gram_dtype` with, or None if that cannot serve or pay."""

    def best(options: Options) -> tuple[str, float]:
        name = choose_solver(shape, options, backend, budget, entry) if solver == "auto" else solver
        if name != "direct" and options.gram_dtype == "int8":  # too coarse a preconditioner
            name, fits = "direct", budget.holds(direct_bytes(shape, options, backend))
            return name, direct_cost(shape, options, backend, entry) if fits else math.inf
        if name == "direct":
            return name, direct_cost(shape, options, backend, entry)
        size = sketch_size(shape, options, backend, budget, entry)
        return name, sketch_cost(shape, options, backend, budget, entry, size)

    # Without a ridge, nothing bounds the harm that rounding does to the weakest directions.
    if options.alpha == 0 or shape.is_wide:
        return None
    name, cost = best(replace(options, gram_dtype=gram_dtype))
    # An attempt that fails is paid for twice, so a close call goes to full precision.
    return name if insists or cost < 0.9 * best(options)[1] else None


def can_afford_links(shape: Shape, n_features: int, is_sparse: bool, fits: bool) -> bool:
    """Whether to consider direct links. `shape` includes them, and `fits` in memory or not."""
    if n_features <= min(shape.n_columns - n_features, PILOT_NODES) // 2:
        return True  # they add little
    order = n_features if is_sparse else min(n_features, shape.n_rows)
    return fits and order <= _MOST_LINKS
