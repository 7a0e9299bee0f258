"""Learning a distance between rows from pilot models' input gradients.

As in recursive feature machines, the metric is a power of M, the mean outer product of the
gradients. Here it is M's diagonal plus its leading part, which costs no square of the inputs.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.hidden.metric import Projection, Ramps
from gpuelm.hidden.sampler import Examples
from gpuelm.planner.shape import Options
from gpuelm.training.kernels.pilots import Pilot, nodes_at

KERNEL = "cauchy"
_MEASURED_ROWS, _FINER = 5000, 8
# Values that are closer than this, when scaled, differ by rounding alone.
_SHORTEST = 1e-5
# The metric is M to this power, with a leading part of this rank.
_POWER, _RANK = 0.8, 32
# Pilots see the rows this far apart, as a mean square. Wide nodes give steady gradients.
_PILOT_SPREAD = 0.15
# The inputs that together hold this share of the distances are dropped.
_NEGLIGIBLE = 0.003


def fit_ramps(backend: Backend, Z: Array, n_bins: int) -> Ramps:
    """Up to `n_bins` ramps between the quantiles of each input that has more than two values."""
    parts = [np.zeros((3, 0))]
    if n_bins > 1:  # finer quantiles show the values that ties would swallow
        places = np.linspace(0, Z.shape[0] - 1, _FINER * n_bins + 1).round().astype(np.int64)
        ordered = backend.xp.sort(backend.contiguous(Z.T), axis=1, stable=False)
        for j, x in enumerate(
            backend.to_host(backend.xp.take(ordered, backend.upload(places), axis=1))
        ):
            distinct = np.unique(x)
            edges = distinct if len(distinct) <= n_bins + 1 else np.unique(x[::_FINER])
            if len(edges) <= n_bins // 2 + 1:
                edges = np.union1d(edges, distinct[:: 1 + 2 * len(distinct) // n_bins])
            if len(edges := edges[np.diff(edges, prepend=-np.inf) > _SHORTEST]) > 2:
                parts.append(np.array([np.full(len(edges) - 1, j), edges[:-1], np.diff(edges)]))
    inputs, starts, lengths = np.hstack(parts)
    return Ramps(inputs.astype(np.int64), starts, lengths)


@dataclass(frozen=True, eq=False)
class _Metric:
    """``[e * weights, e @ matrix]`` on the device, in float32."""

    weights: Array
    matrix: Array

    def spread_to(self, backend: Backend, E: Array, spread: float) -> tuple["_Metric", Array]:
        """Rescale for the centred rows E to lie `spread` apart. Also return their images."""
        Z = backend.xp.concat([E * self.weights, E @ self.matrix], axis=1)
        factor = (spread / 2 * E.shape[0] / backend.nonzero_or_one(backend.xp.sum(Z * Z))) ** 0.5
        Z *= factor
        return _Metric(self.weights * factor, self.matrix * factor), Z


def _gradients(
    backend: Backend,
    pilot: Pilot,
    Z: Array,
    centers: Array,
    metric: _Metric,
    rng: np.random.Generator,
) -> Array:
    """Each row's gradient in E, up to one factor, of a random mix of the outputs."""
    xp, (n_outputs, _), n = backend.xp, pilot.coef.shape, metric.weights.shape[0]
    signs = backend.upload(
        rng.choice([-1, 1], (Z.shape[0] if n_outputs > 1 else 1, n_outputs)), "float32"
    )
    slopes = pilot.H * pilot.H  # of the Cauchy kernel, in the squared distance
    slopes *= signs @ (pilot.coef / backend.nonzero_or_one(xp.max(xp.abs(pilot.coef))))
    G = xp.sum(slopes, axis=1, keepdims=True) * Z - slopes @ centers
    G = G[:, :n] * metric.weights + G[:, n:] @ metric.matrix.T
    return G / backend.nonzero_or_one(xp.max(xp.abs(G)))


