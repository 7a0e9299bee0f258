"""The kinds of hidden node: their fields, how a gain and a scaling act on them, and their draw."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpuelm.backend import Array, NodeArrays
from gpuelm.hidden.activations import ACTIVATIONS
from gpuelm.hidden.sampler import NodeSampler
from gpuelm.hidden.scaling import Scaler

# A radial node of gain 1 is this many times as wide as a typical row is far from the centre.
_RADIAL_WIDTH = 2.5
# Gains vary by up to this factor either way, so that no two nodes on one row are alike.
_GAIN_JITTER = 1.35


@dataclass(frozen=True, eq=False)
class Nodes(ABC):
    """Nodes that share one activation. A layer's are NumPy arrays, and a fresh draw a backend's.

    Each kind has a matrix and a vector, in the fields that `keys` names. They are also the keys of
    the ``init`` parameter, where the matrix has its inputs along `input_axis`.
    """

    keys: ClassVar[tuple[str, str]]
    input_axis: ClassVar[int]
    vector_above: ClassVar[float] = -np.inf

    activation: str

    @property
    def arrays(self) -> NodeArrays:
        matrix, vector = (getattr(self, key) for key in self.keys)
        matrix = matrix.T if self.input_axis else matrix
        return NodeArrays(ACTIVATIONS[self.activation], matrix, vector)

    @property
    def size(self) -> int:
        return self.arrays.size

    def map(self, function: Callable[[Array], Array]) -> "Nodes":
        """The nodes after a function, such as an upload, of both their arrays."""
        return make_nodes(self.activation, *map(function, (self.arrays.matrix, self.arrays.vector)))

    def behind(self, scaler: Scaler) -> "Nodes":
        """Restate nodes that act on the scaled inputs as users know them, to act on z."""
        return self if scaler.kind else self.restated(scaler.center, scaler.scale)

    def before(self, scaler: Scaler) -> "Nodes":
        """The inverse of ``behind``."""
        return (
            self if scaler.kind else self.restated(-scaler.center / scaler.scale, 1 / scaler.scale)
        )

    @abstractmethod
    def arguments(self, Z: Array, xp: Any) -> Array:
        """The activation's argument x for each row and node, (N, n_nodes)."""

    @abstractmethod
    def along(self, Z: Array, A: Array, xp: Any) -> Array:
        """The derivative of x as each row of Z moves along that of A."""

    def bend(self, A: Array, B: Array, xp: Any) -> Array:
        """The second derivative of x, along A and B."""
        return 0.0

    @abstractmethod
    def pull(self, Z: Array, S: Array, xp: Any) -> Array:
        """The gradient in Z of each row's ``Σ S x``."""

    @abstractmethod
    def with_gain(self, gain: float) -> "Nodes":
        """Nodes `gain` times as steep."""

    @abstractmethod
    def restated(self, center: np.ndarray, scale: np.ndarray) -> "Nodes":
        """The nodes that give on ``(x - center) / scale`` what these give on x."""

    @classmethod
    @abstractmethod
    def uniform(cls, activation: str, matrix: np.ndarray, vector: np.ndarray) -> "Nodes":
        """The papers' nodes, from numbers that are uniform on [-1, 1]."""

    @classmethod
    @abstractmethod
    def draw(
        cls, activation: str, sampler: NodeSampler, gains: Array, rng: np.random.Generator
    ) -> "Nodes":
        """One node for each gain, placed among the sampler's rows."""


@dataclass(frozen=True, eq=False)
class AdditiveNodes(Nodes):
    """``g(z @ weights + bias)``."""

    keys, input_axis = ("weights", "bias"), 0

    weights: Array  # (n_features, n_nodes)
    bias: Array

    def arguments(self, Z: Array, xp: Any) -> Array:
        return Z @ self.weights + self.bias

    def along(self, Z: Array, A: Array, xp: Any) -> Array:
        return A @ self.weights

    def pull(self, Z: Array, S: Array, xp: Any) -> Array:
        return S @ self.weights.T

    def with_gain(self, gain: float) -> Nodes:
        return self.map(lambda array: array * gain)

    def restated(self, center: np.ndarray, scale: np.ndarray) -> Nodes:
        bias = self.bias + center @ self.weights
        return AdditiveNodes(self.activation, self.weights * scale[:, None], bias)

    @classmethod
    def uniform(cls, activation: str, matrix: np.ndarray, vector: np.ndarray) -> Nodes:
        return cls(activation, matrix, vector)

    @classmethod
    def draw(
        cls, activation: str, sampler: NodeSampler, gains: Array, rng: np.random.Generator
    ) -> Nodes:
        """Each node's argument is 0 halfway between its two rows, and has the spread `gains`."""
        backend = sampler.examples.backend
        first, second = sampler.rows(gains.shape[0], rng)
        directions = sampler.directions(first, second, gains, rng)
        bias = -backend.xp.vecdot(directions, first + second) / 2
        return cls(activation, backend.contiguous(directions.T), bias)


