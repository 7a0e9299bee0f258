"""Settling `init`, `gain` and `direct_links`: one small, bounded search on a sample of rows.

Each candidate is a pilot model. The first half of the rows shapes its nodes, all rows fit its
weights, and the leave-one-out errors of the second half judge it. So no judge's target has shaped
a node. The search starts from a choice that is good on most data, and moves only for a gain that
the paired errors show to be more than luck.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm.backend.cpu import CPU
from gpuelm.data.survey import Survey
from gpuelm.data.targets import Coding
from gpuelm.hidden.activations import ACTIVATIONS
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.recipe import Recipe
from gpuelm.hidden.sampler import Examples, NodeSampler, Sensitivity
from gpuelm.hidden.scaling import Scaler, varying_columns
from gpuelm.hidden.spec import LayerSpec
from gpuelm.hidden.stages import Chain
from gpuelm.linalg.rounding import power_of_two
from gpuelm.training.pilot import PILOT_NODES, find_sensitivity, fit_pilot

_SEARCH_ROWS, _FEWEST_ROWS = 3000, 20
# With fewer rows a first model is mostly noise, and adaptive nodes have to prove themselves.
_ROWS_TO_ADAPT = 1000
_MOST_ENTRIES = 4_000_000
_MOST_TARGETS = 32
_GAINS = (0.25, 64.0)
# How many standard errors a candidate must gain. Links can do great harm far from the data.
_EVIDENCE, _EVIDENCE_FOR_LINKS = 1.5, 2.5
_LARGEST_LINK = 1e3


@dataclass(frozen=True)
class _Choice:
    init: str
    gain: float
    direct_links: bool


def _examples(scaler: Scaler, survey: Survey, coding: Coding, seed: int, memory: int) -> Examples:
    n_features = len(scaler.center)
    fitting = memory // (64 * (n_features + coding.n_outputs + PILOT_NODES))
    liked = min(_SEARCH_ROWS, max(200, _MOST_ENTRIES // n_features))
    sample = survey.sample.head(max(_FEWEST_ROWS // 2, min(liked, fitting)))
    Y = None
    if sample.y is not None:
        Y = coding.encode(sample.y)
        Y = (Y - np.median(Y, axis=0)) * coding.emphasis(sample.y)
        Y /= power_of_two(np.abs(Y).max())
        if Y.shape[1] > _MOST_TARGETS:  # a random projection keeps squared errors in proportion
            Y = Y @ np.random.default_rng([seed, 3]).standard_normal((Y.shape[1], _MOST_TARGETS))
    weight = sample.represented_weight / sample.represented_weight.max()
    Z = Chain(scaler.stages, CPU)(sample.X)[0]
    return Examples(CPU, Z, Y, np.maximum(weight, 1e-12), varying_columns(survey))


class _Search:
    def __init__(
        self,
        spec: LayerSpec,
        scaler: Scaler,
        examples: Examples,
        links: np.ndarray,
        n_nodes: int,
        boost: float,
        seed: int,
    ) -> None:
        self._boost = boost
        self._spec = replace(spec, n_hidden=min(spec.n_hidden, n_nodes))
        self._scaler, self._examples, self._links, self._seed = scaler, examples, links, seed
        self._half = len(examples) // 2
        self._shapers = examples.head(self._half)
        self._sensitivity: Sensitivity | None = None
        if spec.init in ("auto", "adaptive"):
            self._sensitivity = find_sensitivity(self._shapers, scaler, n_nodes // 2, seed)
        self._errors: dict[_Choice, np.ndarray] = {}

    def _judge(self, choice: _Choice) -> np.ndarray:
        """The weighted squared leave-one-out error of each judging row."""
        sensitivity = self._sensitivity if choice.init == "adaptive" else None
        sampler = NodeSampler(choice.init, self._scaler, self._shapers, sensitivity)
        rng = np.random.default_rng(
            [self._seed, 4]
        )  # the same draws, so that only the rule differs
        groups = [
            draw_nodes(sampler, name, size, rng).with_gain(choice.gain / self._boost)
            for name, size in self._spec.shares().items()
        ]
        links = self._links if choice.direct_links else None
        outputs = fit_pilot(self._examples, groups, links, self._half).solution.held_out
        if len(outputs.weight) < len(self._examples) - self._half:
            return np.full(len(self._examples) - self._half, 1e30)
        return outputs.weight * np.sum((outputs.targets - outputs.outputs) ** 2, axis=1)

    def best(self, current: _Choice, rivals: list[_Choice], evidence: float = _EVIDENCE) -> _Choice:
        """The rival of least error among those that clearly beat `current`, or else `current`."""
        new = [choice for choice in (current, *rivals) if choice not in self._errors]

        def task(start: int, stop: int) -> None:
            self._errors.update({choice: self._judge(choice) for choice in new[start:stop]})

        CPU.split(task, len(new), CPU.workers())
        gains = {rival: self._errors[current] - self._errors[rival] for rival in rivals}
        clear = [c for c, g in gains.items() if g.mean() > evidence * g.std() / np.sqrt(len(g))]
        return max(clear, key=lambda choice: gains[choice].mean(), default=current)

    def best_gain(self, choice: _Choice) -> _Choice:
        """Double or halve the gain for as long as that helps."""
        while True:
            gains = [g for g in (choice.gain / 2, choice.gain * 2) if _GAINS[0] <= g <= _GAINS[1]]
            better = self.best(choice, [replace(choice, gain=gain) for gain in gains])
            if better == choice:
                return choice
            choice = better


def _usual_gain(spec: LayerSpec) -> float:
    if spec.init == "uniform":
        return 1.0
    return max(ACTIVATIONS[name].usual_gain for name in spec.activations)


def _search(
    spec: LayerSpec,
    scaler: Scaler,
    survey: Survey,
    examples: Examples,
    choice: _Choice,
    n_nodes: int,
    seed: int,
) -> _Choice:
    columns, links = survey.columns, np.empty((len(examples), 0))
    reach = np.maximum(columns.maximum - scaler.center, scaler.center - columns.minimum)
    open_links = (
        spec.direct_links is None
        and scaler.kind is not None
        and len(reach) <= min(spec.n_hidden, PILOT_NODES) // 2
        and bool((reach / scaler.scale < _LARGEST_LINK).all())
    )
    open_gain = spec.gain is None and spec.init != "uniform" and set(spec.activations) != {"relu"}
    if not (open_gain or open_links or spec.init == "auto"):
        return choice
    if open_links or (choice.direct_links and len(reach) <= PILOT_NODES):
        links = Chain((scaler,), CPU)(survey.sample.X[: len(examples)])[0]
        links = links.clip(-_LARGEST_LINK, _LARGEST_LINK)
    # A model with several times the pilots' nodes and rows resolves finer detail than they do.
    larger = min(spec.n_hidden / n_nodes, columns.count / len(examples))
    boost = 1.0 if spec.init == "uniform" or larger < 2 else 1.5 if larger < 3.5 else 2.0
    search = _Search(spec, scaler, examples, links, n_nodes, boost, seed)
    if open_gain:
        choice = search.best_gain(replace(choice, gain=choice.gain * boost))
    if spec.init == "auto":
        others = [init for init in ("normal", "pairs", "adaptive") if init != choice.init]
        choice = search.best(choice, [replace(choice, init=init) for init in others])
    if open_links:
        choice = search.best(choice, [replace(choice, direct_links=True)], _EVIDENCE_FOR_LINKS)
    return choice


def choose_recipe(
    spec: LayerSpec, scaler: Scaler, survey: Survey, coding: Coding, seed: int, memory: int
) -> Recipe:
    """Return the rule to draw nodes by, and whether to add direct links.

    Stating the outcome as parameters gives the same nodes as the search did.
    """
    links = bool(spec.direct_links)
    if isinstance(spec.init, Nodes):
        return Recipe(scaler, spec.init, spec.gain or 1.0, links)
    examples = _examples(scaler, survey, coding, seed, memory)
    n_nodes = int(np.clip(memory // (160 * len(scaler.center)), 4, PILOT_NODES))
    judgeable = examples.Y is not None and len(examples) >= _FEWEST_ROWS and examples.Y.any()
    usual = "adaptive" if judgeable and survey.columns.count >= _ROWS_TO_ADAPT else "normal"
    init = usual if spec.init == "auto" else spec.init
    choice = _Choice(init, spec.gain or _usual_gain(spec), links)
    if judgeable:
        # The pilots choose between rules, for which float32 is plenty.
        rough = replace(examples, Z=examples.Z.astype(np.float32))
        choice = _search(spec, scaler, survey, rough, choice, n_nodes, seed)
    sensitivity = None
    if choice.init == "adaptive":
        sensitivity = find_sensitivity(examples, scaler, n_nodes, seed)
    return Recipe(
        scaler,
        NodeSampler(choice.init, scaler, examples, sensitivity),
        choice.gain,
        choice.direct_links,
    )
