"""The precision ladder: solve in the cheapest precision whose answer passes its check.

The first rung is a Gram matrix from float16 on tensor cores, or from 8-bit integers on a CPU. The
others are float32 and float64. On the first two, the solver refines its answer by passes over the
rows. Only if that is not enough does the fit move up.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.exceptions import ConvergenceWarning

from gpuelm._checks import warn_caller
from gpuelm.backend import Backend
from gpuelm.linalg.problem import Solution
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner import costs
from gpuelm.planner.budget import Budget, MemoryLimitError
from gpuelm.planner.memory import descent_bytes
from gpuelm.planner.shape import Outputs, Shape
from gpuelm.training.job import Job, Settings
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.losses import Fold, solve_loss
from gpuelm.training.readout.result import Readout


def first_dtype(job: Job) -> str:
    """The dtype of H to start in: float32 where that saves time, and a ridge limits its harm."""
    settings, options, source = job.settings, job.settings.options, job.source
    if settings.dtype != "auto":
        return settings.dtype
    is_unregularised = options.alpha == 0 and settings.solver != "lanczos"
    if settings.solver == "svd" or is_unregularised or options.rank is None:
        return "float64"
    flops = costs.fit_flops(source.n_rows, source.n_features, settings.layer.n_hidden)
    least = costs.WORTH_FLOAT32_TO_CHOOSE if options.chooses else costs.WORTH_FLOAT32
    return "float64" if flops < least else "float32"


def _solver(settings: Settings, shape: Shape, backend: Backend, budget: Budget, depth: int) -> str:
    """The solver's name, for nodes of `depth` inputs."""
    name = settings.solver
    if name == "auto":
        entry = costs.mapping_flops(backend, depth, 1)
        return costs.choose_solver(shape, settings.options, backend, budget, entry)
    if name != "direct" and not shape.local:
        raise ValueError(
            f"solver={name!r} cannot work on a Dask collection. Use solver='direct' or 'auto'."
        )
    return name


def require_memory(
    settings: Settings, shape: Shape, backend: Backend, budget: Budget, depth: int
) -> int:
    """Refuse a problem that its solver cannot do. Return the least bytes that it needs."""
    if settings.loss:
        size, who = 2 * descent_bytes(shape, 0), "This loss"
    else:
        name = _solver(settings, shape, backend, budget, depth)
        size, who = SOLVERS[name].least_bytes(shape, settings.options, backend), f"solver={name!r}"
    purpose = f"{who} with {shape.n_columns:,} hidden columns and {shape.n_rows:,} rows"
    budget.require(size, purpose, f"Lower {settings.size_name}")
    return size


def solve(design: Design, settings: Settings, folds: Sequence[Fold] = ()) -> Readout:
    """Solve on all the design's rows, choosing whatever `settings` leaves open.

    Errors are leave-one-out, except that a loss is cross-validated if `folds` are given.
    """
    readout = _solve_from_proposal(design, settings)
    if readout:
        return readout
    if settings.dtype != "auto" or design.shape.dtype == "float64":
        solver, solution = _attempt(design, settings, folds)
        return _accept(design, settings, solver, solution)
    # solver="direct" promises never to store H.
    refining = settings.with_options(refines=True, keeps_rows=settings.solver == "auto")
    try:
        solver, solution = _attempt(design, refining, folds)
    except PrecisionError:  # float32 has overflowed
        return solve(design.in_dtype("float64"), replace(settings, tensor_cores=False), folds)
    if settings.loss:
        is_stuck = solution.needs_precision or not solution.converged
        climbs = is_stuck and not settings.options.max_iter
    else:
        climbs = solution.needs_precision and solution.converged
    if climbs:
        try:
            return _solve_in_float64(design, settings, folds)
        except MemoryLimitError as error:
            message = f"float32 costs this fit some accuracy, but in float64 {error}"
            warn_caller(message, LinAlgWarning)
    return _accept(design, settings, solver, solution)


def _proposing_dtype(design: Design, settings: Settings) -> str | None:
    """What the first rung may make its Gram matrix from, on this device and for these settings."""
    rates, is_float32 = design.backend.rates, design.shape.dtype == "float32"
    if math.isfinite(rates.half):
        is_wanted = settings.tensor_cores is True or (settings.tensor_cores and is_float32)
        return "float16" if is_wanted else None
    is_wanted = settings.options.allows_integers and is_float32
    return "int8" if is_wanted and math.isfinite(rates.int8) else None


def _solve_from_proposal(design: Design, settings: Settings) -> Readout | None:
    """The readout, if the first rung should pay and its answer passes its check in float32."""
    backend, source, gram_dtype = design.backend, design.source, _proposing_dtype(design, settings)
    can_check = settings.solver in ("auto", "direct", "sketch") and not settings.loss
    has_one_ridge = settings.options.outputs is not Outputs.EACH
    if not (gram_dtype and can_check and has_one_ridge):
        return None
    shape = replace(design.shape, dtype="float32")
    entry = design.entry_flops
    if source.home is not backend:  # each pass sends the rows again
        entry += backend.rates.sent_byte * source.row_bytes / shape.width
    insists = gram_dtype == "float16" and settings.tensor_cores is True
    solver = costs.plan_proposal(
        gram_dtype,
        settings.solver,
        shape,
        settings.options,
        backend,
        design.budget,
        entry,
        insists=insists,
    )
    if solver is None or (gram_dtype == "float16" and not backend.has_tensor_cores()):
        return None
    design = design.in_dtype("float32")
    settings = replace(settings.with_options(gram_dtype=gram_dtype), solver=solver)
    with suppress(PrecisionError, np.linalg.LinAlgError):
        solution = _attempt(design, settings, folds=())[1]
        if solution.converged and not solution.needs_precision:
            return Readout.of(design, solution, settings, solver)
    return None


def _solve_in_float64(design: Design, settings: Settings, folds: Sequence[Fold]) -> Readout:
    shape = replace(design.shape, dtype="float64")
    require_memory(settings, shape, design.backend, design.budget, design.layer.depth)
    return solve(design.in_dtype("float64"), replace(settings, tensor_cores=False), folds)


def _attempt(design: Design, settings: Settings, folds: Sequence[Fold]) -> tuple[str, Solution]:
    """The solver's name and its solution, in the design's own dtype."""
    if settings.loss:
        return solve_loss(design, settings, folds)
    name = _solver(settings, design.shape, design.backend, design.budget, design.layer.depth)
    solution = SOLVERS[name].solve(design, design.solver_options(settings))
    return name, design.centering.restate_choices(solution)


def _accept(design: Design, settings: Settings, solver: str, solution: Solution) -> Readout:
    """Make the readout. Warn if it has not converged, and then redo a sketch directly."""
    hands_over = solver == "sketch" and not settings.loss
    if not solution.converged and settings.warns:
        who = "The loss" if settings.loss else f"solver={solver!r}"
        outcome = "the best fit so far is used"
        outcome = "solver='direct' finishes in float64" if hands_over else outcome
        warn_caller(
            f"{who} did not converge in {solution.n_iter} passes, so {outcome}. Raise max_iter, "
            "tol, alpha or memory_limit to avoid this.",
            ConvergenceWarning,
        )
    if not solution.converged and hands_over:
        return _solve_in_float64(design, replace(settings, solver="direct"), folds=())
    return Readout.of(design, solution, settings, solver)
