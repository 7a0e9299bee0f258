"""The hidden layers of AutoELM's members, other than the plain ELM.

Each function takes the rows that may shape its nodes, and yields layers of growing size. They share
the plain member's coding and scaling. A job's ``n_hidden`` is the member's most nodes.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuelm.backend import CPU
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.stages import Chain
from gpuelm.planner import kernels as plan
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.training.inputs.prepare import Inputs, examples_of
from gpuelm.training.job import Job
from gpuelm.training.readout.ladder import first_dtype
from gpuelm.training.selection.kernels import GAUSSIAN, distinct_rows, nodes_at
from gpuelm.training.selection.lengths import fit_lengths, fit_stretch
from gpuelm.training.selection.metric import KERNEL, MetricLearner, fit_ramps
from gpuelm.training.selection.pilots import with_surrogate_targets
from gpuelm.training.selection.steps import step_nodes
from gpuelm.training.selection.validation import Validation


class _View(NamedTuple):
    #: The ramps for each input.
    n_bins: int
    #: The diagonal's share of the metric.
    diagonal: float
    #: The rows' mean squared distance in it.
    spread: float


# A coarse view that mostly follows oblique directions, and a fine one that follows single inputs.
_VIEWS = _View(4, 0.2, 2.5), _View(64, 0.7, 1.0)
_ROWS_PER_BIN = 16
# A row's odds of being a centre are its pilot's error, plus this share of the mean one.
_EVEN_ODDS = 0.2
# The kernel member starts with at least this many nodes.
_FEWEST_NODES = 256


def _examples(job: Job, recipe: Recipe, inputs: Inputs, validation: Validation) -> Examples:
    n_rows = plan.committee_rows(8 * inputs.n_inputs, job.budget)
    if job.settings.loss:
        n_nodes = plan.kernel_pilot_size(inputs.n_inputs, 1, job.budget)[1]
        inputs = with_surrogate_targets(job, inputs, n_rows, n_nodes)
    sample = inputs.coded.sample.head(n_rows)
    splits: tuple[int, ...] = ()
    if validation.alike is not None:  # pilots learn from half of the groups, and test on the rest
        sample, splits = validation.in_halves(sample.head(SAMPLE_ROWS))
    return examples_of(inputs, recipe.scaler, sample, job.seed, splits)[0]


def _layer(recipe: Recipe, groups: list[Nodes], dtype: str) -> Layer:
    return replace(recipe.layer(tuple(groups), dtype), init="rows", direct_links=False, taper=None)


def _nodes_of_view(job: Job, examples: Examples, sizes: list[int], number: int) -> list[Nodes]:
    """Learn one view's metric in two rounds, and put centres on rows, preferring difficult ones."""
    view, (n_rows, n_inputs) = _VIEWS[number], examples.Z.shape
    rng = np.random.default_rng([job.seed, 20, number])
    affordable_bins = plan.ramps_per_input(n_rows, n_inputs, job.budget)
    n_bins = min(view.n_bins, n_rows // _ROWS_PER_BIN, affordable_bins)
    ramps, distinct = fit_ramps(examples.Z[:SAMPLE_ROWS], n_bins), distinct_rows(examples.Z)
    learner = MetricLearner(job, examples, ramps, view.diagonal, rng)
    n_centers = plan.kernel_pilot_size(n_inputs, job.source.coding.n_outputs, job.budget)[1]
    for size in SAMPLE_ROWS, n_rows:
        errors = learner.improve(size, rng.permutation(distinct[distinct < size])[:n_centers])
    odds = np.ones(len(distinct)) if examples.splits else errors[distinct].clip(max=1e6)
    keys = rng.exponential(size=len(odds)) / (odds + _EVEN_ODDS * odds.mean() + 1e-30)
    stages = ramps, learner.projection(view.spread)
    centers = Chain(stages)(examples.Z[distinct[np.argsort(keys)[: sizes[-1]]]])
    return [replace(nodes_at(KERNEL, centers[:size], 1.0), stages=stages) for size in sizes]


def kernel_layers(
    recipe: Recipe, job: Job, inputs: Inputs, validation: Validation
) -> Iterator[Layer]:
    """Cauchy nodes in learnt metrics. Unless the rows are few, their number doubles.

    Each view of the rows has its own ramps, metric and centres. Their nodes are solved together,
    which is ridge regression with the sum of their kernels.
    """
    sizes = [max(1, job.settings.layer.n_hidden // len(_VIEWS))]
    while job.source.n_rows >= plan.FEW_ROWS and sizes[0] // 2 * len(_VIEWS) >= _FEWEST_NODES:
        sizes.insert(0, sizes[0] // 2)
    view_at = partial(_nodes_of_view, job, _examples(job, recipe, inputs, validation), sizes)
    for groups in zip(*CPU.map(view_at, range(len(_VIEWS))), strict=True):
        yield _layer(recipe, list(groups), first_dtype(job))


def step_layers(
    recipe: Recipe, job: Job, inputs: Inputs, validation: Validation
) -> Iterator[Layer]:
    examples = _examples(job, recipe, inputs, validation)
    rng = np.random.default_rng([job.seed, 21])
    if nodes := step_nodes(examples, job.settings.layer.n_hidden, rng):
        yield _layer(recipe, [nodes], first_dtype(job))


def smooth_layers(
    recipe: Recipe, job: Job, inputs: Inputs, validation: Validation
) -> Iterator[Layer]:
    """Gaussian nodes with a length for each input, in float64, as the target may have no noise."""
    examples = _examples(job, recipe, inputs, validation)
    size, stretch = job.settings.layer.n_hidden, fit_stretch(examples, recipe.scaler)
    lengths = fit_lengths(replace(examples, Z=stretch.apply(examples.Z, np)), size)
    centers = examples.Z[distinct_rows(examples.Z)[:size]]
    nodes = nodes_at(GAUSSIAN, Chain((stretch, lengths))(centers), 1.0)
    yield _layer(recipe, [replace(nodes, stages=(stretch, lengths))], "float64")
