"""One whole growing fit: plan the layer, add nodes until the rule stops them, prune, calibrate."""

import time
import warnings
from dataclasses import replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm._progress import Progress
from gpuelm.backend.devices import choose_backend
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Source
from gpuelm.data.survey import survey
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import fit_flops
from gpuelm.planner.growth import Footprint
from gpuelm.planner.rows import sample_rows
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design, problem_shape
from gpuelm.training.growth.grower import Grower
from gpuelm.training.growth.nodes import Supply, group, nodes_of
from gpuelm.training.growth.plan import choose_alpha, plan_growth
from gpuelm.training.growth.settings import GrowthSettings
from gpuelm.training.growth.state import Grown
from gpuelm.training.state import Model, fit_uncertainty


def grow(
    source: Source, schema: Schema, settings: GrowthSettings, seed: int, earlier: Grown | None
) -> Grown:
    """Grow a model from nothing, or on from an `earlier` one."""
    began, spec, coding = time.perf_counter(), settings.layer, source.coding
    fitted = None if earlier is None else earlier.model.layer
    alpha = earlier.model.alpha if earlier and settings.alpha is None else settings.alpha
    flops = 4 * fit_flops(source.n_rows, source.n_features, settings.max_hidden)
    backend = choose_backend(settings.resources.device, source.home, flops)
    with backend.active(), Progress(settings.verbose) as progress:
        budget = Budget.of(settings.resources.memory_limit, backend)
        links = fitted.direct_links if fitted else spec.direct_links is not False

        def measure(links: bool) -> Footprint:
            shape = problem_shape(
                source,
                replace(spec, n_hidden=0, direct_links=links),
                settings.intercept,
                settings.dtype,
            )
            return Footprint(
                shape,
                source.n_features,
                settings.max_hidden,
                settings.n_candidates or 1,
                alpha != 0,
                settings.prune,
                budget,
            )

        footprint = measure(links)
        if spec.direct_links is None and not fitted and not footprint.fits():
            spec, footprint = replace(spec, direct_links=False), measure(False)
        pool = footprint.pool()

        progress.stage("Drawing nodes")
        surveyed = survey(source, seed, sample_rows(source.row_bytes, budget), schema.names)
        plan = plan_growth(spec, surveyed, coding, seed, budget.limit, fitted)
        supply, bare = Supply(plan, spec.activations, seed), plan.layer((), settings.dtype)
        centering = Centering.of(
            bare, surveyed, coding, settings.intercept, balance=False
        )  # RMSE is in y's units
        base = Design(source, bare, centering, surveyed.sample, backend, budget)
        if alpha is None:
            alpha = choose_alpha(base, supply, surveyed, settings)

        progress.stage("Growing", settings.max_hidden, "nodes")
        base = replace(base, budget=footprint.scratch, progress=progress)
        grower = Grower(base, settings, alpha, pool, len(earlier.order) if earlier else 0, began)
        if earlier:
            grower.rebuild(
                nodes_of(earlier.model.layer, earlier.order), earlier.selection_penalties
            )
        first_place = earlier.next_place if earlier else 0
        next_place = grower.grow(supply, first_place)
        held_out = centering.outputs(grower.held_out())
        if settings.prune:
            progress.stage("Pruning")
        kept, on_nodes, on_others = grower.prune() if settings.prune else grower.weights()

    history = grower.history.arrays()
    if settings.target is not None and not grower.history.is_reached:
        warnings.warn(_shortfall(settings, history, alpha), ConvergenceWarning, stacklevel=3)
    groups, order = group([grower.nodes[i] for i in kept])
    if centering.shift is not None:
        centering = replace(centering, shift=np.concatenate([np.zeros(len(kept)), centering.shift]))
    coef = np.hstack([on_nodes[:, np.argsort(order)], on_others])
    layer = plan.layer(groups, settings.dtype)
    model = Model(layer, *centering.weights(coef), "greville", backend.name, alpha)
    uncertainty, penalties = (
        fit_uncertainty(held_out, coding),
        np.array(grower.history.penalties)[kept],
    )
    return Grown(schema, model, uncertainty, history, order, penalties, seed, next_place)


def _shortfall(settings: GrowthSettings, history: dict[str, np.ndarray], alpha: float) -> str:
    name, key = ("accuracy", "train_accuracy") if settings.classify else ("RMSE", "train_error")
    return (
        f"The training {name} is {history[key][-1]:.4g} at max_hidden={settings.max_hidden}, "
        f"short of target_{name.lower()}={settings.target:g}. Raise max_hidden"
        + (f", lower alpha from {alpha:.3g}" if alpha else "")
        + " or ease the target."
    )
