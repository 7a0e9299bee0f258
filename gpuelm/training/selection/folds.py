"""Cross-validation on the sample, with whole groups left out."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from gpuelm.backend import Array
from gpuelm.data import Rows
from gpuelm.linalg.convex.losses import Loss
from gpuelm.linalg.direct.folds import Folds
from gpuelm.linalg.gram import gather_gram
from gpuelm.linalg.krylov.lanczos import solve_lanczos
from gpuelm.linalg.problem import Solution, StoredProblem, ValidationRows
from gpuelm.planner.lanczos import FOLDS, validated_rows
from gpuelm.planner.rows import SAMPLE_ROWS, fold_rows
from gpuelm.planner.shape import Options
from gpuelm.training.job import Settings
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.losses import Fold
from gpuelm.training.readout.result import HeldOut, Readout
from gpuelm.training.selection.validation import Validation

# A loss needs a fit for each fold and ridge, so it tests no further fold after this many groups.
_ENOUGH_FOR_A_LOSS = 400
# Events, or rows beyond a quantile, are a minority under this share of the rows.
_MINORITY = 0.25


def _on_sample(design: Design, validation: Validation, size: int) -> Design:
    """The float64 problem on the first `size` sampled rows, weighted so that alpha carries over.

    For that, each sampled group needs the weight that it has among all rows. `covered` is the
    Good-Turing estimate of the share of all rows whose group is in the sample.
    """
    sample = design.sample.head(size)
    alike = np.arange(sample.n_rows) if validation.alike is None else validation.alike[:size]
    n_single = np.sum(np.unique(alike, return_counts=True)[1] == 1)
    covered = 1 - n_single / sample.n_rows * (1 - sample.n_rows / design.shape.n_rows)
    return design.on_rows(sample.as_whole(sample.represented_weight.sum() * covered), "float64")


def _n_tested(validation: Validation, enough: int) -> int:
    """The number of folds that hold `enough` groups. Blocks of time are few, so all are tested."""
    if validation.most_tested or validation.alike is None:
        return validation.most_tested or FOLDS
    return math.ceil(enough * FOLDS / len(np.unique(validation.alike)))


def _rests_on_few_rows(design: Design, loss: Loss) -> bool:
    """Whether the rows that decide a fit, such as events, are a minority that it can interpolate.

    Leaving one of those out moves the fit far, and one Newton step does not show where to.
    """
    sample = design.sample
    share = loss.decisive_share(sample.coding.encode(sample.y))
    return share < _MINORITY and share * design.shape.n_rows < design.shape.n_unknowns


def fold_designs(design: Design, validation: Validation, settings: Settings) -> list[Fold]:
    """Folds of the sample for a loss, in float64, or none if leave-one-out errors will do."""
    assert settings.loss is not None
    is_fragile = design.sample.n_rows >= FOLDS and _rests_on_few_rows(design, settings.loss)
    if not validation.is_grouped:
        if not is_fragile:
            return []
        validation = Validation(np.arange(design.sample.n_rows))
    design = replace(design, budget=design.budget.share(1 / 8))
    sample = _on_sample(design, validation, SAMPLE_ROWS).sample
    fold, folds = validation.folds(sample.n_rows, FOLDS), []
    n_tested = (
        FOLDS
        if is_fragile and not validation.most_tested
        else _n_tested(validation, _ENOUGH_FOR_A_LOSS)
    )
    for number in np.unique(fold)[:n_tested]:
        others, tested = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        train, test = (design.on_rows(sample.at(rows).as_whole()) for rows in (others, tested))
        folds.append(Fold(train, test, tested))
    return folds


def _in_row_space(rows: ValidationRows) -> ValidationRows:
    """Replace A, (m, n), by an (m, m) square root of ``A Aᵀ``. Ridge predictions stay the same."""
    problem, backend, block = rows.problem, rows.problem.backend, rows.problem.gather()
    n, kernel = problem.shape.n_columns, backend.zeros((len(rows),) * 2)
    backend.syrk(block[:, :n], kernel, outer=True)
    values, vectors = backend.eigh(kernel)
    vectors *= backend.upload(np.sqrt(backend.to_host(values).clip(0)))
    block = backend.xp.concat([vectors, block[:, n:]], axis=1)
    shape = replace(problem.shape, n_columns=len(rows))
    return replace(rows, problem=StoredProblem(backend, block, shape, problem.budget))


def _fold_gram(fold: int, design: Design) -> Array:
    """The Gram matrix of one fold's rows, among those of one part of the data."""
    rows = design.source
    assert isinstance(rows, Rows)
    with rows.home.active():
        (members,) = rows.home.xp.nonzero(rows.part_of(rows.groups, 0, rows.n_rows) % FOLDS == fold)
        if not members.shape[0]:
            return design.backend.zeros((design.shape.width,) * 2)
        rows = rows.at(members)
    return gather_gram(replace(design, source=rows))


