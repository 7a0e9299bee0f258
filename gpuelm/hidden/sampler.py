"""Where nodes go: rows and directions, drawn from a sample of the scaled rows on its backend."""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import Array, Backend
from gpuelm.hidden.scaling import Scaler

INITS = ("normal", "uniform", "pairs", "adaptive")

# A row's partner in a pair is the best of this many.
_PARTNERS = 8
# The share of adaptive nodes that look at one or two inputs, and how much steeper they are.
_NARROW_SHARE, _NARROW_GAIN = 0.2, 3.0
_SPREAD_ROWS = 256


@dataclass(frozen=True, eq=False)
class Examples:
    """Scaled rows, their targets (None if unknown) and weights. `varying` is 0 or 1 by column.

    Where rows come in groups, none straddles the first of `splits`, which halves the rows, or the
    second, which halves the first half. `together`, if any, is 1 for two inputs of one column.
    """

    backend: Backend
    Z: Array
    Y: Array | None
    weight: Array
    varying: Array
    splits: tuple[int, ...] = ()
    together: Array | None = None

    def __len__(self) -> int:
        return int(self.Z.shape[0])

    @property
    def half(self) -> int:
        return self.splits[0] if self.splits else len(self) // 2

    def head(self, n_rows: int) -> "Examples":
        if n_rows >= len(self):
            return self
        rows, splits = slice(0, n_rows), tuple(split for split in self.splits if split < n_rows)
        Y = None if self.Y is None else self.Y[rows, :]
        return replace(self, Z=self.Z[rows, :], Y=Y, weight=self.weight[rows], splits=splits)

    def first_half(self) -> "Examples":
        return self.head(self.half)

    @cached_property
    def pilot_weight(self) -> Array:
        """With groups, the second half weighs next to nothing, and so is left out all at once."""
        if not self.splits:
            return self.weight
        is_first = self.backend.arange(0, len(self)) < self.half
        return self.backend.xp.where(is_first, self.weight, 1e-8 * self.weight)

    @cached_property
    def variance(self) -> Array:
        return self.backend.xp.var(self.backend.cast(self.Z, "float64"), axis=0)


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """What a pilot model found. ``root @ z`` is a direction for Gaussian z, `importance` is each
    input's, and `difficulty` each example's."""

    root: Array
    importance: Array
    difficulty: Array


@dataclass(frozen=True, eq=False)
class NodeSampler:
    """The rule of one `init`. Only "adaptive" has a `sensitivity`."""

    init: str
    scaler: Scaler
    examples: Examples
    sensitivity: Sensitivity | None = None

    def rows(
        self, count: int, rng: np.random.Generator, *, prefer_difficult: bool = False
    ) -> tuple[Array, Array]:
        """Two rows for each node, in float64. They are one and the same unless `init` is "pairs".

        The first rows all differ, as far as there are enough.
        """
        backend, Z = self.examples.backend, self.examples.Z
        keys = rng.gumbel(size=len(self.examples))
        if self.sensitivity is not None and prefer_difficult:
            keys = backend.upload(keys) + backend.xp.log(self.sensitivity.difficulty)
            order = backend.xp.argsort(-keys)
            first = backend.take(order, backend.arange(0, count) % Z.shape[0])
        else:
            first = backend.upload(np.resize(np.argsort(-keys), count))
        rows = backend.cast(backend.take(Z, first), "float64")
        if self.init != "pairs":
            return rows, rows
        return rows, backend.cast(backend.take(Z, self._partners(first, rng)), "float64")

    def _partners(self, first: Array, rng: np.random.Generator) -> Array:
        """For each row, the one of a few others towards which the target changes fastest."""
        backend, Z, Y = self.examples.backend, self.examples.Z, self.examples.Y
        xp = backend.xp
        partners = backend.upload(rng.integers(Z.shape[0], size=(_PARTNERS, first.shape[0])))
        rows = backend.take(Z, first)
        steps = (backend.take(Z, partners[i, :]) - rows for i in range(_PARTNERS))
        apart = backend.cast(xp.stack([xp.vecdot(step, step) for step in steps]), "float64")
        slopes = 1 / xp.maximum(apart, 1e-30)
        if Y is not None:
            theirs = xp.reshape(backend.take(Y, xp.reshape(partners, (-1,))), (*partners.shape, -1))
            slopes *= xp.max(xp.abs(theirs - backend.take(Y, first)), axis=2)
        steepest = xp.argmax(xp.where(apart > 0, slopes, -1.0), axis=0, keepdims=True)
        return xp.take_along_axis(partners, steepest, axis=0)[0, :]

    def directions(
        self, first: Array, second: Array, gains: Array, rng: np.random.Generator
    ) -> Array:
        """A direction for each two rows, along which the examples have the spread `gains`."""
        backend, xp = self.examples.backend, self.examples.backend.xp
        directions = backend.upload(rng.standard_normal(first.shape))
        if self.init == "pairs":
            distinct = xp.any(first != second, axis=1, keepdims=True)
            directions = xp.where(distinct, second - first, directions)
        elif self.sensitivity is not None:
            directions, gains = self._adapt(self.sensitivity, directions, gains, rng)
        directions *= self.examples.varying
        Z = backend.cast(self.examples.Z[: min(_SPREAD_ROWS, len(self.examples)), :], "float64")
        measured = xp.var((Z - xp.mean(Z, axis=0)) @ directions.T, axis=0)
        # Along rarely used or collinear inputs these few rows may happen not to vary.
        variance = xp.maximum(measured, 0.1 * (directions**2 @ self.examples.variance))
        directions *= (gains / xp.sqrt(backend.nonzero_or_one(variance)))[:, None]
        return directions

    def _adapt(
        self, found: Sensitivity, directions: Array, gains: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Turn Gaussian directions to where the target changes.

        Some become steep steps in one or two important inputs, which follow the thresholds that
        tabular data are full of, and which a sum over all inputs blurs.
        """
        backend, xp = self.examples.backend, self.examples.backend.xp
        (count, n_features) = directions.shape
        is_narrow = rng.random(count) < _NARROW_SHARE
        shape = 2, int(is_narrow.sum())
        picks, steps = backend.upload(rng.random(shape)), rng.standard_normal(shape)
        steps[1] *= rng.random(shape[1]) < 0.5
        # A little of every direction stays, in case the pilot missed it.
        directions *= 0.05 / n_features**0.5
        gaussian = backend.upload(rng.standard_normal((count, found.root.shape[1])))
        directions += gaussian @ found.root.T
        narrow = backend.upload(is_narrow, "float64")
        directions *= 1 - narrow[:, None]
        shares = xp.cumulative_sum(found.importance)
        flat = xp.reshape(directions, (-1,))
        starts = backend.upload(np.flatnonzero(is_narrow) * n_features)
        for i in range(2 if shape[1] else 0):
            inputs = xp.searchsorted(shares / shares[-1], picks[i, :], side="right")
            spreads = xp.sqrt(backend.take(self.examples.variance, inputs) + 1e-30)
            sizes = backend.upload(steps[i]) / spreads
            flat = backend.put(flat, starts + inputs, backend.take(flat, starts + inputs) + sizes)
        return xp.reshape(flat, directions.shape), gains * (1 + (_NARROW_GAIN - 1) * narrow)
