"""Where nodes go: rows and directions, drawn from a sample of the scaled rows on the host."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.hidden.scaling import Scaler
from gpuelm.linalg.rounding import nonzero_or_one

INITS = ("normal", "uniform", "pairs", "adaptive")

# A row's partner in a pair is the best of this many.
_PARTNERS = 8
# The share of adaptive nodes that look at one or two inputs, and how much steeper they are.
_NARROW_SHARE, _NARROW_GAIN = 0.2, 3.0
_SPREAD_ROWS = 256


@dataclass(frozen=True, eq=False)
class Examples:
    """m sampled rows: scaled inputs Z, (m, d), scaled targets Y, (m, K) or None, and weights."""

    Z: np.ndarray
    Y: Any
    weight: np.ndarray
    #: Which inputs are not constant, (d,).
    varying: np.ndarray
    #: For grouped rows, indices near m / 2 and m / 4 at which a cut splits no group.
    splits: tuple[int, ...] = ()
    #: Whether two inputs code the same category, (d, d), if there are categories.
    together: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.Z)

    @property
    def half(self) -> int:
        return self.splits[0] if self.splits else len(self) // 2

    @property
    def first_tested(self) -> int:
        """With groups a pilot is tested on the second half, and otherwise on every row."""
        return self.half if self.splits else 0

    def head(self, n_rows: int) -> "Examples":
        if n_rows >= len(self):
            return self
        splits = tuple(split for split in self.splits if split < n_rows)
        Y = None if self.Y is None else self.Y[:n_rows]
        return replace(self, Z=self.Z[:n_rows], Y=Y, weight=self.weight[:n_rows], splits=splits)

    def in_float32(self) -> "Examples":
        return replace(self, Z=self.Z.astype(np.float32))

    @cached_property
    def pilot_weight(self) -> np.ndarray:
        """The weights for a pilot fit.

        With groups, the second half gets weights near 0, so its leave-one-out errors are those of a
        held-out set.
        """
        if not self.splits:
            return self.weight
        return np.where(np.arange(len(self)) < self.half, self.weight, 1e-8 * self.weight)

    @cached_property
    def variance(self) -> np.ndarray:
        return self.Z.var(axis=0, dtype=np.float64)


class Sensitivity(NamedTuple):
    """What a pilot model's gradients and errors show."""

    #: ``root @ z``, for Gaussian z, is a direction in which the target tends to change.
    root: np.ndarray
    #: Of each input, (d,), and of each example, (m,).
    importance: np.ndarray
    difficulty: np.ndarray


@dataclass(frozen=True, eq=False)
class NodeSampler:
    """The rule of one `init`. Only "adaptive" has a `sensitivity`."""

    init: str
    scaler: Scaler
    examples: Examples
    sensitivity: Sensitivity | None = None
    narrow_gain: float = _NARROW_GAIN

    def rows(
        self, count: int, rng: np.random.Generator, *, prefer_difficult: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Two rows for each node, in float64. They are one and the same unless `init` is "pairs".

        The first rows are drawn without replacement, as far as there are enough.
        """
        Z, keys = self.examples.Z, rng.gumbel(size=len(self.examples))
        if self.sensitivity is not None and prefer_difficult:
            keys += np.log(self.sensitivity.difficulty)
        first = np.resize(np.argsort(-keys), count)
        rows = Z[first].astype(np.float64, copy=False)
        if self.init != "pairs":
            return rows, rows
        return rows, Z[self._partners(first, rng)].astype(np.float64, copy=False)

    def _partners(self, first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each row, the one of a few others towards which the target changes fastest."""
        Z, Y = self.examples.Z, self.examples.Y
        partners, rows = rng.integers(len(Z), size=(_PARTNERS, len(first))), Z[first]
        steps = (Z[others] - rows for others in partners)
        distances = np.array([np.vecdot(step, step) for step in steps], np.float64)
        slopes = 1 / np.maximum(distances, 1e-30)
        if Y is not None:
            slopes *= np.abs(Y[partners] - Y[first]).max(axis=2)
        return partners[np.where(distances > 0, slopes, -1.0).argmax(axis=0), np.arange(len(first))]

    def directions(
        self, first: np.ndarray, second: np.ndarray, gains: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """A direction for each two rows, along which the examples have the spread `gains`."""
        directions = rng.standard_normal(first.shape)
        if self.init == "pairs":
            are_distinct = (first != second).any(axis=1, keepdims=True)
            directions = np.where(are_distinct, second - first, directions)
        elif self.sensitivity is not None:
            is_narrow = self._adapt(directions, self.sensitivity, rng)
            gains = np.where(is_narrow, self.narrow_gain * gains, gains)
        directions *= self.examples.varying
        Z = self.examples.Z[:_SPREAD_ROWS].astype(np.float64)
        along = directions @ (Z - Z.mean(axis=0)).T
        measured = np.vecdot(along, along) / len(Z)
        # Along rarely used or collinear inputs these few rows may happen not to vary.
        variance = np.maximum(measured, 0.1 * (directions**2 @ self.examples.variance))
        directions *= (gains / np.sqrt(nonzero_or_one(variance)))[:, None]
        return directions

    def _adapt(
        self, directions: np.ndarray, sensitivity: Sensitivity, rng: np.random.Generator
    ) -> np.ndarray:
        """Turn Gaussian directions, in place, to where the target changes.

        Some, which the returned mask marks, keep only one or two important inputs. They can follow
        the thresholds that tabular data are full of, and which a sum over all inputs blurs.
        """
        count, n_inputs = directions.shape
        is_narrow = np.less(rng.random(count), _NARROW_SHARE)
        narrow = np.flatnonzero(is_narrow)
        picks, steps = rng.random((2, len(narrow))), rng.standard_normal((2, len(narrow)))
        steps[1] *= rng.random(len(narrow)) < 0.5
        # A little of every direction stays, in case the pilot missed it.
        directions *= 0.05 / n_inputs**0.5
        directions += rng.standard_normal((count, sensitivity.root.shape[1])) @ sensitivity.root.T
        directions[narrow] = 0
        shares = np.cumsum(sensitivity.importance)
        for pick, step in zip(picks, steps, strict=True):
            inputs = np.searchsorted(shares / shares[-1], pick, side="right")
            directions[narrow, inputs] += step / np.sqrt(self.examples.variance[inputs] + 1e-30)
        return is_narrow
