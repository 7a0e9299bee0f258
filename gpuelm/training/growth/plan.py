"""What is settled once, before growing: the scaling, how nodes are drawn, and the ridge."""

from dataclasses import replace

import numpy as np

from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.direct import solve_direct
from gpuelm.planner.growth import affordable_width
from gpuelm.planner.shape import Options
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.growth.nodes import Supply, group
from gpuelm.training.growth.settings import PLANNED_NODES, GrowthSettings
from gpuelm.training.plan import plan_layer
from gpuelm.training.search import choose_recipe


def plan_growth(
    spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int, fitted: Layer | None
) -> Recipe:
    """Plan a new layer, or more nodes like those of a `fitted` one."""
    if fitted is None:
        return plan_layer(spec, survey, coding, seed, memory)
    spec = replace(spec, init=fitted.init, gain=fitted.gain, direct_links=fitted.direct_links)
    return choose_recipe(spec, fitted.scaler, survey, coding, seed, memory)


def choose_alpha(base: Design, supply: Supply, survey: Survey, settings: GrowthSettings) -> float:
    """The ridge of least leave-one-out error for the first nodes, on the sampled rows."""
    affordable = affordable_width(base.budget) - base.shape.width
    n_nodes = int(np.clip(affordable, 16, PLANNED_NODES))
    groups, _ = group([supply.candidates(place, 1)[0] for place in range(n_nodes)])
    layer = replace(base.layer, groups=groups)
    centering = Centering.of(layer, survey, base.source.coding, settings.intercept)
    sample = replace(survey.sample, numbers=np.arange(survey.sample.n_rows), threshold=0.0)
    rows = sample.rows(base.source.coding)
    pilot = Design(rows, layer, centering, sample, base.backend, base.budget.share(1 / 2))
    return solve_direct(pilot, Options()).alpha * centering.weight_unit
