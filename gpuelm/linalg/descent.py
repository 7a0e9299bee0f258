"""Minimising ``Σ w loss(y, dᵀx) + alpha ‖x‖²`` by L-BFGS, at one pass over the rows d a step.

Its first guess at the Hessian is the Gram matrix of the rows, weighted by the loss's curvature, or
that of their sketch. One such matrix serves many steps and ridges. It is made again only when the
curvature has moved to other rows.
"""

from collections import deque
from collections.abc import Callable
from functools import partial, reduce
from operator import iadd

import numpy as np

from gpuelm._progress import SILENT
from gpuelm.backend import Array, Backend
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.leverage import LARGEST_ESTIMATE, leverage_of
from gpuelm.linalg.losses import Loss
from gpuelm.linalg.operators import BlockOperator, Hashing, RereadOperator
from gpuelm.linalg.problem import Blocks, Problem
from gpuelm.linalg.rounding import rounding_floor
from gpuelm.planner.blocks import keep
from gpuelm.planner.memory import descent_bytes
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.planner.shape import Shape

_MEMORY, _MOST_CUTS = 12, 20
# The Gram matrix is out of date once the curvature has drifted by the first share. A solve that
# takes the second number of passes renews it anyway.
_DRIFT, _STALLED = 0.4, 16
_Statistic = Callable[[BlockOperator, Blocks, Array], Array]


class Sampled:
    """Some rows' unweighted design matrix D, targets Y and weights, and those they stand for."""

    def __init__(self, problem: Problem) -> None:
        self.rows = rows = problem.validation_rows(SAMPLE_ROWS)
        self.backend, shape, block = problem.backend, problem.shape, rows.problem.gather()
        root = self.backend.nonzero_or_one(block[:, shape.n_columns : shape.n_columns + 1])
        block /= root
        self.D = self.backend.contiguous(block[:, : shape.n_unknowns])
        self.Y = self.backend.cast(block[:, shape.n_columns + 1 :], "float64")

    def outputs(self, x: Array) -> Array:
        backend = self.backend
        return backend.cast(self.D @ backend.cast(x, backend.dtype_of(self.D)), "float64")


class Sums:
    """Sums over all of a problem's rows. Local ones are kept from pass to pass if they fit."""

    def __init__(self, problem: Problem, hashing: Hashing | None) -> None:
        self.problem, self.hashing, self.sampled = problem, hashing, Sampled(problem)
        held = descent_bytes(problem.shape, hashing.size if hashing else 0)
        self._operator = BlockOperator(problem, keep(problem.shape, problem.budget.less(held)))
        self.n_passes = 0

    def __call__(self, statistic: _Statistic, x: Array, held: int = 0) -> Array:
        """Each worker holds `held` bytes."""
        problem, self.n_passes = self.problem, self.n_passes + 1
        problem.progress.advance(1, "passes")
        if problem.shape.local:
            return _sum(statistic, held, self._operator, x)
        return problem.total(partial(_sum_of_part, statistic, held), x)


def _sum(statistic: _Statistic, held: int, operator: BlockOperator, x: Array) -> Array:
    def task(blocks: Blocks) -> Array:
        with np.errstate(all="ignore"):  # a step that overflows is cut back
            return statistic(operator, blocks, x)

    return reduce(iadd, operator.scan(task, 1, held))


def _sum_of_part(statistic: _Statistic, held: int, problem: Problem, x: Array) -> Array:
    return _sum(statistic, held, RereadOperator(problem), x)


