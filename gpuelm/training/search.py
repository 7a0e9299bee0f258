"""Settling `init`, `gain` and `direct_links`: one small, bounded search on a sample of rows.

Each candidate is a pilot model that is fitted to all of them. Nodes are drawn from the first half
only, so the leave-one-out error of the second half is unbiased. The search starts from a choice
that is good on most data, and moves only where the paired errors show a significant gain. The
candidates of one decision are solved as a batch, and the host waits only for the outcome.
"""

from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.data import Survey
from gpuelm.hidden.activations import ACTIVATIONS
from gpuelm.hidden.coder import Coder
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples, NodeSampler
from gpuelm.hidden.scaling import Scaler
from gpuelm.hidden.spec import LayerSpec
from gpuelm.hidden.stages import Chain
from gpuelm.linalg.batch import solve_batch
from gpuelm.linalg.errors import is_significant
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import PILOT_NODES, pilot_size
from gpuelm.planner.shape import Options
from gpuelm.training.examples import arranged, can_judge_by, examples_of
from gpuelm.training.links import NARROW, LinearPilot, fit_linear_pilot, less_linear_part
from gpuelm.training.pilot import find_sensitivity, pilot_blocks
from gpuelm.training.twins import Groups

# With fewer rows a pilot is mostly noise, and adaptive nodes have to prove themselves.
_ROWS_TO_ADAPT = 1000
_GAINS = (0.25, 64.0)
# How many standard errors a candidate must gain. Links can do great harm far from the data.
_EVIDENCE, _EVIDENCE_FOR_LINKS = 1.5, 2.5
_MOST_LINK = 1e3
_ROWS_FOR_SCALING = 1200
# The shares of a pilot's nodes that do for comparing candidates, and for the final gradients.
_COMPARING, _STEERING = 0.5, 0.75
# With fewer, a pilot cannot see that inputs interact.
_NODES_PER_INPUT = 3
# Among more, only steep nodes through pairs of rows may see it, and no single step leads to those.
_MANY_INPUTS = 40


@dataclass(frozen=True)
class _Choice:
    init: str
    gain: float
    direct_links: bool


