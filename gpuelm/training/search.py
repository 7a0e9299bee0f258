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
from gpuelm.data import Sample, Survey
from gpuelm.hidden.activations import ACTIVATIONS
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples, NodeSampler
from gpuelm.hidden.scaling import Scaler, varying_columns
from gpuelm.hidden.spec import LayerSpec
from gpuelm.hidden.stages import Chain
from gpuelm.linalg.batch import solve_batch
from gpuelm.linalg.selection import is_significant
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import FEWEST_EXAMPLES, PILOT_NODES, pilot_size
from gpuelm.training.pilot import find_sensitivity, pilot_blocks

# With fewer rows a pilot is mostly noise, and adaptive nodes have to prove themselves.
_ROWS_TO_ADAPT = 1000
_MOST_TARGETS = 32
_GAINS = (0.25, 64.0)
# How many standard errors a candidate must gain. Links can do great harm far from the data.
_EVIDENCE, _EVIDENCE_FOR_LINKS = 1.5, 2.5
_MOST_LINK = 1e3


@dataclass(frozen=True)
class _Choice:
    init: str
    gain: float
    direct_links: bool


def _examples(scaler: Scaler, survey: Survey, sample: Sample, seed: int) -> Examples:
    backend, xp, Y = sample.home, sample.home.xp, None
    if sample.y is not None:
        centers, emphasis = map(backend.upload, survey.sample.targets[:2])
        Y = (sample.coding.encode(sample.y, backend) - centers) * emphasis
        Y /= backend.nonzero_or_one(xp.max(xp.abs(Y)))
        if Y.shape[1] > _MOST_TARGETS:  # a random projection keeps squared errors in proportion
            rng = np.random.default_rng([seed, 3])
            Y = Y @ backend.upload(rng.standard_normal((Y.shape[1], _MOST_TARGETS)))
    weight = xp.maximum(sample.represented_weight / xp.max(sample.represented_weight), 1e-12)
    Z, varying = Chain(scaler.stages, backend)(sample.X)[0], varying_columns(survey)
    return Examples(backend, Z, Y, weight, backend.upload(varying, "float64"))


