"""From the user's parameters and a survey of the rows to a hidden layer."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.nodes import Nodes
from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.draw import NodeSampler
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.scaling import fit_scaler
from gpuelm.hidden.spec import LayerSpec, check_width
from gpuelm.training.search import choose_sampler


@dataclass(frozen=True, eq=False)
class Plan:
    """All that is settled before the nodes are drawn. ``sampler.draw`` gives as many as wanted."""

    sampler: NodeSampler
    direct_links: bool

    def layer(self, groups: tuple[Nodes, ...], dtype: str) -> Layer:
        sampler = self.sampler
        return Layer(sampler.scaler, groups, self.direct_links, dtype, sampler.init, sampler.gain)


def plan_layer(spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int) -> Plan:
    """Fit the scaling and settle every open choice, on the host, in about `memory` bytes."""
    scaler = fit_scaler(spec.scaling, survey)
    return Plan(*choose_sampler(spec, scaler, survey, coding, seed, memory))


def make_layer(
    spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int, dtype: str
) -> Layer:
    if isinstance(spec.init, Nodes):
        check_width(spec.init, len(survey.columns.mean))
    plan = plan_layer(spec, survey, coding, seed, memory)
    rng = np.random.default_rng([seed, 1])
    groups = tuple(plan.sampler.draw(name, size, rng) for name, size in spec.shares().items())
    return plan.layer(groups, dtype)
