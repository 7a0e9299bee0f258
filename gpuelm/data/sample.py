"""A bounded, mergeable sample of rows on the host, by priority sampling.

Row i has the priority ``weight / u``, with u a hash of i in (0, 1), and the rows of highest
priority are kept. So the sample is the same however the rows were split into batches, files or
partitions, and any prefix of it is a sample too. If t is the highest priority left out, a kept row
stands for ``max(weight, t)`` of the total weight (Duffield, Lund and Thorup's estimator).

In a rare class the priority is multiplied by a boost, and a row stands for
``max(weight, t / boost)``.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm.backend import CPU, move
from gpuelm.data.source import Rows, stack
from gpuelm.data.targets import Coding

_SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# A row whose weight is lost in the rounding of the others' tells nothing.
_NEGLIGIBLE = 1e-24
_ARRAYS = "X", "y", "weight", "numbers", "priority", "boost", "groups"
# The share of a sample that a rare class is given, and the most that all rare classes are.
_LEAST_SHARE, _RARE_SHARE = 0.1, 0.25


def class_totals(coding: Coding, y: Any, weight: np.ndarray) -> np.ndarray:
    """The total weight of each class, (K,), or of each label being 0 and 1, (2, K)."""
    if coding.kind == "classes":
        return np.bincount(y, weight, len(coding.labels))
    return np.stack([weight @ (y == 0), weight @ (y != 0)])


def class_boost(totals: np.ndarray) -> np.ndarray | None:
    """The factors that raise rare classes' sampling priorities, or None if no class is rare.

    They have the shape of `totals`, which comes from ``class_totals``.
    """
    shares = totals / (totals.sum(axis=0) + 1e-300)
    least = min(_LEAST_SHARE, _RARE_SHARE / totals.shape[-1])
    boost = np.maximum(1, least / np.where(shares > 0, np.maximum(shares, 1e-9), 1))
    return boost if boost.max() > 1 else None


def mixed(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's hash of each integer."""
    z = numbers.astype(np.uint64)
    for factor, shift in zip(_SPLITMIX, (30, 27, 31), strict=True):
        z *= np.uint64(factor)
        z ^= z >> shift
    return z


def _uniform(numbers: np.ndarray, seed: int) -> np.ndarray:
    """A hash of each number, in (0, 1)."""
    return ((mixed(numbers.astype(np.uint64) + np.uint64(seed)) >> 11) + 0.5) / 2.0**53


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows by falling priority. X may be CSR, and classes are codes."""

    X: Any
    y: Any
    weight: np.ndarray
    #: Each row's position in the whole data set.
    numbers: np.ndarray
    priority: np.ndarray
    #: The highest priority that was left out.
    threshold: float
    coding: Coding
    #: False if the rows came without weights. `weight` is then all ones.
    is_weighted: bool
    boost: np.ndarray | None = None
    #: The user's groups, with -1 for a row that has none.
    groups: np.ndarray | None = None

    @classmethod
    def choose(cls, rows: Rows, seed: int, size: int) -> "Sample":
        """Which rows to sample. Weights and classes decide, so X and y are left to fill in."""
        sample = None
        for start, stop, weight in rows.weights():
            numbers, is_weighted = rows.n_before + np.arange(start, stop), weight is not None
            weight = move(weight, rows.home, CPU) if is_weighted else np.ones(len(numbers))
            boost = move(rows.boosts(start, stop), rows.home, CPU)
            priority = weight / _uniform(numbers, seed) * (1 if boost is None else boost)
            part = cls(None, None, weight, numbers, priority, 0.0, rows.coding, is_weighted, boost)
            # One row more than `size` is kept, since its priority sets the threshold.
            part = part.at(np.argpartition(-priority, min(size, len(numbers) - 1))[: size + 1])
            sample = part.merge(sample or part.at(slice(0)), size)
        assert sample is not None
        if rows.groups is None:
            return sample
        sampled = rows.at(rows.home.upload(sample.numbers - rows.n_before))
        groups = sampled.part_of(rows.groups, 0, sample.n_rows)
        return replace(sample, groups=rows.home.to_host(groups))

    @property
    def n_rows(self) -> int:
        return len(self.numbers)

    @property
    def represented_weight(self) -> np.ndarray:
        """How much of all the rows' weight each sampled row stands for."""
        return np.maximum(self.weight, self.threshold / (1 if self.boost is None else self.boost))

    @property
    def relative_weight(self) -> np.ndarray:
        """The represented weights for a small fit: at most 1, and none so small that it is lost."""
        return np.maximum(self.represented_weight / self.represented_weight.max(), 1e-12)

    @property
    def rows(self) -> Rows:
        return Rows(self.X, self.y, self.weight if self.is_weighted else None, self.coding)

    def as_whole(self, total: float | None = None) -> "Sample":
        """As a data set of its own, with the weights that its rows stand for, scaled to `total`."""
        weight, numbers = self.represented_weight, np.arange(self.n_rows)
        weight = weight if total is None else weight * (total / weight.sum())
        return replace(self, weight=weight, numbers=numbers, threshold=0.0, is_weighted=True)

    def at(self, index: np.ndarray | slice) -> "Sample":
        """The rows at `index`. ``head`` stays valid only if they keep their order of priority."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return replace(self, **{name: a[index] for name, a in arrays.items() if a is not None})

    def head(self, size: int) -> "Sample":
        if size >= self.n_rows:
            return self
        return replace(self.at(slice(size)), threshold=float(self.priority[size]))

    def merge(self, other: "Sample", size: int) -> "Sample":
        """The sample of at most `size` rows of all that these two were drawn from."""
        arrays = {}
        for name in _ARRAYS:
            pair = [(getattr(sample, name), sample.n_rows) for sample in (self, other)]
            if any(array is not None for array, _ in pair):
                usual = -1 if name == "groups" else 1.0
                arrays[name] = stack([np.full(n, usual) if a is None else a for a, n in pair])
        both = replace(other, **arrays, is_weighted=self.is_weighted or other.is_weighted)
        order = np.argsort(-both.priority, kind="stable")
        order = order[both.weight[order] > _NEGLIGIBLE * both.weight.max(initial=0)]
        threshold = max(self.threshold, other.threshold, *both.priority[order[size : size + 1]])
        return replace(both.at(order[:size]), threshold=float(threshold))
