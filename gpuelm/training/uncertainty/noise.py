"""A second readout, for how the size of the errors follows the inputs."""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.backend.filters import BANK_NODES
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import AdditiveNodes
from gpuelm.hidden.series import FilterNodes, Summary
from gpuelm.linalg.direct.solver import solve_direct
from gpuelm.planner.rows import MOST_LEVELS
from gpuelm.planner.shape import Options, Outputs
from gpuelm.prediction.network import Network
from gpuelm.prediction.spread import Noise
from gpuelm.training.inputs.targets import median_size
from gpuelm.training.selection.pilots import pilot_problem

_NODES, _MODEL_NODES = 80, 40
# Where an input's steps lie, as quantiles, in the order in which it gets them.
_LEVELS = np.array([32, 16, 48, 6, 58, 24, 40, 1, 63, 11, 53, 3, 61, 28, 36]) / 64
# A logarithm would make much of errors near 0, so this share of the median is added to each.
_OFFSET = 0.5
# That flattens the differences, and the best of these multiples restores them.
_MULTIPLES = np.arange(1, 11) / 4
#: The gain in log likelihood that is taken for evidence.
EVIDENCE = 3.0


def deviance(sizes: np.ndarray, log_factors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Minus the log likelihood, (K,), of errors of these `sizes`, (m, K), as Laplace variables
    whose scales are the best multiple of the factors."""
    shares = weight / weight.sum()
    scale = np.maximum(shares @ (sizes * np.exp(-log_factors)), 1e-300)
    return (np.log(scale) + shares @ log_factors) / (shares @ shares)


def _steps(Z: np.ndarray) -> AdditiveNodes:
    """Soft steps along single inputs. If those are too many, a node has the sum of several."""
    ordered = np.sort(Z, axis=0)
    n_steps = np.count_nonzero(np.diff(ordered, axis=0), axis=0)
    turns, inputs = np.nonzero(np.arange(len(_LEVELS))[:, None] < n_steps.clip(1))
    turns, inputs = (array[: max(_NODES, Z.shape[1])] for array in (turns, inputs))
    nodes = np.arange(len(inputs)) % _NODES
    places = ordered[(_LEVELS[turns] * len(Z)).astype(int), inputs]
    spreads = np.maximum(Z.std(axis=0), 0.1)[inputs] * np.sqrt(np.bincount(nodes)[nodes])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(inputs))
    slopes = 2 * (1 + turns) ** 0.7 / spreads * signs
    weights = np.zeros((Z.shape[1], nodes.max() + 1))
    weights[inputs, nodes] = slopes
    return AdditiveNodes("sigmoid", weights, -np.bincount(nodes, slopes * places))


def noise_layer(layer: Layer, X: np.ndarray) -> Layer:
    """A few of the model's nodes. A table also gets steps, since those nodes may ignore a column
    that only sets the noise."""
    nodes, summary = layer.groups[0], layer.groups[-1]
    if isinstance(nodes, FilterNodes) and isinstance(summary, Summary):
        first = replace(nodes, filters=nodes.filters.head(2 * BANK_NODES))
        return replace(layer, groups=(first, replace(summary, n_lags=1, weight=1.0)))
    nodes = layer.array_groups[0]
    some = replace(nodes.map(lambda array: array[..., :_MODEL_NODES].copy()), stages=nodes.stages)
    steps = [_steps(layer.on(CPU).inputs(X)[0])] if layer.n_inputs <= MOST_LEVELS else []
    return replace(layer, groups=(*steps, some))


def fit_noise(
    layer: Layer, H: np.ndarray, sizes: np.ndarray, weight: np.ndarray
) -> tuple[Noise | None, np.ndarray]:
    """From the layer's outputs H and the errors' `sizes`, (m, K). It is None unless some output's
    sizes clearly follow the inputs. Also returns the rows' leave-one-out factors."""
    logs = np.log(sizes / median_size(sizes) + _OFFSET)
    logs -= np.average(logs, axis=0, weights=weight)
    problem, means = pilot_problem([H], logs, weight, 0)
    solution = solve_direct(problem, Options(outputs=Outputs.SHARED))
    assert solution.coef is not None
    left_out = np.nan_to_num(logs - solution.residuals)
    bounds = np.quantile(left_out, [0.002, 0.998], axis=0)
    left_out = left_out.clip(*bounds)

    gains = [
        deviance(sizes, 0 * logs, weight) - deviance(sizes, m * left_out, weight)
        for m in _MULTIPLES
    ]
    multiples = _MULTIPLES[np.argmax(gains, axis=0)] * (np.max(gains, axis=0) > EVIDENCE)
    coef = solution.coef * multiples[:, None]
    network = Network(layer, coef[:, :-1].copy(), coef[:, -1] - coef[:, :-1] @ means)
    noise = Noise(network, bounds * multiples) if multiples.any() else None
    return noise, np.exp(left_out * multiples)
