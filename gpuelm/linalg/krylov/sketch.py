"""The sketch solver: ridge regression in a few passes, preconditioned by a sketch of the rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import Array
from gpuelm.linalg.choices import usual_ridge
from gpuelm.linalg.gram import Factor, diagonal_of
from gpuelm.linalg.half import half_gram
from gpuelm.linalg.krylov.preconditioned import Iterate, solve_preconditioned
from gpuelm.linalg.leverage import LARGEST_ESTIMATE, left_out, leverages_of, measure_rows
from gpuelm.linalg.operators import Hashing, Operator, operator_of
from gpuelm.linalg.problem import Problem, Solution
from gpuelm.linalg.rounding import lost_in_rounding, rank_tolerance, rounding_floor
from gpuelm.linalg.trials import Trials
from gpuelm.planner.blocks import keep
from gpuelm.planner.costs import TOLERANCES, cache_budget, sketch_size, sums_in_int16
from gpuelm.planner.memory import sketch_bytes
from gpuelm.planner.rows import SAMPLE_ROWS, calibration_rows
from gpuelm.planner.shape import Options

_MAX_STEPS = 100
# After this many steps, a factor from float16 has stalled.
_MAX_HALF_STEPS = 30
# For a weak signal, whose whole gain over the constant model may be within the usual tolerance.
_WEAK_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class _InverseRoot:
    """Stands in for a factor where the ridge is too small for one: ``F⁻ᵀ = matrix.T``."""

    matrix: Array
    ridge = 0.0

    def half_solve(self, B: Array, *, transposed: bool = False) -> Array:
        return B @ (self.matrix if transposed else self.matrix.T)


class SketchedRidge:
    """Solves for any ridge, with the Gram matrix of one sketch, summed as `options` allow."""

    def __init__(self, operator: Operator, size: int, options: Options) -> None:
        backend, shape = operator.backend, operator.shape
        self.operator, self._is_half = operator, options.gram_dtype == "float16"
        self.size = min(size, shape.n_rows)
        sketch = operator.sketch(Hashing(self.size, options.seed))
        if self._is_half:  # rounded in pieces that fit where the factor will be
            self._gram = half_gram(backend, sketch, max(64, shape.width // 4))
        else:
            self._gram = backend.zeros((shape.width, shape.width), shape.dtype)
            if sums_in_int16(shape.width, shape.dtype, options, backend.rates):
                backend.integer_syrk(sketch, self._gram, 16)
            else:
                backend.syrk(sketch, self._gram)
        self._sketch = sketch if shape.dtype == "float64" else None
        self.diagonal = diagonal_of(backend, self._gram)
        # The factor's own rounding adds to the Gram matrix's.
        ones = self.diagonal[shape.n_columns] or np.inf
        self._floor = 3 * rounding_floor(self.diagonal[: shape.n_unknowns], shape.dtype, ones)
        self.least_ridge = float(np.median(self._floor[: shape.n_columns]))

    def solve(
        self, alpha: float, tol: float | None, max_steps: int | None, start: Any = None
    ) -> tuple[Iterate, Any]:
        """Iterate from `start`, or from the sketch's own solution. Also return the factor."""
        backend, shape = self.operator.backend, self.operator.shape
        n, p = shape.n_columns, shape.n_unknowns
        factor: Any
        if self._sketch is not None and alpha < self.least_ridge:
            factor = self._inverse_root
            start = np.zeros((shape.n_targets, p)) if start is None else start
        else:
            penalty = np.where(np.arange(p) < n, alpha, 0.0)
            factor = Factor.of(backend, self._gram[:p, :p], penalty, self._floor, shape.dtype)
            if start is None:
                start = backend.to_host(factor.solve(self._gram[n + 1 :, :p]))
        max_steps = max_steps or (_MAX_HALF_STEPS if self._is_half else _MAX_STEPS)
        # float16 gets the strict stopping bound: if it fails, the caller retries in float32.
        largest_ratio = 1e30 if self._is_half else 1e3
        last = solve_preconditioned(
            self.operator, factor, self.diagonal, alpha, start, tol, max_steps, largest_ratio
        )
        return last, factor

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


