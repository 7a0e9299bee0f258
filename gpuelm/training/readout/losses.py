"""The readout under a loss other than squared error. Each output is fitted with its own ridge."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuelm.data import Rows, Source
from gpuelm.linalg.convex.descent import Sampled, Sums
from gpuelm.linalg.convex.fit import ConvexFit, Split
from gpuelm.linalg.convex.losses import Loss, Tweedie, inverse_log
from gpuelm.linalg.operators import Hashing
from gpuelm.linalg.problem import Solution
from gpuelm.planner.memory import descent_bytes
from gpuelm.training.job import Settings
from gpuelm.training.readout.design import Design

_SKETCH_ROWS_PER_COLUMN = 6


class Fold(NamedTuple):
    """Sampled rows to fit, others to test on, and the positions of those in the sample."""

    train: Design
    test: Design
    tested: np.ndarray


def _least_target(rows: Rows) -> float:
    with rows.home.active():
        parts = (rows.home.cast(rows.part_of(rows.y, *step), "float64") for step in rows.steps())
        return min(float(rows.home.xp.min(part)) for part in parts)


def check_support(source: Source, loss: Loss | None) -> None:
    if not (isinstance(loss, Tweedie) and loss.power >= 1):
        return
    least = source.fold(_least_target, min)
    if least < 0 or (least == 0 and loss.power >= 2):
        named: dict[float, str] = {1: "loss='poisson'", 2: "loss='gamma'"}
        who = named.get(loss.power, f"loss='tweedie' with power={loss.power:g}")
        needs = "above 0" if loss.power >= 2 else "of at least 0"
        other = "loss='tweedie' with a power between 1 and 2" if least == 0 else "another loss"
        raise ValueError(
            f"{who} needs targets {needs}, but y holds {least:g}. Correct those rows, or "
            f"use {other}."
        )


def _sums(design: Design, settings: Settings) -> Sums:
    """The loss's sums over all rows. Their Gram matrix is sketched if that fits and saves time."""
    shape, size = design.shape, _SKETCH_ROWS_PER_COLUMN * design.shape.width
    least_rows = size if settings.solver == "sketch" else 2 * size
    pays = shape.local and settings.solver != "direct" and shape.n_rows > least_rows
    fits = design.budget.holds(2 * descent_bytes(shape, size))
    return Sums(design, Hashing(size, settings.options.seed) if fits and pays else None)


def solve_loss(design: Design, settings: Settings, folds: Sequence[Fold]) -> tuple[str, Solution]:
    """The solver's name, and the solution with its ridges and curve in the user's units.

    It has a row for each output, or for each of one output's quantiles. The curve is the first
    output's.
    """
    loss, alpha, n_outputs = settings.loss, settings.options.alpha, design.shape.n_targets
    assert loss is not None
    units = np.broadcast_to(design.centering.targets.unit, n_outputs)
    ridge_units = design.centering.weight_unit * units ** (loss.degree - 2.0)
    design.progress.stage("Iterating", 30 * n_outputs, "passes")
    rows = _sums(design, settings)
    splits, tested = [Split(rows, rows.sampled)], np.arange(len(rows.sampled.rows))
    if folds:
        splits = [Split(Sums(fold.train, None), Sampled(fold.test)) for fold in folds]
        pairs = zip(folds, splits, strict=True)
        tested = np.concatenate([fold.tested[: len(split.test.Y)] for fold, split in pairs])

    n_levels = len(loss.levels)
    coef, ridges = np.empty((n_outputs * n_levels, design.shape.n_unknowns)), np.empty(n_outputs)
    residuals = np.full((tested.max() + 1, len(coef)), np.nan)
    curve, converged, needs_precision = None, True, False
    for k in range(n_outputs):
        options = replace(settings.options, alpha=alpha and min(alpha / ridge_units[k], 1e30))
        fit = ConvexFit(rows, splits, k, loss, options)
        point, has_converged = fit.solve()
        own = slice(k * n_levels, (k + 1) * n_levels)
        coef[own], ridges[k] = point.unknowns[0], point.alpha * ridge_units[k]
        outputs = inverse_log(np, point.outputs) if loss.link == "log" else point.outputs
        if design.shape.n_rows > 1:  # a lone row has no out-of-sample error
            residuals[tested, own] = fit.targets - outputs
        if k == 0 and fit.curve:
            errors = fit.curve["error"] * units[0] ** loss.degree
            curve = {"alpha": fit.curve["alpha"] * ridge_units[0], "error": errors}
        converged &= has_converged
        needs_precision |= fit.needs_precision
    solution = Solution(
        coef, residuals, ridges, None, rows.n_passes, curve, needs_precision, converged
    )
    return "sketch" if rows.hashing else "direct", solution
