"""AutoELM: a committee of unlike hidden layers, weighted by rows that did not shape them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

from gpuelm.data import Schema, Source
from gpuelm.hidden.layer import Layer
from gpuelm.planner import kernels as plan
from gpuelm.planner.rows import FEWEST_EXAMPLES, SAMPLE_ROWS
from gpuelm.prediction.state import Fitted, Model
from gpuelm.training.inputs.prepare import Inputs, can_compare_pilots, prepare_inputs, survey_rows
from gpuelm.training.job import Job, Settings
from gpuelm.training.memory import reserve_kernel, reserve_memory
from gpuelm.training.models.finish import finish
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.ladder import first_dtype
from gpuelm.training.readout.losses import check_support
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.blend import blend, weigh
from gpuelm.training.selection.judging import Split, split_sample
from gpuelm.training.selection.layers import kernel_layers, smooth_layers, step_layers
from gpuelm.training.selection.member import Layers, Member, Trial, verdict_on
from gpuelm.training.selection.search import draw_layer, reshaped, search_nodes
from gpuelm.training.selection.select import fit_readout
from gpuelm.training.selection.validation import Validation, choose_validation

T = TypeVar("T")
_MOST_KEPT_BYTES = 4 * 10**8


def fit_auto(source: Source, schema: Schema, settings: Settings, n_hidden: int | None) -> Fitted:
    """`n_hidden` is the most nodes in all."""
    job = Job.of(source, schema, settings)
    with job.running():
        sizes = plan.committee_sizes(n_hidden, source.n_rows, job.budget)
        job = replace(job, budget=job.budget.keeping(_MOST_KEPT_BYTES))
        job = reserve_memory(reserve_kernel(job, max(1, sizes.kernel)))
        check_support(source, settings.loss)
        n_sampled = plan.committee_rows(source.row_bytes + 8 * source.coding.n_outputs, job.budget)
        inputs = prepare_inputs(job, survey_rows(job, n_sampled))
        validation = choose_validation(job, inputs.survey)
        by_output = source.coding.kind == "regression" and not settings.levels
        splits = split_sample(inputs, validation)
        if sizes.kernel and can_compare_pilots(inputs, SAMPLE_ROWS) and _can_shape(splits):
            trials = _try_members(job, _members(job, inputs, validation, splits, sizes))
            model, held_out = blend(_fit_useful(job, trials, by_output), by_output, settings.loss)
        else:
            model, held_out = _fit_plain(job.with_layer(n_hidden=sizes.plain), inputs, validation)
        return finish(job, inputs, validation, model, held_out)


def _can_shape(splits: list[Split]) -> bool:
    """One group may hold nearly all the rows."""
    return all(split.inputs.survey.sample.n_rows >= FEWEST_EXAMPLES // 2 for split in splits)


def _fit_plain(job: Job, inputs: Inputs, validation: Validation) -> tuple[Model, HeldOut]:
    layer = draw_layer(job, inputs, validation, first_dtype(job))
    return fit_readout(Design.of(job, inputs, layer), validation, job.settings)


def _members(
    job: Job, inputs: Inputs, validation: Validation, splits: list[Split], sizes: plan.Committee
) -> list[Member]:
    """The kernel member, the plain ELM, and then the others."""
    # If the rows take turns to judge, the plain member is the default ELM, which they all shape.
    shapers = (inputs, validation) if len(splits) > 1 else splits[0][:2]
    recipe = search_nodes(job.with_layer(n_hidden=sizes.plain), *shapers)

    def plain_layers(job: Job, rows: Inputs, by: Validation) -> Iterator[Layer]:
        drawn = recipe if rows is shapers[0] else reshaped(job, recipe, rows, by)
        yield drawn.draw_layer(job.settings.layer, job.seed, first_dtype(job))

    def member(layers: Layers, size: int, job: Job = job, **traits: bool) -> Member:
        return Member(job.with_layer(n_hidden=size), inputs, validation, splits, layers, **traits)

    precise = replace(job, settings=replace(job.settings, tensor_cores=False))
    return [
        member(partial(kernel_layers, recipe), sizes.kernel, has_norm=True),
        member(plain_layers, sizes.plain, is_reshaped=True, is_plain=True),
        member(partial(step_layers, recipe), sizes.steps),
        member(
            partial(smooth_layers, recipe), sizes.smooth, precise, is_reshaped=True, has_norm=True
        ),
    ]


def _side_by_side(
    job: Job, method: Callable[[Member, Any], T], pairs: list[tuple[Member, Any]]
) -> list[T]:
    """Small problems are solved fastest on a core each, unless memory is limited."""
    if job.settings.resources.memory_limit is not None:
        return list(starmap(method, pairs))
    return job.backend.map(lambda pair: method(pair[0].among(len(pairs)), pair[1]), pairs)


def _try_members(job: Job, members: list[Member]) -> dict[Member, list[Trial]]:
    """Each member's trial in each split. A member that finds no nodes in one is left out."""
    job.progress.stage("Trying the members")
    splits = members[0].splits
    trials: dict[Member, list[Trial | None]] = {}
    # On one split, the kernel member has work for all cores. Unlike members go well side by side,
    # since growing trees holds the GIL.
    kernel, others = members[:1], members[:0:-1]
    for batch in [kernel, others] if len(splits) == 1 else [kernel + others]:
        pairs = [(member, split) for split in splits for member in batch]
        results = _side_by_side(job, Member.best_trial, pairs)
        trials |= {member: results[i :: len(batch)] for i, member in enumerate(batch)}
    return {m: list(filter(None, trials[m])) for m in members if all(trials[m])}


def _fit_useful(
    job: Job, trials: dict[Member, list[Trial]], by_output: bool
) -> list[tuple[Model, HeldOut]]:
    """Fit the members that get any weight, and the plain one, whose links extrapolation needs."""
    verdicts = [verdict_on(each).held_out for each in trials.values()]
    weights = weigh(verdicts, by_output, job.settings.loss)[0]
    pairs = zip(trials.items(), weights, strict=True)
    useful = [(member, tried) for (member, tried), w in pairs if w.any() or member.is_plain]
    if job.source.n_rows < plan.FEW_ROWS:
        return _side_by_side(job, Member.fit, useful)
    return list(starmap(Member.fit, useful))
