"""The first attempt at the readout, on tensor cores. If it falls short, it leaves no trace."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuelm.backend import Backend
from gpuelm.linalg.problem import HeldOut
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.costs import mapping_flops, plan_tensor_cores
from gpuelm.training.design import Design
from gpuelm.training.readout import in_user_units, solver_options
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model


def solve_on_tensor_cores(
    design_in: Callable[[str], Design], dtype: str, settings: Settings, backend: Backend
) -> tuple[Model, HeldOut] | None:
    """The model, if tensor cores are wanted and it passes its check in float32.

    `dtype` is the precision that the fit would start in without them.
    """
    insists = settings.tensor_cores is True
    is_wanted = insists or (settings.tensor_cores == "auto" and dtype == "float32")
    can_serve = settings.solver == "auto" or SOLVERS[settings.solver].on_tensor_cores
    is_one_ridge = settings.options.outputs != "each"  # which the check is for
    if not (is_wanted and can_serve and is_one_ridge) or math.isinf(backend.rates.half):
        return None
    design = design_in("float32")
    source, shape, options = design.source, design.shape, solver_options(design, settings)
    entry = mapping_flops(backend, design.layer.depth, 1)
    if source.home is not backend:  # each pass sends the rows again
        entry += backend.rates.sent_byte * source.row_bytes / shape.width
    job = shape, options, backend, design.budget, entry
    solver = plan_tensor_cores(settings.solver, *job, insists=insists)
    if solver is None or not backend.has_tensor_cores():
        return None
    solve = SOLVERS[solver].on_tensor_cores
    assert solve is not None
    try:
        found = solve(design, replace(options, tensor_cores=True))
    except (PrecisionError, np.linalg.LinAlgError):
        return None
    if found.coarse or not found.converged:
        return None
    return in_user_units(design, solver, found, settings)
