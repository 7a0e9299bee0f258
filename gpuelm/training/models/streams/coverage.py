"""The inputs that a stream's nodes were drawn for, and whether later rows have left them."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import issparse
from scipy.special import bdtrc

from gpuelm.data import Sample, Survey
from gpuelm.data.levels import UNKNOWN
from gpuelm.hidden.coder import GAP, Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import column_quantiles, varying_columns

# Without drift, at most the share `_TAIL` of rows lies beyond a bound. The bounds are quantiles,
# widened by `_MARGIN` standard deviations.
_TAIL, _MARGIN = 0.015, 0.25
# Rows have left if this share of them is beyond one bound, with a p-value below `_CHANCE`.
_LEAST_SHARE, _CHANCE = 0.035, 1e-10
# A column that was constant has begun to vary if this many rows differ, with this p-value.
_FEWEST_AWAKE, _CHANCE_OF_WAKING = 10, 1e-3


def _columns(sample: Sample, columns: np.ndarray) -> np.ndarray:
    X = sample.X[:, columns]
    return (X.toarray() if issparse(X) else X).astype(np.float64)


def _rare_entries(sample: Sample, coder: Coder | None) -> dict[int, np.ndarray]:
    """Each category's entries that are none of its levels."""
    if coder is None:
        return {}
    pairs = zip(coder.categories.tolist(), _columns(sample, coder.categories).T, strict=True)
    return {j: np.nan_to_num(x[coder.is_rare(j, x)], nan=GAP) for j, x in pairs}


@dataclass(frozen=True, eq=False)
class Coverage:
    """The range of each column, `low` to `high`, (n_features,), in the first `n_rows` rows.

    `awake`, (2, n_features), counts later entries of a kind that those rows lacked. Its first row
    counts new values of a constant column, or new levels of a category, and its second missing
    values. It is -1 where the first rows had that kind. No drift is reported until the stream has
    more than `quiet_until` rows.
    """

    low: np.ndarray
    high: np.ndarray
    awake: np.ndarray
    n_rows: int
    quiet_until: int = 0

    @classmethod
    def of(cls, survey: Survey, coder: Coder | None, n_rows: int) -> "Coverage":
        survey = coder.far.removed_from(survey) if coder else survey
        columns, is_unseen = survey.columns, ~varying_columns(survey)
        tail = max(0.0, 0.01 - 3 * (0.01 / survey.sample.n_rows) ** 0.5)  # less its sampling error
        low, high = column_quantiles(survey.sample, [tail, 1 - tail])
        margin = _MARGIN * np.minimum((high - low) / 4, columns.std) + 1e-15 * columns.size
        for j, entries in _rare_entries(survey.sample, coder).items():
            is_unseen[j] = not len(entries)
        awake = np.where([is_unseen, columns.missing == 0], 0, -1)
        return cls(low - margin, high + margin, awake, n_rows)

    @classmethod
    def of_layer(cls, survey: Survey, layer: Layer, n_rows: int) -> "Coverage":
        """A layer that is never drawn again has no use for bounds."""
        if layer.may_be_redrawn:
            return cls.of(survey, layer.coder, n_rows)
        low, high = survey.columns.minimum, survey.columns.maximum
        return cls(low, high, np.full((2, len(low)), -1), n_rows)

    def _counts(self, sample: Sample) -> np.ndarray:
        """How many rows lie below and above the bounds of each column: (2, n_features)."""
        X, low, high = sample.X, self.low, self.high
        if not issparse(X):
            return np.stack([(low > X).sum(axis=0), (high < X).sum(axis=0)])
        is_beyond = X.data < low[X.indices], X.data > high[X.indices]
        stored = [np.bincount(X.indices[side], minlength=len(low)) for side in is_beyond]
        zeros = sample.n_rows - np.bincount(X.indices, minlength=len(low))
        return np.stack(stored) + np.stack([low > 0, high < 0]) * zeros

    def is_unseen(self, sample: Sample, coder: Coder | None) -> np.ndarray:
        """Which rows are of a kind that the first ones lacked, and that the nodes ignore."""
        values, gaps = map(np.flatnonzero, self.awake > 0)
        is_unseen = np.isnan(_columns(sample, gaps)).any(axis=1)
        for j, x in zip(values.tolist(), _columns(sample, values).T, strict=True):
            if coder is not None and j in coder.categories:
                is_unseen |= coder.is_rare(j, x)
            else:
                is_unseen |= (x < self.low[j]) | (x > self.high[j])
        return is_unseen

    def after(self, new: Survey, coder: Coder | None, n_rows: int) -> tuple["Coverage", bool]:
        """The coverage after new rows, which make `n_rows` in all, and whether they left it."""
        new = coder.far.removed_from(new) if coder else new
        counts, n = self._counts(new.sample), new.sample.n_rows
        beyond = counts.sum(axis=0)
        for j, entries in _rare_entries(new.sample, coder).items():  # the commonest one counts
            each = np.unique(entries[entries != UNKNOWN], return_counts=True)[1]
            counts[:, j], beyond[j] = each.max(initial=0), len(entries)
        most, was_unseen = counts.max(), self.awake >= 0
        has_moved = most > _LEAST_SHARE * n and bdtrc(most - 1, n, _TAIL) < _CHANCE
        awake = self.awake + was_unseen * [beyond * new.columns.count // n, new.columns.missing]
        # The chance that all the rows of a rare kind come after the first ones.
        chance = was_unseen.sum() * (1 - self.n_rows / n_rows) ** float(max(0, awake.max()))
        has_woken = awake.max() >= _FEWEST_AWAKE and chance < _CHANCE_OF_WAKING
        has_left = bool(has_moved or has_woken) and n_rows > self.quiet_until
        return replace(self, awake=awake), has_left