def _next_metric(
    backend: Backend, G: Array, last: _Metric, diagonal: float, rng: np.random.Generator
) -> _Metric:
    """A pilot that has learnt nothing leaves the metric as it was."""
    xp, rank, power = backend.xp, last.matrix.shape[1], _POWER
    squares = xp.sum(G * G, axis=0)
    weights, matrix = squares ** (power / 2), last.matrix
    if rank:  # M's leading eigenvectors, by one round of subspace iteration
        probes = backend.upload(rng.standard_normal((G.shape[1], rank)), "float32")
        Q = xp.linalg.qr(backend.cast(G.T @ (G @ probes), "float64"))[0]
        B = backend.cast(G @ backend.cast(Q, "float32"), "float64")
        values, vectors = backend.eigh(B.T @ B, check=False)
        matrix = backend.cast(Q @ vectors * xp.maximum(values, 0.0) ** (power / 2), "float32")
    has_learnt = xp.max(squares) > 0
    weights, matrix = diagonal**0.5 * weights, (1 - diagonal) ** 0.5 * matrix
    return _Metric(
        xp.where(has_learnt, weights, last.weights), xp.where(has_learnt, matrix, last.matrix)
    )


class MetricLearner:
    """Rounds of pilots on the examples and their ramps. The share `diagonal` of the metric is M's
    diagonal, and the rest its leading part."""

    def __init__(
        self, examples: Examples, ramps: Ramps, diagonal: float, rng: np.random.Generator
    ) -> None:
        backend, xp, n = examples.backend, examples.backend.xp, examples.Z.shape[1]
        self._backend, self._examples, self._diagonal, self._rng = backend, examples, diagonal, rng
        rough = Ramps(
            backend.upload(ramps.inputs),
            *(backend.upload(a, "float32") for a in (ramps.starts, ramps.lengths)),
        )
        E = rough.apply(backend.cast(examples.Z, "float32"), xp)
        self._mean = xp.mean(
            backend.cast(E[: min(len(examples), _MEASURED_ROWS), :], "float64"), axis=0
        )
        self._E = E = E - backend.cast(self._mean, "float32")
        self._variance = backend.fetch(xp.mean(E * E, axis=0))[0]
        # Each input's ramps together start with the variance of a scaled input.
        totals = np.bincount(ramps.inputs, self._variance[n:], n)[ramps.inputs]
        self._sizes = np.r_[np.ones(n), (totals + 1e-12) ** -0.5]
        E *= backend.upload(self._sizes, "float32")
        shape = E.shape[1], 0 if diagonal == 1 else min(_RANK, E.shape[1])
        self._metric = _Metric(
            backend.zeros(shape[:1], "float32") + 1, backend.zeros(shape, "float32")
        )

    def improve(self, n_rows: int, centers: np.ndarray, options: Options) -> Array:
        """One round on the first rows, with nodes on some of them. Return its pilot's errors."""
        backend, examples = self._backend, self._examples.head(n_rows)
        metric, Z = self._metric.spread_to(backend, self._E[: len(examples), :], _PILOT_SPREAD)
        nodes = backend.take(Z, backend.upload(centers))
        pilot = Pilot.fit(examples, Z, nodes_at(backend, KERNEL, nodes, 1.0), options)
        G = _gradients(backend, pilot, Z, nodes, metric, self._rng)
        self._metric = _next_metric(backend, G, metric, self._diagonal, self._rng)
        return pilot.squares

    def projection(self, spread: float) -> Projection:
        """On the host, for rows to lie `spread` apart, as a mean square."""
        backend, E = self._backend, self._E[: min(len(self._examples), _MEASURED_ROWS), :]
        metric = self._metric.spread_to(backend, E, spread)[0]
        weights, matrix, mean = backend.fetch(metric.weights, metric.matrix, self._mean)
        weights, matrix = weights * self._sizes, matrix * self._sizes[:, None]
        order = np.argsort(shares := weights**2 * self._variance, kind="stable")
        kept = np.sort(order[np.cumsum(shares[order]) >= _NEGLIGIBLE * shares.sum()])
        return Projection(kept, weights[kept], matrix, np.r_[(mean * weights)[kept], mean @ matrix])
