"""AutoELM: kernel nodes in learnt metrics, blended with a plain ELM.

Each view of the rows has its own ramps, metric and centres. Their nodes are solved together, which
is ridge regression with the sum of their kernels.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuelm.data import Schema, Source, Survey
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes, RadialNodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.spec import LayerSpec
from gpuelm.hidden.stages import Chain, Stage
from gpuelm.linalg.errors import WEAK
from gpuelm.linalg.problem import HeldOut
from gpuelm.planner.kernels import (
    committee_nodes,
    committee_rows,
    kernel_pilot_size,
    ramps_per_input,
)
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.training.examples import arranged, can_judge_by, examples_of
from gpuelm.training.kernels.blend import blend
from gpuelm.training.kernels.metric import KERNEL, MetricLearner, fit_ramps
from gpuelm.training.kernels.pilots import distinct_rows
from gpuelm.training.kernels.sequence import USUAL_RIDGE, KernelSettings, NormFit
from gpuelm.training.readout import first_dtype, solve_soundly
from gpuelm.training.settings import read_count, read_resources, read_tensor_cores, read_verbose
from gpuelm.training.state import Model


class _View(NamedTuple):
    """Ramps for each input, the diagonal's share of the metric, and the rows' mean squared
    distance in it."""

    n_bins: int
    diagonal: float
    spread: float


# A coarse view that mostly follows oblique directions, and a fine one that follows single inputs.
_VIEWS = _View(4, 0.2, 2.5), _View(64, 0.7, 1.0)
_ROWS_PER_BIN = 16
# A metric costs about a degree of freedom for each column, up to so many.
_FREE_WEIGHTS = 20
# A row's odds of being a centre are its pilot's error, plus this share of the mean one.
_EVEN_ODDS = 0.2
# The plain ELM has this share of all nodes, and at most so many.
_PLAIN_SHARE, _PLAIN_NODES = 0.2, 500
# Above so many rows, alpha is chosen on the sample, which spares most passes over all of them.
_MANY_ROWS = 70_000
_MOST_GROUPED_NODES = 1600
_MOST_KEPT_BYTES = 10**9


def read_auto_settings(estimator: Any) -> KernelSettings:
    count = read_count(estimator, "n_hidden", ("auto",))
    return KernelSettings(
        layer=LayerSpec(
            1 if count == "auto" else count, ("sigmoid",), "adaptive", None, "auto", None
        ),
        dtype="auto",
        resources=read_resources(estimator),
        verbose=read_verbose(estimator),
        tensor_cores=read_tensor_cores(estimator, "auto"),
        enough_tested=600,
        warns=False,
        is_sized=count != "auto",
    )


class Committee(NormFit):
    """``settings.layer.n_hidden`` counts the kernel nodes."""

    _inputs: Survey

    def __init__(self, source: Source, schema: Schema, settings: KernelSettings) -> None:
        self._n_plain, total = _PLAIN_NODES, settings.layer.n_hidden
        if settings.is_sized:
            self._n_plain = total if total < 10 else min(_PLAIN_NODES, int(_PLAIN_SHARE * total))
        size = total - self._n_plain if settings.is_sized else committee_nodes(source.n_rows)
        self._has_kernels = size > 0
        layer = replace(settings.layer, n_hidden=max(1, size))
        super().__init__(source, schema, replace(settings, layer=layer))

    @property
    def most_centers(self) -> int:
        return len(_VIEWS) * self.source.n_rows

    def reserve_memory(self) -> int:
        self.budget = self.budget.keeping(_MOST_KEPT_BYTES)
        size = super().reserve_memory()
        if not self.settings.is_sized:
            self._n_plain = min(
                self._n_plain, max(self.settings.layer.n_hidden, 3 * _PLAIN_NODES // 5)
            )
        return size

    def survey_rows(self, size: int | None = None) -> None:
        super().survey_rows(
            committee_rows(self.source.row_bytes + 8 * self.source.coding.n_outputs, self.budget)
        )

    def fit_features(self) -> Recipe:
        """The plain ELM's recipe. The kernel nodes share its coding and scaling."""
        coder, scalers, self._inputs = self.fit_inputs()
        if self.groups is not None and not self.settings.is_sized:  # folds cost a decomposition
            self.resize(min(self.settings.layer.n_hidden, _MOST_GROUPED_NODES))
        return self.search(
            replace(self.settings.layer, n_hidden=self._n_plain), coder, scalers, self._inputs
        )

    def fit_readout(self, recipe: Recipe) -> tuple[Model, HeldOut]:
        dtype = first_dtype(self.settings, self.flops)
        settings, rng = (
            replace(self.settings, dtype=dtype),
            np.random.default_rng([self.settings.options.seed, 1]),
        )
        plain = recipe.layer((recipe.draw("sigmoid", self._n_plain, rng),), dtype)
        members = [self.solve(plain, settings)]
        if self._has_kernels and can_judge_by(self._inputs, SAMPLE_ROWS):
            model, held_out = self._solve_kernels(self._kernel_layer(recipe, dtype), settings)
            members.insert(0, (model, self._allowing_for_the_metric(held_out)))
        return blend(members, self.source.coding.kind == "regression")

    def _allowing_for_the_metric(self, found: HeldOut) -> HeldOut:
        """The metrics have seen the rows that are left out, which flatters the errors of few."""
        n_rows = self.groups.count if self.groups else self.survey.sample.n_rows
        factor = 1 + min(0.5, 2 * min(self.schema.n_features, _FREE_WEIGHTS) / n_rows)
        return replace(found, outputs=found.targets + factor * (found.outputs - found.targets))

    def _solve_kernels(self, layer: Layer, settings: KernelSettings) -> tuple[Model, HeldOut]:
        options = replace(settings.options, near=USUAL_RIDGE)
        settings = replace(settings, solver="direct", options=options)
        if self.source.n_rows > _MANY_ROWS and self.groups is None and self.source.local:
            trial = solve_soundly(lambda _: self.design(layer).on_sample(), layer.dtype, settings)[
                0
            ]
            assert trial.curve is not None
            if trial.curve["error"].min() < WEAK * trial.curve["error"][-1]:
                settings = replace(
                    settings, solver="auto", options=replace(options, alpha=float(trial.alpha))
                )
        return self.solve(layer, settings)

    def _kernel_layer(self, recipe: Recipe, dtype: str) -> Layer:
        backend, inputs, seed = self.backend, self._inputs, self.settings.options.seed
        self.progress.stage("Learning a metric")
        n_rows = committee_rows(8 * self.n_inputs, self.budget)
        sample = inputs.sample.head(n_rows).on(backend)
        splits: tuple[int, ...] = ()
        if self.groups is not None:  # pilots learn from half of the groups, and judge by the rest
            sample, splits = arranged(sample.head(SAMPLE_ROWS), self.groups)
        examples = examples_of(recipe.scaler, inputs, sample, splits, seed)[0]
        groups, branches = zip(
            *backend.map(partial(self._view, examples), range(len(_VIEWS))), strict=True
        )
        layer = replace(recipe.layer(groups, dtype), branches=branches, init="rows")
        # Links that were fitted first are part of every member.
        return layer if self.linear is not None else replace(layer, direct_links=False, taper=None)

    def _view(self, examples: Examples, number: int) -> tuple[Nodes, tuple[Stage, ...]]:
        """One view's nodes, and the stages before them."""
        backend, options, view = self.backend, self.pilot_options, _VIEWS[number]
        n_rows, rng = len(examples), np.random.default_rng([options.seed, 20, number])
        n_bins = min(
            view.n_bins,
            n_rows // _ROWS_PER_BIN,
            ramps_per_input(n_rows, self.n_inputs, self.budget),
        )
        ramps = fit_ramps(backend, examples.head(SAMPLE_ROWS).Z, n_bins)
        learner, distinct = (
            MetricLearner(examples, ramps, view.diagonal, rng),
            distinct_rows(backend, examples.Z),
        )
        n_centers = kernel_pilot_size(self.n_inputs, self.source.coding.n_outputs, self.budget)[1]
        for size in SAMPLE_ROWS, n_rows:
            errors = learner.improve(
                size, rng.permutation(distinct[distinct < size])[:n_centers], options
            )
        odds = (np.ones(n_rows) if examples.splits else backend.to_host(errors).clip(max=1e6))[
            distinct
        ]
        keys = rng.exponential(size=len(odds)) / (odds + _EVEN_ODDS * odds.mean() + 1e-30)
        rows = distinct[np.argsort(keys)[: max(1, self.settings.layer.n_hidden // len(_VIEWS))]]
        stages = ramps, learner.projection(view.spread)
        centers = Chain(stages, backend)(backend.take(examples.Z, backend.upload(rows)))[0]
        return RadialNodes(
            KERNEL, np.asfortranarray(backend.to_host(centers)), np.ones(len(rows))
        ), stages
