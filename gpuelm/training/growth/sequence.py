"""The fit sequence with a readout that adds nodes until the rule stops them, and then prunes."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm.data import Schema, Source
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.scaling import Scaler
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.problem import HeldOut
from gpuelm.planner.costs import fit_flops
from gpuelm.planner.growth import Footprint, affordable_width
from gpuelm.planner.shape import Options
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.growth.grower import Grower
from gpuelm.training.growth.nodes import Supply, group
from gpuelm.training.growth.settings import PLANNED_NODES, GrowthSettings
from gpuelm.training.sequence import Fit
from gpuelm.training.state import Grown, Model


class Growth(Fit):
    """Grows a model from nothing, or on from an `earlier` one with its layer's choices."""

    settings: GrowthSettings
    splits_its_work = False
    _record: tuple[Any, ...]

    def __init__(
        self, source: Source, schema: Schema, settings: GrowthSettings, earlier: Grown | None
    ) -> None:
        self._began, self._earlier = time.perf_counter(), earlier
        self._alpha = settings.options.alpha
        if earlier is not None:
            old = earlier.model.layer
            fixed = old.init, old.gain, old.scaler.kind, old.direct_links
            spec = LayerSpec(settings.layer.n_hidden, settings.layer.activations, *fixed)
            settings = replace(settings, layer=spec)
            self._alpha = earlier.model.alpha if self._alpha is None else self._alpha
        super().__init__(source, schema, settings)

    def run(self) -> Grown:
        fitted = super().run()
        return Grown(fitted.schema, fitted.model, fitted.uncertainty, *self._record)

    @property
    def flops(self) -> float:
        return 4 * fit_flops(self.source.n_rows, self.source.n_features, self.settings.max_hidden)

    def _footprint(self) -> Footprint:
        settings, n_features = self.settings, self.source.n_features
        n_links = 0 if settings.layer.direct_links is False else n_features
        shape = replace(self.shape(settings.dtype), n_columns=n_links)
        sizes = n_features, settings.max_hidden, settings.n_candidates or 1
        return Footprint(shape, *sizes, self._alpha != 0, settings.prune, self.budget)

    def reserve_memory(self) -> int:
        spec = self.settings.layer
        if spec.direct_links is None and not self._footprint().fits():
            # A choice that is left to us must not cause a refusal.
            self.settings = replace(self.settings, layer=replace(spec, direct_links=False))
        footprint = self._footprint()
        return footprint.needed(footprint.max_hidden, footprint.pool())

    def fit_features(self, scaler: Scaler | None = None) -> Recipe:
        return super().fit_features(self._earlier.model.layer.scaler if self._earlier else scaler)

    def _choose_alpha(self, supply: Supply, width: int) -> float:
        """The ridge of least leave-one-out error for the first nodes, on the sampled rows."""
        n_nodes = int(np.clip(affordable_width(self.budget) - width, 16, PLANNED_NODES))
        groups, _ = group([supply.candidates(place, 1)[0] for place in range(n_nodes)])
        design = self.design(supply.recipe.layer(groups, self.settings.dtype))
        backend = self.backend
        sample, budget = design.sample.on(backend), self.budget.share(1 / 2)
        numbers, threshold = backend.arange(0, sample.n_rows), backend.zeros(())
        sample = replace(sample, numbers=numbers, threshold=threshold)
        pilot = Design(sample.rows, design.layer, design.centering, sample, backend, budget)
        return solve_direct(pilot, Options()).alpha * design.centering.weight_unit

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        settings, earlier, footprint = self.settings, self._earlier, self._footprint()
        supply = Supply(recipe, settings.layer.activations, settings.options.seed)
        bare = recipe.layer((), settings.dtype)
        # The outputs are not balanced, as the target RMSE is in y's units.
        centering = Centering.of(bare, self.survey, self.backend, settings.intercept, balance=False)
        base = replace(self.design(bare, centering), budget=footprint.scratch)
        alpha = self._choose_alpha(supply, base.shape.width) if self._alpha is None else self._alpha

        self.progress.stage("Growing", settings.max_hidden, "nodes")
        n_fitted = len(earlier.order) if earlier else 0
        grower = Grower(base, settings, alpha, footprint.pool(), n_fitted, self._began)
        if earlier:
            grower.rebuild(earlier)
        next_place = grower.grow(supply, earlier.next_place if earlier else 0)
        held_out = centering.outputs(grower.held_out())
        kept, on_nodes, on_others = grower.weights()

        history, (groups, order) = grower.history.arrays(), group([grower.nodes[i] for i in kept])
        if settings.target is not None and not grower.history.is_reached:
            warnings.warn(_shortfall(settings, history, alpha), ConvergenceWarning, stacklevel=5)
        penalties = np.array(grower.history.penalties)[kept]
        self._record = history, order, penalties, settings.options.seed, next_place
        if centering.shift is not None:
            shift = np.concatenate([np.zeros(len(kept)), centering.shift])
            centering = replace(centering, shift=shift)
        layer = recipe.layer(groups, settings.dtype)
        coef, intercept = centering.weights(np.hstack([on_nodes[:, np.argsort(order)], on_others]))
        return Model(layer, coef, intercept, "greville", self.backend.name, alpha), held_out


def _shortfall(settings: GrowthSettings, history: dict[str, np.ndarray], alpha: float) -> str:
    name, key = ("accuracy", "train_accuracy") if settings.classify else ("RMSE", "train_error")
    return (
        f"The training {name} is {history[key][-1]:.4g} at max_hidden={settings.max_hidden}, "
        f"short of target_{name.lower()}={settings.target:g}. Raise max_hidden"
        + (f", lower alpha from {alpha:.3g}" if alpha else "")
        + " or ease the target."
    )
