"""Out-of-sample outputs of nodes that the targets have shaped.

Leaving a row out of the readout is not enough if it helped to place the nodes. So some sampled rows
shape a layer, and the others judge it. The readout still learns from both.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuelm.planner.kernels import FEW_ROWS
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Settings
from gpuelm.training.readout.design import Design
from gpuelm.training.readout.result import HeldOut, Readout
from gpuelm.training.selection.folds import held_out_at
from gpuelm.training.selection.select import select_by_class, solve_at_choices
from gpuelm.training.selection.validation import Validation

# One of this many folds judges, unless the rows are few. Then two halves take turns.
_FOLDS = 4


class Split(NamedTuple):
    """The shaping rows' inputs and validation, and the judging rows' positions in the sample."""

    inputs: Inputs
    validation: Validation
    judges: np.ndarray


def split_sample(inputs: Inputs, validation: Validation) -> list[Split]:
    """One split or, for few rows or blocks of time, two in which every row judges once."""
    n_rows = inputs.survey.sample.n_rows
    takes_turns = validation.is_by_time or validation.n_independent(n_rows) < FEW_ROWS
    fold, splits = validation.folds(n_rows, 2 if takes_turns else _FOLDS), []
    for number in np.unique(fold) if takes_turns else [0]:
        shapers, judges = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        splits.append(Split(inputs.at(shapers), validation.at(shapers), judges))
    return splits


def judge(
    design: Design,
    validation: Validation,
    judges: np.ndarray,
    settings: Settings,
    ridges: np.ndarray | None = None,
) -> Readout:
    """Choose any open `ridges` by the judges' errors. Every other sampled row's output is NaN."""
    sample = design.sample
    if validation.is_grouped:  # then the readout must not see their groups either
        is_shaper = np.ones(sample.n_rows, np.int64)
        is_shaper[judges] = 0
        validation = Validation(is_shaper, alike=validation.alike, most_tested=1)
        positions = np.arange(sample.n_rows)
    else:
        design, positions = replace(design, sample=sample.at(judges)), judges
    if ridges is None:
        readout = select_by_class(design, validation, settings)
    elif validation.is_grouped:
        readout = Readout(ridges, held_out=held_out_at(design, validation, settings, ridges))
    else:
        model, held_out = solve_at_choices(design, Readout(ridges), settings)
        readout = Readout(ridges, model=model, held_out=held_out)
    assert readout.held_out is not None
    outputs = np.full((sample.n_rows, readout.held_out.outputs.shape[1]), np.nan)
    targets = np.broadcast_to(sample.coding.encode(sample.y), outputs.shape)
    weight = sample.represented_weight / design.centering.weight_unit
    # Under a memory limit only the first rows are tested, and they then stand for more.
    tested = positions[: len(readout.held_out.weight)]
    outputs[tested], weight[tested] = readout.held_out.outputs, readout.held_out.weight
    return replace(readout, held_out=HeldOut(targets, outputs, weight))


def joined(first: Readout, second: Readout) -> Readout:
    """For two splits: the ridges' geometric means, and all the judges' outputs."""
    assert first.held_out is not None and second.held_out is not None
    is_first = ~np.isnan(first.held_out.outputs).all(axis=1)
    outputs = np.where(is_first[:, None], first.held_out.outputs, second.held_out.outputs)
    weight = np.where(is_first, first.held_out.weight, second.held_out.weight)
    ridges = np.sqrt(first.ridges) * np.sqrt(second.ridges)
    return Readout(ridges, held_out=HeldOut(first.held_out.targets, outputs, weight))
