"""What a model with automatic links answers outside the range of its training rows.

Nodes with large weights cancel each other only where there were rows. So the inputs are held within
their range, and from there the outputs go on along the linear model that is closest to the fit.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Sample, Survey
from gpuelm.hidden.scaling import HARD_LIMIT, Hold, Taper
from gpuelm.linalg.convex.losses import inverse_log
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import PILOT_NODES, line_rows
from gpuelm.planner.shape import Outputs
from gpuelm.prediction.state import Model
from gpuelm.training.selection.links import LINE_RIDGES, TRUSTED_RANGES
from gpuelm.training.selection.pilots import fit_pilot


def _variance(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return np.average((values - np.average(values, 0, weight)) ** 2, 0, weight)


def _closest_line(model: Model, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Regress the outputs on the first n ≤ ``PILOT_NODES`` links. The quantities come first.

    Returns the slopes, (K, n), and how far beyond its range each input is to be followed, (n,).
    """
    features, taper = model.layer.on(CPU), model.layer.taper
    assert taper is not None
    outputs = features.predict(sample.X, model.output_weights(CPU))
    center = np.median(outputs, axis=0)
    unit = nonzero_or_one(np.abs(outputs - center).max(axis=0))
    Z = features.links(sample.X)[:, :PILOT_NODES] / taper.weight
    weight = sample.relative_weight
    scaled, ridges = (outputs - center) / unit, LINE_RIDGES * weight.sum()
    line = fit_pilot([Z], scaled, weight, outputs=Outputs.POOLED, alphas=ridges)

    fitted = (Z @ line.coef.T + line.intercept) * unit + center
    fitted = inverse_log(np, fitted) if model.link == "log" else fitted
    Y = sample.coding.encode(sample.y)
    size = nonzero_or_one(np.abs(Y).max(axis=0))
    signal, misfit = (_variance(values / size, weight) for values in (fitted, Y - fitted))
    odds = np.max(signal / (misfit + 1e-30))
    # A far value in a heavy tail is followed only as far as the line has proved right.
    span = nonzero_or_one(np.ptp(Z, axis=0))
    distance = np.minimum(TRUSTED_RANGES * span, np.maximum(TRUSTED_RANGES, odds * span))
    return line.coef * unit[:, None], distance


def with_extrapolation(model: Model, survey: Survey, budget: Budget) -> Model:
    """The model with a ``Hold`` stage. Its outputs on the surveyed rows stay as they are."""
    layer, scaler = model.layer, model.layer.scaler
    columns = layer.quantities
    n = len(columns)
    # Among very many inputs, one that leaves its range hardly moves a node.
    if not (layer.extrapolates and layer.taper) or not 0 < n <= PILOT_NODES:
        return model
    # Flags, levels and the calendar get no bounds. So a later time keeps its weekday.
    ends = np.outer([-1, 1], np.full(layer.n_inputs, HARD_LIMIT))
    real = layer.real_values(survey).columns
    extremes = np.array([real.minimum, real.maximum])[:, columns]
    with np.errstate(over="ignore"):
        ends[:, :n] = ((extremes - scaler.center[:n]) / scaler.scale[:n]).clip(*ends[:, :n])
    sample = survey.sample.head(line_rows(layer.n_inputs + len(model.coef), budget))
    slopes, distance = _closest_line(model, sample)
    # Where a link has levelled off in a heavy tail, the model stays level.
    slopes = slopes[:, :n] * (np.abs(ends[:, :n]).max(axis=0) <= layer.taper.cap)
    *before, clip = layer.stages
    held = replace(layer, stages=(*before, Hold(*ends), clip), beyond=Taper(1.0, distance[:n]))
    return replace(model, layer=held, coef=np.hstack([model.coef, slopes]))
