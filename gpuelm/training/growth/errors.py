"""What growth asks of out-of-sample errors besides its own running leave-one-out."""

import numpy as np

from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.errors import WEAK
from gpuelm.planner.shape import Options
from gpuelm.training.design import Design
from gpuelm.training.grouped import folds_of
from gpuelm.training.handful import HANDFUL, largest_ridge
from gpuelm.training.twins import Groups


def choose_alpha(design: Design, groups: Groups | None) -> tuple[float, np.ndarray]:
    """The ridge of least error, and the outputs, if not all, that are better left constant.

    The sampled rows decide, unless the signal is weak.
    """
    options = Options(outputs="shared" if design.source.coding.kind == "regression" else "pooled")
    if groups is not None:
        found = folds_of(design, groups).choose_ridge(options.outputs)
    else:
        found = solve_direct(design.on_sample(), options)
        assert found.curve is not None
        errors = found.curve["error"]
        if design.sample.n_rows < design.shape.n_rows and errors.min() > WEAK * errors[-1]:
            found = solve_direct(design, options)
    assert found.ridges is not None
    alpha = found.alpha * design.centering.weight_unit
    if design.shape.n_rows <= HANDFUL:
        return min(alpha, largest_ridge(design)), np.array([False])
    return alpha, found.ridges > found.alpha


def errors_by_size(design: Design, groups: Groups, order: np.ndarray, alpha: float) -> np.ndarray:
    """Each output's mean error with whole groups left out, as the nodes come in `order`."""
    fixed = np.arange(len(order), design.shape.n_unknowns)[::-1]
    folds, alpha = folds_of(design, groups, nested=True), design.centering.ridge(alpha)
    return folds.nested_errors(alpha, np.concatenate([fixed, order]))[:, len(fixed) :]
