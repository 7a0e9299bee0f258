"""A bounded, mergeable sample of rows, by priority sampling.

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
from scipy.sparse import issparse

from gpuelm._cache import cached_property
from gpuelm.backend import CPU, Array, Backend, move
from gpuelm.data.source import Rows, stack
from gpuelm.data.targets import Coding

_SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# A row whose weight is lost in the rounding of the others' tells nothing.
_NEGLIGIBLE = 1e-24
_ARRAYS = "X", "y", "weight", "numbers", "priority", "boost", "groups", "threshold"
# A rare class is given this share of a sample, and all rare classes together at most the second.
_LEAST_SHARE, _RARE_SHARE = 0.1, 0.25


def class_totals(coding: Coding, y: Any, weight: np.ndarray) -> np.ndarray:
    """What ``class_boost`` takes, for codes or indicators on the host."""
    if coding.kind == "classes":
        return np.bincount(y, weight, len(coding.labels))
    return np.stack([weight @ (y == 0), weight @ (y != 0)])


def class_boost(totals: np.ndarray) -> np.ndarray | None:
    """The boosts for classes of these weights, or for labels' absence and presence, (2, K)."""
    shares = totals / (totals.sum(axis=0) + 1e-300)
    least = min(_LEAST_SHARE, _RARE_SHARE / totals.shape[-1])
    boost = np.maximum(1, least / np.where(shares > 0, np.maximum(shares, 1e-9), 1))
    return boost if boost.max() > 1 else None


