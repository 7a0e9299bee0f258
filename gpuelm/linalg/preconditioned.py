"""Ridge regression by bidiagonalization, preconditioned with an approximate Gram matrix.

If ``F Fᵀ`` is that matrix plus the ridge, then ``[D; sqrt(alpha) I] F⁻ᵀ`` has singular
values near 1 whatever the design matrix D, and each step cuts the error by a fixed factor.
"""

from dataclasses import dataclass

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import Array
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.half import half_gram
from gpuelm.linalg.operators import Hashing, Operator
from gpuelm.linalg.projected import Projection
from gpuelm.linalg.recurrence import Recurrence
from gpuelm.linalg.rounding import rank_tolerance, rounding_floor
from gpuelm.planner.costs import TOLERANCES

MAX_STEPS = 100
# About the least squared singular value that a sketch of twice the columns leaves.
_LEAST_EIGENVALUE = 1 / 3


@dataclass(frozen=True, eq=False)
class _InverseRoot:
    """Stands in for a factor where the ridge is too small for one: ``F⁻ᵀ = matrix.T``."""

    matrix: Array

    def half_solve(self, B: Array, *, transposed: bool = False) -> Array:
        return B @ (self.matrix if transposed else self.matrix.T)


@dataclass(frozen=True, eq=False)
class Iterate:
    """`coef` is (K, n_unknowns) on the device, and `objective` (K,) on the host.

    `gain` is the share of the starting objective that the steps removed.
    """

    coef: Array
    objective: np.ndarray
    gain: float
    n_steps: int
    converged: bool
    factor: Factor | _InverseRoot


class PreconditionedRidge:
    """Solves for any ridge. `gram` is near the operator's, and `is_half` if made from float16."""

    def __init__(self, operator: Operator, gram: Array, is_half: bool) -> None:
        self.operator, self._gram, shape = operator, gram, operator.shape
        self.diagonal = diagonal_of(operator.backend, gram)
        # The factor's own rounding adds to the Gram matrix's.
        ones = self.diagonal[shape.n_columns] or np.inf
        self._floor = 3 * rounding_floor(self.diagonal[: shape.n_unknowns], shape.dtype, ones)
        self.least_ridge = float(np.median(self._floor[: shape.n_columns]))
        # A proposal from float16 is held to the whole bound, as there is a better way behind it.
        self._most_weakness = 1e30 if is_half else 1e3

    def _preconditioner(
        self, alpha: float, penalty: np.ndarray
    ) -> tuple[Factor | _InverseRoot, np.ndarray]:
        """A factor, and for each unknown the surplus of its ridge, times its ratio to alpha.

        Where rounding forced a ridge above alpha, a direction may be weakened by up to their ratio:
        by as much as the surplus ridge accounts for its length under the factor.
        """
        backend, shape, p = self.operator.backend, self.operator.shape, len(penalty)
        factor = Factor.of(backend, self._gram[:p, :p], penalty, self._floor, shape.dtype)
        ratio = factor.ridge / np.maximum(alpha, factor.ridge / self._most_weakness)
        return factor, (factor.ridge - penalty) * ratio * (np.arange(p) < shape.n_columns)

    def solve(
        self, alpha: float, start: Array | None, tol: float | None, max_steps: int | None
    ) -> Iterate:
        """Iterate from `start`, or else from the solution of the approximate problem.

        It stops once ``‖gradient‖² / least eigenvalue``, which bounds how far the objective is
        above its minimum, is at most `tol` times the objective for every output.
        """
        operator, backend, shape = self.operator, self.operator.backend, self.operator.shape
        xp, K, n, p = backend.xp, shape.n_targets, shape.n_columns, shape.n_unknowns
        tol, most = tol or TOLERANCES[shape.dtype], max_steps or MAX_STEPS
        penalty = np.where(np.arange(p) < n, alpha, 0.0)
        factor, surplus = self._preconditioner(alpha, penalty)

        def half_solve(B: Array, transposed: bool = False) -> Array:
            return backend.cast(factor.half_solve(B, transposed=transposed), "float64")

        def weakness(V: Array, _: Array) -> Array:
            if not surplus.any():
                return backend.zeros((V.shape[0], K))
            X = half_solve(xp.reshape(V, (-1, p)), True)
            return xp.reshape((X * X) @ backend.upload(surplus), (-1, K))

        if start is None and isinstance(factor, Factor):
            start = factor.solve(self._gram[n + 1 :, :p])
        elif start is None:
            start = backend.zeros((K, p))
        root = backend.upload(np.sqrt(penalty))
        U, below = operator.vectors(K), backend.zeros((K, p))
        padding = backend.zeros((K, shape.width - p))

        def swept(X: Array, targets: Array, scale: Array) -> Array:
            above = operator.sweep(xp.concat([X, targets], axis=1), U, scale)
            below[...] = root * X - scale[:, None] * below
            squares = above[:, -1:] + xp.sum(below * below, axis=1, keepdims=True)
            return xp.concat([half_solve(above[:, :p] + root * below), squares], axis=1)

        # The recurrence starts from D x - y, so its solution is to be subtracted from x.
        minus_targets = backend.upload(-np.eye(K, shape.width - p, shape.width - p - K))
        started = swept(start, minus_targets, backend.zeros((K,)))
        recurrence = Recurrence(
            backend, lambda V, s: swept(half_solve(V, True), padding, s), started, shape.eps, most
        )
        noise = (4 * shape.eps) ** 2 * self.diagonal[n + 1 :]
        projection = Projection(recurrence, 0.0)
        for k, monitor, weak in projection.run(weakness, operator.stride):  # noqa: B007
            excess = monitor.gradient**2 * (1 + weak) / _LEAST_EIGENVALUE
            if converged := bool((excess <= tol * monitor.objective + noise).all()):
                break
        coef = start - half_solve(projection.solve(k, K, 4 * shape.eps), True)
        gain = float(1 - monitor.objective.sum() / (monitor.start.sum() or 1.0)) if k else 0.0
        return Iterate(coef, monitor.objective, gain, k, converged, factor)


