"""What a growing fit leaves behind: immutable, on the host, and of a size free of the rows."""

from dataclasses import dataclass

import numpy as np

from gpuelm.training.state import Fitted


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
