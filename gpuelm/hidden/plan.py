"""From the user's parameters and a survey of the rows to a hidden layer."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.nodes import Nodes
from gpuelm.hidden.draw import Drawer
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import fit_scaler
from gpuelm.hidden.search import choose_drawer
from gpuelm.hidden.spec import LayerSpec, check_width
from gpuelm.rows.survey import Survey
from gpuelm.rows.targets import Coding


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is settled before the nodes are drawn. ``drawer.draw`` gives as many as wanted."""

    drawer: Drawer
    direct_links: bool

    def layer(self, groups: tuple[Nodes, ...], dtype: str) -> Layer:
        drawer = self.drawer
        return Layer(drawer.scaler, groups, self.direct_links, dtype, drawer.init, drawer.gain)


def plan_layer(spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int) -> Plan:
    """Fit the scaling and settle every open choice, on the host, in about `memory` bytes."""
    scaler = fit_scaler(spec.scaling, survey)
    return Plan(*choose_drawer(spec, scaler, survey, coding, seed, memory))


def make_layer(
    spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int, dtype: str
) -> Layer:
    if isinstance(spec.init, Nodes):
        check_width(spec.init, len(survey.columns.mean))
    plan = plan_layer(spec, survey, coding, seed, memory)
    rng = np.random.default_rng([seed, 1])
    groups = tuple(plan.drawer.draw(name, size, rng) for name, size in spec.shares().items())
    return plan.layer(groups, dtype)
