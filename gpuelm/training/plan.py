"""From the user's parameters and a survey of the rows to a hidden layer."""

import numpy as np

from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.scaling import fit_scaler
from gpuelm.hidden.spec import LayerSpec, check_width
from gpuelm.training.search import choose_recipe


def plan_layer(spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int) -> Recipe:
    """Fit the scaling and settle every open choice, on the host, in about `memory` bytes."""
    scaler = fit_scaler(spec.scaling, survey)
    return choose_recipe(spec, scaler, survey, coding, seed, memory)


def make_layer(
    spec: LayerSpec, survey: Survey, coding: Coding, seed: int, memory: int, dtype: str
) -> Layer:
    if isinstance(spec.init, Nodes):
        check_width(spec.init, len(survey.columns.mean))
    plan = plan_layer(spec, survey, coding, seed, memory)
    rng = np.random.default_rng([seed, 1])
    groups = tuple(plan.draw(name, size, rng) for name, size in spec.shares().items())
    return plan.layer(groups, dtype)
