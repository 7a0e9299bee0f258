"""Choosing the ridge from solves at a few values, where no decomposition gives all at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.errors import WEAK, Errors, Training, pooled
from gpuelm.linalg.problem import Solution, ValidationRows
from gpuelm.linalg.selection import STEPS_PER_DECADE, by_ridge, for_each, held_out
from gpuelm.linalg.spectrum import left_out_by_leverage

# A step is taken if it gains this share of the error.
_LEAST_GAIN = 1e-5


@dataclass(frozen=True, eq=False)
class Trial:
    """A solve at one ridge: whatever it `found`, and the validation rows' leave-one-out fit.

    `targets` and `residuals`, (m, K), are weighted. `training` is this one model's.
    """

    alpha: float
    found: Any
    targets: Array
    residuals: Array
    training: Training | None = None


class Trials:
    """The trials of one problem. `diagonal` is that of the Gram matrix, without a ridge.

    `curves`, (G, 1 + trials) on the host, has the errors of the constant and then of each trial.
    """

    curves: np.ndarray

    def __init__(self, rows: ValidationRows, diagonal: np.ndarray, outputs: str) -> None:
        self._rows, self._diagonal, self._outputs = rows, diagonal, outputs
        self._backend, self._xp = rows.problem.backend, rows.problem.backend.xp
        self._constant: Training | None = None
        self.tried: list[Trial] = []

    @property
    def is_weak(self) -> bool:
        return bool((self.curves.min(axis=1) > WEAK * self.curves[:, 0]).any())

    def add(self, alpha: float, found: Any, targets: Array, residuals: Array) -> Trial:
        self.tried.append(Trial(alpha, found, targets, residuals))
        self.curves = self._backend.to_host(self._errors(self.tried).curve)
        return self.tried[-1]

    def add_training(self, coef: Array, means: np.ndarray, constant: np.ndarray) -> None:
        """Give the last trial's mean training errors over all rows, (K,), and the constant's.

        They count for as long as every trial has them.
        """
        backend, rows, last = self._backend, self._rows, self.tried[-1]

        def training(residuals: Array, mean: np.ndarray) -> Training:
            mean = pooled(self._xp, backend.upload(mean[:, None]), self._outputs)
            return Training(self._squares(residuals), mean)

        residuals = left_out_by_leverage(rows, coef, backend.zeros((1, 1)))[1]
        self._constant = training(self._centred(last.targets), constant)
        self.tried[-1] = replace(last, training=training(residuals, means))
        self.curves = backend.to_host(self._errors(self.tried).curve)

    def _centred(self, targets: Array) -> Array:
        rows, root = self._rows, self._xp.sqrt(self._rows.weight)[:, None]
        return targets - root * (rows.shares @ (targets * root)) * float(
            rows.problem.shape.intercept
        )

    def _squares(self, residuals: Array) -> Array:
        return pooled(self._xp, residuals.T**2, self._outputs)[..., None]

    def _errors(self, trials: list[Trial]) -> Errors:
        xp, residuals = self._xp, [self._centred(trials[0].targets), *(t.residuals for t in trials)]
        known, training = [part for t in trials if (part := t.training)], None
        if self._constant and len(known) == len(trials):
            parts = zip(self._constant, *known, strict=True)
            training = Training(*(xp.concat(part, axis=-1) for part in parts))
        return Errors.of(self._rows, xp.concat([*map(self._squares, residuals)], axis=2), training)

    def search(
        self, attempt: Callable[[float], Trial | None], least: float, near: float | None = None
    ) -> None:
        """Scan down to `least` by two decades, and then step from the best by one, and by a third.

        `attempt` adds a trial, or returns None if the ridge is lost in rounding. The scan goes on
        past a rise, since the error may dip twice. From a ridge to start `near`, it only walks.
        """
        typical, trace = float(np.median(self._diagonal)), float(self._diagonal.sum())
        low, start, high = (
            math.ceil(STEPS_PER_DECADE * math.log10(max(least, value)))
            for value in (least, typical / 10, 100 * trace)
        )
        columns: dict[int, int | None] = {}

        def error_at(step: int) -> float:
            nonlocal low
            if step not in columns and low <= step <= high:
                trial = attempt(10.0 ** (step / STEPS_PER_DECADE))
                columns[step], low = (len(self.tried), low) if trial else (None, step + 1)
            return self.curves[curve, column] if (column := columns.get(step)) else np.inf

        scan, curve = [*range(start, low, -2 * STEPS_PER_DECADE), low], 0
        strides: tuple[int, ...] = STEPS_PER_DECADE, 1
        if near:
            first = min(max(round(STEPS_PER_DECADE * math.log10(near)), low), high)
            if error_at(first) < np.inf:
                scan, strides = [first], (2,)
        for step in scan:
            error_at(step)
        for curve in range(len(self.curves) if self.tried else 1):  # noqa: B007
            best = min(scan, key=error_at)
            for stride in strides:
                for step in stride, -stride:
                    before = best
                    while error_at(best + step) < (1 - _LEAST_GAIN) * error_at(best):
                        best += step
                    if best != before:
                        break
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
        errors = self._errors(tried)
        curves, best = self._backend.fetch(errors.curve, errors.best(self._outputs))

        def solve(number: float) -> tuple[np.ndarray, Array]:
            chosen = tried[int(number) - 1] if number else attempt(huge)
            assert chosen is not None
            return coef_of(chosen.found), chosen.residuals

        coef, residuals = for_each(self._backend, best, solve)
        outputs = held_out(self._rows, tried[0].targets, residuals)
        return by_ridge(coef, outputs, alphas, curves, best)
