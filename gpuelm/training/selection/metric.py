"""Learning a distance between rows from pilot models' input gradients.

As in recursive feature machines, the metric is a power of M, the mean outer product of the
gradients. Here it is M's diagonal plus its leading part, so that no d×d matrix is needed.
"""

from typing import NamedTuple

import numpy as np

from gpuelm.hidden.metric import Projection, Ramps
from gpuelm.hidden.sampler import Examples
from gpuelm.training.job import Job
from gpuelm.training.selection.kernels import fit_kernel_pilot, nodes_at
from gpuelm.training.selection.pilots import Pilot

KERNEL = "cauchy"
_MEASURED_ROWS = 5000
# Quantiles are taken this many times more finely than the ramps, to see values that ties hide.
_FINER = 8
# Values that are closer than this, when scaled, differ by rounding alone.
_SHORTEST = 1e-5
# The metric is M to this power, with a leading part of this rank.
_POWER, _RANK = 0.8, 32
# The mean squared distance between rows for a pilot. Wide nodes give steady gradients.
_PILOT_SPREAD = 0.15
# The inputs that together hold this share of the distances are dropped.
_NEGLIGIBLE = 0.003


def fit_ramps(Z: np.ndarray, n_bins: int) -> Ramps:
    """Up to `n_bins` ramps between the quantiles of each input that has more than two values."""
    parts = [np.zeros((3, 0))]
    places = np.linspace(0, len(Z) - 1, _FINER * n_bins + 1).round().astype(np.int64)
    for j in range(Z.shape[1] if n_bins > 1 else 0):
        x = np.sort(Z[:, j])[places]
        distinct = np.unique(x)
        edges = distinct if len(distinct) <= n_bins + 1 else np.unique(x[::_FINER])
        if len(edges) <= n_bins // 2 + 1:
            edges = np.union1d(edges, distinct[:: 1 + 2 * len(distinct) // n_bins])
        edges = edges[np.diff(edges, prepend=-np.inf) > _SHORTEST]
        if len(edges) > 2:
            parts.append(np.array([np.full(len(edges) - 1, j), edges[:-1], np.diff(edges)]))
    inputs, starts, lengths = np.hstack(parts)
    return Ramps(inputs.astype(np.int64), starts, lengths)


class _Metric(NamedTuple):
    """The Euclidean distance between images ``[e * weights, e @ matrix]``, in float32."""

    weights: np.ndarray
    matrix: np.ndarray

    def spread_to(self, E: np.ndarray, spread: float) -> "_Metric":
        """Rescale to this mean squared distance between the centred rows E."""
        total = _column_squares(E) @ self.weights**2 + _column_squares(E @ self.matrix).sum()
        factor = (spread / 2 * len(E) / (float(total) or 1)) ** 0.5
        return _Metric(self.weights * factor, self.matrix * factor)

    def images(self, E: np.ndarray) -> np.ndarray:
        n, rank = self.matrix.shape
        Z = np.empty((len(E), n + rank), np.float32)
        np.multiply(E, self.weights, out=Z[:, :n])
        np.matmul(E, self.matrix, out=Z[:, n:])
        return Z

    def pull(self, G: np.ndarray) -> np.ndarray:
        """Gradients in the images as gradients in E."""
        n = len(self.weights)
        G[:, :n] *= self.weights
        pulled = G[:, n:] @ self.matrix.T
        pulled += G[:, :n]
        return pulled


def _column_squares(A: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", A, A)


class MetricLearner:
    """Rounds of pilots on E, the examples with their ramps, centred.

    The share `diagonal` of the metric is M's diagonal, and the rest its leading part.
    """

    def __init__(
        self, job: Job, examples: Examples, ramps: Ramps, diagonal: float, rng: np.random.Generator
    ) -> None:
        self._job, self._examples, self._diagonal, self._rng = job, examples, diagonal, rng
        rounded = Ramps(ramps.inputs, ramps.starts.astype("f4"), ramps.lengths.astype("f4"))
        E, n = rounded.apply(examples.Z.astype(np.float32), np), examples.Z.shape[1]
        self._mean = E[:_MEASURED_ROWS].mean(axis=0, dtype=np.float64)
        E -= self._mean.astype(np.float32)
        self._variance = _column_squares(E).astype(np.float64) / len(E)
        # Each input's ramps together start with the variance of a scaled input.
        totals = np.bincount(ramps.inputs, self._variance[n:], n)[ramps.inputs]
        self._sizes = np.r_[np.ones(n), (totals + 1e-12) ** -0.5]
        E *= self._sizes.astype(np.float32)
        self._E, width = E, E.shape[1]
        self._metric = _Metric(np.ones(width, "f4"), np.zeros((width, min(_RANK, width)), "f4"))

    def improve(self, n_rows: int, center_rows: np.ndarray) -> np.ndarray:
        """One round on the first rows, with nodes on some of them. Return its pilot's errors."""
        examples = self._examples.head(n_rows)
        metric = self._metric.spread_to(self._E[:n_rows], _PILOT_SPREAD)
        Z = metric.images(self._E[:n_rows])
        centers = Z[center_rows]
        pilot, H = fit_kernel_pilot(self._job, examples, Z, nodes_at(KERNEL, centers, 1.0))
        G = metric.pull(self._gradients(pilot, H, Z, centers))
        self._metric = metric
        if size := max(G.max(), -G.min()):  # else the pilot has learnt nothing
            G /= size
            self._metric = self._metric_of(G)
        return pilot.squares

    def _gradients(
        self, pilot: Pilot, H: np.ndarray, Z: np.ndarray, centers: np.ndarray
    ) -> np.ndarray:
        """Each row's gradient in Z, up to one factor, of a random signed sum of the outputs.

        H and Z are overwritten.
        """
        n_outputs = len(pilot.coef)
        signs = self._rng.choice([-1, 1], (len(Z) if n_outputs > 1 else 1, n_outputs))
        slopes = np.square(H, out=H)  # of the Cauchy kernel, in the squared distance
        slopes *= signs.astype(np.float32) @ (pilot.coef / (np.abs(pilot.coef).max() or 1))
        Z *= slopes.sum(axis=1, keepdims=True)
        Z -= slopes @ centers
        return Z

    def _metric_of(self, G: np.ndarray) -> _Metric:
        """From the gradients in E. One round of subspace iteration finds M's leading part."""
        probes = self._rng.standard_normal(self._metric.matrix.shape).astype(np.float32)
        Q = np.linalg.qr((G.T @ (G @ probes)).astype(np.float64))[0]
        B = (G @ Q.astype(np.float32)).astype(np.float64)
        values, vectors = np.linalg.eigh(B.T @ B)
        matrix = (Q @ vectors * np.maximum(values, 0.0) ** (_POWER / 2)).astype(np.float32)
        weights = _column_squares(G) ** (_POWER / 2)
        return _Metric(self._diagonal**0.5 * weights, (1 - self._diagonal) ** 0.5 * matrix)

    def projection(self, spread: float) -> Projection:
        """The stage that gives the rows this mean squared distance in the metric."""
        metric = self._metric.spread_to(self._E[:_MEASURED_ROWS], spread)
        weights, matrix = metric.weights * self._sizes, metric.matrix * self._sizes[:, None]
        shares = weights**2 * self._variance
        order = np.argsort(shares, kind="stable")
        kept = np.sort(order[np.cumsum(shares[order]) >= _NEGLIGIBLE * shares.sum()])
        center = np.r_[(self._mean * weights)[kept], self._mean @ matrix]
        return Projection(kept, weights[kept], matrix, center)
