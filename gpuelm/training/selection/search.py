"""Settling `scaling`, `init`, `gain` and `direct_links`: one small search on the sample.

Each candidate is a pilot model that is fitted to all the examples. Nodes are drawn from the first
half only, so the leave-one-out error of the second half is unbiased. The search starts from a
choice that is good on most data, and moves only where the paired errors show a significant gain.
"""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend import CPU
from gpuelm.hidden.activations import ACTIVATIONS
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples, NodeSampler, Sensitivity
from gpuelm.hidden.scaling import Scaler, Taper
from gpuelm.hidden.spec import check_width
from gpuelm.hidden.stages import Chain
from gpuelm.planner.rows import PILOT_NODES, pilot_size
from gpuelm.training.inputs.prepare import Inputs, can_compare_pilots, examples_of
from gpuelm.training.job import Job
from gpuelm.training.selection import links as linking
from gpuelm.training.selection.pilots import (
    Line,
    Pilot,
    clear_winner,
    find_sensitivity,
    fit_pilot,
    node_outputs,
    with_surrogate_targets,
)
from gpuelm.training.selection.series import draw_series_layer
from gpuelm.training.selection.validation import Validation

# With fewer rows a pilot is mostly noise, so the search does not start from adaptive nodes.
_ROWS_TO_ADAPT = 1000
_LEAST_GAIN, _MOST_GAIN = 0.25, 64.0
# Beside a linear part, flatter nodes add little, and are so nearly collinear as to need float64.
_LEAST_GAIN_BESIDE_A_LINE = 1.0
# How many standard errors a candidate must gain.
_EVIDENCE = 1.5
_LARGEST_LINK = 1e3
# Up to this many links cost a model little time.
_FEW_LINKS = PILOT_NODES // 2
# The gain of a steering pilot's narrow nodes. A steep step is flat at the values of a discrete
# input, which would hide that input's effect from the gradients.
_GENTLE = 0.5
_ROWS_FOR_SCALING = 1200
# The size of a faint input, against that of a usual one.
_FAINT = 0.125
# Shares of the largest affordable pilot: for comparing choices, and for the pilot whose gradients
# steer the "adaptive" nodes.
_COMPARING, _STEERING = 0.5, 0.75
# With fewer nodes for each input, a pilot cannot see that inputs interact.
_NODES_PER_INPUT = 3


class _Choice(NamedTuple):
    init: str
    gain: float


