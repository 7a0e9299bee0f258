"""Drawing hidden nodes, on the host, from a sample of the scaled rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuelm.backend.nodes import Nodes
from gpuelm.hidden.scaling import Scaler

INITS = ("normal", "uniform", "pairs", "adaptive")

# An RBF node of gain 1 is this many times as wide as a typical row is far from the centre.
_RBF_WIDTH = 2.5
# Gains vary by up to this factor either way, so that no two nodes on one row are alike.
_GAIN_JITTER = 1.35
# A row's partner in a pair is the best of this many.
_PARTNERS = 8
# The share of adaptive nodes that look at one or two inputs, and how much steeper they are.
_NARROW_SHARE, _NARROW_GAIN = 0.2, 3.0
_SPREAD_ROWS = 256


@dataclass(frozen=True, eq=False)
class Examples:
    """Scaled rows, their targets (None if unknown) and weights. Only `varying` columns matter."""

    Z: np.ndarray
    Y: np.ndarray | None
    weight: np.ndarray
    varying: np.ndarray

    def __len__(self) -> int:
        return len(self.Z)

    def take(self, rows: slice) -> "Examples":
        Y = None if self.Y is None else self.Y[rows]
        return Examples(self.Z[rows], Y, self.weight[rows], self.varying)

    @cached_property
    def variance(self) -> np.ndarray:
        return self.Z.var(axis=0, dtype=np.float64)

    @cached_property
    def radius(self) -> float:
        """The root mean squared distance of the rows from their centre."""
        return float(np.sqrt(self.variance.sum())) or 1.0


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """What a first small model found. ``root @ z`` is a direction for Gaussian z, `importance` is
    each input's, and `difficulty` each example's."""

    root: np.ndarray
    importance: np.ndarray
    difficulty: np.ndarray


@dataclass(frozen=True, eq=False)
class NodeSampler:
    """Draws nodes by one rule. An `init` of "given" hands out the user's own."""

    init: str
    gain: float
    scaler: Scaler
    examples: Examples
    sensitivity: Sensitivity | None = None
    given: Nodes | None = None

    def draw(self, activation: str, count: int, rng: np.random.Generator) -> Nodes:
        if self.init in ("given", "uniform"):
            return self.scaler.adopt(self._as_stated(activation, count, rng))
        Z, gains = self.examples.Z, self.gain * _GAIN_JITTER ** rng.uniform(-1, 1, count)
        if self.init == "pairs":
            first, second = (Z[rows].astype(np.float64) for rows in self._pairs(count, rng))
        else:
            first = second = Z[self._anchors(activation, count, rng)].astype(np.float64)
        if activation == "rbf":
            # A pair's node sits on one row, and is narrower the closer the other is.
            apart, radius = np.linalg.norm(second - first, axis=1), self.examples.radius
            reach = np.where(apart > 0, np.sqrt(apart * radius / np.sqrt(2)), radius)
            return Nodes("rbf", np.ascontiguousarray(first.T), _RBF_WIDTH * reach / gains)
        directions = rng.standard_normal(first.shape)
        if self.init == "pairs":
            distinct = (first != second).any(axis=1)
            directions[distinct] = (second - first)[distinct]
        elif self.init == "adaptive":
            gains = gains * self._adapt(directions, rng)
        directions *= self.examples.varying
        directions *= (gains / self._spreads(directions))[:, None]
        bias = -np.einsum("ij,ij->i", directions, first + second) / 2
        return Nodes(activation, np.ascontiguousarray(directions.T), bias)

    def _as_stated(self, activation: str, count: int, rng: np.random.Generator) -> Nodes:
        """The user's nodes, or the papers': all on [-1, 1], and RBF widths on (0, 1]."""
        nodes = self.given
        if nodes is None:
            drawn = rng.uniform(-1, 1, (count, self.examples.Z.shape[1] + 1))
            bias = (1 - drawn[:, -1]) / 2 if activation == "rbf" else drawn[:, -1]
            nodes = Nodes(activation, np.ascontiguousarray(drawn[:, :-1].T), bias)
            if activation == "rbf":  # distances grow with the dimension, and so must the widths
                nodes = Nodes("rbf", nodes.weights, bias * np.sqrt(len(nodes.weights)))
        if self.gain == 1:
            return nodes
        if activation == "rbf":
            return Nodes("rbf", nodes.weights, nodes.bias / self.gain)
        return Nodes(activation, nodes.weights * self.gain, nodes.bias * self.gain)

    def _anchors(self, activation: str, count: int, rng: np.random.Generator) -> np.ndarray:
        """The rows that nodes are centred on: all different, as far as there are enough."""
        keys = rng.gumbel(size=len(self.examples))
        if self.sensitivity is not None and activation == "rbf":
            keys += np.log(self.sensitivity.difficulty)
        return np.resize(np.argsort(-keys), count)

    def _pairs(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows, favouring those between which the target changes fastest."""
        Z, Y = self.examples.Z, self.examples.Y
        first = self._anchors("", count, rng)
        partners = rng.integers(len(Z), size=(_PARTNERS, count))
        rows, slopes = Z[first], []
        for second in partners:
            steps = Z[second] - rows
            apart = np.einsum("ij,ij->i", steps, steps)
            change = 1.0 if Y is None else np.abs(Y[second] - Y[first]).max(axis=1)
            slopes.append(np.where(apart > 0, change / np.maximum(apart, 1e-30), -1.0))
        return first, partners[np.argmax(slopes, axis=0), np.arange(count)]

    def _adapt(self, directions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Turn Gaussian directions, in place, to where the target changes. Returns gain factors.

        Some become steep steps in one or two important inputs, which follow the thresholds that
        tabular data are full of, and which a sum over all inputs blurs.
        """
        assert self.sensitivity is not None
        root, importance = self.sensitivity.root, self.sensitivity.importance
        count, n_features = directions.shape
        narrow = np.flatnonzero(rng.random(count) < _NARROW_SHARE)
        inputs = rng.choice(n_features, (2, len(narrow)), p=importance / importance.sum())
        steps = rng.standard_normal(inputs.shape) / np.sqrt(self.examples.variance[inputs] + 1e-30)
        steps[1] *= rng.random(len(narrow)) < 0.5
        # A little of every direction stays, in case the first model missed it.
        directions *= 0.05 / np.sqrt(n_features)
        directions += rng.standard_normal((count, root.shape[1])) @ root.T
        directions[narrow] = 0
        for columns, values in zip(inputs, steps, strict=True):
            directions[narrow, columns] += values
        factors = np.ones(count)
        factors[narrow] = _NARROW_GAIN
        return factors

    def _spreads(self, directions: np.ndarray) -> np.ndarray:
        """The standard deviation of the rows along each direction."""
        Z = self.examples.Z[:_SPREAD_ROWS]
        measured = ((Z - Z.mean(axis=0)) @ directions.T).var(axis=0)
        # Along rarely used or collinear inputs these few rows may happen not to vary.
        variance = np.maximum(measured, 0.1 * directions**2 @ self.examples.variance)
        return np.sqrt(np.where(variance > 0, variance, 1.0))
