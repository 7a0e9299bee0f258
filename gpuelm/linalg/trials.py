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

# A step is taken if it gains this share of the error, or of ten times what the model explains.
_LEAST_GAIN = 5e-4
# After a step that leaves less than this share of the error, the next is twice as long.
_STEEP = 0.8


@dataclass(frozen=True, eq=False)
class Trial:
    """A solve at one ridge: whatever it `found`, and the validation rows' leave-one-out fit.

    `targets` and `residuals`, (m, K), are weighted, as are `squares`, (G, m, 1). `training` is this
    one model's.
    """

    alpha: float
    found: Any
    targets: Array
    residuals: Array
    squares: Array
    training: Training | None = None


def _side_of_dip(below: float, error: float, above: float) -> int:
    """Where a parabola through the errors at three decades dips well under the middle one, or 0."""
    if not math.isfinite(above):
        return 0
    dip = (below - above) ** 2 / 8 / max(below + above - 2 * error, 1e-300)
    return (dip > _LEAST_GAIN * error) * (-1 if below < above else 1)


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
        if not self.tried:
            self._constant_squares = self._squares(self._centred(targets))
        targets = self.tried[0].targets if self.tried else targets  # one copy serves all
        self.tried.append(
            trial := Trial(alpha, found, targets, residuals, self._squares(residuals))
        )
        self.curves = self._backend.to_host(self._errors(self.tried).curve)
        return trial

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
        xp, squares = self._xp, [self._constant_squares, *(trial.squares for trial in trials)]
        known, training = [part for t in trials if (part := t.training)], None
        if self._constant and len(known) == len(trials):
            parts = zip(self._constant, *known, strict=True)
            training = Training(*(xp.concat(part, axis=-1) for part in parts))
        return Errors.of(self._rows, xp.concat(squares, axis=2), training)

    def search(
        self, attempt: Callable[[float], Trial | None], least: float, near: float | None = None
    ) -> None:
        """Walk by decades from a ridge `near` the best, and then by a third, but not below `least`.

        `attempt` adds a trial, or returns None if the ridge is lost in rounding. The error may dip
        twice, so without such a start, or if the walk finds little, a scan of all ridges leads.
        """
        typical, trace = float(np.median(self._diagonal)), float(self._diagonal.sum())
        low, start, high = (
            math.ceil(STEPS_PER_DECADE * math.log10(max(least, value)))
            for value in (least, typical / 10, 100 * trace)
        )
        columns: dict[int, int | None] = {}
        curve = 0

        def error_at(step: int) -> float:
            nonlocal low
            if step not in columns and low <= step <= high:
                trial = attempt(10.0 ** (step / STEPS_PER_DECADE))
                columns[step], low = (len(self.tried), low) if trial else (None, step + 1)
            return self.curves[curve, column] if (column := columns.get(step)) else np.inf

        def walk(best: int) -> int:
            """Down or up by decades, for as long as that is worth it."""
            for step in -STEPS_PER_DECADE, STEPS_PER_DECADE:
                before, factor = best, 1
                while (old := error_at(best)) < np.inf:
                    ahead = max(best + factor * step, low)
                    worth = _LEAST_GAIN * min(old, 10 * abs(self.curves[curve, 0] - old))
                    if (new := error_at(ahead)) < old - worth:
                        best, factor = ahead, 2 if new < _STEEP * old else 1
                    elif factor == 1:
                        break
                    else:
                        factor = 1
                if best != before:
                    break
            return best

        def descend(starts: list[int]) -> None:
            nonlocal curve
            for step in starts:
                error_at(step)
            for curve in range(len(self.curves) if self.tried else 0):  # noqa: B007
                best = walk(min(starts, key=error_at))
                below, error, above = (error_at(best + i * STEPS_PER_DECADE) for i in (-1, 0, 1))
                if below == np.inf:  # rounding allows no decade more
                    while error_at(best - 1) < error_at(best):
                        best -= 1
                elif side := _side_of_dip(below, error, above):
                    error_at(best + side)

        if near:
            descend([min(max(round(STEPS_PER_DECADE * math.log10(near)), low), high)])
        if not self.tried or self.is_weak:
            descend([*range(start, low, -2 * STEPS_PER_DECADE), low])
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
