"""One whole fit: survey the rows, make the layer, solve, and calibrate."""

import warnings
from collections.abc import Callable
from dataclasses import replace

from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from gpuelm._progress import Progress
from gpuelm.backend.devices import choose_backend
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Source
from gpuelm.data.survey import survey
from gpuelm.linalg.problem import Solution
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.budget import Budget, MemoryLimitError
from gpuelm.planner.costs import choose_solver, entry_cost, fit_flops
from gpuelm.planner.memory import beside_layer
from gpuelm.planner.rows import sample_rows
from gpuelm.planner.shape import Options, Shape
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design, problem_shape
from gpuelm.training.plan import make_layer
from gpuelm.training.settings import Settings
from gpuelm.training.state import Fitted, Model, fit_uncertainty

# Below this many operations a fit takes a few hundredths of a second in float64.
_WORTH_FLOAT32 = 5e9


def _first_dtype(settings: Settings, flops: float) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    unregularised = settings.options.alpha == 0 and settings.solver != "lanczos"
    exact = settings.solver == "svd" or unregularised or settings.options.rank is None
    return "float64" if exact or flops < _WORTH_FLOAT32 else "float32"


def _pick_solver(
    name: str, shape: Shape, options: Options, backend: Backend, budget: Budget, n_features: int
) -> str:
    """Resolve "auto", and refuse a solver that cannot do the job."""
    if name == "auto":
        name = choose_solver(shape, options, backend, budget, entry_cost(backend, n_features))
    if name != "direct" and not shape.local:
        raise ValueError(
            f"solver={name!r} cannot work on a Dask collection. Use solver='direct' or 'auto'."
        )
    budget.require(
        SOLVERS[name].least_bytes(shape, options),
        f"solver={name!r} with {shape.n_columns:,} hidden columns and {shape.n_rows:,} rows",
        "Lower n_hidden",
    )
    return name


def train(source: Source, schema: Schema, settings: Settings) -> Fitted:
    spec, seed = settings.layer, settings.options.seed
    flops = fit_flops(source.n_rows, source.n_features, spec.n_hidden)
    backend = choose_backend(settings.resources.device, source.home, flops)
    with backend.exclusive(), Progress(settings.verbose) as progress:
        budget = Budget.of(settings.resources.memory_limit, backend)
        budget = beside_layer(budget, source.n_features, spec.n_hidden)
        shape = problem_shape(source, spec, settings.intercept, _first_dtype(settings, flops))
        _pick_solver(settings.solver, shape, settings.options, backend, budget, source.n_features)
        progress.stage("Drawing nodes")
        surveyed = survey(source, seed, sample_rows(source.row_bytes, budget), schema.names)
        layer = make_layer(spec, surveyed, source.coding, seed, budget.limit, shape.dtype)

        def design_in(dtype: str) -> Design:
            chosen = replace(layer, dtype=dtype)
            centering = Centering.of(chosen, surveyed, source.coding, settings.intercept)
            return Design(
                source,
                chosen,
                centering,
                surveyed.sample,
                backend,
                budget,
                settings.resources,
                progress,
            )

        design, solver, solution = _solve_soundly(design_in, shape.dtype, settings)

    centering = design.centering
    model = Model(
        design.layer,
        *centering.weights(solution.coef),
        solver,
        backend.name,
        settings.options.alpha or solution.alpha * centering.weight_unit,
        solution.rank,
        solution.n_iter,
        centering.curve(solution),
    )
    return Fitted(
        schema, model, fit_uncertainty(centering.outputs(solution.held_out), schema.coding)
    )


def _solve(design: Design, solver: str, options: Options) -> tuple[Design, str, Solution]:
    shape, n_features = design.shape, design.source.n_features
    solver = _pick_solver(solver, shape, options, design.backend, design.budget, n_features)
    if options.alpha:
        options = replace(options, alpha=design.centering.ridge(options.alpha))
    return design, solver, SOLVERS[solver].solve(design, options)


def _solve_soundly(
    design_in: Callable[[str], Design], dtype: str, settings: Settings
) -> tuple[Design, str, Solution]:
    """Solve, and again in float64 if float32 was our choice and fell short, or the solver did."""
    may_widen = settings.dtype == "auto" and dtype == "float32"
    try:
        result = _solve(design_in(dtype), settings.solver, settings.options)
    except PrecisionError:
        if not may_widen:
            raise
        return _solve_soundly(design_in, "float64", settings)
    _, solver, solution = result
    if not solution.converged:
        fallback = SOLVERS[solver].fallback
        outcome = (
            f"solver={fallback!r} finishes in float64" if fallback else "the best k so far is used"
        )
        warnings.warn(
            f"solver={solver!r} did not converge in {solution.n_iter} passes, so {outcome}. Raise "
            "max_iter, tol, alpha or memory_limit to avoid this.",
            ConvergenceWarning,
            stacklevel=4,
        )
        return _solve(design_in("float64"), fallback, settings.options) if fallback else result
    if may_widen and solution.coarse:
        try:
            return _solve_soundly(design_in, "float64", settings)
        except MemoryLimitError as error:
            message = f"float32 costs this fit some accuracy, but in float64 {error}"
            warnings.warn(message, LinAlgWarning, stacklevel=4)
    return result
