"""Choosing alpha or the rank, and finding out-of-sample outputs, with whole groups left out."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gpuelm.backend import Array
from gpuelm.data import Rows
from gpuelm.linalg.folds import Folds
from gpuelm.linalg.gram import gather_gram
from gpuelm.linalg.lanczos import solve_lanczos
from gpuelm.linalg.problem import ArrayProblem, HeldOut, Solution, ValidationRows
from gpuelm.planner.lanczos import FOLDS, validated_rows
from gpuelm.planner.rows import fold_rows
from gpuelm.training.design import Design
from gpuelm.training.readout import reported_alpha, solver_options
from gpuelm.training.settings import Settings
from gpuelm.training.state import Model
from gpuelm.training.twins import Groups


def _on_sample(design: Design, groups: Groups, size: int) -> Design:
    """The float64 problem on the first sampled rows, with the weight of their groups in all rows.

    A ridge acts against the weight of each group. By Good and Turing's estimate, the groups that a
    sample lacks hold as large a share of the other rows as its single ones do of it.
    """
    sample, xp = design.sample.head(size).on(design.backend), design.backend.xp
    single = np.sum(np.unique(groups.numbers[:size], return_counts=True)[1] == 1) / sample.n_rows
    covered = 1 - single * (1 - sample.n_rows / design.shape.n_rows)
    sample = sample.as_whole(xp.sum(sample.represented_weight) * float(covered))
    layer = replace(design.layer, dtype="float64")
    return Design(sample.rows, layer, design.centering, sample, design.backend, design.budget)


def fold_designs(design: Design, groups: Groups, size: int, count: int) -> list[tuple[Design, ...]]:
    """For each of `count` folds of the sample: the problems of the other rows, and of its own."""
    whole = _on_sample(design, groups, size)
    fold = _ranks(groups.numbers[: whole.sample.n_rows]) % FOLDS

    def part(is_member: np.ndarray) -> Design:
        sample = whole.sample.reordered(np.flatnonzero(is_member)).as_whole()
        return replace(whole, source=sample.rows, layer=design.layer, sample=sample)

    return [(part(fold != f), part(fold == f)) for f in np.unique(fold)[:count]]


def _in_row_space(rows: ValidationRows) -> ValidationRows:
    """The same ridge problems in as many columns as rows: A becomes a root of ``A Aᵀ``."""
    backend, shape, block = rows.problem.backend, rows.problem.shape, rows.problem.gather()
    n, kernel = shape.n_columns, backend.zeros((shape.n_rows,) * 2)
    backend.syrk(block[:, :n], kernel, outer=True)
    values, vectors = backend.eigh(kernel)
    root, shape = backend.xp.sqrt(rows.weight)[:, None], replace(shape, n_columns=shape.n_rows)
    A = vectors * backend.xp.sqrt(backend.xp.maximum(values, 0.0)) / root
    return replace(
        rows, problem=ArrayProblem(backend, A, block[:, n + 1 :] / root, shape, rows.weight)
    )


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
    design: Design,
    groups: Groups,
    *,
    fades: bool = False,
    nested: bool = False,
    enough: int | None = None,
) -> Folds:
    """Five folds of the sample. Given groups let the models learn from all rows, unless a row's
    weight `fades` with its position. For `nested` models the columns must stay as they are."""
    size, is_primal = fold_rows(design.shape, design.sample.n_rows, design.budget)
    rows, is_primal = _on_sample(design, groups, size).validation_rows(size), is_primal or nested
    numbers = groups.numbers[: len(rows)]
    most = enough and math.ceil(enough * FOLDS / len(np.unique(numbers)))
    has_more = design.source.n_rows > len(rows) and len(np.unique(numbers % FOLDS)) > 1
    if groups.are_given and is_primal and has_more and not fades:
        whole = replace(design, layer=replace(design.layer, dtype="float64"))
        return Folds(
            rows, numbers % FOLDS, lambda fold: whole.total(partial(_fold_gram, fold)), most
        )
    fold = _ranks(numbers) % FOLDS
    return Folds(rows if is_primal else _in_row_space(rows), fold, None, most)


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Consecutive numbers for these groups. A single one is split, so that something is left."""
    ranks = np.unique(numbers, return_inverse=True)[1]
    return ranks if ranks.any() else np.arange(len(ranks))


def _choose(design: Design, groups: Groups, settings: Settings) -> Solution:
    options = solver_options(design, settings)
    design.progress.stage("Cross-validating")
    if settings.solver == "lanczos":
        options = replace(options, rank="auto" if options.rank == "gcv" else options.rank)
        shape = replace(design.shape, n_rows=design.sample.n_rows, dtype="float64")
        size = min(shape.n_rows, fold_rows(shape, shape.n_rows, design.budget)[0])
        size = min(size, validated_rows(replace(shape, n_rows=size), options, design.budget))
        on_sample = _on_sample(design, groups, size)
        return solve_lanczos(on_sample, options, _ranks(groups.numbers[:size]))
    folds = folds_of(design, groups, fades=settings.forgetting != 1, enough=settings.enough_tested)
    if settings.solver == "svd":
        return folds.choose_rank(options)
    if options.alpha is None:
        return folds.choose_ridge(options.outputs)
    return folds.at_ridges(np.array([options.alpha]))


def solve_in_groups(
    design: Design, groups: Groups, settings: Settings, solve: Callable[[Settings], Model]
) -> tuple[Model, HeldOut]:
    """Choose by the folds, and then `solve` on all rows with each value that an output chose."""
    found, options, centering = (
        _choose(design, groups, settings),
        settings.options,
        design.centering,
    )
    if found.ranks is not None and isinstance(options.rank, str):
        name, values = "rank", found.ranks
        if settings.solver == "lanczos":
            values = np.where(values > 0, values.max(), 0)
    elif found.ridges is not None and options.alpha is None:
        name, values = "alpha", found.ridges * centering.weight_unit
    else:
        return solve(settings), centering.outputs(found.held_out)
    model = None
    for value in sorted(set(values.tolist()), reverse=name == "alpha"):  # the freest comes last
        own = solve(replace(settings, options=replace(options, **{name: value})))
        if model is not None:
            coef = np.where((values == value)[:, None], own.coef, model.coef)
            intercept = np.where(values == value, own.intercept, model.intercept)
            own = replace(own, coef=coef, intercept=intercept)
        model = own
    assert model is not None
    if name == "alpha":
        model = replace(model, alpha=reported_alpha(values, options, design.shape.n_targets))
    return replace(model, curve=centering.curve(found)), centering.outputs(found.held_out)
