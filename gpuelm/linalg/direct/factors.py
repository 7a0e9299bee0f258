"""Choosing the ridge with a Cholesky factor of the Gram matrix for each one that is tried."""

from contextlib import suppress
from itertools import islice

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.choices import usual_ridge
from gpuelm.linalg.direct.ridge import RidgeFit, spare_memory
from gpuelm.linalg.gram import Rounding
from gpuelm.linalg.leverage import (
    correct_high,
    join_measures,
    left_out,
    leverages_of,
    queue_measures,
)
from gpuelm.linalg.problem import Solution, ValidationRows
from gpuelm.linalg.rounding import checked_squares, rounding_floor
from gpuelm.linalg.trials import Trials
from gpuelm.linalg.walk import decades_below
from gpuelm.planner.costs import estimates_leverages, trials_at_once
from gpuelm.planner.shape import Options, Outputs, Shape


class _Attempts:
    """Adds to `trials`. The factors of a few falling ridges share one wait for the device."""

    def __init__(
        self, gram: Array, shape: Shape, rows: ValidationRows, outputs: Outputs, rounding: Rounding
    ) -> None:
        self._gram, self._shape, self._rows, self._rounding = gram, shape, rows, rounding
        backend, n, p = rows.problem.backend, shape.n_columns, shape.n_unknowns
        diagonal, self._moments = backend.fetch(
            backend.xp.linalg.diagonal(gram), gram[n + 1 :, : n + 1]
        )
        self.diagonal = checked_squares(diagonal)
        weight, squares = diagonal[n], diagonal[n + 1 :]
        variance = (squares - shape.intercept * self._moments[:, n] ** 2 / weight) / weight
        is_sample = len(rows) < shape.n_rows
        self.trials = Trials(rows, diagonal[:n], outputs, variance if is_sample else None)
        self.least = float(np.median(rounding.floor(rounding_floor(diagonal[:p], shape.dtype))[:n]))
        if shape.dtype == "float64":  # closer to the floor, only an eigendecomposition is sound
            self.least *= 5
        self._lowest = np.inf
        self._ahead: dict[float, tuple[RidgeFit, list[np.ndarray]]] = {}

    def _fit_from(self, alpha: float) -> None:
        """Fit at this ridge and, if the walk is on its way down, at those it will try next."""
        backend, shape, rows = self._rows.problem.backend, self._shape, self._rows
        count = trials_at_once(shape, backend) if alpha < self._lowest else 1
        seed, queued = 0 if estimates_leverages(shape) else None, {}
        for ridge in [alpha, *decades_below(alpha, self.least)][:count]:
            self._lowest = min(self._lowest, ridge)
            with suppress(np.linalg.LinAlgError):
                fit = RidgeFit(
                    backend, self._gram, shape, ridge, self._rounding, diagonal=self.diagonal
                )
                leverages = leverages_of(backend, fit.factor, shape.n_unknowns, seed)
                measures = queue_measures(rows, fit.queued_coef, spare_memory(rows), leverages)
                queued[ridge] = fit, [fit.queued_coef, *measures]
        fetched = iter(backend.fetch(*(a for _, arrays in queued.values() for a in arrays)))
        for ridge, (fit, arrays) in queued.items():
            self._ahead[ridge] = fit, list(islice(fetched, len(arrays)))

    def __call__(self, alpha: float) -> bool:
        if alpha not in self._ahead:
            self._fit_from(alpha)
        if alpha not in self._ahead:
            return False
        fit, (coef, *measures) = self._ahead.pop(alpha)
        if not np.isfinite(coef).all():
            return False
        shape, n, p = self._shape, self._shape.n_columns, self._shape.n_unknowns
        targets, residuals, leverage = join_measures(measures)
        if estimates_leverages(shape):
            assert fit.factor is not None
            correct_high(self._rows, fit.factor, leverage, spare_memory(self._rows))
        objective = self.diagonal[n + 1 :] - np.sum(coef * self._moments[:, :p], axis=1)
        training_error = (objective - alpha * np.sum(coef[:, :n] ** 2, axis=1)) / self.diagonal[n]
        loo = left_out(residuals, leverage, shape.dtype)
        self.trials.add(alpha, coef, targets, loo, in_sample=(residuals, training_error))
        return True


def choose_by_factors(
    gram: Array, shape: Shape, rows: ValidationRows, options: Options, rounding: Rounding
) -> Solution:
    """Solve at the ridge of least leave-one-out error, with a Cholesky factor for each trial."""
    attempt, n = _Attempts(gram, shape, rows, options.outputs, rounding), shape.n_columns
    start = options.start_alpha or usual_ridge(attempt.diagonal[:n], attempt.diagonal[n])
    attempt.trials.search(attempt, attempt.least, start)
    return attempt.trials.choose(attempt)
