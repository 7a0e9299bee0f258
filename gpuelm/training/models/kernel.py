"""Huang's kernel ELM: nodes on training rows, with the kernel norm as the penalty."""

from dataclasses import replace

import numpy as np

from gpuelm.data import Rows, Survey
from gpuelm.hidden.activations import KERNELS
from gpuelm.hidden.layer import Layer
from gpuelm.hidden.recipe import stages_of
from gpuelm.hidden.stages import Chain
from gpuelm.planner.kernels import affordable_centers
from gpuelm.planner.rows import sample_rows
from gpuelm.prediction.state import Fitted
from gpuelm.training.inputs.prepare import Inputs, prepare_inputs, survey_rows
from gpuelm.training.job import Job
from gpuelm.training.memory import reserve_kernel, reserve_memory
from gpuelm.training.models.finish import finish
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.ladder import first_dtype
from gpuelm.training.selection.handful import HANDFUL
from gpuelm.training.selection.kernels import USUAL_RIDGE, choose_width, distinct_rows, nodes_at
from gpuelm.training.selection.search import choose_scaler
from gpuelm.training.selection.select import fit_readout
from gpuelm.training.selection.validation import Validation, choose_validation


def fit_kernel(job: Job, gamma: float | None, *, may_shrink: bool) -> Fitted:
    """With all rows as centres, this solves ``(K + alpha I) c = y``.

    There are at most ``n_hidden`` centres, or with `may_shrink` as many of those as fit in memory.
    A `gamma` of None is chosen by pilots.
    """
    with job.running():
        n_centers = job.settings.layer.n_hidden
        n_centers = min(n_centers, affordable_centers(job.budget)) if may_shrink else n_centers
        job = reserve_memory(reserve_kernel(job, n_centers))
        survey = survey_rows(job, max(n_centers, sample_rows(job.source.row_bytes, job.budget)))
        is_exact = n_centers == job.source.n_rows
        if is_exact:
            job, survey = _on_sampled_rows(job, survey)
        inputs = prepare_inputs(job, survey)
        validation = choose_validation(job, survey)
        design = Design.of(job, inputs, _kernel_layer(job, inputs, validation, gamma, is_exact))
        if is_exact and not validation.is_grouped and n_centers > HANDFUL:
            design = _as_kernel_matrix(design)
        else:
            design = design.with_kernel_norm()
        settings = job.settings if is_exact else job.settings.with_options(start_alpha=USUAL_RIDGE)
        model, held_out = fit_readout(design, validation, settings)
        return finish(job, inputs, validation, model, held_out)


def _on_sampled_rows(job: Job, survey: Survey) -> tuple[Job, Survey]:
    """The sample holds every row, wherever they lay. It becomes the source, in the rows' order."""
    order = np.argsort(survey.sample.numbers)
    ordered, sample = survey.sample.at(order), replace(survey.sample, numbers=np.argsort(order))
    settings = replace(job.settings, solver="direct", tensor_cores=False)
    source = replace(ordered.rows, groups=ordered.groups)
    return replace(job, source=source, settings=settings), replace(survey, sample=sample)


def _kernel_layer(
    job: Job, inputs: Inputs, validation: Validation, gamma: float | None, is_exact: bool
) -> Layer:
    spec, scaler = job.settings.layer, choose_scaler(job, inputs, validation)
    kernel, stages = spec.activations[0], stages_of(inputs.coder, scaler)
    # With scaling=None, gamma is in the user's units, and the width in the scaler's.
    unit, power = 1.0 if scaler.kind else float(scaler.scale[0]), KERNELS[kernel]
    gamma = gamma or (unit * choose_width(job, inputs, validation, scaler)) ** -power
    if is_exact:
        assert isinstance(job.source, Rows)
        centers = Chain(stages)(job.source.X)
        dtype = job.settings.precise_dtype
    else:
        Z, dtype = Chain(stages)(inputs.survey.sample.X), first_dtype(job)
        centers = Z[distinct_rows(Z)[: spec.n_hidden]]
    nodes = nodes_at(kernel, centers, np.clip(gamma ** (-1 / power) / unit, 1e-15, 1e15))
    return Layer(stages, (nodes,), direct_links=False, dtype=dtype, init="rows", gain=gamma)


def _as_kernel_matrix(design: Design) -> Design:
    """H is the rows' own kernel matrix, which the solver takes as it is, uncentred."""
    shift = design.centering.shift
    centering = replace(design.centering, shift=None if shift is None else 0 * shift)
    return replace(design, centering=centering, is_kernel=True)
