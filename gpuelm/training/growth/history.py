"""The errors of a growing fit at each size, and the rule that stops it."""

import time
from typing import NamedTuple

import numpy as np

from gpuelm.linalg.greville.fit import LOO, MEASURE, TRAIN
from gpuelm.training.growth.settings import GrowthSettings

# With no target, growth ends when the error has not fallen by this share, and by more than
# rounding, while the layer grew by half, and by at least this many nodes.
_HEADWAY, _ROUNDINGS, _PATIENCE = 1e-3, 16, 64


class _Entry(NamedTuple):
    """`allowance` multiplies the leave-one-out error, for the choice among candidates."""

    size: int
    scores: np.ndarray
    allowance: float
    seconds: float


class History:
    """Takes the scores after each node, and keeps those of the sizes that are looked at.

    A sum of squares times `per_square` is a mean, and its root times `unit` is in y's units. The
    model keeps at least the `n_fitted` nodes that a warm start began with. `size` is the one to
    keep so far, which must have a sum of squared residuals of at most `most_squares`.
    """

    def __init__(
        self, settings: GrowthSettings, per_square: float, unit: float, n_fitted: int, began: float
    ) -> None:
        self.settings, self.per_square, self.unit = settings, per_square, unit
        self.n_fitted, self.began = n_fitted, began
        self.most_squares = np.inf
        self.penalties: list[float] = []
        self._entries: list[_Entry] = []
        self._clock = time.perf_counter() - self.began
        self._begin()

    def _begin(self) -> None:
        self.size, self.is_over, self.is_reached = 0, False, False
        self._least, self._milestone, self._bar = np.inf, 0, np.inf

    def rmse(self, squares: float) -> float:
        return float(np.sqrt(squares * self.per_square)) * self.unit

    def meets_target(self, scores: np.ndarray) -> bool:
        target = self.settings.target
        if target is None:
            return False
        if self.settings.classify:  # the shares of the rows add up with rounding
            return bool(scores[MEASURE] >= target - 1e-12)
        return self.rmse(scores[TRAIN]) <= target

    def record(self, table: np.ndarray, penalties: np.ndarray) -> None:
        """Take the scores of a block of nodes until growth is over. They share its time equally."""
        settings, before = self.settings, self._clock
        self._clock = time.perf_counter() - self.began
        times = np.linspace(before, self._clock, len(table) + 1)[1:]
        for scores, penalty, seconds in zip(table, penalties, times, strict=True):
            self.penalties.append(float(penalty))
            size, past = len(self.penalties), len(self.penalties) - settings.initial_hidden
            if size == settings.max_hidden or (past >= 0 and past % settings.step == 0):
                allowance = float(np.exp(min(sum(self.penalties) / 2, 100)))
                self._entries.append(_Entry(size, scores, allowance, seconds))
                self._judge(self._entries[-1])
                if self.is_over:
                    return

    def restate(self, column: int, squares: np.ndarray) -> None:
        """Replace one of the scores by these, which are listed by size from 1."""
        for entry in self._entries:
            entry.scores[column] = squares[entry.size - 1]

    def judge_again(self) -> None:
        self._begin()
        for count, entry in enumerate(self._entries, 1):
            self._judge(entry)
            if self.is_over:
                del self._entries[count:]

    def _judge(self, entry: _Entry) -> None:
        size, scores, loo = entry.size, entry.scores, self.rmse(entry.scores[LOO]) * entry.allowance
        if scores[TRAIN] > self.most_squares:
            self._begin()
        rounding = _ROUNDINGS * float(np.finfo(self.settings.dtype).eps) * self.unit
        if not self._milestone or loo + rounding < self._bar:
            self._milestone, self._bar = size, loo * (1 - _HEADWAY)
        if size < self.n_fitted:
            return
        if self.settings.target is not None:
            self.size, self.is_reached = size, self.meets_target(scores)
            self.is_over = self.is_reached
        else:
            if not self.size or loo + rounding < self._least:
                self.size, self._least = size, loo
            self.is_over = size - self._milestone >= max(_PATIENCE, self._milestone // 2)
        self.is_over |= size == self.settings.max_hidden

    def arrays(self) -> dict[str, np.ndarray]:
        sizes, scores, allowances, seconds = map(np.array, zip(*self._entries, strict=True))
        train, loo = np.sqrt(scores.T[[TRAIN, LOO]] * self.per_square) * self.unit
        arrays = {"n_hidden": sizes.astype(np.int64), "train_error": train}
        arrays |= {"loo_error": loo * allowances, "seconds": seconds}
        accuracy = scores[:, MEASURE].copy()
        return arrays | {"train_accuracy": accuracy} if self.settings.classify else arrays