@dataclass(frozen=True, eq=False)
class RadialNodes(Nodes):
    """``g(-‖z - center‖² / width²)``. Restating them needs one scale for all inputs."""

    keys, input_axis, vector_above = ("centers", "widths"), 1, 0

    centers: Array  # (n_nodes, n_features)
    widths: Array

    def arguments(self, Z: Array, xp: Any) -> Array:
        x = (
            2 * Z @ self.centers.T
            - xp.vecdot(Z, Z)[:, None]
            - xp.vecdot(self.centers, self.centers)
        )
        return xp.minimum(x, 0.0) / self.widths**2

    def along(self, Z: Array, A: Array, xp: Any) -> Array:
        return (A @ self.centers.T - xp.vecdot(A, Z)[:, None]) * (2 / self.widths**2)

    def bend(self, A: Array, B: Array, xp: Any) -> Array:
        return xp.vecdot(A, B)[:, None] * (-2 / self.widths**2)

    def pull(self, Z: Array, S: Array, xp: Any) -> Array:
        S = S * (2 / self.widths**2)
        return S @ self.centers - xp.sum(S, axis=1, keepdims=True) * Z

    def with_gain(self, gain: float) -> Nodes:
        return RadialNodes(self.activation, self.centers, self.widths / gain)

    def restated(self, center: np.ndarray, scale: np.ndarray) -> Nodes:
        centers = (self.centers - center) / scale[0]
        return RadialNodes(self.activation, centers, self.widths / scale[0])

    @classmethod
    def uniform(cls, activation: str, matrix: np.ndarray, vector: np.ndarray) -> Nodes:
        # Distances grow with the dimension, and so must the widths.
        return cls(activation, matrix.T, (1 - vector) / 2 * np.sqrt(len(matrix)))

    @classmethod
    def draw(
        cls, activation: str, sampler: NodeSampler, gains: Array, rng: np.random.Generator
    ) -> Nodes:
        """Each node sits on its first row, and is narrower the closer the second is."""
        backend, variance = sampler.examples.backend, sampler.examples.variance
        radius = backend.nonzero_or_one(backend.xp.sum(variance)) ** 0.5  # of the rows, as an RMS
        xp, (first, second) = backend.xp, sampler.rows(gains.shape[0], rng, prefer_difficult=True)
        apart = xp.sqrt(xp.sum((second - first) ** 2, axis=1))
        reach = xp.where(apart > 0, xp.sqrt(apart * radius / 2**0.5), radius)
        return cls(activation, backend.contiguous(first.T).T, _RADIAL_WIDTH * reach / gains)


def kind_of(activation: str) -> type[AdditiveNodes] | type[RadialNodes]:
    return RadialNodes if ACTIVATIONS[activation].is_radial else AdditiveNodes


def make_nodes(activation: str, matrix: Array, vector: Array) -> Nodes:
    """The nodes whose ``arrays`` are these."""
    kind = kind_of(activation)
    return kind(activation, matrix.T if kind.input_axis else matrix, vector)


def draw_nodes(
    sampler: NodeSampler, activation: str, count: int, rng: np.random.Generator
) -> Nodes:
    """Nodes of gain 1 on the sampler's backend. Only the random numbers come from the host."""
    kind, upload, scaler = kind_of(activation), sampler.examples.backend.upload, sampler.scaler
    if sampler.init != "uniform":
        gains = upload(_GAIN_JITTER ** rng.uniform(-1, 1, count))
        return kind.draw(activation, sampler, gains, rng)
    drawn = rng.uniform(-1, 1, (count, len(scaler.center) + 1))
    return kind.uniform(activation, drawn[:, :-1].T, drawn[:, -1]).behind(scaler).map(upload)
