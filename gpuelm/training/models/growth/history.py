"""The errors of a growing fit at each size, and the rule that stops it."""

import time
from typing import NamedTuple

import numpy as np

from gpuelm.linalg.greville.fit import LOO, MEASURE, TRAIN
from gpuelm.training.job import Growth

# With no target, growth stops early if the error has not fallen by `_LEAST_GAIN`, and by more than
# `_ROUNDINGS` eps, while the layer grew by half and by at least `_PATIENCE` nodes.
_LEAST_GAIN, _ROUNDINGS, _PATIENCE = 1e-3, 16, 64


class _Entry(NamedTuple):
    """`allowance` multiplies the leave-one-out error, for the choice among candidates."""

    size: int
    scores: np.ndarray
    allowance: float
    seconds: float


class History:
    """Takes the scores after each node, and keeps those of every ``step``-th size.

    A sum of squares times `per_square` is a mean, and its root times `unit` is in y's units. The
    model keeps at least the `n_fitted` nodes that a warm start began with. `size` is the one to
    keep so far, which must have a sum of squared residuals of at most `most_squares`.
    """

    def __init__(self, growth: Growth, per_square: float, unit: float, eps: float) -> None:
        self.growth, self.per_square, self.unit = growth, per_square, unit
        self.n_fitted = len(growth.earlier.order) if growth.earlier else 0
        self.most_squares, self._rounding = np.inf, _ROUNDINGS * eps * unit
        self.penalties: list[float] = []
        self._entries: list[_Entry] = []
        self._clock = time.perf_counter() - self.growth.began
        self._begin()

    def _begin(self) -> None:
        self.size, self.is_over, self.is_reached = 0, False, False
        self._least, self._last_gain, self._to_beat = np.inf, 0, np.inf

    def rmse(self, squares: float) -> float:
        return float(np.sqrt(squares * self.per_square)) * self.unit

    def meets_target(self, scores: np.ndarray) -> bool:
        target = self.growth.target
        if target is None:
            return False
        if self.growth.classify:  # the shares of the rows add up with rounding
            return bool(scores[MEASURE] >= target - 1e-12)
        return self.rmse(scores[TRAIN]) <= target

    def record(self, table: np.ndarray, penalties: np.ndarray) -> None:
        """Take the scores of a block of nodes until growth is over. They share its time equally."""
        growth, before = self.growth, self._clock
        self._clock = time.perf_counter() - self.growth.began
        times = np.linspace(before, self._clock, len(table) + 1)[1:]
        for scores, penalty, seconds in zip(table, penalties, times, strict=True):
            self.penalties.append(float(penalty))
            size, past = len(self.penalties), len(self.penalties) - growth.initial_hidden
            if size == growth.max_hidden or (past >= 0 and past % growth.step == 0):
                self._entries.append(_Entry(size, scores, self.allowance(size), seconds))
                self._judge(self._entries[-1])
                if self.is_over:
                    return

    def restate(self, column: int, squares: np.ndarray) -> None:
        """Overwrite one score of every entry. ``squares[i]`` is its value with i + 1 nodes."""
        for entry in self._entries:
            entry.scores[column] = squares[entry.size - 1]

    def judge_again(self) -> None:
        self._begin()
        for count, entry in enumerate(self._entries, 1):
            self._judge(entry)
            if self.is_over:
                del self._entries[count:]

    def allowance(self, n_nodes: int) -> float:
        """The factor on leave-one-out errors for having chosen the first nodes among candidates."""
        return float(np.exp(min(sum(self.penalties[:n_nodes]) / 2, 100)))

    def _judge(self, entry: _Entry) -> None:
        size, scores, loo = entry.size, entry.scores, self.rmse(entry.scores[LOO]) * entry.allowance
        if scores[TRAIN] > self.most_squares:
            self._begin()
        if not self._last_gain or loo + self._rounding < self._to_beat:
            self._last_gain, self._to_beat = size, loo * (1 - _LEAST_GAIN)
        if size < self.n_fitted:
            return
        if self.growth.target is not None:
            self.size, self.is_reached = size, self.meets_target(scores)
            self.is_over = self.is_reached
        else:
            if not self.size or loo + self._rounding < self._least:
                self.size, self._least = size, loo
            self.is_over = size - self._last_gain >= max(_PATIENCE, self._last_gain // 2)
        self.is_over |= size == self.growth.max_hidden

    def arrays(self) -> dict[str, np.ndarray]:
        sizes, scores, allowances, seconds = map(np.array, zip(*self._entries, strict=True))
        train, loo = np.sqrt(scores.T[[TRAIN, LOO]] * self.per_square) * self.unit
        arrays = {"n_hidden": sizes.astype(np.int64), "train_error": train}
        arrays |= {"loo_error": loo * allowances, "seconds": seconds}
        accuracy = scores[:, MEASURE].copy()
        return arrays | {"train_accuracy": accuracy} if self.growth.classify else arrays
