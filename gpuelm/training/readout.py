"""Fitting the output weights: the choice of solver and precision, and the retries in float64."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from gpuelm.backend import Backend
from gpuelm.linalg.problem import HeldOut, Solution
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.budget import Budget, MemoryLimitError
from gpuelm.planner.costs import (
    WORTH_FLOAT32,
    WORTH_FLOAT32_TO_CHOOSE,
    choose_solver,
    mapping_flops,
)
from gpuelm.planner.shape import Options, Shape
from gpuelm.training.design import Design
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model

_CALLER = 7  # the stack level of whoever called ``fit``


def first_dtype(settings: Settings, flops: float) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    unregularised = settings.options.alpha == 0 and settings.solver != "lanczos"
    exact = settings.solver == "svd" or unregularised or settings.options.rank is None
    least = WORTH_FLOAT32_TO_CHOOSE if settings.options.chooses else WORTH_FLOAT32
    return "float64" if exact or flops < least else "float32"


def pick_solver(
    settings: Settings, shape: Shape, backend: Backend, budget: Budget, n_features: int
) -> tuple[str, int]:
    """Resolve "auto", and refuse a solver that cannot do the job. Also return its least bytes."""
    name, options = settings.solver, settings.options
    if name == "auto":
        name = choose_solver(shape, options, backend, budget, mapping_flops(backend, n_features, 1))
    if name != "direct" and not shape.local:
        raise ValueError(
            f"solver={name!r} cannot work on a Dask collection. Use solver='direct' or 'auto'."
        )
    size = SOLVERS[name].least_bytes(shape, options)
    purpose = f"solver={name!r} with {shape.n_columns:,} hidden columns and {shape.n_rows:,} rows"
    budget.require(size, purpose, f"Lower {settings.size_name}")
    return name, size


def solve_soundly(
    design_in: Callable[[str], Design], dtype: str, settings: Settings
) -> tuple[Model, HeldOut]:
    """Solve, and again in float64 if float32 was our choice and fell short, or the solver did."""
    design = design_in(dtype)
    may_widen = settings.dtype == "auto" and dtype == "float32"
    job = design.shape, design.backend, design.budget, design.layer.depth
    solver = pick_solver(settings, *job)[0]
    try:
        found = SOLVERS[solver].solve(design, solver_options(design, settings))
    except PrecisionError:
        if not may_widen:
            raise
        return solve_soundly(design_in, "float64", settings)
    if not found.converged:
        fallback = SOLVERS[solver].fallback
        outcome = (
            f"solver={fallback!r} finishes in float64" if fallback else "the best k so far is used"
        )
        if settings.warns:
            warnings.warn(
                f"solver={solver!r} did not converge in {found.n_iter} passes, so {outcome}. Raise "
                "max_iter, tol, alpha or memory_limit to avoid this.",
                ConvergenceWarning,
                stacklevel=_CALLER,
            )
        if fallback:
            return solve_soundly(design_in, "float64", replace(settings, solver=fallback))
    elif may_widen and found.coarse:
        try:
            return solve_soundly(design_in, "float64", settings)
        except MemoryLimitError as error:
            message = f"float32 costs this fit some accuracy, but in float64 {error}"
            warnings.warn(message, LinAlgWarning, stacklevel=_CALLER)
    return in_user_units(design, solver, found, settings)


def solver_options(design: Design, settings: Settings) -> Options:
    options = settings.options_for(design.source.coding)
    return replace(options, alpha=options.alpha and design.centering.ridge(options.alpha))


def reported_alpha(ridges: np.ndarray, options: Options, n_outputs: int) -> float | np.ndarray:
    """``alpha_``. Beside a shared ridge, there is only the one that leaves an output constant."""
    return np.full(n_outputs, ridges) if options.outputs == "each" else float(ridges.min())


def in_user_units(
    design: Design, solver: str, found: Solution, settings: Settings
) -> tuple[Model, HeldOut]:
    centering = design.centering
    ridges = np.array([found.alpha]) if found.ridges is None else found.ridges
    ridges = (
        np.array([settings.options.alpha])
        if settings.options.alpha
        else ridges * centering.weight_unit
    )
    alpha = reported_alpha(ridges, settings.options, design.shape.n_targets)
    how = solver, design.backend.name, alpha, found.rank, found.n_iter, centering.curve(found)
    coef, intercept = centering.weights(found.coef)
    model = Model(design.layer, coef, intercept, *how, found.tensor_cores)
    return model, centering.outputs(found.held_out)