class SketchedRidge(PreconditionedRidge):
    """Takes its Gram matrix from a sketch of the operator."""

    def __init__(self, operator: Operator, size: int, seed: int, is_half: bool = False) -> None:
        backend, shape = operator.backend, operator.shape
        self.size = min(size, shape.n_rows)
        sketch = operator.sketch(Hashing(self.size, seed))
        if is_half:  # rounded in pieces that fit where the factor will be
            gram = half_gram(backend, sketch, max(64, shape.width // 4))
        else:
            gram = backend.zeros((shape.width, shape.width), shape.dtype)
            backend.syrk(sketch, gram)
        self._sketch = sketch if shape.dtype == "float64" else None
        super().__init__(operator, gram, is_half)

    def _preconditioner(
        self, alpha: float, penalty: np.ndarray
    ) -> tuple[Factor | _InverseRoot, np.ndarray]:
        if self._sketch is not None and alpha < self.least_ridge:
            return self._inverse_root, np.zeros_like(penalty)
        return super()._preconditioner(alpha, penalty)

    @cached_property
    def _inverse_root(self) -> _InverseRoot:
        """From the sketch's SVD, which resolves far smaller directions than its Gram matrix."""
        backend, shape = self.operator.backend, self.operator.shape
        assert self._sketch is not None
        _, s, Vt = backend.svd(backend.qr(self._sketch[:, : shape.n_unknowns]))
        s = backend.to_host(s)
        # What looks like the null space is scaled mildly. Rounding noise then stays out of it, and
        # yet the iteration finds any direction that the sketch lost.
        null = s <= rank_tolerance(shape.n_rows, shape.n_columns, shape.dtype) * s[0]
        return _InverseRoot(Vt / backend.upload(np.where(null, 1e-2 * s[0] or 1.0, s)[:, None]))
