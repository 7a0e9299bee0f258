"""Logits from a classifier's least-squares outputs, fitted to out-of-sample outputs.

The map is piecewise linear, strictly increasing, shared by all classes, and keeps 0 at 0. So it
changes no decision of the least-squares model, only the confidence in it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import HeldOut

_KNOTS = np.array([-1.0, -0.8, -0.5, 0.0, 0.5, 0.8, 1.0])
# The prior, on the logarithms of the slopes: near their neighbours', and loosely near that of 3.
_SMOOTHNESS, _USUAL_SLOPE, _PULL = 2.0, 3.0, 0.02
_NEWTON_STEPS = 100
# Outputs to evaluate at a time, and in all. So many say all there is to say about a few slopes.
_OUTPUTS_AT_A_TIME, _MOST_OUTPUTS = 1 << 17, 1 << 16
_FEWEST_ROWS = 500
_Loss = Callable[[np.ndarray], list[np.ndarray]]


@dataclass(frozen=True, eq=False)
class Calibration:
    """The map has the slope ``slopes[j]`` between ``knots[j - 1]`` and ``knots[j]``."""

    knots: np.ndarray
    slopes: np.ndarray

    def logits(self, outputs: Array, xp: Any) -> Array:
        total = xp.zeros_like(outputs)
        for slope, piece in zip(
            self.slopes.tolist(), _pieces(outputs, self.knots, xp), strict=True
        ):
            piece *= slope
            total += piece
        return total

    def derivative(self, outputs: Array, backend: Backend) -> Array:
        xp = backend.xp
        pieces = xp.searchsorted(backend.upload(self.knots), xp.reshape(outputs, (-1,)))
        return xp.reshape(backend.take(backend.upload(self.slopes), pieces), outputs.shape)


def _pieces(outputs: Array, knots: np.ndarray, xp: Any) -> Iterator[Array]:
    """How much of the way from 0 to each output lies between each pair of knots."""
    for low, high in pairwise([-np.inf, *knots.tolist(), np.inf]):
        piece = xp.clip(outputs, low, high)
        piece -= min(max(0.0, low), high)
        yield piece


def _knots(shares: np.ndarray) -> np.ndarray:
    """For outputs that are +1 in these shares of the rows.

    An output is about twice the probability less 1. So a rare class needs more knots near -1, and
    the absence of a common one near +1.
    """
    gaps = 0.2 / 4.0 ** np.arange(1, 7)
    shares = shares[(shares > 0) & (shares < 1)]
    low, high = gaps[gaps > shares.min(initial=1)], gaps[gaps > 1 - shares.max(initial=0)]
    return np.sort([*_KNOTS, *(low - 1), *(1 - high)])


def _log_loss(held_out: HeldOut, exclusive: bool) -> tuple[np.ndarray, _Loss]:
    """The knots, and the function from slopes to the loss, its gradient and its Hessian."""
    backend, xp, (n_rows, n_outputs) = held_out.backend, held_out.backend.xp, held_out.outputs.shape
    rows = slice(None, None, math.ceil(n_rows / max(_FEWEST_ROWS, _MOST_OUTPUTS // n_outputs)))
    weight = held_out.weight / xp.max(held_out.weight)
    shares = weight @ backend.cast(held_out.targets > 0, "float64") / xp.sum(weight)
    weight, outputs, targets = weight[rows], held_out.outputs[rows, :], held_out.targets[rows, :]
    # Scaled to count as rows do, where it matters: among those that have large errors.
    errors = xp.mean((targets - outputs) ** 2, axis=1) + 1e-12
    weight = weight * (weight @ errors / (weight**2 @ errors))
    # As if two more rows had come by chance, so that a perfect record does not mean certainty.
    doubt, knots = 2 / (xp.sum(weight) + 2), _knots(backend.to_host(shares))
    chance = (shares + doubt / (n_outputs if exclusive else 2)) / (1 + doubt)

    def part(start: int) -> Callable[[Array], Array]:
        some = slice(start, min(start + step, weight.shape[0]))
        truth = backend.cast(targets[some, :].T > 0, "float64") * (1 - doubt)
        truth += doubt * chance[:, None]
        pieces = xp.stack([*_pieces(backend.contiguous(outputs[some, :].T), knots, xp)])
        return _loss_of_part(xp, pieces, truth, weight[some], exclusive)

    starts = range(0, weight.shape[0], step := max(1, _OUTPUTS_AT_A_TIME // n_outputs))
    only = part(0) if len(starts) == 1 else None

    def evaluate(host_slopes: np.ndarray) -> list[np.ndarray]:
        slopes, n = backend.upload(host_slopes), len(host_slopes)
        total = backend.to_host(sum((only or part(start))(slopes) for start in starts))
        return [total[0], total[1 : n + 1], total[n + 1 :].reshape(n, n)]

    return knots, evaluate


def _loss_of_part(
    xp: Any, pieces: Array, truth: Array, weight: Array, exclusive: bool
) -> Callable[[Array], Array]:
    """The loss, gradient and Hessian of some rows as one vector. `pieces` is (slopes, K, rows)."""

    def flat(array: Array) -> Array:
        return xp.reshape(array, (pieces.shape[0], -1))

    observed = flat(pieces) @ xp.reshape(truth * weight, (-1,))

    def evaluate(slopes: Array) -> Array:
        logits = xp.reshape(slopes @ flat(pieces), truth.shape)
        if exclusive:
            top = xp.max(logits, axis=0, keepdims=True)
            odds = xp.exp(xp.maximum(logits - top, -300.0))
            total = xp.sum(odds, axis=0, keepdims=True)
            normaliser, probabilities = top + xp.log(total), odds / total
        else:
            normaliser = xp.logaddexp(xp.zeros_like(logits), logits)
            probabilities = xp.exp(logits - normaliser)
        expected = pieces * probabilities
        means = xp.sum(expected, axis=1, keepdims=True) if exclusive else expected
        pulled = flat(expected * weight)
        hessian = pulled @ flat(pieces).T - flat(means * weight) @ flat(means).T
        value = xp.sum(normaliser * weight) - xp.sum(slopes * observed)
        gradient = xp.sum(pulled, axis=1) - observed
        return xp.concat([value[None], gradient, xp.reshape(hessian, (-1,))])

    return evaluate


def fit_calibration(held_out: HeldOut, multilabel: bool) -> Calibration:
    """Minimise the weighted log loss of the out-of-sample outputs, plus the prior."""
    if not len(held_out):
        return Calibration(_KNOTS, np.full(len(_KNOTS) + 1, _USUAL_SLOPE))
    knots, log_loss = _log_loss(held_out, held_out.outputs.shape[1] > 1 and not multilabel)
    start = np.full(len(knots) + 1, np.log(_USUAL_SLOPE))
    differences = np.diff(np.eye(len(start)), axis=0)
    prior = _SMOOTHNESS * differences.T @ differences + _PULL * np.eye(len(start))

    def newton(log_slopes: np.ndarray) -> tuple[float, np.ndarray]:
        """The objective, and the step to subtract."""
        slopes, drift = np.exp(log_slopes), log_slopes - start
        value, gradient, hessian = log_loss(slopes)
        gradient, hessian = slopes * gradient, hessian * np.outer(slopes, slopes) + prior
        if np.linalg.eigvalsh(hessian + np.diag(gradient))[0] > _PULL / 2:
            hessian += np.diag(gradient)  # the logarithm's own curvature, where it does no harm
        step = np.linalg.solve(hessian, gradient + prior @ drift)
        return value + drift @ prior @ drift / 2, step / max(1.0, np.abs(step).max())

    # Newton's method, unlike a quasi-Newton one, ends within rounding of the minimum.
    # So devices, batch sizes and clusters that agree on the outputs agree on the logits.
    log_slopes, (value, step) = start, newton(start)
    for _ in range(_NEWTON_STEPS):
        if np.abs(step).max() < 1e-5:
            break
        trial = newton(log_slopes - step)
        if trial[0] > value:
            step = step / 2
        else:
            log_slopes, (value, step) = log_slopes - step, trial
    return Calibration(knots, np.exp(log_slopes - step))