def _uniform(backend: Backend, numbers: Array, seed: int) -> Array:
    """SplitMix64's hash of each number, in (0, 1). Every device gives the same bits."""
    offset, *factors = backend.xp.unstack(backend.upload(np.array([seed, *_SPLITMIX], np.uint64)))
    z = backend.cast(numbers, "uint64") + offset
    for factor, shift in zip(factors, (30, 27, 31), strict=True):
        z *= factor
        z ^= z >> shift
    return (backend.cast(z >> 11, "float64") + 0.5) / 2.0**53


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows by falling priority, as arrays of `home`. `threshold` is the highest one left out.

    X may be CSR, and classes are codes. Unless `is_weighted`, every weight is 1. Without `boost`,
    every boost is 1. `groups` are the user's, with -1 for a row that has none.
    """

    X: Any
    y: Array | None
    weight: Array
    numbers: Array
    priority: Array
    threshold: Array
    coding: Coding
    is_weighted: bool
    home: Backend = CPU
    boost: Array | None = None
    groups: Array | None = None

    @classmethod
    def choose(cls, rows: Rows, seed: int, size: int) -> "Sample":
        """Which rows to sample. Weights and classes decide, so X and y are left to fill in."""
        home, xp, kept = rows.home, rows.home.xp, None
        for start, stop, weight in rows.weights():
            is_weighted, numbers = weight is not None, rows.n_before + home.arange(start, stop)
            uniform = _uniform(home, numbers, seed)
            weight = xp.ones_like(uniform) if weight is None else weight
            new = [weight, numbers, weight / uniform]
            if (boost := rows.boosts(start, stop)) is not None:
                new = [weight, numbers, new[2] * boost, boost]
            new = new if kept is None else [xp.concat(pair) for pair in zip(kept, new, strict=True)]
            order = home.largest(new[2], size + 1)
            kept = [home.take(values, order) for values in new]
        assert kept is not None
        if is_weighted:
            (order,) = xp.nonzero(kept[0] > _NEGLIGIBLE * xp.max(kept[0]))
            kept = [home.take(values, order) for values in kept]
        fields: list[Any] = [*kept[:3], home.zeros(()), rows.coding, is_weighted, home, *kept[3:]]
        chosen = cls(None, None, *fields).head(size)
        if rows.groups is None:
            return chosen
        sampled = rows.at(chosen.numbers - rows.n_before)
        return replace(chosen, groups=sampled.part_of(rows.groups, 0, chosen.n_rows))

    @property
    def n_rows(self) -> int:
        return int(self.numbers.shape[0])

    @property
    def represented_weight(self) -> Array:
        """How much of all the rows' weight each sampled row stands for."""
        least = self.threshold if self.boost is None else self.threshold / self.boost
        return self.home.xp.maximum(self.weight, least)

    def as_whole(self, total: Array | None = None) -> "Sample":
        """As a data set of its own, with the weights that its rows stand for, scaled to `total`."""
        home, weight = self.home, self.represented_weight
        weight = weight if total is None else weight * (total / home.xp.sum(weight))
        numbers, zero = home.arange(0, self.n_rows), home.zeros(())
        return replace(self, weight=weight, numbers=numbers, threshold=zero, is_weighted=True)

    @property
    def rows(self) -> Rows:
        weight = self.weight if self.is_weighted else None
        return Rows(self.X, self.y, weight, self.coding, self.home)

    def head(self, size: int) -> "Sample":
        if size >= self.n_rows:
            return self
        heads = {name: self.rows.part_of(getattr(self, name), 0, size) for name in _ARRAYS[:-1]}
        return replace(self, **heads, threshold=self.priority[size])

    def reordered(self, order: np.ndarray) -> "Sample":
        """The rows in another order, after which a head of them is no sample."""
        arrays = {
            name: array for name in _ARRAYS[:-1] if (array := getattr(self, name)) is not None
        }
        index = self.home.upload(order)
        taken = {
            n: a[order] if issparse(a) else self.home.take(a, index) for n, a in arrays.items()
        }
        return replace(self, **taken)

    def on(self, backend: Backend) -> "Sample":
        if backend is self.home:
            return self
        arrays = {name: move(getattr(self, name), self.home, backend) for name in _ARRAYS}
        return replace(self, **arrays, home=backend)

    def merge(self, other: "Sample", size: int) -> "Sample":
        """The sample of at most `size` rows of all that two on the host were drawn from."""
        pairs = {name: [getattr(self, name), getattr(other, name)] for name in _ARRAYS[:-1]}
        for name, usual in ("boost", 1.0), ("groups", -1):
            both = list(zip(pairs.pop(name), (self.n_rows, other.n_rows), strict=True))
            if any(own is not None for own, _ in both):
                pairs[name] = [np.full(n, usual) if own is None else own for own, n in both]
        if self.y is None:
            del pairs["y"]
        weight, priority = stack(pairs["weight"]), stack(pairs["priority"])
        order = np.argsort(-priority, kind="stable")
        order = order[weight[order] > _NEGLIGIBLE * weight.max(initial=0)]
        threshold = np.max([*priority[order[size : size + 1]], self.threshold, other.threshold])
        taken = {name: stack(pair)[order[:size]] for name, pair in pairs.items()}
        is_weighted = self.is_weighted or other.is_weighted
        return replace(other, **taken, threshold=threshold, is_weighted=is_weighted)

    @cached_property
    def targets(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """Each output's centre and emphasis, and whether any output varies.

        Errors are pooled over the outputs to choose one alpha or rank, so an output in large units
        would choose for all. The emphasis is a power of two that brings a much narrower output to
        about the widest one's spread. A quantity's centre is its median, which is exact if it is
        constant.
        """
        home, xp, is_quantity = self.home, self.home.xp, self.coding.kind == "regression"
        with home.active():
            Y = self.coding.encode(self.y, home)
            centers = home.quantiles(Y, [0.5])[0, :] if is_quantity else xp.mean(Y, axis=0)
            found = centers, xp.mean(xp.abs(Y - centers), axis=0), xp.max(xp.abs(Y), axis=0)
            centers, spreads, sizes = home.fetch(*found)
        varies, emphasis = spreads > 1e-12 * sizes, np.ones(len(centers))
        if is_quantity and varies.any():
            doublings = np.round(np.log2(spreads.max()) - np.log2(spreads[varies]))
            emphasis[varies] = 2.0 ** np.where(doublings > 1, doublings.clip(max=1000), 0)
        return centers, emphasis, bool(spreads.any())
