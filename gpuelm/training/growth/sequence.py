"""The fit sequence with a readout that adds nodes until the rule stops them, and then prunes."""

import time
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpuelm.data import Schema, Source, Survey
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.scaling import Scaler
from gpuelm.hidden.spec import LayerSpec
from gpuelm.linalg.problem import HeldOut
from gpuelm.planner.costs import fit_flops
from gpuelm.planner.growth import Footprint, affordable_width
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.grouped import folds_of
from gpuelm.training.growth.errors import choose_alpha, errors_by_size
from gpuelm.training.growth.grower import Grower
from gpuelm.training.growth.nodes import Supply, group
from gpuelm.training.growth.settings import PLANNED_NODES, GrowthSettings
from gpuelm.training.sequence import Fit
from gpuelm.training.state import Grown, Model

# An output that stays constant is shrunk by this factor, so that it has no say in the growth.
_MUTED = 2.0**12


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
            if self._alpha is None and not np.ndim(earlier.model.alpha):
                self._alpha = float(earlier.model.alpha)
        super().__init__(source, schema, settings)

    def run(self) -> Grown:
        fitted = super().run()
        return Grown(
            fitted.schema, fitted.model, fitted.uncertainty, fitted.importances, *self._record
        )

    @property
    def flops(self) -> float:
        return 4 * fit_flops(self.source.n_rows, self.source.n_features, self.settings.max_hidden)

    def _footprint(self) -> Footprint:
        settings, n_features = self.settings, self.n_inputs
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

    def can_link(self) -> bool:
        return self._footprint().fits() and super().can_link()

    def fit_inputs(self) -> tuple[Coder | None, list[Scaler], Survey]:
        if self._earlier is None:
            return super().fit_inputs()
        layer = self._earlier.model.layer
        coder = (layer.filling() if self.survey.columns.missing.any() else layer).coder
        self.find_groups(layer.scaler)
        return coder, [layer.scaler], coder.survey(self.survey) if coder else self.survey

    def fit_features(self) -> Recipe:
        recipe = super().fit_features()
        if not recipe.direct_links:  # so that no memory is set aside for them
            self.settings = replace(
                self.settings, layer=replace(self.settings.layer, direct_links=False)
            )
        return replace(recipe, taper=self._earlier.model.layer.taper) if self._earlier else recipe

    def _settle_ridge(self, supply: Supply, bare: Layer) -> tuple[float, np.ndarray]:
        """alpha, and the outputs that stay constant. What is open is chosen on the first nodes."""
        is_constant = np.zeros(self.source.coding.n_outputs, bool)
        if self._alpha is not None:
            return self._alpha, is_constant
        room = affordable_width(self.budget) - (bare.n_columns + 1 + len(is_constant))
        places = range(int(np.clip(room, 16, PLANNED_NODES)))
        groups, _ = group([supply.candidates(place, 1)[0] for place in places])
        design = replace(self.design(replace(bare, groups=groups)), budget=self.budget.share(1 / 2))
        alpha, unlearnt = choose_alpha(design, self.groups)
        return alpha, is_constant | (unlearnt & (self.settings.target is None))

    def _grow(
        self, base: Design, supply: Supply, alpha: float, is_constant: np.ndarray
    ) -> tuple[Grower, int]:
        """Add nodes and go back to the size to keep. Also return the next place to fill."""
        settings, earlier, errors = self.settings, self._earlier, None
        if self.groups is not None:  # twins would make any candidate's gain look significant
            settings = replace(settings, n_candidates=settings.n_candidates or 1)
        self.progress.stage("Growing", settings.max_hidden, "nodes")
        n_fitted = len(earlier.order) if earlier else 0
        grower = Grower(base, settings, alpha, self._footprint().pool(), n_fitted, self._began)
        if earlier:
            grower.rebuild(earlier)
        skipped = earlier.next_place - n_fitted if earlier else 0
        grower.grow(supply, skipped)
        if self.groups is not None:
            groups, order = group(grower.nodes)
            centering = _before_nodes(base.centering, len(order))
            design = self.design(replace(base.layer, groups=groups), centering)
            errors = errors_by_size(design, self.groups, order, alpha)
        grower.stop(errors, is_constant)
        if settings.target is not None and not grower.history.is_reached:
            message = _shortfall(settings, grower.history.arrays(), alpha)
            warnings.warn(message, ConvergenceWarning, stacklevel=6)
        return grower, skipped + len(grower.nodes)

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        settings, bare = self.settings, recipe.layer((), self.settings.dtype)
        supply = Supply(recipe, settings.layer.activations, settings.options.seed)
        alpha, is_constant = self._settle_ridge(supply, bare)
        # A target RMSE is in y's units. Without one, every output has an equal say.
        centering = self.centering(bare, balance=settings.target is None)
        if is_constant.any():
            unit = centering.target_unit * np.where(is_constant, _MUTED, 1)
            centering = replace(centering, target_unit=unit)
        base = replace(self.design(bare, centering), budget=self._footprint().scratch)
        grower, next_place = self._grow(base, supply, alpha, is_constant)
        held_out, means = grower.held_out(), grower.means()
        kept, on_nodes, on_others = grower.weights()
        groups, order = group([grower.nodes[i] for i in kept])
        history, penalties = grower.history.arrays(), np.array(grower.history.penalties)[kept]
        self._record = history, order, penalties, settings.options.seed, next_place
        del grower

        layer, centering = replace(bare, groups=groups), _before_nodes(centering, len(kept))
        if settings.options.outputs == "each":
            model, held_out = self.solve(layer, replace(settings, solver="direct"))
            return replace(model, solver="greville", curve=None), held_out
        if self.groups is not None:
            folds = folds_of(self.design(layer, centering), self.groups)
            held_out = folds.at_ridges(np.array([centering.ridge(alpha)])).held_out
        weights = np.hstack([on_nodes[:, np.argsort(order)], on_others])
        if is_constant.any():
            weights[is_constant] = 0
            weights[is_constant, -1] = means[is_constant]
            held_out = held_out.constant_in(is_constant, means)
        model = Model(layer, *centering.weights(weights), "greville", self.backend.name, alpha)
        return model, centering.outputs(held_out)


def _before_nodes(centering: Centering, n_nodes: int) -> Centering:
    """The centering of the links alone, extended to nodes that are not shifted."""
    if centering.shift is None:
        return centering
    return replace(centering, shift=np.concatenate([np.zeros(n_nodes), centering.shift]))


def _shortfall(settings: GrowthSettings, history: dict[str, np.ndarray], alpha: float) -> str:
    name, key = ("accuracy", "train_accuracy") if settings.classify else ("RMSE", "train_error")
    return (
        f"The training {name} is {history[key][-1]:.4g} at max_hidden={settings.max_hidden}, "
        f"short of target_{name.lower()}={settings.target:g}. Raise max_hidden"
        + (f", lower alpha from {alpha:.3g}" if alpha else "")
        + " or ease the target."
    )
