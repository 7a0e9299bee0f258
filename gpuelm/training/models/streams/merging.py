"""Adding up the streams of several models that share one layer."""

from dataclasses import replace
from functools import reduce

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Sample, union
from gpuelm.hidden.layer import Layer
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.training.job import Settings
from gpuelm.training.models.streams.coverage import Coverage
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.stream import Checkpoint, Stream
from gpuelm.training.models.streams.totals import Totals
from gpuelm.training.readout.centering import Centering


def _on_whole_layer(totals: Totals, layer: Layer) -> Totals:
    """With the columns for what lies beyond a model's range, which are 0 on its own rows."""
    n, centering = totals.layer.n_columns, totals.centering
    if centering.linear is not None or layer.n_effects > totals.layer.n_effects:
        raise ValueError(
            "A model has effects of levels, or links, that were fitted apart from its sums. Give "
            "every model the same layer as init=layer, and fit it again."
        )
    places = [n] * (layer.n_columns - n)
    gram = np.insert(np.insert(totals.gram, places, 0, axis=0), places, 0, axis=1)
    shift = None if centering.shift is None else np.pad(centering.shift, (0, len(places)))
    return replace(totals, layer=layer, gram=gram, centering=replace(centering, shift=shift))


def _frame(centering: Centering, n_columns: int, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """A solver sees ``([H | 1 | Y] - offsets) / units``."""
    shift = np.zeros(n_columns) if centering.shift is None else centering.shift
    center, unit = (np.full(n_outputs, values) for values in centering.targets)
    return np.r_[shift, 0, center], np.r_[np.ones(n_columns + 1), unit]


def _recentred(totals: Totals, centering: Centering) -> np.ndarray:
    """The Gram matrix in another model's centring."""
    n, K = totals.layer.n_columns, totals.survey.sample.coding.n_outputs
    (offsets, units), (new_offsets, new_units) = (
        _frame(c, n, K) for c in (totals.centering, centering)
    )
    ratios, change = units / new_units, (offsets - new_offsets) / new_units
    gram = CPU.symmetric(totals.gram) * ratios * ratios[:, None]
    gram += np.outer(gram[:, n], change)  # each column gains a multiple of the column of ones
    gram += np.outer(change, gram[n])
    return np.tril(gram) * (totals.centering.weight_unit / centering.weight_unit)


def _following(sample: Sample, first: Totals) -> Sample:
    """With rows and groups that are numbered after the first model's."""
    groups, before = sample.groups, first.survey.sample.groups
    if groups is not None and before is not None:
        groups = np.where(groups < 0, groups, groups + before.max() + 1)
    return replace(sample, numbers=sample.numbers + first.n_rows, groups=groups)


def _added(first: Totals, second: Totals) -> Totals:
    later = replace(second.survey, sample=_following(second.survey.sample, first))
    return replace(
        first,
        survey=first.survey.merge(later, SAMPLE_ROWS),
        gram=first.gram + _recentred(second, first.centering),
        n_forgotten=first.n_forgotten + second.n_forgotten,
        is_estimated=first.is_estimated or second.is_estimated,
    )


def merged_stream(streams: list[Stream], settings: Settings) -> Stream:
    """The `settings` have the shared layer, and the first stream's intercept and precision."""
    schema, given = streams[0].schema, settings.layer.fixed
    assert given is not None
    if any(stream.settings.intercept != settings.intercept for stream in streams):
        raise ValueError("The models differ in fit_intercept. Fit them with the same value.")
    if schema.coding.kind == "classes":
        labels = reduce(union, (stream.schema.coding.labels for stream in streams))
        schema = replace(schema, coding=replace(schema.coding, classes=labels))
    layer = replace(given.fixed(), dtype=settings.precise_dtype)
    parts = (_on_whole_layer(s.all_rows()[1], layer).recoded(schema.coding) for s in streams)
    totals = reduce(_added, parts)
    coverage = Coverage.of_layer(totals.survey, layer, totals.n_rows)
    totals = replace(totals, layer=layer.for_gaps_in(totals.survey), coverage=coverage)
    checkpoint = Checkpoint(schema, settings, totals)
    return Stream(schema, settings, checkpoint, totals, (), LevelRows(), streams[0].device)
