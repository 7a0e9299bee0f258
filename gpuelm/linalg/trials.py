"""Choosing the ridge from solves at a few values, where no decomposition gives all at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.problem import Solution, ValidationRows
from gpuelm.linalg.selection import STEPS_PER_DECADE, Errors, by_ridge, held_out


@dataclass(frozen=True, eq=False)
class Trial:
    """A solve at one ridge: whatever it `found`, and the validation rows' leave-one-out fit.

    `targets` and `residuals`, (m, K), are weighted. `squares`, (m, 1), pools the outputs.
    """

    alpha: float
    found: Any
    targets: Array
    residuals: Array
    squares: Array
    error: float


class Trials:
    """The trials of one problem. `diagonal` is that of the Gram matrix, without a ridge."""

    def __init__(self, rows: ValidationRows, diagonal: np.ndarray) -> None:
        self._rows, self._diagonal, self._xp = rows, diagonal, rows.problem.backend.xp
        self.tried: list[Trial] = []

    @property
    def best(self) -> Trial:
        return min(self.tried, key=lambda trial: trial.error)

    def add(self, alpha: float, found: Any, targets: Array, residuals: Array) -> Trial:
        squares = self._xp.mean(residuals**2, axis=1, keepdims=True)
        error = float(self._errors(targets, [squares]).curve[1])
        self.tried.append(Trial(alpha, found, targets, residuals, squares, error))
        return self.tried[-1]

    def _errors(self, targets: Array, squares: list[Array]) -> Errors:
        """The errors of the constant model, and then of these."""
        rows, xp, root = self._rows, self._xp, self._xp.sqrt(self._rows.weight)[:, None]
        mean = rows.shares @ (targets * root) * float(rows.problem.shape.intercept)
        constant = xp.mean((targets - root * mean) ** 2, axis=1, keepdims=True)
        return Errors(rows, xp.concat([constant, *squares], axis=1))

    def search(self, attempt: Callable[[float], Trial | None], least: float) -> None:
        """Scan down to `least` by two decades, and then step from the best by one, and by a third.

        `attempt` adds a trial, or returns None if the ridge is lost in rounding. The scan goes on
        past a rise, since the error may dip twice.
        """
        typical, trace = float(np.median(self._diagonal)), float(self._diagonal.sum())
        low, start, high = (
            math.ceil(STEPS_PER_DECADE * math.log10(max(least, value)))
            for value in (least, typical / 10, 100 * trace)
        )
        errors: dict[int, float] = {}

        def error_at(step: int) -> float:
            nonlocal low
            if step not in errors and low <= step <= high:
                trial = attempt(10.0 ** (step / STEPS_PER_DECADE))
                errors[step], low = (trial.error, low) if trial else (np.inf, step + 1)
            return errors.get(step, np.inf)

        best = min([*range(start, low, -2 * STEPS_PER_DECADE), low], key=error_at)
        for stride in STEPS_PER_DECADE, 1:
            while (better := min(best, best + stride, best - stride, key=error_at)) != best:
                best = better
        if not self.tried:
            raise np.linalg.LinAlgError("The Gram matrix has no Cholesky factor at any ridge.")

    def choose(
        self, attempt: Callable[[float], Trial | None], coef_of: Callable[[Any], np.ndarray]
    ) -> Solution:
        """The solution that ``Errors.best`` picks, with ``coef_of(trial.found)``.

        If that is the constant model, `attempt` is given a ridge that leaves only the intercept.
        """
        tried = sorted(self.tried, key=lambda trial: -trial.alpha)
        huge = 1e4 * max(float(self._diagonal.sum()), tried[0].alpha)
        alphas = np.array([huge, *(trial.alpha for trial in tried)])
        errors = self._errors(tried[0].targets, [trial.squares for trial in tried])
        curve, (best,) = self._rows.problem.backend.fetch(errors.curve, errors.best())
        chosen = tried[int(best) - 1] if best else attempt(huge)
        assert chosen is not None
        outputs = held_out(self._rows, chosen.targets, chosen.residuals)
        return by_ridge(coef_of(chosen.found), outputs, alphas, curve, int(best))