def folds_of(
    design: Design, validation: Validation, settings: Settings, *, keeps_columns: bool = False
) -> Folds:
    """Five folds of the sample. With the user's groups, each fold's model learns from all the other
    folds' rows, sampled or not, unless ``forgetting`` ties a row's weight to its position."""
    assert validation.groups is not None
    size, is_primal = fold_rows(design.shape, design.sample.n_rows, design.budget)
    is_primal = is_primal or keeps_columns
    rows = _on_sample(design, validation, size).validation_rows(size)
    n_tested = _n_tested(validation, settings.enough_tested)
    has_more_rows = design.source.has_groups and design.source.n_rows > len(rows)
    if validation.are_given and has_more_rows and is_primal and settings.forgetting == 1:
        fold = validation.groups[: len(rows)] % FOLDS  # as ``_fold_gram`` splits all the rows
        if np.ptp(fold):
            whole = replace(design, layer=replace(design.layer, dtype="float64"))
            return Folds(rows, fold, lambda f: whole.total(partial(_fold_gram, f)), n_tested)
    fold = validation.folds(len(rows), FOLDS)
    return Folds(rows if is_primal else _in_row_space(rows), fold, None, n_tested)


def held_out_at(
    design: Design, validation: Validation, settings: Settings, alphas: np.ndarray
) -> HeldOut:
    """The cross-validated outputs at the user's `alphas`, (K,) or (1,) for all outputs."""
    ridges = np.array([design.centering.ridge(alpha) for alpha in alphas])
    return HeldOut.of(design, folds_of(design, validation, settings).at_ridges(ridges).residuals)


def _by_lanczos(design: Design, validation: Validation, options: Options) -> Solution:
    assert validation.groups is not None
    options = replace(options, rank="auto" if options.rank == "gcv" else options.rank)
    shape = replace(design.shape, n_rows=design.sample.n_rows, dtype="float64")
    size = min(shape.n_rows, fold_rows(shape, shape.n_rows, design.budget)[0])
    size = min(size, validated_rows(replace(shape, n_rows=size), options, design.budget))
    solution = solve_lanczos(
        _on_sample(design, validation, size), options, validation.groups[:size]
    )
    return replace(solution, coef=None)


def cross_validate(design: Design, validation: Validation, settings: Settings) -> Readout:
    """The best alpha or rank, if it is open, and the out-of-sample outputs at it. No model."""
    options = design.solver_options(settings)
    design.progress.stage("Cross-validating")
    if settings.solver == "lanczos":
        solution = _by_lanczos(design, validation, options)
    elif settings.solver == "svd":
        solution = folds_of(design, validation, settings).choose_rank(options)
    elif options.alpha is None:
        solution = folds_of(design, validation, settings).choose_ridge(options.outputs)
    else:
        solution = folds_of(design, validation, settings).at_ridges(np.array([options.alpha]))
    return Readout.of(design, design.centering.restate_choices(solution), settings, settings.solver)
