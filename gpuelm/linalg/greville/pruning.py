"""Removing columns from a fit by downdates, the least useful first.

Without column j, the basis loses one direction w: that of row j of R⁻¹. The squared residual then
rises by ``‖x_j‖² / ‖row j‖²``, and the fit's rank-one update runs backwards for the vector ``Q w``.
Plane rotations find w stably, and keep R triangular.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from gpuelm.linalg.greville.fit import LOO, GrowingFit

# The removals to try past the best one so far.
_PATIENCE = 64
# Downdated squared lengths are worked out afresh once one has fallen to this share.
_STALE = 1e-8


class _Triangle:
    """The columns that are `left` are ``Q @ rotation @ R``."""

    def __init__(self, fit: GrowingFit) -> None:
        self.left = fit.independent
        self._rotation, self._R = np.eye(len(self.left), order="F"), np.array(fit.R, order="F")

    def remove(self, position: int) -> np.ndarray:
        """Remove a column, and return the direction that goes with it."""
        self._rotation, self._R = qr_delete(
            self._rotation, self._R, position, which="col", overwrite_qr=True, check_finite=False
        )
        self.left = np.delete(self.left, position)
        return self._rotation[:, len(self.left)].copy()

    def solve(self, T: np.ndarray | None) -> np.ndarray:
        """The pseudoinverse of the columns left, in the basis Q, or its product with T."""
        size = len(self.left)
        rotation = self._rotation[:, :size].T
        sides = rotation if T is None else rotation @ T
        return solve_triangular(self._R[:size], sides, check_finite=False)


def _removals(fit: GrowingFit, n_fixed: int, first: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each column to remove and its direction: those in `first`, then the least useful."""
    triangle = _Triangle(fit)
    for column in first:
        yield column, triangle.remove(int(np.searchsorted(triangle.left, column)))
    while np.count_nonzero(triangle.left >= n_fixed) > 1:
        inverse, columns = triangle.solve(None), triangle.left
        x, lengths = inverse @ fit.t, np.sum(inverse**2, axis=1)
        limits, rows = _STALE * lengths, np.flatnonzero(columns >= n_fixed)
        while len(rows) > 1:
            cheapest = np.argmin(np.sum(x[rows] ** 2, axis=1) / lengths[rows])
            column, rows = columns[rows[cheapest]], np.delete(rows, cheapest)
            w = triangle.remove(int(np.searchsorted(triangle.left, column)))
            yield column, w
            change = inverse @ w
            x -= np.outer(change, w @ fit.t)
            lengths -= change**2
            if not (lengths[rows] > limits[rows]).all():
                break


def prune(
    fit: GrowingFit,
    n_fixed: int,
    copies: np.ndarray,
    acceptable: Callable[[np.ndarray], bool],
    block: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns that earn their place, and their weights. This uses the fit up.

    Dependent columns and `copies` go, and then as many as give the least leave-one-out error with
    scores that are `acceptable`. The first `n_fixed` columns stay, and at least one other. `block`
    directions at a time are brought back to the rows.
    """
    backend, xp = fit.backend, fit.backend.xp
    copies = np.intersect1d(copies, fit.independent)
    removals = _removals(fit, n_fixed, copies)
    removed: list[int] = []
    best, least = 0, fit.read_scores(backend.to_host(fit.scores())[None, :])[0, LOO]
    while len(removed) < max(best, len(copies)) + _PATIENCE:
        if not (batch := list(islice(removals, block))):
            break
        W = np.array([w for _, w in batch])
        vectors, updates = backend.upload(W, fit.basis.dtype) @ fit.basis.Q, []
        for i, t in enumerate(W @ fit.t):
            fit.restore(vectors[i : i + 1, :], t[None, :])
            updates.append(fit.scores())
        table = fit.read_scores(backend.to_host(xp.stack(updates)))
        for (column, _), scores in zip(batch, table, strict=True):
            removed.append(column)
            if acceptable(scores) and (len(removed) <= len(copies) or scores[LOO] <= least):
                best, least = len(removed), scores[LOO]
    del removals
    triangle = _Triangle(fit)
    for column in removed[:best]:
        triangle.remove(int(np.searchsorted(triangle.left, column)))
    weights = np.zeros((fit.t.shape[1], fit.n_columns))
    if len(triangle.left):
        weights[:, triangle.left] = triangle.solve(fit.t).T
    free = triangle.left[triangle.left >= n_fixed]
    kept = np.concatenate([np.arange(n_fixed), free if len(free) else [n_fixed]])
    return kept, weights[:, kept]
