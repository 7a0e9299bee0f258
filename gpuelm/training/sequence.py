"""The one fit sequence: survey the rows, fit the features, fit the readout, calibrate."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Self

import numpy as np
from scipy.sparse import issparse

from gpuelm._cache import cached_property
from gpuelm._progress import Progress
from gpuelm.backend import CPU, Backend, choose_backend
from gpuelm.data import Rows, Schema, Source, Survey
from gpuelm.data.survey import survey
from gpuelm.hidden.coder import Coder, fit_coder
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.scaling import Scaler, fit_scalers, ignoring_constants, may_share_a_unit
from gpuelm.hidden.spec import LayerSpec, check_width
from gpuelm.hidden.stages import Chain
from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.problem import HeldOut
from gpuelm.linalg.rounding import PrecisionError
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import can_afford_links, fit_flops
from gpuelm.planner.memory import TABLE_CACHE_BYTES, beside_layer
from gpuelm.planner.rows import is_worth_uploading, most_levels, sample_rows, twin_rows
from gpuelm.planner.shape import Options, Shape
from gpuelm.training.calibration import fit_calibration
from gpuelm.training.centering import Centering
from gpuelm.training.design import Design
from gpuelm.training.grouped import solve_in_groups
from gpuelm.training.handful import HANDFUL, largest_ridge, underfits
from gpuelm.training.importances import find_importances
from gpuelm.training.intervals import fit_intervals
from gpuelm.training.readout import first_dtype, pick_solver, solve_soundly
from gpuelm.training.search import choose_recipe, choose_scaler
from gpuelm.training.settings import Settings
from gpuelm.training.state import Fitted, Model, Uncertainty
from gpuelm.training.tensor_cores import solve_on_tensor_cores
from gpuelm.training.twins import Groups, find_groups

# Links that were fitted first get so small a weight that the ridge holds them there.
_HELD_LINKS = 2.0**-10


class Fit:
    """What the steps of one fit share. They belong inside ``running``.

    ``run`` takes them in order, and ``fit_features`` and ``fit_readout`` may be called again.
    Growth overrides those two. ``HiddenLayer`` stops after the features, and a stream spreads the
    steps over its batches.
    """

    survey: Survey
    #: The sampled rows that are left out together, if any. ``fit_features`` finds them.
    groups: Groups | None = None
    #: ``Centering.linear``, if ``fit_features`` has fitted the links first.
    linear: np.ndarray | None = None
    #: Whether the readout spreads its own work over the cores, or leaves BLAS its threads.
    splits_its_work = True

    def __init__(
        self, source: Source, schema: Schema, settings: Settings, backend: Backend | None = None
    ) -> None:
        self.source, self.schema, self.settings = source, schema, settings
        self.backend = backend or choose_backend(settings.resources.device, source.home, self.flops)
        self.progress, self.n_inputs = Progress(settings.verbose), source.n_features

    def run(self) -> Fitted:
        with self.running():
            self._upload_rows(self.reserve_memory())
            self.survey_rows()
            model, held_out = self.fit_readout(self.fit_features())
            if self.backend is not CPU:
                model.output_weights(self.backend)  # so that a prediction uploads nothing
            found = self.calibrate(held_out), self.importances(model)
            return Fitted(self.schema_for(model.layer), model, *found)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(self.settings.resources.memory_limit, self.backend)

    @property
    def flops(self) -> float:
        return fit_flops(self.source.n_rows, self.source.n_features, self.settings.layer.n_hidden)

    @property
    def half_pilots(self) -> bool:
        """The search waits on launches, not on arithmetic, so "auto" leaves it in float32."""
        return self.settings.tensor_cores is True and self.backend.has_tensor_cores()

    @property
    def pilot_options(self) -> Options:
        options = self.settings.options_for(self.source.coding)
        return Options(seed=options.seed, tensor_cores=self.half_pilots, outputs=options.outputs)

    def shape(self, dtype: str) -> Shape:
        """The problem's size before the search, which may still add direct links."""
        source, spec = self.source, self.settings.layer
        n_columns = spec.n_hidden + bool(spec.direct_links) * self.n_inputs
        sizes = source.n_rows, n_columns, source.coding.n_outputs
        return Shape(*sizes, self.settings.intercept, dtype, source.local)

    @contextmanager
    def running(self) -> Iterator[Self]:
        on_device = self.backend.exclusive() if self.splits_its_work else self.backend.active()
        with on_device, closing(self.progress):
            try:
                yield self
            except PrecisionError as error:
                raise PrecisionError(f"{error} scaling='robust' scales the inputs.") from None

    def reserve_layer(self) -> None:
        n_features, n_hidden = self.source.n_features, self.settings.layer.n_hidden
        self.budget = beside_layer(self.budget, n_features, n_hidden)
        if (
            self.schema.types
            and self.settings.resources.memory_limit is None
            and self.backend is CPU
        ):
            self.budget = self.budget.keeping(TABLE_CACHE_BYTES)

    def reserve_memory(self) -> int:
        """Refuse a job that cannot fit, before any work. Return the bytes that it wants."""
        self.reserve_layer()
        shape, settings = self.shape(first_dtype(self.settings, self.flops)), self.settings
        return pick_solver(settings, shape, self.backend, self.budget, self.source.n_features)[1]

    def _upload_rows(self, reserved: int) -> None:
        """Dense rows go to the device once, if they fit. Otherwise each pass sends them."""
        rows = self.source
        if self.backend in (CPU, rows.home) or not isinstance(rows, Rows) or issparse(rows.X):
            return
        if is_worth_uploading(size := rows.n_rows * rows.row_bytes, self.budget.less(reserved)):
            self.source, self.budget = rows.on(self.backend), self.budget.less(size)

    def survey_rows(self, size: int | None = None) -> None:
        self.progress.stage("Drawing nodes")
        size = size or sample_rows(self.source.row_bytes, self.budget)
        self.survey = survey(
            self.source,
            self.settings.options.seed,
            size,
            self.schema.names,
            self.schema.types is not None,
        )

    def schema_for(self, layer: Layer) -> Schema:
        """The schema without the levels that this layer counts as rare."""
        coder = layer.coder
        return self.schema.keeping_levels(
            lambda j: coder.levels[coder.indicators == j] if coder else ()
        )

    @property
    def is_quantity(self) -> np.ndarray:
        is_quantity = np.ones(self.schema.n_features, bool)
        is_quantity[[*(self.schema.types or ())]] = False
        return is_quantity

    def find_groups(self, scaler: Scaler) -> None:
        """Twins are sought in the columns as they are, with gaps at the centre."""
        sample, size = (
            self.survey.sample,
            twin_rows(self.settings.layer.n_hidden, self.settings.options.chooses),
        )
        if self.schema.types or self.survey.columns.missing.any():
            (scaler,), sample = fit_scalers(["robust"], self.survey), sample.on(self.backend)
            filled = Chain((Coder.filling(scaler.center),), self.backend)(sample.X)[0]
            sample = replace(sample, X=filled)
        self.groups = find_groups(sample, scaler, self.backend, size)

    def can_link(self) -> bool:
        """Whether the search may add direct links. A choice of ours must not cause a refusal."""
        shape, n_features = self.shape("float64"), self.n_inputs
        shape = replace(
            shape, n_rows=self.survey.columns.count, n_columns=shape.n_columns + n_features
        )
        least_bytes = SOLVERS[self.settings.solver.replace("auto", "direct")].least_bytes
        fits = self.budget.holds(least_bytes(shape, self.settings.options) + self.held_bytes(shape))
        return can_afford_links(shape, n_features, issparse(self.survey.sample.X), fits)

    def held_bytes(self, shape: Shape) -> int:
        """What the readout keeps beside its solver."""
        return 0

    def fit_scalers(self) -> list[Scaler]:
        """The columns' scalers to choose among."""
        kind, is_quantity = self.settings.layer.scaling, self.is_quantity
        may_share = kind == "auto" and may_share_a_unit(self.survey.columns, is_quantity)
        kinds = ["robust", "shared"][: 1 + may_share] if kind == "auto" else [kind]
        return fit_scalers(kinds, self.survey, is_quantity)

    def fit_inputs(self) -> tuple[Coder | None, list[Scaler], Survey]:
        """The coder, and the scalers and the survey of its inputs. It also finds the groups."""
        scalers, size = self.fit_scalers(), self.survey.sample.n_rows
        self.find_groups(scalers[0])
        most, inputs = most_levels(size, self.budget), self.survey
        if coder := fit_coder(self.survey, self.schema.types or {}, scalers[0].center, most):
            inputs = coder.survey(self.survey)
            scalers = [coder.scaler(scaler, inputs.columns) for scaler in scalers]
        if self.settings.layer.has_centers_on_rows:
            scalers = [ignoring_constants(scaler, inputs) for scaler in scalers]
        return coder, scalers, inputs

    def fit_features(self) -> Recipe:
        """Fit the coding and the scaling, and settle every open choice of the layer."""
        if isinstance(init := self.settings.layer.init, Nodes):
            check_width(init, self.source.n_features)
        return self.search(self.settings.layer, *self.fit_inputs())

    def search(
        self, spec: LayerSpec, coder: Coder | None, scalers: list[Scaler], inputs: Survey
    ) -> Recipe:
        self.n_inputs, self.linear = len(scalers[0].center), None
        if spec.direct_links is None and not self.can_link():
            spec = replace(spec, direct_links=False)
        job = inputs, self.groups, self.backend, self.budget, self.pilot_options
        recipe = choose_recipe(spec, choose_scaler(spec, scalers, *job), *job, coder)
        return self.fit_links_first(recipe)

    def fit_links_first(self, recipe: Recipe) -> Recipe:
        if recipe.taper and recipe.linear_first and self.settings.options.chooses:
            recipe = replace(recipe, taper=replace(recipe.taper, weight=_HELD_LINKS))
            design = self.design(recipe.layer((), "float64")).on_sample()
            self.linear = design.centering.weights(
                solve_direct(design, Options(outputs="each")).coef
            )[0]
        return recipe

    def draw_layer(self, recipe: Recipe, dtype: str) -> Layer:
        rng = np.random.default_rng([self.settings.options.seed, 1])
        shares = self.settings.layer.shares().items()
        return recipe.layer(tuple(recipe.draw(*share, rng) for share in shares), dtype)

    def centering(self, layer: Layer, *, balance: bool = True) -> Centering:
        found = Centering.of(layer, self.survey, self.backend, self.settings.intercept, balance)
        return replace(found, linear=self.linear)

    def design(self, layer: Layer, centering: Centering | None = None) -> Design:
        """The least-squares problem of a layer on these rows."""
        centering = centering or self.centering(layer)
        where = self.backend, self.budget, self.settings.resources, self.progress
        return Design(self.source, layer, centering, self.survey.sample, *where)

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        """The model, and its out-of-sample outputs for the sample, in the user's units."""
        layer = self.draw_layer(recipe, first_dtype(self.settings, self.flops))
        return self.solve(layer, self.settings)

    def solve(self, layer: Layer, settings: Settings) -> tuple[Model, HeldOut]:
        """Fit a layer's output weights, starting in its dtype."""
        design_in, dtype = cache(lambda d: self.design(replace(layer, dtype=d))), layer.dtype

        def solve(settings: Settings) -> tuple[Model, HeldOut]:
            job = design_in, dtype, settings
            return solve_on_tensor_cores(*job, self.backend) or solve_soundly(*job)

        if self.groups is not None and self.source.n_rows > HANDFUL:
            return solve_in_groups(design_in(dtype), self.groups, settings, lambda s: solve(s)[0])
        model, held_out = solve(settings)
        if (
            self.source.n_rows <= HANDFUL
            and model.curve
            and underfits(design_in(dtype), model.coef)
        ):
            fixed = (
                {"rank": None}
                if "rank" in model.curve
                else {"alpha": largest_ridge(design_in(dtype))}
            )
            if fixed.get("alpha") != np.inf:
                closer, held_out = solve(
                    replace(settings, options=replace(settings.options, **fixed))
                )
                model = replace(closer, curve=model.curve)
        return model, held_out

    def importances(self, model: Model) -> np.ndarray | None:
        return find_importances(model, self.survey, self.backend, self.budget)

    def calibrate(self, held_out: HeldOut) -> Uncertainty | None:
        if self.schema.coding.kind == "regression":
            return fit_intervals(held_out)
        return fit_calibration(held_out, self.schema.coding.kind == "multilabel")
