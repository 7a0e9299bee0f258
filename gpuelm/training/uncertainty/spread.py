"""Fitting the ``Spread`` to out-of-sample errors, on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Rows, Sample
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import map_rows
from gpuelm.hidden.stages import dense
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.rows import gradient_rows, posterior_rows
from gpuelm.prediction.network import Network
from gpuelm.prediction.spread import Spread, capped
from gpuelm.prediction.state import Model
from gpuelm.training.inputs.targets import median_size
from gpuelm.training.job import Job
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.validation import Validation
from gpuelm.training.uncertainty.leverage import posterior_draws
from gpuelm.training.uncertainty.noise import EVIDENCE, deviance, fit_noise, noise_layer

# Leverages are estimated from 128 rows. If their median is at least 1, they are estimated again
# from 640, where those are a quarter of all the rows or more.
_POSTERIOR_ROWS = 128, 640
# So few rows overstate them. They are multiplied by the largest of these factors whose deviance is
# within ``EVIDENCE`` of the least.
_SHARES = 0.25 ** np.arange(9)
# The model's own uncertainty levels off at so many standard deviations of the targets.
_MOST_DEVIATIONS = 3.0
# An input one scale beyond its range adds this share of them, times the root of its importance.
_BEYOND = 0.5
_FEWEST_FOR_NOISE, _SHUFFLED_ROWS = 50, 64
# For a likelihood, an error counts as at most this many times the median one.
_LARGEST_SIZE = 30.0


@dataclass(frozen=True, eq=False)
class _Tested:
    """One tested row of each group, and the number of independent rows that they stand for."""

    job: Job
    X: Any
    held_out: HeldOut
    n_rows: float

    def mapped(self, layer: Layer, compute: Callable[[Any], Any], X: Any = None) -> Any:
        rows, limit = Rows(self.X if X is None else X), self.job.budget.limit
        return map_rows(rows, layer, CPU, compute, layer.n_nodes // 4, None, limit, set())[0]

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.held_out.targets - self.held_out.outputs)


def _tested(
    job: Job, sample: Sample, validation: Validation, held_out: HeldOut
) -> tuple[_Tested, np.ndarray]:
    """Also returns, for each row with a known error, which of them stands for it."""
    (known,) = np.nonzero(held_out.is_known)
    groups = known if validation.alike is None else validation.alike[known]
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(first)
    rows, share = known[first[order]], validation.n_independent(sample.n_rows) / sample.n_rows
    n_rows = share * float(sample.represented_weight.sum() / sample.weight.mean())
    return _Tested(job, sample.X[rows], held_out.at(rows), n_rows), np.argsort(order)[inverse]


def _moderated(sizes: np.ndarray) -> np.ndarray:
    return np.minimum(sizes / median_size(sizes), _LARGEST_SIZE)


def _fit_leverage(tested: _Tested, model: Model, size: int) -> tuple[Network, np.ndarray]:
    """The draws from the first `size` rows, and each row's leverage had it been left out."""
    layer, (Y, _, weight) = model.layer.nodes_alone(), tested.held_out
    if model.link == "log":
        Y = np.log(Y.clip(0) + nonzero_or_one(np.abs(Y).mean(axis=0)) / 2)
    H = tested.mapped(layer, layer.on(CPU).transform, tested.X[:size])
    coef, intercept, left_out = posterior_draws(H, Y[:size], tested.n_rows)
    draws, leverage = Network(layer, coef, intercept), left_out

    def leverages(X: Any) -> np.ndarray:
        return np.sum(tested.mapped(layer, partial(draws.readouts, CPU), X) ** 2, axis=1)

    if size < len(Y):
        leverage = np.r_[left_out, leverages(tested.X[size:])]
    if not layer.n_channels:
        # A node that was placed on a row makes that row look stranger than a new one would. Rows
        # of shuffled columns are at least as strange as new ones, so they bound every quantile.
        n_rows = min(_SHUFFLED_ROWS, gradient_rows(layer.n_inputs, 0, tested.job.budget))
        X = dense(tested.X[:n_rows], CPU)
        shuffled = np.random.default_rng(0).permuted(X, axis=0)
        ranks = (np.argsort(np.argsort(leverage)) + 0.5) / len(leverage)
        leverage = np.minimum(leverage, np.quantile(leverages(shuffled), ranks))
    sizes, leverage = _moderated(tested.errors), leverage[:, None]
    costs = [deviance(sizes, np.log1p(s * leverage) / 2, weight).mean() for s in _SHARES]
    share = _SHARES[np.argmax(np.less_equal(costs, min(costs) + EVIDENCE))]
    draws = replace(draws, coef=coef * share**0.5, intercept=intercept * share**0.5)
    return draws, share * leverage


def fit_spread(
    job: Job,
    model: Model,
    sample: Sample,
    validation: Validation,
    held_out: HeldOut,
    importances: np.ndarray | None,
) -> tuple[Spread, np.ndarray]:
    """Also returns the factors, (m, K), of the rows with a known error, each as if it were new."""
    tested, standing_for = _tested(job, sample, validation, held_out)
    layer, (Y, _, weight) = model.layer, tested.held_out
    for size in _POSTERIOR_ROWS:
        n_rows = posterior_rows(size, layer.n_nodes, job.budget)
        draws, leverage = _fit_leverage(tested, model, n_rows)
        if size >= len(Y) or np.median(leverage) < 1 or tested.n_rows > 4 * _POSTERIOR_ROWS[-1]:
            break

    # The targets' spread in units of the noise, which turns bounds on them into factors.
    unit = nonzero_or_one(np.abs(Y).max(axis=0))
    noise_size = np.mean(tested.errors / unit / np.sqrt(1 + leverage), axis=0)
    signal = np.maximum(np.std(Y / unit, axis=0) / np.maximum(noise_size, 1e-30), 1.0)
    caps, rates = (_MOST_DEVIATIONS * signal) ** 2, np.zeros((len(signal), layer.n_held))
    if importances is not None:
        rates = _BEYOND * np.outer(signal, np.sqrt(importances[layer.quantities[: layer.n_held]]))

    noise, factors = None, np.sqrt(1 + capped(leverage, caps))
    if len(Y) >= _FEWEST_FOR_NOISE:
        X = tested.X[: gradient_rows(layer.n_inputs, 0, job.budget)]
        small = noise_layer(draws.layer, X)
        H = tested.mapped(small, small.on(CPU).transform)
        sizes = _moderated(tested.errors / factors)
        weight = np.maximum(weight / weight.max(), 1e-12)
        noise, of_noise = fit_noise(small, H, sizes, weight)
        factors *= of_noise
    return Spread(noise, draws, caps, rates), factors[standing_for]