def _tiles(backend: Backend, shape: Shape, blocks: Blocks) -> Blocks:
    """Pieces that are still in cache for their second product."""
    step = max(64, backend.block_bytes // 2 // shape.row_bytes)
    for first, block in blocks:
        for start in range(0, n := block.shape[0], step):
            yield first + start, block[start : min(start + step, n), :]


def _entries(backend: Backend, n: int, k: int, tile: Array, x: Array) -> list[Array]:
    """The root of each row's weight, its k-th target and its output."""
    root, y, f = (backend.cast(v, "float64") for v in (tile[:, n], tile[:, n + 1 + k], tile @ x))
    divisor = backend.nonzero_or_one(root)
    return [root, y / divisor, f / divisor]


def _gradient(loss: Loss, k: int, operator: BlockOperator, blocks: Blocks, x: Array) -> Array:
    """The loss's gradient, and then its value."""
    backend, shape, xp = operator.backend, operator.shape, operator.backend.xp
    gradient, value = backend.zeros((shape.width,)), backend.zeros((1,))
    for _, tile in _tiles(backend, shape, blocks):
        root, y, f = _entries(backend, shape.n_columns, k, tile, x)
        pull = backend.cast(root * loss.slope(xp, y, f), shape.dtype)
        gradient += backend.cast(pull @ tile, "float64")
        value += root**2 @ loss.value(xp, y, f)
    return xp.concat([gradient[: shape.n_unknowns], value])


def _curved(
    loss: Loss,
    k: int,
    unit: float,
    hashing: Hashing | None,
    operator: BlockOperator,
    blocks: Blocks,
    x: Array,
) -> Array:
    """The sketch, or else the Gram matrix, of rows weighted by their curvature over `unit`."""
    backend, shape, xp = operator.backend, operator.shape, operator.backend.xp

    def weighted() -> Blocks:
        for first, tile in _tiles(backend, shape, blocks):
            curvature = loss.curvature(xp, *_entries(backend, shape.n_columns, k, tile, x)[1:])
            root = xp.sqrt(xp.clip(curvature / unit, 1e-12, 1e12))
            yield first, tile[:, : shape.n_unknowns] * backend.cast(root[:, None], shape.dtype)

    out = backend.zeros(
        (hashing.size if hashing else shape.n_unknowns, shape.n_unknowns), shape.dtype
    )
    if hashing:
        return hashing.add(backend, out, weighted(), SILENT)
    for _, tile in weighted():
        backend.syrk(tile, out)
    return out


class Descent:
    """The unknowns `x` of output k, which each call of ``minimise`` moves on."""

    def __init__(self, sums: Sums, k: int, x: Array, loss: Loss) -> None:
        self.sums, self.x, self._k, self._shape = sums, x, k, sums.problem.shape
        self._backend, self._xp = sums.problem.backend, sums.problem.backend.xp
        self._is_penalised = np.arange(self._shape.n_unknowns) < self._shape.n_columns
        self._last: tuple[Loss, Array, Array] | None = None
        self._renew(loss)

    def _padded(self, x: Array) -> Array:
        zeros = self._backend.zeros((self._shape.width - x.shape[0],))
        return self._backend.cast(self._xp.concat([x, zeros]), self._shape.dtype)

    def _curvature(self, loss: Loss) -> tuple[Array, Array]:
        """That of the sampled rows over its mean, and the mean."""
        xp, sampled = self._xp, self.sums.sampled
        curvature = loss.curvature(xp, sampled.Y[:, self._k], sampled.outputs(self.x))
        mean = sampled.rows.represented @ curvature / xp.sum(sampled.rows.represented)
        return curvature / mean, mean

    def _renew(self, loss: Loss) -> None:
        backend, shape, hashing = self._backend, self._shape, self.sums.hashing
        self._pattern, mean = self._curvature(loss)
        statistic = partial(_curved, loss, self._k, float(mean), hashing)
        held = (hashing.size if hashing else shape.width) * shape.row_bytes
        self._gram = self.sums(statistic, self._padded(self.x), held)
        if hashing:
            sketch, self._gram = self._gram, backend.zeros((shape.n_unknowns,) * 2, shape.dtype)
            backend.syrk(sketch, self._gram)
        self.diagonal = diagonal_of(backend, self._gram)
        ones = self.diagonal[-1] if shape.intercept else np.inf
        self.floor = 3 * rounding_floor(self.diagonal, shape.dtype, ones)
        self._renewed_at = self.sums.n_passes

    def _is_outdated(self, loss: Loss, drift: float) -> bool:
        xp, weight = self._xp, self.sums.sampled.rows.represented
        return bool(
            weight @ xp.abs(self._curvature(loss)[0] - self._pattern) > drift * xp.sum(weight)
        )

    def mean_curvature(self, loss: Loss) -> float:
        return float(self._curvature(loss)[1])

    def _factorise(self, loss: Loss, alpha: float) -> None:
        self._mean = self.mean_curvature(loss)
        penalty = 2 * alpha / self._mean * self._is_penalised
        self._factor = Factor.of(self._backend, self._gram, penalty, self.floor, self._shape.dtype)

    def _precondition(self, v: Array) -> Array:
        size = self._backend.nonzero_or_one(self._xp.max(self._xp.abs(v)))  # for float32's range
        return self._factor.solve((v / size)[None, :])[0, :] * (size / self._mean)

    def _evaluate(self, loss: Loss, penalty: Array, x: Array) -> tuple[Array, Array]:
        """The objective and its gradient."""
        if self._last is None or self._last[0] != loss or self._last[1] is not x:
            self._last = loss, x, self.sums(partial(_gradient, loss, self._k), self._padded(x))
        found = self._last[2]
        return found[-1] + (penalty * x) @ x, found[:-1] + 2 * penalty * x

    def _direction(self, gradient: Array, pairs: "deque[tuple[Array, ...]]") -> Array:
        """The two-loop recursion, for pairs of a step s and the gradient's change t over it."""
        q, along = gradient, []
        for s, t, product in reversed(pairs):
            along.append(s @ q / product)
            q = q - along[-1] * t
        q = self._precondition(q)
        if pairs:
            _, t, product = pairs[-1]
            q = q * (product / self._backend.nonzero_or_one(t @ self._precondition(t)))
        for (s, t, product), a in zip(pairs, reversed(along), strict=True):
            q = q + (a - t @ q / product) * s
        return -q

    def minimise(self, loss: Loss, alpha: float, excess: float, most_steps: int) -> bool:
        """Step until the quadratic model promises to gain less than `excess`. Say if it came to.

        Every step lowers the objective, so `x` is the best iterate either way.
        """
        backend, sums, pairs = self._backend, self.sums, deque[tuple[Array, ...]](maxlen=_MEMORY)
        penalty, least_age = backend.upload(alpha * self._is_penalised), 6 if sums.hashing else 3
        value, gradient = self._evaluate(loss, penalty, self.x)
        start = sums.n_passes
        for number in range(most_steps + 1):
            age = sums.n_passes - self._renewed_at
            is_stalled = min(age, sums.n_passes - start) >= _STALLED
            if renews := age >= least_age and self._is_outdated(
                loss, 0.02 if is_stalled else _DRIFT
            ):
                self._renew(loss)
                pairs.clear()
            if renews or not number:
                self._factorise(loss, alpha)
            direction, length = self._direction(gradient, pairs), 1.0
            first, plain = map(
                float, backend.fetch(gradient @ direction, gradient @ self._precondition(gradient))
            )
            if max(-first, plain / 2) <= 2 * excess:
                return True
            for _ in range(_MOST_CUTS if number < most_steps else 0):
                x = self.x + length * direction
                with np.errstate(all="ignore"):
                    lower, turned = self._evaluate(loss, penalty, x)
                    slope, gain = map(float, backend.fetch(turned @ direction, value - lower))
                # On a convex function a slope that is still negative proves a gain.
                if np.isfinite(slope) and (slope <= 0 or (gain > 0 and slope < -first)):
                    break
                length *= min(0.5, max(0.1, first / (first - slope)))
            else:
                return False
            if slope - first > -1e-6 * first:
                pairs.append((x - self.x, turned - gradient, length * (slope - first)))
            self.x, value, gradient = x, lower, turned
        return False

    def influence(self, loss: Loss, alpha: float, seed: int) -> Array:
        """For each sampled row, ``w dᵀ M⁻¹ d``, where M is the Hessian of the other rows.

        By one Newton step, leaving the row out moves its output by that times the loss's slope.
        """
        backend, xp, sampled = self._backend, self._xp, self.sums.sampled
        if self._is_outdated(loss, _DRIFT):
            self._renew(loss)
            self._factorise(loss, alpha)
        is_exact = self.sums.hashing is None and len(sampled.rows) < 3 * self._shape.n_unknowns
        measure = leverage_of(
            backend, self._factor, self._shape.n_unknowns, None if is_exact else seed
        )
        own = sampled.rows.weight * backend.cast(measure(sampled.D)[:, 0], "float64")
        leverage = xp.minimum(own * self._pattern, 0.999 if is_exact else LARGEST_ESTIMATE)
        return own / (1 - leverage) / self._mean
