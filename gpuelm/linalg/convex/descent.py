"""Minimising ``Σ w loss(y, dᵀx) + alpha ‖x‖²`` by L-BFGS, at one pass over the rows d a step.

Its first guess at the Hessian is the Gram matrix of the rows, weighted by the loss's curvature, or
that of their sketch. One such matrix serves many steps and ridges. It is made again only when the
curvature has moved to other rows.

Several quantiles are Q such problems, a row of x each. They step together, and share each pass and
the Gram matrix of their mean curvature.
"""

from collections import deque
from collections.abc import Callable
from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from gpuelm._progress import SILENT
from gpuelm.backend import Array, Backend
from gpuelm.linalg.convex.losses import Loss
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.leverage import LARGEST_ESTIMATE, leverages_of
from gpuelm.linalg.operators import BlockOperator, Hashing, RereadOperator
from gpuelm.linalg.problem import Blocks, Problem
from gpuelm.linalg.rounding import rounding_floor
from gpuelm.planner.blocks import keep
from gpuelm.planner.memory import descent_bytes
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.planner.shape import Shape

_HISTORY = 12
_MAX_BACKTRACKS = 20
# The Gram matrix is made again once this share of the curvature has moved to other rows.
_DRIFT = 0.4
# After this many passes with one Gram matrix, almost any drift is enough.
_STALLED = 16
_Statistic = Callable[[BlockOperator, Blocks, Array], Array]


class Sampled:
    """A problem's validation rows, unweighted: D on the device, and Y, (m, K), on the host."""

    def __init__(self, problem: Problem) -> None:
        self.rows = problem.validation_rows(SAMPLE_ROWS)
        self._backend, self._dtype = problem.backend, problem.shape.dtype
        block, n = self.rows.problem.gather(), problem.shape.n_columns
        block /= problem.backend.nonzero_or_one(block[:, n : n + 1])
        self.D = problem.backend.contiguous(block[:, : problem.shape.n_unknowns])
        self.Y = np.array(problem.backend.fetch(block[:, n + 1 :])[0])

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """(m, Q)"""
        return self._backend.fetch(self.D @ self._backend.upload(x, self._dtype).T)[0]


class Sums:
    """Sums over all of a problem's rows. Local ones are kept from pass to pass if they fit."""

    def __init__(self, problem: Problem, hashing: Hashing | None) -> None:
        self.problem, self.hashing, self.sampled = problem, hashing, Sampled(problem)
        held = descent_bytes(problem.shape, hashing.size if hashing else 0)
        self._operator = BlockOperator(problem, keep(problem.shape, problem.budget.less(held)))
        self.n_passes = 0

    def __call__(self, statistic: _Statistic, x: np.ndarray, held: int = 0) -> Array:
        """One pass at the unknowns x, in which each worker holds `held` bytes."""
        problem = self.problem
        padded = np.pad(x, [(0, 0), (0, problem.shape.width - x.shape[1])])
        x = problem.backend.upload(padded, problem.shape.dtype)
        self.n_passes += 1
        problem.progress.advance(1, "passes")
        if problem.shape.local:
            return _sum(statistic, held, self._operator, x)
        return problem.total(partial(_sum_of_part, statistic, held), x)


def _sum(statistic: _Statistic, held: int, operator: BlockOperator, x: Array) -> Array:
    def task(blocks: Blocks) -> Array:
        with np.errstate(all="ignore"):  # a step that overflows is cut back
            return statistic(operator, blocks, x)

    return reduce(iadd, operator.scan(task, x.shape[0], held))


def _sum_of_part(statistic: _Statistic, held: int, problem: Problem, x: Array) -> Array:
    return _sum(statistic, held, RereadOperator(problem), x)


