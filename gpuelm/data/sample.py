"""A bounded, mergeable sample of rows, by priority sampling.

Row i has the priority ``weight / u``, with u a hash of i in (0, 1), and the rows of highest
priority are kept. So the sample is the same however the rows were split into batches, files or
partitions, and any prefix of it is a sample too. If t is the highest priority left out, a kept row
stands for ``max(weight, t)`` of the total weight (Duffield, Lund and Thorup's estimator).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.data.source import Rows, stack
from gpuelm.data.targets import Coding


def priorities(numbers: np.ndarray, weight: np.ndarray | None, seed: int) -> np.ndarray:
    """The priorities of the rows with these numbers. The hash is SplitMix64's."""
    z = (numbers.astype(np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    uniform = (((z ^ (z >> np.uint64(31))) >> np.uint64(11)) + 0.5) / 2.0**53
    return (1.0 if weight is None else weight) / uniform


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows on the host, by falling priority. `threshold` is the highest priority left out."""

    X: Any
    y: np.ndarray | None
    weight: np.ndarray
    numbers: np.ndarray
    priority: np.ndarray
    threshold: float = 0.0

    @property
    def n_rows(self) -> int:
        return len(self.numbers)

    @property
    def represented_weight(self) -> np.ndarray:
        """How much of all the rows' weight each sampled row stands for."""
        return np.maximum(self.weight, self.threshold)

    def take(self, chosen: np.ndarray | slice) -> "Sample":
        y = None if self.y is None else self.y[chosen]
        rest = self.weight[chosen], self.numbers[chosen], self.priority[chosen]
        return Sample(self.X[chosen], y, *rest, self.threshold)

    def head(self, size: int) -> "Sample":
        if size >= self.n_rows:
            return self
        return replace(self.take(slice(size)), threshold=float(self.priority[size]))

    def decayed(self, factor: float) -> "Sample":
        """The sample after every weight was multiplied by `factor`."""
        weight, threshold = self.weight * factor, self.threshold * factor
        return replace(self, weight=weight, priority=self.priority * factor, threshold=threshold)

    def rows(self, coding: Coding) -> Rows:
        return Rows(self.X, self.y, None if (self.weight == 1).all() else self.weight, coding)


def merge_samples(samples: list[Sample], size: int) -> Sample:
    """The sample of at most `size` rows of all that the given ones were drawn from."""
    weight, numbers, priority = (
        np.concatenate([getattr(sample, name) for sample in samples])
        for name in ("weight", "numbers", "priority")
    )
    order = np.argsort(-priority, kind="stable")
    # A row whose weight is lost in the rounding of the others' tells nothing.
    order = order[weight[order] > 1e-24 * weight.max(initial=0)]
    left_out = [*priority[order[size : size + 1]], *(sample.threshold for sample in samples)]
    order = order[:size]
    return Sample(
        _take_across([sample.X for sample in samples], order),
        None if samples[0].y is None else stack([sample.y for sample in samples])[order],
        weight[order],
        numbers[order],
        priority[order],
        float(max(left_out)),
    )


def _take_across(parts: list[Any], order: np.ndarray) -> Any:
    """``stack(parts)[order]``, without the stack's copy of dense rows."""
    if any(map(scipy.sparse.issparse, parts)):
        return stack(parts)[order]
    out = np.empty((len(order), parts[0].shape[1]), np.result_type(*{part.dtype for part in parts}))
    places = np.full(sum(map(len, parts)), -1)
    places[order] = np.arange(len(order))
    for part in parts:
        place, places = np.split(places, [len(part)])
        kept = place >= 0
        out[place[kept]] = part if kept.all() else part[kept]
    return out
