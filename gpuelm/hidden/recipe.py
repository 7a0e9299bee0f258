"""All that is settled about a layer before its nodes are drawn."""

from dataclasses import dataclass

import numpy as np

from gpuelm.hidden.coder import Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes, draw_nodes, make_nodes
from gpuelm.hidden.sampler import NodeSampler
from gpuelm.hidden.scaling import Scaler, Taper
from gpuelm.hidden.stages import Stage


def stages_of(coder: Coder | None, scaler: Scaler) -> tuple[Stage, ...]:
    return (coder, *scaler.stages) if coder else scaler.stages


@dataclass(frozen=True, eq=False)
class Recipe:
    """`origin` draws as many nodes as are wanted, or is the user's own.

    With `linear_first`, a readout that chooses its ridge is to fit the links before the nodes.
    """

    scaler: Scaler
    origin: NodeSampler | Nodes
    gain: float
    direct_links: bool
    taper: Taper | None = None
    linear_first: bool = False
    coder: Coder | None = None

    def draw(self, activation: str, count: int, rng: np.random.Generator) -> Nodes:
        """Nodes on the host, where a layer keeps them."""
        if isinstance(self.origin, Nodes):
            return self.origin.with_gain(self.gain).behind(self.scaler)
        drawn = draw_nodes(self.origin, activation, count, rng).with_gain(self.gain).arrays
        fetch = self.origin.examples.backend.fetch
        return make_nodes(activation, *fetch(drawn.matrix, drawn.vector))

    def layer(self, groups: tuple[Nodes, ...], dtype: str) -> Layer:
        init = "given" if isinstance(self.origin, Nodes) else self.origin.init
        stages = stages_of(self.coder, self.scaler)
        return Layer(stages, groups, self.direct_links, dtype, init, self.gain, self.taper)