def _tiles(backend: Backend, shape: Shape, blocks: Blocks) -> Blocks:
    """Pieces that are still in cache for their second product."""
    step = max(64, backend.block_bytes // 2 // shape.row_bytes)
    for first, block in blocks:
        for start in range(0, block.shape[0], step):
            yield first + start, block[start : min(start + step, block.shape[0]), :]


def _entries(backend: Backend, n: int, k: int, tile: Array, x: Array) -> list[Array]:
    """The root of each row's weight and its k-th target, (n, 1), and its outputs, (n, Q)."""
    columns = tile[:, n : n + 1], tile[:, n + 1 + k : n + 2 + k], tile @ x.T
    root, y, f = (backend.cast(column, "float64") for column in columns)
    divisor = backend.nonzero_or_one(root)
    return [root, y / divisor, f / divisor]


def _gradient(loss: Loss, k: int, operator: BlockOperator, blocks: Blocks, x: Array) -> Array:
    """In each of Q rows, the loss's gradient and then its value."""
    backend, shape, xp = operator.backend, operator.shape, operator.backend.xp
    gradient, value = backend.zeros(x.shape), backend.zeros((x.shape[0], 1))
    for _, tile in _tiles(backend, shape, blocks):
        root, y, f = _entries(backend, shape.n_columns, k, tile, x)
        pull = backend.cast(root * loss.slope(xp, y, f), shape.dtype)
        gradient += backend.cast(pull.T @ tile, "float64")
        value += loss.value(xp, y, f).T @ root**2
    return xp.concat([gradient[:, : shape.n_unknowns], value], axis=1)


def _curved(
    loss: Loss,
    k: int,
    units: np.ndarray,
    hashing: Hashing | None,
    operator: BlockOperator,
    blocks: Blocks,
    x: Array,
) -> Array:
    """The sketch, or the Gram matrix, of rows weighted by their mean curvature in `units`."""
    backend, shape, xp = operator.backend, operator.shape, operator.backend.xp
    shares = backend.upload(1 / (len(units) * units))

    def weighted() -> Blocks:
        for first, tile in _tiles(backend, shape, blocks):
            curvature = loss.curvature(xp, *_entries(backend, shape.n_columns, k, tile, x)[1:])
            root = xp.sqrt(xp.clip(curvature @ shares, 1e-12, 1e12))
            yield first, tile[:, : shape.n_unknowns] * backend.cast(root, shape.dtype)

    height = hashing.size if hashing else shape.n_unknowns
    out = backend.zeros((height, shape.n_unknowns), shape.dtype)
    if hashing:
        return hashing.add(backend, out, weighted(), SILENT)
    for _, tile in weighted():
        backend.syrk(tile, out)
    return out


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Row by row: (Q, 1)."""
    return np.vecdot(a, b)[:, None]


class Descent:
    """Output k's unknowns `x`, (Q, n_unknowns), on the host, which ``minimise`` moves on."""

    def __init__(self, sums: Sums, k: int, x: np.ndarray, loss: Loss) -> None:
        self.sums, self.x, self._k = sums, x, k
        self._backend, self._shape = sums.problem.backend, sums.problem.shape
        self._is_penalised = np.arange(self._shape.n_unknowns) < self._shape.n_columns
        #: The latest pass: its loss, its unknowns, and the gradient and value that it gave.
        self._last: tuple[Loss, np.ndarray, np.ndarray] | None = None
        self._renew(loss)

    def _curvature(self, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
        """The sampled rows' curvatures over their means, (m, Q), and those means, (Q, 1)."""
        sampled = self.sums.sampled
        curvature = loss.curvature(np, sampled.Y[:, [self._k]], sampled.outputs(self.x))
        means = np.average(curvature, axis=0, weights=sampled.rows.represented)
        return curvature / means, means[:, None]

    def mean_curvature(self, loss: Loss) -> float:
        return float(self._curvature(loss)[1].mean())

    def _renew(self, loss: Loss) -> None:
        """Make the Gram matrix for the curvature at x."""
        backend, shape, hashing = self._backend, self._shape, self.sums.hashing
        self._pattern, means = self._curvature(loss)
        held = (hashing.size if hashing else shape.width) * shape.row_bytes
        self._gram = self.sums(partial(_curved, loss, self._k, means, hashing), self.x, held)
        if hashing:
            sketch, self._gram = self._gram, backend.zeros((shape.n_unknowns,) * 2, shape.dtype)
            backend.syrk(sketch, self._gram)
        self.diagonal = diagonal_of(backend, self._gram)
        ones = self.diagonal[-1] if shape.intercept else np.inf
        self.floor = 3 * rounding_floor(self.diagonal, shape.dtype, ones)
        self._renewed_at = self.sums.n_passes

    def _drift(self, loss: Loss) -> float:
        change = np.abs(np.mean(self._curvature(loss)[0] - self._pattern, axis=1))
        return float(np.average(change, weights=self.sums.sampled.rows.represented))

    def _factorise(self, loss: Loss, alpha: float) -> None:
        self._means = self._curvature(loss)[1]
        penalty = 2 * alpha / self._means.mean() * self._is_penalised
        self._factor = Factor.of(self._backend, self._gram, penalty, self.floor, self._shape.dtype)

    def _precondition(self, v: np.ndarray) -> np.ndarray:
        backend, size = self._backend, np.abs(v).max() or 1.0  # for float32's range
        solved = backend.to_host(self._factor.solve(backend.upload(v / size)))
        return solved * (size / self._means)

    def _evaluate(
        self, loss: Loss, penalty: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The objectives, (Q, 1), and their gradients."""
        if self._last is None or self._last[0] != loss or self._last[1] is not x:
            sums = self.sums(partial(_gradient, loss, self._k), x)
            self._last = loss, x, self._backend.to_host(sums)
        sums = self._last[2]
        return sums[:, -1:] + _dot(penalty * x, x), sums[:, :-1] + 2 * penalty * x

    def _direction(self, gradient: np.ndarray, pairs: "deque[tuple[Any, ...]]") -> np.ndarray:
        """The two-loop recursion, for each step s, the gradient's change t over it, and s·t."""
        q, along = gradient, []
        for s, t, product in reversed(pairs):
            along.append(_dot(s, q) / product)
            q = q - along[-1] * t
        q = self._precondition(q)
        if pairs:
            _, t, product = pairs[-1]
            curvature = _dot(t, self._precondition(t))
            q = q * (product / np.where(curvature > 0, curvature, product))
        for (s, t, product), a in zip(pairs, reversed(along), strict=True):
            q = q + (a - _dot(t, q) / product) * s
        return -q

    def _search(
        self, loss: Loss, penalty: np.ndarray, direction: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Backtrack along each direction until it gains. Return the unknowns and the gradients."""
        value, gradient = self._evaluate(loss, penalty, self.x)
        first_slope, length = _dot(gradient, direction), np.ones_like(value)
        for _ in range(_MAX_BACKTRACKS):
            x = self.x + length * direction
            with np.errstate(all="ignore"):
                new_value, new_gradient = self._evaluate(loss, penalty, x)
                slope = _dot(new_gradient, direction)
                cut = np.fmin(0.5, np.fmax(0.1, first_slope / (first_slope - slope)))
            # On a convex function a slope that is still negative proves a gain.
            is_proved = (slope <= 0) & loss.is_convex
            is_lower = (new_value < value) & (slope < -first_slope)
            has_gained = ((is_proved | is_lower) & np.isfinite(slope)) | (first_slope == 0)
            if has_gained.all():
                return x, new_gradient
            length = np.where(has_gained, length, cut * length)
        return None

    def minimise(self, loss: Loss, alpha: float, excess: float, max_steps: int) -> bool:
        """Step until each quadratic model promises a gain under `excess`. Return whether they did.

        Every step lowers the objective, so `x` is the best iterate either way.
        """
        sums, pairs = self.sums, deque[tuple[Any, ...]](maxlen=_HISTORY)
        penalty, least_age = alpha * self._is_penalised, 6 if sums.hashing else 3
        gradient = self._evaluate(loss, penalty, self.x)[1]
        start = sums.n_passes
        for number in range(max_steps + 1):
            age = sums.n_passes - self._renewed_at
            is_stalled = min(age, sums.n_passes - start) >= _STALLED
            renews = age >= least_age and self._drift(loss) > (0.02 if is_stalled else _DRIFT)
            if renews:
                self._renew(loss)
                pairs.clear()
            if renews or number == 0:
                self._factorise(loss, alpha)
            direction = self._direction(gradient, pairs)
            plain = _dot(gradient, self._precondition(gradient)) / 2
            is_done = np.maximum(-_dot(gradient, direction), plain) <= 2 * excess
            if is_done.all():
                return True
            step = number < max_steps and self._search(loss, penalty, direction * ~is_done)
            if not step:
                return False
            s, t = step[0] - self.x, step[1] - gradient
            is_curved = _dot(s, t) > -1e-6 * _dot(s, gradient)
            if is_curved.any():
                pairs.append((s * is_curved, t * is_curved, np.where(is_curved, _dot(s, t), 1.0)))
            self.x, gradient = step
        return False

    def influence(self, loss: Loss, alpha: float, seed: int) -> np.ndarray:
        """For each sampled row and level, ``w dᵀ M⁻¹ d``, where M is the Hessian of the other rows.

        By one Newton step, leaving the row out moves its output by that times the loss's slope.
        """
        sampled, order = self.sums.sampled, self._shape.n_unknowns
        if self._drift(loss) > _DRIFT:
            self._renew(loss)
            self._factorise(loss, alpha)
        is_exact = self.sums.hashing is None and len(sampled.rows) < 3 * order
        leverages = leverages_of(self._backend, self._factor, order, None if is_exact else seed)
        weighted = (sampled.rows.weight * self._backend.fetch(leverages(sampled.D))[0])[:, None]
        leverage = np.minimum(weighted * self._pattern, 0.999 if is_exact else LARGEST_ESTIMATE)
        return weighted / (1 - leverage) / self._means.T
