"""Out-of-sample errors, and the choice of a ridge or a rank from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuelm.backend.portable import Array
from gpuelm.linalg.problem import HeldOut, Shape, ValidationRows
from gpuelm.linalg.rounding import has_unit_leverage

#: Rows whose leave-one-out error chooses a parameter.
SELECTION_ROWS = 5000
#: Plain GCV undersmooths, so each degree of freedom counts this much.
GCV_INFLATION = 1.4
#: The share of the squared error that rounding may cost before float32 is given up.
ROUNDING_SHARE = 0.01
_STEPS_PER_DECADE = 3


def calibration_rows(n_rows: int) -> int:
    """Rows to find out-of-sample outputs for where nothing is chosen: few beside all the rows."""
    return int(np.clip(n_rows // 16, 1000, 2000))


def alpha_grid(floor: float, largest_eigenvalue: float) -> np.ndarray:
    """Ridges, falling from one that leaves only the intercept to the least that rounding allows."""
    low = int(np.ceil(np.log10(floor) * _STEPS_PER_DECADE))
    high = int(np.ceil(np.log10(max(largest_eigenvalue, floor)) * _STEPS_PER_DECADE))
    exponents = [high + 4 * _STEPS_PER_DECADE, *range(high + _STEPS_PER_DECADE, low - 1, -1)]
    return 10.0 ** (np.array(exponents) / _STEPS_PER_DECADE)


def left_out(residuals: np.ndarray, leverage: np.ndarray, dtype: str) -> np.ndarray:
    """Divide residuals by ``1 - leverage``. NaN marks rows where rounding hides the answer."""
    return residuals / np.where(
        has_unit_leverage(leverage, dtype), np.nan, 1 - leverage.astype(np.float64)
    )


def held_out(probe: ValidationRows, targets: np.ndarray, residuals: np.ndarray) -> HeldOut:
    """Out-of-sample outputs, from the weighted targets and out-of-sample residuals of a probe."""
    known = np.isfinite(residuals).all(axis=1)
    root = np.sqrt(probe.weight[known])[:, None]
    targets = targets[known] / root
    return HeldOut(targets, targets - residuals[known] / root, probe.represented[known])


def residuals_of(block: Array, coef: Array, shape: Shape) -> tuple[Array, Array]:
    """A block's targets, and its residuals under coefficients of its dtype."""
    targets = block[:, shape.n_columns + 1 :]
    return targets, targets - block[:, : shape.n_unknowns] @ coef.T


@dataclass(frozen=True, eq=False)
class Errors:
    """Squared out-of-sample errors of each probe row, (m, n), under n ever freer models.

    The rows are weighted, and the mean over the outputs is taken. The first model is the constant.
    """

    probe: ValidationRows
    squares: np.ndarray

    @property
    def curve(self) -> np.ndarray:
        return np.nan_to_num(self.probe.shares @ self._known, nan=np.inf, posinf=np.inf)

    @cached_property
    def _known(self) -> np.ndarray:
        """A few rows that alone decide their fit must not veto it: they count as the constant."""
        unknown = np.isnan(self.squares)
        few = unknown.sum(axis=0) <= len(unknown) // 100
        return np.where(unknown & few, self.squares[:, :1], self.squares)

    def best(self) -> int:
        """The model of least error, unless its gain over the constant is both small and doubtful.

        Among many models one beats the constant by luck, even on pure noise. So a gain of under a
        tenth must exceed two standard errors.
        """
        curve = self.curve
        best = int(np.argmin(curve))
        if best == 0 or curve[best] < 0.9 * curve[0]:
            return best
        gains = self.probe.shares * (self._known[:, 0] - self._known[:, best]) / curve[0]
        return best if gains.sum() > 2 * np.sqrt(len(gains)) * gains.std() else 0


def still_falling(alphas: np.ndarray, curve: np.ndarray, best: int) -> bool:
    """Whether the error would fall further below the least ridge that rounding allows."""
    last = np.flatnonzero(np.isfinite(curve)).max(initial=0)
    decade_up = int(np.argmin(np.abs(np.log10(alphas / alphas[best]) - 1)))
    return bool(best == last and curve[decade_up] > (1 + 2 * ROUNDING_SHARE) * curve[best])


def lost_in_rounding(shape: Shape, norm: float, coef: np.ndarray, residual_squares: float) -> bool:
    """Whether rounding a matrix of this norm moves ``A @ coef`` by a fair part of the residual."""
    return bool((8 * shape.eps * norm) ** 2 * np.sum(coef**2) > ROUNDING_SHARE * residual_squares)


def gcv(residual_squares: np.ndarray, freedom: np.ndarray, n_rows: int) -> np.ndarray:
    """Generalised cross-validation scores; infinite where the model uses up all the rows."""
    slack = 1 - GCV_INFLATION * freedom / n_rows
    return np.where(slack > 0, residual_squares / np.maximum(slack, 1e-9) ** 2, np.inf)
