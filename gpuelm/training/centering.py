"""Between the user's units and a solver's."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.data import Survey
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.mapping import bring
from gpuelm.linalg.norm import Norm
from gpuelm.linalg.problem import HeldOut, Solution
from gpuelm.linalg.rounding import power_of_two

_SHIFT_ROWS = 128


@dataclass(frozen=True, eq=False)
class Centering:
    """The origin and units in which a solver sees the data, so that rounding costs least.

    It sees ``H - shift``, ``(Y - target_shift) / target_unit`` and ``weight / weight_unit``. The
    shifts are rough means, which only an intercept can absorb: without one, `shift` is None.

    `linear`, (K, n_features), holds weights of the direct links that were fitted first. The solver
    then sees only what they leave of Y. With a `norm`, it sees the nodes' columns whitened. If it
    `reconstructs`, Y is the scaled inputs.
    """

    shift: np.ndarray | None
    target_shift: np.ndarray | float = 0.0
    target_unit: np.ndarray | float = 1.0
    weight_unit: float = 1.0
    linear: np.ndarray | None = None
    norm: Norm | None = None
    reconstructs: bool = False

    @classmethod
    def of(
        cls, layer: Layer, survey: Survey, backend: Backend, intercept: bool, balance: bool
    ) -> "Centering":
        """With `balance`, outputs of unlike sizes get units of their own."""
        sample, xp, shift = survey.sample, backend.xp, None
        with sample.home.active():
            heaviest = float(sample.home.xp.max(sample.weight)) if sample.is_weighted else 1
        weight_unit = float(10.0 ** np.round(np.log10(heaviest)))
        if intercept:
            X = bring(sample.head(_SHIFT_ROWS).X, sample.home, backend)
            with np.errstate(over="ignore", invalid="ignore"):  # the solver reports an overflow
                H = layer.on(backend).transform(X)
                means = backend.cast(xp.mean(backend.cast(H, "float64"), axis=0), layer.dtype)
            (shift,) = backend.fetch(means)
        if sample.y is None:
            return cls(shift, weight_unit=weight_unit, reconstructs=True)
        if sample.coding.kind != "regression":
            return cls(shift, 0.0, 1.0, weight_unit)
        (centers, emphasis, _), unit = sample.targets, power_of_two(survey.target_size)
        units = unit / emphasis if balance and emphasis.max() > 1 else unit
        return cls(shift, centers if intercept else 0.0, units, weight_unit)

    def targets_on(self, backend: Backend) -> tuple[Array, Array]:
        """The targets' shift and unit."""
        pair = self.target_shift, self.target_unit
        return backend.xp.unstack(backend.upload(np.array(np.broadcast_arrays(*pair), float)))

    def ridge(self, alpha: float) -> float:
        """The user's alpha as a solver sees it. Past 1e30 it would only overflow."""
        return min(alpha / self.weight_unit, 1e30)

    def weights(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A solver's coefficients as output weights for H itself, and intercepts."""
        coef = self.norm.coefficients(coef) if self.norm else coef
        coef = coef * np.reshape(self.target_unit, (-1, 1))
        intercept = np.zeros(len(coef))
        if self.shift is not None:
            coef, intercept = np.ascontiguousarray(coef[:, :-1]), coef[:, -1] + self.target_shift
            intercept -= coef @ self.shift
        if self.linear is not None:
            coef[:, -self.linear.shape[1] :] += self.linear
        return coef, intercept

    def outputs(self, held_out: HeldOut) -> HeldOut:
        shift, unit = self.targets_on(held_out.backend)
        targets, outputs = held_out.targets * unit + shift, held_out.outputs * unit + shift
        return HeldOut(held_out.backend, targets, outputs, held_out.weight, held_out.positions)

    def curve(self, solution: Solution) -> dict[str, np.ndarray] | None:
        if solution.curve is None:
            return None
        unit = float(np.max(self.target_unit))
        units = {"alpha": self.weight_unit, "rank": 1, "error": unit * unit}
        with np.errstate(over="ignore", invalid="ignore"):
            return {name: values * units[name] for name, values in solution.curve.items()}
