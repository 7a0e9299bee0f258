"""What a fit leaves behind: immutable, on the host, and swapped into the estimator whole."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gpuelm._cache import Cache
from gpuelm.backend import Array, Backend
from gpuelm.data import Schema
from gpuelm.hidden.layer import Layer
from gpuelm.linalg.convex.losses import inverse_log
from gpuelm.prediction.network import Network
from gpuelm.prediction.uncertainty import Calibration, Intervals

Uncertainty: TypeAlias = Calibration | Intervals


@dataclass(frozen=True, eq=False)
class Model(Network):
    """The network that predicts, and how it was found."""

    solver: str
    device: str
    alpha: float | np.ndarray
    rank: int | None = None
    n_iter: int = 1
    curve: dict[str, np.ndarray] | None = None
    tensor_cores: bool = False
    #: With "log", the outputs are the exponential of the readout.
    link: str = "identity"
    #: If the outputs are quantiles of one target, their levels. Each row's are put in their order.
    levels: tuple[float, ...] = ()

    def uncrossing(self, backend: Backend, readouts: Array) -> Array:
        """For each row and level, which of the `readouts` stands for it."""
        ranks = backend.upload(np.argsort(np.argsort(self.levels)))
        return backend.xp.take(backend.xp.argsort(readouts, axis=1), ranks, axis=1)

    def outputs(self, backend: Backend, X: Any) -> Array:
        outputs = self.readouts(backend, X)
        if self.levels:
            return backend.xp.take_along_axis(outputs, self.uncrossing(backend, outputs), axis=1)
        return inverse_log(backend.xp, outputs) if self.link == "log" else outputs


@dataclass(frozen=True, eq=False)
class Background:
    """What contributions start from. It holds means of training rows, and none of those rows."""

    #: (B, n_inputs), as the nodes see them.
    points: np.ndarray
    #: The mean of each direct link, and of each table of effects, (n_tables, n_effects).
    links: np.ndarray
    effects: np.ndarray
    cache: Cache = field(default_factory=Cache, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class Fitted:
    """An autoencoder has none of the last three, and a model on series only `uncertainty`.

    A file of format 1 has no `importances`, and one before format 3 no `background`.
    """

    schema: Schema
    model: Model
    uncertainty: Uncertainty | None
    importances: np.ndarray | None
    background: Background | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Grown(Fitted):
    """A grown model, its history, and what ``warm_start`` needs to go on.

    The layer keeps its nodes by activation, so `order` (int64) gives the position in the layer of
    the first node that was added, the second, and so on. `selection_penalties`, in the same order,
    is what choosing each node among candidates adds to the logarithm of the squared leave-one-out
    error. `seed`, below 2⁶², fixes the nodes of every place, and `next_place` is the first place
    that is still to fill.
    """

    history: dict[str, np.ndarray]
    order: np.ndarray
    selection_penalties: np.ndarray
    seed: int
    next_place: int


@dataclass(frozen=True, eq=False)
class FittedLayer:
    schema: Schema
    layer: Layer
    device: str

    @property
    def model(self) -> "FittedLayer":
        """Itself, so that ``state.model.layer`` and ``state.model.device`` work on any state."""
        return self
