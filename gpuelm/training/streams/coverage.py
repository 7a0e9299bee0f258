"""The inputs that a stream's nodes were drawn for, and whether later rows have left them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse
from scipy.special import bdtrc

from gpuelm.data import Sample, Survey
from gpuelm.hidden.scaling import Scaler, column_quantiles, varying_columns

# The bounds leave out at most this share of like rows on each side, and lie a margin further out.
_TAIL, _MARGIN = 0.015, 0.25
# Rows have left if this share of them is beyond one bound, and that is this unlikely by chance.
_LEAST_SHARE, _CHANCE = 0.035, 1e-10
# A constant column has come to life if so many rows differ, and that is unlikely for any column.
_FEWEST_AWAKE, _CHANCE_OF_WAKING = 10, 1e-3


@dataclass(frozen=True, eq=False)
class Coverage:
    """Bounds for each column, from the stream's first `n_rows` rows.

    `awake` counts the later rows beyond them in a column that was constant, and is otherwise -1.
    Before the row `quiet_until`, nothing counts as having left.
    """

    low: np.ndarray
    high: np.ndarray
    awake: np.ndarray
    n_rows: int
    quiet_until: int = 0

    @classmethod
    def of(cls, survey: Survey, scaler: Scaler, n_rows: int) -> "Coverage":
        tail = max(0.0, 0.01 - 3 * (0.01 / survey.sample.n_rows) ** 0.5)  # less its sampling error
        (low, high), varies = (
            column_quantiles(survey.sample, [tail, 1 - tail]),
            varying_columns(survey),
        )
        spread = np.minimum(scaler.scale, survey.columns.std)
        margin = _MARGIN * spread + 1e-15 * survey.columns.size
        return cls(low - margin, high + margin, np.where(varies, -1, 0), n_rows)

    def _counts(self, sample: Sample) -> np.ndarray:
        """How many rows lie below and above the bounds of each column: (2, n_features)."""
        X, low, high = sample.X, self.low, self.high
        if not issparse(X):
            return np.stack([(low > X).sum(axis=0), (high < X).sum(axis=0)])
        is_beyond = X.data < low[X.indices], X.data > high[X.indices]
        stored = [np.bincount(X.indices[side], minlength=len(low)) for side in is_beyond]
        zeros = sample.n_rows - np.bincount(X.indices, minlength=len(low))
        return np.stack(stored) + np.stack([low > 0, high < 0]) * zeros

    def is_unseen(self, sample: Sample) -> np.ndarray:
        """Which rows vary in a column that was constant, and that the nodes therefore ignore."""
        X = sample.X[:, (columns := np.flatnonzero(self.awake > 0))]
        X = X.toarray() if issparse(X) else X
        return ((self.low[columns] > X) | (self.high[columns] < X)).any(axis=1)

    def after(self, new: Survey, n_rows: int) -> tuple["Coverage", bool]:
        """The coverage after new rows, which make `n_rows` in all, and whether they left it."""
        if ((new.columns.minimum >= self.low) & (new.columns.maximum <= self.high)).all():
            return self, False
        counts, n, was_constant = self._counts(new.sample), new.sample.n_rows, self.awake >= 0
        has_moved = (most := counts.max()) > _LEAST_SHARE * n and bdtrc(
            most - 1, n, _TAIL
        ) < _CHANCE
        awake = self.awake + was_constant * (counts.sum(axis=0) * new.columns.count // n)
        # The chance that all of a rare column's rows come after the first ones.
        chance = was_constant.sum() * (1 - self.n_rows / n_rows) ** float(max(0, awake.max()))
        has_woken = awake.max() >= _FEWEST_AWAKE and chance < _CHANCE_OF_WAKING
        return replace(self, awake=awake), bool(
            has_moved or has_woken
        ) and n_rows > self.quiet_until
