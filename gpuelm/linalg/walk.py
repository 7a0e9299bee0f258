"""The search over log alpha, for solvers that need one solve for each ridge."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpuelm.linalg.choices import STEPS_PER_DECADE as DECADE

# A step must lower the error by this share of ``min(error, 10 * |constant's error - error|)``.
_LEAST_GAIN = 5e-4
#: A decade that leaves less than this share of the error is steep, and the next step is two.
STEEP = 0.8


def decades_below(alpha: float, least: float) -> list[float]:
    """The ridges that a walk tries after `alpha`, if it goes on down by single decades."""
    step, lowest = round(DECADE * math.log10(alpha)), math.ceil(DECADE * math.log10(least))
    steps = [*range(step - DECADE, lowest, -DECADE), lowest] if step > lowest else []
    return [10.0 ** (step / DECADE) for step in steps]


class Walk:
    """Tries ridges between `least` and `most`, on a grid of ``10 ** (step / DECADE)``.

    ``attempt(alpha)`` adds a trial, or returns False if that ridge is lost in rounding.
    ``curves()``, (G, 1 + trials), gives the errors of the constant model and then of each trial.
    Where trials are dear, `whole_decades` tries only powers of ten.
    """

    def __init__(
        self,
        attempt: Callable[[float], bool],
        curves: Callable[[], np.ndarray],
        least: float,
        most: float,
        *,
        whole_decades: bool = False,
    ) -> None:
        self._attempt, self._curves = attempt, curves
        self._grain = DECADE if whole_decades else 1
        self._low = self._step_of(least, math.ceil)
        self._high = self._step_of(max(least, most), math.ceil)
        #: The column of `curves` for each step that has a trial.
        self._columns: dict[int, int] = {}

    def try_near(self, alpha: float) -> int:
        """Try the allowed ridge that is nearest to this one, and return its step."""
        step = self._step_of(alpha, round) if alpha > 0 else self._low
        step = min(max(step, self._low), self._high)
        self._errors(0, step)
        return step

    def descend_from(self, alpha: float) -> None:
        """Find each curve's local minimum near this ridge."""
        self._descend([self.try_near(alpha)])

    def scan_below(self, alpha: float) -> None:
        """Try every other decade below this ridge, and descend from the best of them."""
        start = self._step_of(alpha, math.ceil) if alpha > 0 else self._low
        self._descend([*range(start, self._low, -2 * DECADE), self._low])

    def _step_of(self, alpha: float, to_integer: Callable[[float], int]) -> int:
        return self._grain * to_integer(DECADE * math.log10(alpha) / self._grain)

    def _errors(self, curve: int, *steps: int) -> list[float]:
        """One curve's errors at these steps, which are tried if they are new and allowed."""
        for step in steps:
            if step not in self._columns and self._low <= step <= self._high:
                if self._attempt(10.0 ** (step / DECADE)):
                    self._columns[step] = len(self._columns) + 1
                else:
                    self._low = step + 1
        columns = self._columns
        errors = self._curves()[curve] if columns else []
        return [errors[columns[step]] if step in columns else np.inf for step in steps]

    def _descend(self, starts: Sequence[int]) -> None:
        self._errors(0, *starts)
        for curve in range(len(self._curves()) if self._columns else 0):
            start = starts[int(np.argmin(self._errors(curve, *starts)))]
            best = self._walk(curve, start, -DECADE)
            if best == start:
                best = self._walk(curve, start, DECADE)
            if self._grain == 1:
                self._look_between(curve, best)

    def _walk(self, curve: int, best: int, stride: int) -> int:
        """Step in one direction for as long as that gains enough. Return the last such step."""
        length = 1
        while self._errors(curve, best)[0] < np.inf:
            ahead = max(best + length * stride, self._low)
            old, new = self._errors(curve, best, ahead)
            explained = abs(self._curves()[curve, 0] - old)
            if ahead != best and new < old - _LEAST_GAIN * min(old, 10 * explained):
                best = ahead
                length = 2 if new < STEEP * old else 1
            elif length == 2:
                length = 1
            else:
                break
        return best

    def _look_between(self, curve: int, best: int) -> None:
        """Try the next grid point, if a parabola through three decades dips well below `best`."""
        below, error, above = self._errors(curve, best - DECADE, best, best + DECADE)
        if below == np.inf:  # rounding allows no whole decade more
            while self._errors(curve, best - 1)[0] < self._errors(curve, best)[0]:
                best -= 1
        elif above < np.inf and error < np.inf:
            dip = (below - above) ** 2 / 8 / max(below + above - 2 * error, 1e-300)
            if dip > _LEAST_GAIN * error:
                self._errors(curve, best - 1 if below < above else best + 1)