@dataclass(eq=False)
class _Search:
    """The pilots have the nodes of `spec`, with each candidate's gain divided by `boost`."""

    spec: LayerSpec
    scaler: Scaler
    examples: Examples
    links: Array | None
    n_nodes: int
    boost: float
    options: Options

    def __post_init__(self) -> None:
        self._first_half = self.examples.first_half()
        self._nodes: dict[str, list[Nodes]] = {}
        self._errors: dict[_Choice, Array] = {}

    def _draw(self, init: str) -> list[Nodes]:
        """Every init gets the same random numbers, so that only the rule differs."""
        sampler = _sampler(
            init, self.scaler, self._first_half, min(self.n_nodes, PILOT_NODES // 2), self.options
        )
        shares = replace(self.spec, n_hidden=min(self.spec.n_hidden, self.n_nodes)).shares()
        rng = np.random.default_rng([self.options.seed, 4])
        return [draw_nodes(sampler, name, size, rng) for name, size in shares.items()]

    def _fit(self, choices: list[_Choice]) -> None:
        """Find the weighted squared leave-one-out errors of the second half, for each choice."""
        examples, backend, xp = self.examples, self.examples.backend, self.examples.backend.xp
        boost, half = self.boost, len(self._first_half)
        for has_links, alike in groupby(choices, lambda choice: choice.direct_links):
            batch, links = list(alike), self.links if has_links else None
            layers = [[n.with_gain(c.gain / boost) for n in self._nodes[c.init]] for c in batch]
            blocks = pilot_blocks(examples, layers, links)
            _, squares = solve_batch(
                backend, blocks, examples.Y, examples.pilot_weight, half, self.options
            )
            squares = xp.where(xp.any(xp.isnan(squares), axis=1, keepdims=True), 1e30, squares)
            self._errors.update(zip(batch, xp.unstack(squares), strict=True))

    def errors(self, choices: list[_Choice]) -> Array:
        """Each choice's errors on the second half, in a row."""
        backend, new = self.examples.backend, [c for c in choices if c not in self._errors]
        for init in {choice.init for choice in new} - set(self._nodes):
            self._nodes[init] = self._draw(init)
        workers = backend.workers(3.0 * len(new) * len(self.examples) * self.n_nodes**2)
        backend.split(lambda start, stop: self._fit(new[start:stop]), len(new), workers)
        return backend.xp.stack([self._errors[choice] for choice in choices])

    def best(self, current: _Choice, rivals: list[_Choice], evidence: float = _EVIDENCE) -> _Choice:
        """The rival of least error among those that clearly beat `current`, or else `current`."""
        xp, errors = self.examples.backend.xp, self.errors(choices := [current, *rivals])
        gains = errors[0, :] - errors
        clear = xp.where(is_significant(xp, gains, evidence)[:, 0], xp.mean(gains, axis=1), 0.0)
        return choices[int(xp.argmax(clear))]

    def best_gain(self, choice: _Choice) -> _Choice:
        """Double or halve the gain for as long as that helps."""
        least = _GAINS[0] * self.boost
        while True:
            gains = [g for g in (choice.gain / 2, choice.gain * 2) if least <= g <= _GAINS[1]]
            better = self.best(choice, [replace(choice, gain=gain) for gain in gains])
            if better == choice:
                return choice
            choice = better

    def with_links(self, choice: _Choice, linear: LinearPilot, is_quantity: bool) -> _Choice:
        """Add links where they clearly help, or the linear pilot calls for them."""
        backend, linked = self.examples.backend, replace(choice, direct_links=True)
        if self.links is None:  # too many inputs for a pilot to take them beside its nodes
            without = float(backend.xp.sum(self.errors([choice])))
            return linked if linear.calls_for_links(without, None) else choice
        if (best := self.best(choice, [linked], _EVIDENCE_FOR_LINKS)) == linked or not is_quantity:
            return best
        errors = backend.fetch(*(backend.xp.sum(self._errors[c]) for c in (choice, linked)))
        return linked if linear.calls_for_links(*map(float, errors)) else choice


def _sampler(
    init: str, scaler: Scaler, examples: Examples, n_nodes: int, options: Options
) -> NodeSampler:
    sensitivity = (
        find_sensitivity(examples, scaler, n_nodes, options) if init == "adaptive" else None
    )
    return NodeSampler(init, scaler, examples, sensitivity)


def choose_scaler(
    spec: LayerSpec,
    scalers: list[Scaler],
    survey: Survey,
    groups: Groups | None,
    backend: Backend,
    budget: Budget,
    options: Options,
) -> Scaler:
    """The second scaler, if any, unless a pilot is clearly better behind the first."""
    n_rows, n_nodes = pilot_size(len(scalers[0].center), survey.sample.coding.n_outputs, budget)
    if len(scalers) == 1 or not can_judge_by(survey, n_rows):
        return scalers[0]
    sample, splits = arranged(
        survey.sample.head(min(n_rows, _ROWS_FOR_SCALING)).on(backend), groups
    )
    gain = spec.gain or max(ACTIVATIONS[name].usual_gain for name in spec.activations)

    def errors(i: int) -> Array:
        examples = examples_of(scalers[i], survey, sample, splits, options.seed)[0]
        rough = replace(examples, Z=backend.cast(examples.Z, "float32"))
        search = _Search(spec, scalers[i], rough, None, n_nodes, 1.0, options)
        return search.errors([_Choice("normal", gain, False)])[0, :]

    is_light = len(scalers[0].center) < sample.n_rows
    found = backend.map(errors, (0, 1)) if is_light else [errors(0), errors(1)]
    return scalers[1 - int(is_significant(backend.xp, found[1] - found[0], _EVIDENCE_FOR_LINKS)[0])]


def choose_recipe(
    spec: LayerSpec,
    scaler: Scaler,
    survey: Survey,
    groups: Groups | None,
    backend: Backend,
    budget: Budget,
    options: Options,
    coder: Coder | None = None,
) -> Recipe:
    """Settle what `spec` leaves open. The scaler and the survey are those of the coder's inputs."""
    if isinstance(spec.init, Nodes):
        return Recipe(scaler, spec.init, spec.gain or 1.0, bool(spec.direct_links))
    columns, n_features, coding = survey.columns, len(scaler.center), survey.sample.coding
    n_rows, most_nodes = pilot_size(n_features, coding.n_outputs, budget)
    n_nodes = min(max(4, int(_COMPARING * most_nodes), _NODES_PER_INPUT * n_features), most_nodes)
    sample, splits = arranged(survey.sample.head(n_rows).on(backend), groups)
    (examples, Z), n_rows = examples_of(scaler, survey, sample, splits, options.seed), sample.n_rows
    count = columns.count if groups is None or groups.are_given else groups.count
    if coder is not None and len(coder.categories):
        together = backend.upload(coder.sources[:, None] == coder.sources, "float64")
        examples = replace(examples, together=together)
    can_judge = can_judge_by(survey, n_rows)
    functions, is_uniform = [ACTIVATIONS[name] for name in spec.activations], spec.init == "uniform"
    usual_init = "adaptive" if can_judge and count >= _ROWS_TO_ADAPT else "normal"
    usual_gain = 1.0 if is_uniform else max(function.usual_gain for function in functions)
    init = usual_init if spec.init == "auto" else spec.init
    choice = _Choice(init, spec.gain or usual_gain, bool(spec.direct_links))

    linear, links, leads, is_quantity = None, None, False, coding.kind == "regression"
    if can_judge and spec.direct_links is None and scaler.kind is not None:
        linear = fit_linear_pilot(examples, Z, sample.numbers, scaler, columns, options)
        if n_features <= NARROW:
            links = linear.taper.to(backend).apply(Z, backend.xp)
            if leads := is_quantity and linear.should_lead(groups.count if groups else n_rows):
                examples = less_linear_part(examples, links)
            # They weigh as much against a pilot's nodes as they will against the model's.
            links *= min(1.0, n_nodes / spec.n_hidden) ** 0.5
    elif can_judge and choice.direct_links and n_features <= PILOT_NODES:
        links = backend.xp.clip(Chain((scaler,), backend)(sample.X)[0], -_MOST_LINK, _MOST_LINK)
    del Z

    # A model with several times the pilots' nodes and rows resolves finer detail than they do.
    larger = min(spec.n_hidden / most_nodes, count / n_rows)
    boost = 1.0 if is_uniform or larger < 2 else 1.5 if larger < 3.5 else 2.0
    open_gain = not (spec.gain or is_uniform or all(f.is_homogeneous for f in functions))
    if can_judge and (open_gain or linear or spec.init == "auto"):
        # The pilots choose between rules, for which float32 is plenty.
        rough = replace(examples, Z=backend.cast(examples.Z, "float32"))
        search = _Search(spec, scaler, rough, links, n_nodes, boost, options)
        if open_gain:
            choice = search.best_gain(replace(choice, gain=choice.gain * boost))
        if spec.init == "auto":
            others = [init for init in ("normal", "pairs", "adaptive") if init != choice.init]
            rivals = [replace(choice, init=init) for init in others]
            if open_gain and n_features > _MANY_INPUTS:
                rivals.append(replace(choice, init="pairs", gain=4 * usual_gain * boost))
            choice = search.best(choice, rivals)
        if linear and not leads:
            choice = search.with_links(choice, linear, is_quantity)
    sampler = _sampler(
        choice.init, scaler, examples, max(n_nodes, int(_STEERING * most_nodes)), options
    )
    taper = linear.taper if linear and (leads or choice.direct_links) else None
    return Recipe(scaler, sampler, choice.gain, leads or choice.direct_links, taper, leads, coder)
