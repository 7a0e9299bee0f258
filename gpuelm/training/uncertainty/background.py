"""The points that contributions start from. They stand for the rows, and are none of them."""

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Sample
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.stages import dense
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import gradient_rows
from gpuelm.prediction.state import Background

_POINTS, _ROWS_PER_POINT = 32, 3
# Means vary less than rows. They are spread out again, by this factor at most.
_MOST_STRETCH = 2.0


def _local_means(Z: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Each is the mean of a row, drawn by weight, and of its nearest neighbours that differ."""
    count = int(np.clip(len(Z) // _ROWS_PER_POINT, 1, _POINTS))
    seeds = np.searchsorted(np.cumsum(weight), (np.arange(count) + 0.5) / count * weight.sum())
    means = []
    for row in Z[seeds]:
        distances = np.sum((Z - row) ** 2, axis=1)
        first = np.unique(distances, return_index=True)[1]  # the row itself comes first
        means.append(Z[first[:_ROWS_PER_POINT]].mean(axis=0))
    return np.array(means)


def find_background(layer: Layer, sample: Sample, budget: Budget) -> Background | None:
    """Points with the mean and the spread of the rows in each input."""
    if layer.n_channels:
        return None
    sample = sample.head(gradient_rows(layer.n_inputs, 0, budget))
    X, weight = dense(sample.X, CPU), sample.relative_weight
    Z, further = layer.on(CPU).inputs(layer.on(CPU).filled(X))

    def mean(values: np.ndarray) -> np.ndarray:
        return weight @ values / weight.sum()

    points = _local_means(Z, weight)
    stretch = np.sqrt(mean((Z - mean(Z)) ** 2)) / nonzero_or_one(points.std(axis=0))
    points = mean(Z) + (points - points.mean(axis=0)) * np.minimum(stretch, _MOST_STRETCH)
    links = np.zeros(0) if further is None else mean(further)[: layer.direct_links * layer.n_inputs]
    effects = np.array([mean(table.apply(X, np)) for table in layer.effects])
    effects = effects.reshape(len(layer.effects), layer.n_effects)
    return Background(points.clip(Z.min(axis=0), Z.max(axis=0)), links, effects)