@dataclass(eq=False)
class _Pilots:
    """Fits and caches a pilot of `n_nodes` for each choice.

    Beside its nodes, each has the user's plain `links`, (m, d), or the automatic `line`.
    """

    job: Job
    scaler: Scaler
    examples: Examples
    n_nodes: int
    links: np.ndarray | None = None
    line: Line | None = None
    #: The ridges that stand for an alpha that the user gave.
    alphas: np.ndarray | None = None

    def __post_init__(self) -> None:
        # The first half shapes nodes, which float32 would make depend on the order of sums.
        self._first_half = self.examples.head(self.examples.half)
        self.examples = self.examples.in_float32()  # plenty to choose between rules
        self._nodes: dict[str, list[Nodes]] = {}
        self._fitted: dict[_Choice, Pilot] = {}

    @cached_property
    def sensitivity(self) -> Sensitivity:
        """As a pilot with Gaussian nodes finds it on the first half."""
        job, sampler = self.job, NodeSampler("normal", self.scaler, self._first_half)
        n_nodes = min(self.n_nodes, PILOT_NODES // 2)
        return find_sensitivity(job.backend, sampler, n_nodes, job.settings.options)

    def _draw(self, init: str) -> list[Nodes]:
        """Every init gets the same random numbers, so that only the rule differs."""
        job, spec = self.job, self.job.settings.layer
        sensitivity = self.sensitivity if init == "adaptive" else None
        sampler = NodeSampler(init, self.scaler, self._first_half, sensitivity)
        shares = replace(spec, n_hidden=min(spec.n_hidden, self.n_nodes)).shares()
        rng = np.random.default_rng([job.seed, 4])
        return [draw_nodes(sampler, name, size, rng) for name, size in shares.items()]

    def _draw_for(self, *choices: _Choice) -> None:
        for init in {choice.init for choice in choices} - set(self._nodes):
            self._nodes[init] = self._draw(init)

    def fit(self, choice: _Choice, line: Line | None) -> Pilot:
        """The nodes of this init must have been drawn."""
        examples, outputs = self.examples, self.job.settings.options.outputs
        groups = [nodes.with_gain(choice.gain) for nodes in self._nodes[choice.init]]
        columns = node_outputs(self.job.backend, examples.Z, groups)
        columns += [] if self.links is None else [self.links]
        Y, weight = examples.Y, examples.pilot_weight
        return fit_pilot(columns, Y, weight, examples.half, outputs, line=line, alphas=self.alphas)

    def fitted(self, *choices: _Choice) -> list[Pilot]:
        """Each choice's pilot, with its errors on the second half."""
        new = [choice for choice in choices if choice not in self._fitted]
        self._draw_for(*new)
        flops = 3.0 * len(new) * len(self.examples) * self.n_nodes**2
        pilots = CPU.map(partial(self.fit, line=self.line), new, flops)
        self._fitted.update(zip(new, pilots, strict=True))
        return [self._fitted[choice] for choice in choices]

    def gains_from(self, line: Line, choice: _Choice) -> bool:
        self._draw_for(choice)
        alone, beside = CPU.map(partial(self.fit, choice), [None, line])
        self._fitted[choice] = alone
        return bool(clear_winner([alone.squares, beside.squares], _EVIDENCE))

    def use(self, line: Line) -> None:
        self.line, self._fitted = line, {}

    def best(self, *choices: _Choice) -> _Choice:
        """The first choice, unless another is clearly better."""
        return choices[clear_winner([pilot.squares for pilot in self.fitted(*choices)], _EVIDENCE)]

    def best_gain(self, choice: _Choice) -> _Choice:
        """Double or halve the gain for as long as that helps."""
        least = _LEAST_GAIN_BESIDE_A_LINE if self.line else _LEAST_GAIN
        while True:
            gains = choice.gain / 2, choice.gain * 2
            allowed = [gain for gain in gains if least <= gain <= _MOST_GAIN]
            better = self.best(choice, *(choice._replace(gain=gain) for gain in allowed))
            if better == choice:
                return choice
            choice = better


def _adaptive_sampler(
    job: Job, scaler: Scaler, examples: Examples, n_nodes: int, first: Sensitivity | None
) -> NodeSampler:
    """Steer by a pilot on all the examples, whose own nodes are steered by the `first` estimate.

    A pilot with Gaussian nodes has slopes along inputs that do not matter, by an amount that
    depends on the draw. The second round removes most of them.
    """
    sampler = NodeSampler("adaptive" if first else "normal", scaler, examples, first, _GENTLE)
    sensitivity = find_sensitivity(job.backend, sampler, n_nodes, job.settings.options)
    return NodeSampler("adaptive", scaler, examples, sensitivity)


def _usual_gain(job: Job) -> float:
    spec = job.settings.layer
    gains = [ACTIVATIONS[name].usual_gain for name in spec.activations]
    return spec.gain or (1.0 if spec.init == "uniform" else max(gains))


def choose_scaler(job: Job, inputs: Inputs, validation: Validation) -> Scaler:
    """One scale for all columns, if offered, unless a pilot clearly prefers one for each.

    A cycle of the calendar is made faint unless it clearly helps, or its inputs would drown the
    others.
    """
    n_rows, n_nodes = pilot_size(inputs.n_inputs, job.source.coding.n_outputs, job.budget)
    cycles = inputs.coder.cycles if inputs.coder and inputs.scalers[0].kind else []
    if not (len(inputs.scalers) > 1 or cycles) or not can_compare_pilots(inputs, n_rows):
        return inputs.scalers[0]
    sample, splits = validation.in_halves(inputs.coded.sample.head(min(n_rows, _ROWS_FOR_SCALING)))

    @cache
    def squares(scaler: Scaler) -> np.ndarray:
        examples = examples_of(inputs, scaler, sample, job.seed, splits)[0]
        pilots = _Pilots(job, scaler, examples, n_nodes)
        return pilots.fitted(_Choice("normal", _usual_gain(job)))[0].squares

    def best(*scalers: Scaler) -> Scaler:
        # Two wide pilots at once would take much memory.
        flops = np.inf if inputs.n_inputs < sample.n_rows else 0
        return scalers[clear_winner(CPU.map(squares, scalers, flops), _EVIDENCE)]

    scaler = best(*inputs.scalers[::-1]) if len(inputs.scalers) > 1 else inputs.scalers[0]
    for cycle in cycles:
        scaler = _rescaled(scaler, cycle, _FAINT)
    for cycle in cycles:
        scaler = best(scaler, _rescaled(scaler, cycle, 1 / _FAINT))
    return scaler


def _rescaled(scaler: Scaler, inputs: np.ndarray, factor: float) -> Scaler:
    scale = scaler.scale.copy()
    scale[inputs] /= factor
    return replace(scaler, scale=scale)


def search_nodes(job: Job, inputs: Inputs, validation: Validation) -> Recipe:
    """Settle all that the layer's parameters leave open."""
    spec, loss = job.settings.layer, job.settings.loss
    if isinstance(spec.init, Nodes):
        coder = inputs.coder if inputs.coder and inputs.coder.far.width else None
        check_width(spec.init, inputs.n_inputs if coder else job.source.n_features)
        return Recipe(
            coder, inputs.scalers[0], spec.init, spec.gain or 1.0, bool(spec.direct_links)
        )
    n_rows, most_nodes = pilot_size(inputs.n_inputs, job.source.coding.n_outputs, job.budget)
    n_nodes = max(4, int(_COMPARING * most_nodes), _NODES_PER_INPUT * inputs.n_inputs)
    n_nodes, can_compare = min(n_nodes, most_nodes), can_compare_pilots(inputs, n_rows)
    pilot_inputs = inputs
    if loss and can_compare:
        pilot_inputs = with_surrogate_targets(job, inputs, n_rows, most_nodes)
    scaler = choose_scaler(job, pilot_inputs, validation)
    sample, splits = validation.in_halves(pilot_inputs.coded.sample.head(n_rows))
    examples, unclipped = examples_of(pilot_inputs, scaler, sample, job.seed, splits)
    if inputs.coder and len(inputs.coder.categories):
        examples = replace(examples, together=inputs.coder.sources[:, None] == inputs.coder.sources)
    choice = _Choice("normal" if spec.init == "auto" else spec.init, _usual_gain(job))
    first = taper = None
    if can_compare:
        count = inputs.survey.columns.count
        count = count if validation.are_given else validation.n_independent(count)
        if spec.init == "auto" and count >= _ROWS_TO_ADAPT:
            choice = choice._replace(init="adaptive")
        alphas = _ridges_for_given_alpha(job, inputs, examples, n_nodes)
        pilots = _Pilots(job, scaler, examples, n_nodes, alphas=alphas)
        if spec.direct_links and inputs.n_inputs <= PILOT_NODES:
            pilots.links = Chain((scaler,))(sample.X).clip(-_LARGEST_LINK, _LARGEST_LINK)
        if spec.direct_links is None and scaler.kind and linking.can_link(job, inputs):
            line, taper = linking.fit_line(examples, unclipped, scaler, inputs.coded)
            if inputs.n_inputs <= _FEW_LINKS or pilots.gains_from(line, choice):
                pilots.use(line)
        del unclipped
        choice = _choose(pilots, choice)
        taper = _weighted(pilots, choice, pilots.line, taper) if pilots.line and taper else None
        first = pilots.sensitivity if choice.init == "adaptive" else None
        del pilots  # frees its copy of the examples
    if choice.init == "adaptive":
        n_steering = max(n_nodes, int(_STEERING * most_nodes))
        sampler = _adaptive_sampler(job, scaler, examples, n_steering, first)
    else:
        sampler = NodeSampler(choice.init, scaler, examples)
    has_links = bool(spec.direct_links or taper)
    return Recipe(inputs.coder, scaler, sampler, choice.gain, has_links, taper)


def draw_layer(job: Job, inputs: Inputs, validation: Validation, dtype: str) -> Layer:
    if layer := job.settings.layer.fixed:
        return replace(layer.fixed(), dtype=dtype).for_gaps_in(inputs.survey)
    if job.schema.n_channels:
        return draw_series_layer(job, inputs, validation, dtype)
    return search_nodes(job, inputs, validation).draw_layer(job.settings.layer, job.seed, dtype)


def reshaped(job: Job, recipe: Recipe, inputs: Inputs, validation: Validation) -> Recipe:
    """The same choices, with nodes that only these sampled rows have placed and steered."""
    assert isinstance(recipe.origin, NodeSampler)
    n_rows, most_nodes = pilot_size(inputs.n_inputs, job.source.coding.n_outputs, job.budget)
    sample, splits = validation.in_halves(inputs.coded.sample.head(n_rows))
    examples = examples_of(inputs, recipe.scaler, sample, job.seed, splits)[0]
    examples = replace(examples, together=recipe.origin.examples.together)
    if recipe.origin.init != "adaptive":
        return replace(recipe, origin=replace(recipe.origin, examples=examples))
    first = _Pilots(job, recipe.scaler, examples, most_nodes).sensitivity
    n_steering = max(4, int(_STEERING * most_nodes))
    return replace(
        recipe, origin=_adaptive_sampler(job, recipe.scaler, examples, n_steering, first)
    )


def _ridges_for_given_alpha(
    job: Job, inputs: Inputs, examples: Examples, n_nodes: int
) -> np.ndarray | None:
    """The ridges that may stand for alpha in a pilot, which has fewer nodes and rows.

    The largest is alpha times the pilot's share of the nodes. The least is also times its share of
    the rows, and so shrinks the pilot as much as alpha does the model.
    """
    alpha, n_hidden = job.settings.options.alpha, job.settings.layer.n_hidden
    if not alpha or job.settings.loss:
        return None
    weight_share = examples.weight.sum() / inputs.survey.sample.represented_weight.sum()
    least = min(alpha * min(1, n_nodes / n_hidden) * weight_share, 1e30)
    return least * np.geomspace(inputs.survey.columns.count / len(examples), 1, 4)


def _weighted(pilots: _Pilots, choice: _Choice, line: Line, taper: Taper) -> Taper:
    """The taper with the links' weight."""
    (pilot,) = pilots.fitted(choice)
    alpha = pilot.alpha * max(1, pilots.job.settings.layer.n_hidden / pilots.n_nodes)
    return replace(taper, weight=linking.link_weight(alpha, line))


def _choose(pilots: _Pilots, choice: _Choice) -> _Choice:
    """Starting from `choice`, settle the gain and then the init."""
    spec = pilots.job.settings.layer
    has_no_scale = all(ACTIVATIONS[name].is_homogeneous for name in spec.activations)
    if not (spec.gain or spec.init == "uniform" or has_no_scale):
        choice = pilots.best_gain(choice)
    if spec.init != "auto":
        return choice
    others = [init for init in ("normal", "pairs", "adaptive") if init != choice.init]
    return pilots.best(choice, *(choice._replace(init=init) for init in others))