class _Search:
    """Solves at one ridge after another, and estimates each one's leave-one-out error."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self._shape = shape = problem.shape
        self._options = options
        if options.alpha is None:
            self.rows = problem.validation_rows(SAMPLE_ROWS).stored()
        else:
            self.rows = problem.validation_rows(calibration_rows(shape.n_rows))
        backend, budget, entry = problem.backend, problem.budget, problem.entry_flops
        if problem.is_fused:
            budget = cache_budget(shape, options, backend, budget, entry)
        size = sketch_size(shape, options, backend, budget, entry)
        self._kept = keep(shape, budget.less(sketch_bytes(shape, options, size)))
        operator = operator_of(problem, self._kept)
        self.ridge = SketchedRidge(operator, size, options)
        self.diagonal = self.ridge.diagonal[: shape.n_columns]
        self.trials = Trials(self.rows, self.diagonal, options.outputs)
        self.iterates: dict[float, Iterate] = {}
        self.n_passes, self._total_weight = 1, 1.0
        problem.progress.stage("Iterating", 10, "passes")

    @property
    def converged(self) -> bool:
        return all(iterate.converged for iterate in self.iterates.values())

    def attempt(self, alpha: float) -> bool:
        """Add a trial, started from the nearest one. After one has failed, no more are made."""
        if not self.converged:
            return False
        options, start = self._options, None
        if self.iterates:
            nearest = min(self.iterates, key=lambda tried: abs(np.log(tried / alpha)))
            start = self.iterates[nearest].coef if alpha < 1e3 * self.diagonal.sum() else None
        last, factor = self.ridge.solve(alpha, options.tol, options.max_iter, start=start)
        self.iterates[alpha] = last
        self.n_passes += 1 + last.n_steps
        targets, residuals, leverage = self._measure(last.coef, factor)
        penalty = alpha * np.sum(last.coef[:, : self._shape.n_columns] ** 2, axis=1)
        in_sample = residuals, (last.objective - penalty) / self._total_weight
        loo = left_out(residuals, leverage, self._shape.dtype)
        self.trials.add(alpha, last.coef, targets, loo, in_sample)
        return True

    def _measure(self, coef: np.ndarray, factor: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As ``measure_rows``, with leverages from the sketch."""
        shape, rows, size = self._shape, self.rows, self.ridge.size
        seed = None if size == shape.n_rows else self._options.seed
        leverages = leverages_of(rows.problem.backend, factor, shape.n_unknowns, seed)
        targets, residuals, leverage = measure_rows(rows, coef, self._kept.spare, leverages)
        if size < shape.n_rows:
            # The inverse of a sketched Gram matrix is too large by 1 / (1 - freedom / size).
            freedom = (rows.represented / rows.weight) @ np.minimum(leverage, 2.0)
            leverage /= 1 + freedom * (1 / size - 1 / shape.n_rows)
            leverage = np.minimum(leverage, LARGEST_ESTIMATE)
        return targets, residuals, leverage

    def _start_again_for_a_weak_signal(self) -> None:
        """Solve to a finer tolerance from now on, and judge by exact training errors."""
        operator, shape, options = self.ridge.operator, self._shape, self._options
        backend, n, count = operator.backend, shape.n_columns, 1 + shape.n_targets
        columns = backend.upload(np.eye(count, shape.width, n))
        swept = operator.sweep(columns, operator.vectors(count), backend.zeros((count,)))
        sums, squares = backend.fetch(swept[:, n], swept[:, -1])
        self._total_weight = sums[0]
        variance = squares[1:] / sums[0] - shape.intercept * (sums[1:] / sums[0]) ** 2
        self.trials = Trials(self.rows, self.diagonal, options.outputs, variance)
        tol = options.tol or min(_WEAK_TOLERANCE, TOLERANCES[shape.dtype])
        self._options = replace(options, tol=tol)
        self.n_passes += 1

    def choose(self) -> Solution:
        least = self.ridge.least_ridge / 10
        start = max(usual_ridge(self.diagonal, self._shape.n_rows), 30 * least)
        walk = self.trials.walk(self.attempt, least, whole_decades=True)
        walk.try_near(start)
        if self.converged and self.trials.is_weak and len(self.rows) < self._shape.n_rows:
            self._start_again_for_a_weak_signal()
            walk = self.trials.walk(self.attempt, least, whole_decades=True)
        walk.descend_from(start)
        return self.trials.choose(self.attempt)


def solve_sketch(problem: Problem, options: Options) -> Solution:
    """Minimise ``‖A x + b - Y‖² + alpha ‖x‖²`` in ``O(L³)`` operations and a few passes."""
    search, alpha = _Search(problem, options), options.alpha
    if alpha is None:
        solution = search.choose()
        alpha = float(solution.ridges.min())
    else:
        search.attempt(alpha)
        residuals = search.rows.unweighted(search.trials.tried[0].residuals)
        solution = Solution(search.iterates[alpha].coef, residuals, np.array([alpha]))
    needs_precision = solution.needs_precision and alpha < search.ridge.least_ridge
    if search.converged and not needs_precision:
        last, norm = search.iterates[alpha], np.sqrt(search.diagonal.sum())
        needs_precision = lost_in_rounding(problem.shape, norm, last.coef, last.objective.sum())
    return replace(
        solution,
        n_iter=search.n_passes,
        needs_precision=needs_precision,
        converged=search.converged,
        gram_dtype=options.gram_dtype,
    )
