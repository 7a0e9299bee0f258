"""Logits from a classifier's least-squares outputs, fitted to out-of-sample outputs.

The map is piecewise linear, strictly increasing, shared by all classes, and keeps 0 at 0. So it
changes no decision of the least-squares model, only the confidence in it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import expit, log_expit, log_softmax

from gpuelm.linalg.problem import HeldOut

_KNOTS = np.array([-1.0, -0.8, -0.5, 0.0, 0.5, 0.8, 1.0])
# The prior, on the logarithms of the slopes: near their neighbours', and loosely near that of 3.
_SMOOTHNESS, _USUAL_SLOPE, _PULL = 2.0, 3.0, 0.02
_NEWTON_STEPS = 50


@dataclass(frozen=True, eq=False)
class Calibration:
    """The map has the slope ``slopes[j]`` between ``knots[j - 1]`` and ``knots[j]``."""

    knots: np.ndarray
    slopes: np.ndarray

    def logits(self, outputs: np.ndarray) -> np.ndarray:
        total = np.zeros_like(outputs)
        for slope, piece in zip(self.slopes, _pieces(outputs, self.knots), strict=True):
            piece *= slope
            total += piece
        return total


def _pieces(outputs: np.ndarray, knots: np.ndarray) -> Iterator[np.ndarray]:
    """How much of the way from 0 to each output lies between each pair of knots."""
    for low, high in pairwise([-np.inf, *knots.tolist(), np.inf]):
        piece = outputs.clip(low, high)
        piece -= min(max(0, low), high)
        yield piece


def log_probabilities(logits: np.ndarray, exclusive: bool) -> np.ndarray:
    """Of each class if one of them holds, and otherwise of each label."""
    return log_softmax(logits, axis=1) if exclusive else log_expit(logits)


def fit_calibration(held_out: HeldOut, multilabel: bool) -> Calibration:
    """Minimise the weighted log loss of the out-of-sample outputs."""
    start = np.full(len(_KNOTS) + 1, np.log(_USUAL_SLOPE))
    (n_rows, n_outputs), weight = held_out.outputs.shape, held_out.weight
    if n_rows == 0:
        return Calibration(_KNOTS, np.exp(start))
    exclusive = n_outputs > 1 and not multilabel
    weight = weight / weight.max()
    weight = weight * (weight.sum() / (weight @ weight))  # sums to the effective number of rows
    # As if one more row had gone each way, so that a perfect record does not mean certainty.
    doubt = 1 / (weight.sum() + 2)
    truth = (held_out.targets.T > 0) * (1 - 2 * doubt) + 2 * doubt / (n_outputs if exclusive else 2)
    pieces = np.stack([*_pieces(np.ascontiguousarray(held_out.outputs.T), _KNOTS)])

    differences = np.diff(np.eye(len(start)), axis=0)
    prior = _SMOOTHNESS * differences.T @ differences + _PULL * np.eye(len(start))
    flat = pieces.reshape(len(start), -1)
    observed = flat @ (truth * weight).ravel()

    def loss(log_slopes: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, drift = np.exp(log_slopes), log_slopes - start
        logits = (slopes @ flat).reshape(n_outputs, n_rows)
        if exclusive:
            top = logits.max(axis=0)
            odds = np.exp((logits - top).clip(-300))
            normaliser, probabilities = top + np.log(odds.sum(axis=0)), odds / odds.sum(axis=0)
        else:
            normaliser, probabilities = np.logaddexp(0, logits).sum(axis=0), expit(logits)
        return weight @ normaliser - slopes @ observed + drift @ prior @ drift / 2, probabilities

    # Newton's method, unlike a quasi-Newton one, ends within rounding of the minimum.
    # So devices, batch sizes and clusters that agree on the outputs agree on the logits.
    log_slopes = start
    value, probabilities = loss(log_slopes)
    for _ in range(_NEWTON_STEPS):
        slopes, expected = np.exp(log_slopes), pieces * probabilities
        pulled = (expected * weight).reshape(flat.shape)
        means = expected.sum(axis=1) if exclusive else expected.reshape(flat.shape)
        curvature = (
            pulled @ flat.T
            - (means.reshape(len(start), -1, n_rows) * weight).reshape(means.shape) @ means.T
        )
        gradient = slopes * (pulled.sum(axis=1) - observed)
        hessian = curvature * np.outer(slopes, slopes) + prior
        if np.linalg.eigvalsh(hessian + np.diag(gradient))[0] > _PULL / 2:
            hessian += np.diag(gradient)  # the logarithm's own curvature, where it does no harm
        step = np.linalg.solve(hessian, gradient + prior @ (log_slopes - start))
        size = np.abs(step).max()
        step /= max(1.0, size)
        while (trial := loss(log_slopes - step))[0] > value and np.abs(step).max() > 1e-5:
            step /= 2
        log_slopes, (value, probabilities) = log_slopes - step, trial
        if size < 1e-5:
            break
    return Calibration(_KNOTS, np.exp(log_slopes))
