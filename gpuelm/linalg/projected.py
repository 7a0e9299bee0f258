"""The small bidiagonal problem, ``minimise ‖B y - gamma₁ e₁‖² + alpha ‖y‖²``, on the host."""

from collections.abc import Callable, Iterator

import numpy as np

from gpuelm.backend.cpu import CPU
from gpuelm.backend.portable import Array
from gpuelm.linalg.recurrence import Recurrence, bidiagonal
from gpuelm.linalg.rounding import checked_squares


def _rotation(a: np.ndarray, b: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The length, cosine and sine of (a, b). The cosine of the zero vector is 0."""
    length = np.hypot(a, b)
    safe = np.where(length > 0, length, 1)
    return length, a / safe, np.where(length > 0, b / safe, 1)


class Monitor:
    """Follows the solution from step to step by plane rotations, as LSQR does, in O(1) a step.

    `images` is the solution under whichever linear map the steps' images were made with.
    `objective` is the value reached and `gradient` the norm of ``Aᵀr - alpha x``, which points
    along the newest basis vector. `latest` is that vector's image.
    """

    def __init__(self, first: np.ndarray, alpha: float) -> None:
        self._damping = np.sqrt(alpha)
        self._rho, self._phi = first[:, 0], first[:, 1]
        self._direction = self.latest = first[:, 2:]
        self._penalty = np.zeros(len(first))
        self.images = np.zeros_like(self._direction)
        self.start = self.objective = first[:, 1] ** 2
        self.gradient = first[:, 0] * first[:, 1]
        self.norm = first[:, 0]  # a lower bound on ‖A‖

    def advance(self, step: np.ndarray) -> None:
        alpha, gamma, rho, phi = step[:, 0], step[:, 1], self._rho, self._phi
        if self._damping:
            rho, cosine, sine = _rotation(rho, self._damping)
            self._penalty = self._penalty + (sine * phi) ** 2
            phi = cosine * phi
        rho, cosine, sine = _rotation(rho, gamma)
        safe = np.where(rho > 0, rho, 1)
        self.images = self.images + (cosine * phi / safe)[:, None] * self._direction
        self._direction = step[:, 2:] - (sine * alpha / safe)[:, None] * self._direction
        self.latest = step[:, 2:]
        self._rho, self._phi = -cosine * alpha, sine * phi
        self.objective = self._phi**2 + self._penalty
        self.gradient = np.abs(self._rho * self._phi)
        self.norm = np.maximum(self.norm, np.maximum(alpha, gamma))

    def solved(self, tol: float) -> np.ndarray:
        """LSQR's tests: the residual is negligible, or it is orthogonal to A's columns."""
        orthogonal = self.gradient <= tol * self.norm * np.sqrt(self.objective)
        return orthogonal | (self.objective <= tol**2 * self.start)


class Projection:
    """Drives a recurrence, and solves in its subspace with the ridge `alpha`."""

    def __init__(self, recurrence: Recurrence, alpha: float) -> None:
        self._recurrence, self._alpha = recurrence, alpha
        self._scalars: list[np.ndarray] = []

    def run(
        self, stride: int, watch: Callable[[Array], Array] | None = None
    ) -> Iterator[tuple[int, Monitor]]:
        """Yield the state after k = 0, 1, … steps, of which `stride` are taken at a time.

        `watch` maps basis vectors, (steps, K, n), to the images that the monitor is to follow.
        """
        recurrence, xp = self._recurrence, self._recurrence.backend.xp
        while (first := len(self._scalars)) <= recurrence.max_steps:
            if first or stride > 1:  # where looking is free, the start may already be good enough
                for _ in range(min(stride, recurrence.max_steps - recurrence.n_steps)):
                    recurrence.step()
            V = xp.permute_dims(recurrence.basis[:, first : recurrence.n_steps + 1, :], (1, 0, 2))
            for k, step in enumerate(recurrence.fetch(first, watch(V) if watch else None), first):
                self._scalars.append(checked_squares(step[:, :2]))
                if k == 0:
                    monitor = Monitor(step, self._alpha)
                else:
                    monitor.advance(step)
                yield k, monitor

    def solve(self, k: int, count: int, rtol: float) -> Array:
        """The solutions of the first `count` recurrences after k steps, by the SVD of each B.

        Singular values below `rtol` times the largest are dropped.
        """
        scalars, y = np.array(self._scalars), np.zeros((count, k))
        for i in range(count if k else 0):
            U, s, Vt = CPU.svd(bidiagonal(scalars[:, i, 0], scalars[:, i, 1], k))
            kept = s > rtol * s[0]
            y[i] = (scalars[0, i, 1] * U[0, kept] / (s[kept] + self._alpha / s[kept])) @ Vt[kept]
        return self._recurrence.combine(y)