@dataclass(eq=False)
class _Search:
    """The pilots have the nodes of `spec`, with each candidate's gain divided by `boost`."""

    spec: LayerSpec
    scaler: Scaler
    examples: Examples
    links: Array | None
    n_nodes: int
    boost: float
    seed: int
    is_half: bool

    def __post_init__(self) -> None:
        self._first_half = self.examples.head(len(self.examples) // 2)
        self._nodes: dict[str, list[Nodes]] = {}
        self._errors: dict[_Choice, Array] = {}

    def _draw(self, init: str) -> list[Nodes]:
        """Every init gets the same random numbers, so that only the rule differs."""
        sampler = _sampler(init, self.scaler, self._first_half, self.n_nodes // 2, self.seed)
        shares = replace(self.spec, n_hidden=min(self.spec.n_hidden, self.n_nodes)).shares()
        rng = np.random.default_rng([self.seed, 4])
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
                backend, blocks, examples.Y, examples.weight, half, self.is_half
            )
            squares = xp.where(xp.any(xp.isnan(squares), axis=1, keepdims=True), 1e30, squares)
            self._errors.update(zip(batch, xp.unstack(squares), strict=True))

    def best(self, current: _Choice, rivals: list[_Choice], evidence: float = _EVIDENCE) -> _Choice:
        """The rival of least error among those that clearly beat `current`, or else `current`."""
        backend, xp, choices = self.examples.backend, self.examples.backend.xp, [current, *rivals]
        new = [choice for choice in choices if choice not in self._errors]
        for init in {choice.init for choice in new} - set(self._nodes):
            self._nodes[init] = self._draw(init)
        backend.split(lambda start, stop: self._fit(new[start:stop]), len(new), backend.workers())
        gains = self._errors[current] - xp.stack([self._errors[choice] for choice in choices])
        clear = xp.where(is_significant(xp, gains, evidence)[:, 0], xp.mean(gains, axis=1), 0.0)
        return choices[int(xp.argmax(clear))]

    def best_gain(self, choice: _Choice) -> _Choice:
        """Double or halve the gain for as long as that helps."""
        while True:
            gains = [g for g in (choice.gain / 2, choice.gain * 2) if _GAINS[0] <= g <= _GAINS[1]]
            better = self.best(choice, [replace(choice, gain=gain) for gain in gains])
            if better == choice:
                return choice
            choice = better


def _sampler(init: str, scaler: Scaler, examples: Examples, n_nodes: int, seed: int) -> NodeSampler:
    sensitivity = find_sensitivity(examples, scaler, n_nodes, seed) if init == "adaptive" else None
    return NodeSampler(init, scaler, examples, sensitivity)


def choose_recipe(
    spec: LayerSpec,
    scaler: Scaler,
    survey: Survey,
    backend: Backend,
    budget: Budget,
    seed: int,
    is_half: bool,
) -> Recipe:
    """Settle what `spec` leaves open. Stating the outcome as parameters gives the same nodes.

    With `is_half`, the pilots' Gram matrices are made on tensor cores.
    """
    if isinstance(spec.init, Nodes):
        return Recipe(scaler, spec.init, spec.gain or 1.0, bool(spec.direct_links))
    columns, n_features = survey.columns, len(scaler.center)
    n_rows, n_nodes = pilot_size(n_features, survey.sample.coding.n_outputs, budget)
    sample = survey.sample.head(n_rows).on(backend)
    examples, n_rows = _examples(scaler, survey, sample, seed), sample.n_rows
    can_judge = sample.y is not None and n_rows >= FEWEST_EXAMPLES and survey.sample.targets[2]
    functions, is_uniform = [ACTIVATIONS[name] for name in spec.activations], spec.init == "uniform"
    usual_init = "adaptive" if can_judge and columns.count >= _ROWS_TO_ADAPT else "normal"
    usual_gain = 1.0 if is_uniform else max(function.usual_gain for function in functions)
    init = usual_init if spec.init == "auto" else spec.init
    choice = _Choice(init, spec.gain or usual_gain, bool(spec.direct_links))

    reach = np.maximum(columns.maximum - scaler.center, scaler.center - columns.minimum)
    can_link = n_features <= min(spec.n_hidden, PILOT_NODES) // 2 and scaler.kind is not None
    open_links = spec.direct_links is None and can_link and max(reach / scaler.scale) < _MOST_LINK
    open_gain = not (spec.gain or is_uniform or all(f.is_homogeneous for f in functions))
    if can_judge and (open_gain or open_links or spec.init == "auto"):
        links = None
        if open_links or (choice.direct_links and n_features <= PILOT_NODES):
            links = Chain((scaler,), backend)(sample.X)[0]
            links = backend.xp.clip(links, -_MOST_LINK, _MOST_LINK)
        # A model with several times the pilots' nodes and rows resolves finer detail than they do.
        larger = min(spec.n_hidden / n_nodes, columns.count / n_rows)
        boost = 1.0 if is_uniform or larger < 2 else 1.5 if larger < 3.5 else 2.0
        # The pilots choose between rules, for which float32 is plenty.
        rough = replace(examples, Z=backend.cast(examples.Z, "float32"))
        search = _Search(spec, scaler, rough, links, n_nodes, boost, seed, is_half)
        if open_gain:
            choice = search.best_gain(replace(choice, gain=choice.gain * boost))
        if spec.init == "auto":
            others = [init for init in ("normal", "pairs", "adaptive") if init != choice.init]
            choice = search.best(choice, [replace(choice, init=init) for init in others])
        if open_links:
            choice = search.best(choice, [replace(choice, direct_links=True)], _EVIDENCE_FOR_LINKS)
    sampler = _sampler(choice.init, scaler, examples, n_nodes, seed)
    return Recipe(scaler, sampler, choice.gain, choice.direct_links)
