"""Between the user's units and a solver's."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.cpu import CPU
from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer
from gpuelm.linalg.problem import HeldOut, Solution
from gpuelm.linalg.rounding import power_of_two

_SHIFT_ROWS = 128


@dataclass(frozen=True, eq=False)
class Centering:
    """The origin and units in which a solver sees the data, so that rounding costs least.

    It sees ``H - shift``, ``(Y - target_shift) / target_unit`` and ``weight / weight_unit``. The
    shifts are rough means, which only an intercept can absorb: without one, `shift` is None.
    """

    shift: np.ndarray | None
    target_shift: np.ndarray | float = 0.0
    target_unit: np.ndarray | float = 1.0
    weight_unit: float = 1.0

    @classmethod
    def of(
        cls, layer: Layer, survey: Survey, coding: Coding, intercept: bool, balance: bool = True
    ) -> "Centering":
        """With `balance`, outputs of unlike sizes get units of their own."""
        sample = survey.sample
        weight_unit = float(10.0 ** np.round(np.log10(sample.weight.max())))
        assert sample.y is not None
        target_unit: np.ndarray | float = power_of_two(survey.target_size)
        if balance and (emphasis := coding.emphasis(sample.y)).max() > 1:
            target_unit = target_unit / emphasis
        if not intercept:
            return cls(None, 0.0, target_unit, weight_unit)
        with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
            H = layer.on(CPU).transform(sample.X[:_SHIFT_ROWS])
            shift = H.mean(axis=0, dtype=np.float64).astype(layer.dtype).astype(np.float64)
        if coding.kind != "regression":
            return cls(shift, 0.0, 1.0, weight_unit)
        # The median of a constant target is that constant exactly.
        return cls(shift, np.median(coding.encode(sample.y), axis=0), target_unit, weight_unit)

    def ridge(self, alpha: float) -> float:
        """The user's alpha as a solver sees it. Past 1e30 it would only overflow."""
        return min(alpha / self.weight_unit, 1e30)

    def weights(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A solver's coefficients as output weights for H itself, and intercepts."""
        coef = coef * np.reshape(self.target_unit, (-1, 1))
        if self.shift is None:
            return coef, np.zeros(len(coef))
        on_columns = np.ascontiguousarray(coef[:, :-1])
        return on_columns, coef[:, -1] + self.target_shift - on_columns @ self.shift

    def outputs(self, held_out: HeldOut) -> HeldOut:
        *both, weight = held_out.backend.fetch(held_out.targets, held_out.outputs, held_out.weight)
        targets, outputs = (values * self.target_unit + self.target_shift for values in both)
        return HeldOut(CPU, targets, outputs, weight)

    def curve(self, solution: Solution) -> dict[str, np.ndarray] | None:
        if solution.curve is None:
            return None
        unit = float(np.max(self.target_unit))
        units = {"alpha": self.weight_unit, "rank": 1, "error": unit * unit}
        with np.errstate(over="ignore", invalid="ignore"):
            return {name: values * units[name] for name, values in solution.curve.items()}
