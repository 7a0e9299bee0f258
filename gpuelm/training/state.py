"""What a fit leaves behind: immutable, on the host, and swapped into the estimator whole."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from gpuelm._cache import Cache
from gpuelm.backend.portable import Backend
from gpuelm.data.dataset import Schema
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer, OutputWeights
from gpuelm.linalg.problem import HeldOut
from gpuelm.training.calibration import Calibration, fit_calibration
from gpuelm.training.intervals import Intervals, fit_intervals

Uncertainty: TypeAlias = Calibration | Intervals


@dataclass(frozen=True, eq=False)
class Model:
    """``H @ coef.T + intercept``, with coef (K, n_columns) in float64, and how it was found."""

    layer: Layer
    coef: np.ndarray
    intercept: np.ndarray
    solver: str
    device: str
    alpha: float
    rank: int | None = None
    n_iter: int = 1
    curve: dict[str, np.ndarray] | None = None
    cache: Cache = field(default_factory=Cache, init=False, repr=False)

    def readout(self, backend: Backend) -> OutputWeights:
        return self.cache.get(
            backend, lambda: self.layer.on(backend).load(self.coef, self.intercept)
        )


@dataclass(frozen=True, eq=False)
class Fitted:
    schema: Schema
    model: Model
    uncertainty: Uncertainty


@dataclass(frozen=True, eq=False)
class FittedLayer:
    schema: Schema
    layer: Layer
    device: str


def fit_uncertainty(held_out: HeldOut, coding: Coding) -> Uncertainty:
    if coding.kind == "regression":
        return fit_intervals(held_out)
    return fit_calibration(held_out, coding.kind == "multilabel")
