"""Taking rows out of a stream: out of its sums, and out of every set of rows that it holds."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from gpuelm._cache import Memo
from gpuelm.backend import CPU, move
from gpuelm.data import Coding, Rows, Sample, Schema, Source, Survey, stack
from gpuelm.data.matching import matched, row_keys, with_weights
from gpuelm.linalg.gram import gather_gram
from gpuelm.training.job import Job
from gpuelm.training.models.streams.buffer import Chunk, join
from gpuelm.training.models.streams.coverage import Coverage
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.stream import Checkpoint, Stream, silent_job
from gpuelm.training.models.streams.totals import Totals

# Rounding may leave a difference of sums negative by this share of the sums before.
_ROUNDING = {"float64": 1e-9, "float32": 1e-4}
_BYTES_AT_A_TIME = 1 << 20


def _refuse(evidence: str) -> NoReturn:
    raise ValueError(
        "Some of these rows were never given to this model, or were already forgotten: "
        f"{evidence}. Pass rows exactly as they were given, with the same y and sample_weight."
    )


@dataclass(frozen=True, eq=False)
class _Leaving:
    """The rows to take out: their keys and weights, and for classes their codes."""

    schema: Schema
    keys: np.ndarray
    weight: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, schema: Schema, rows: Rows) -> "_Leaving":
        """Also checks them."""
        parts, size = [], max(1, _BYTES_AT_A_TIME // rows.row_bytes)
        with rows.home.active():
            for batch in rows.batches(0, rows.n_rows, size):
                schema.measure(batch.X, rows.home)
                X, y, weight = (move(array, rows.home, CPU) for array in batch[1:])
                keys = row_keys(X, y, bool(schema.n_channels))
                codes = np.unique(y) if schema.coding.kind == "classes" else y[:0]
                parts.append((keys, np.ones(len(y)) if weight is None else weight, codes))
        return cls(schema, *map(stack, zip(*parts, strict=True)))

    def joined(self, other: "_Leaving") -> "_Leaving":
        names = "keys", "weight", "codes"
        return _Leaving(self.schema, *(stack([getattr(self, n), getattr(other, n)]) for n in names))

    def others(self, held: Sample | Chunk, holds_all: bool) -> np.ndarray:
        """The positions of the held rows that stay."""
        keys = row_keys(held.X, held.y, bool(self.schema.n_channels))
        if not holds_all:
            return np.flatnonzero(~matched(keys, self.keys))
        is_leaving = matched(with_weights(keys, held.weight), with_weights(self.keys, self.weight))
        if n_unknown := len(self.keys) - is_leaving.sum():
            _refuse(f"it holds all its rows, and {n_unknown:,} of these are not among them")
        return np.flatnonzero(~is_leaving)

    def taken_from(self, chunk: Chunk, coding: Coding, holds_all: bool = False) -> Chunk:
        chunk = chunk.coded_as(self.schema.coding)
        rows = self.others(chunk, holds_all)
        rest = replace(chunk, X=chunk.X[rows], y=chunk.y[rows], weight=chunk.weight[rows])
        return rest.coded_as(coding)


def _subtracted(job: Job, totals: Totals, source: Source) -> np.ndarray:
    """The Gram matrix without these rows. That of any real rows has no negative eigenvalue."""
    gram = totals.gram - job.backend.to_host(totals.design_of(job, source).total(gather_gram))
    n, before, dtype = totals.layer.n_columns, totals.gram.diagonal(), totals.layer.dtype
    slack = _ROUNDING[dtype] * (before + np.median(before) + 1e-6 * before[n])
    if CPU.cholesky(gram, slack, "float64") is None:
        _refuse("without them its sums of squares would be negative")
    # An outlier's square leaves a rounding error, which must not make later sums look negative.
    margin = 8 * np.finfo(dtype).eps * before * (np.arange(len(before)) > n)
    np.fill_diagonal(gram, gram.diagonal().clip(0) + margin)
    return gram


def _has_changed_scale(before: Totals, after: Totals) -> bool:
    """Whether the total weight, or some target's sum of squares, has halved."""
    n = before.layer.n_columns
    return bool((2 * after.gram.diagonal()[n:] < before.gram.diagonal()[n:]).any())


def _remaining_classes(before: Totals, after: Totals, leaving: _Leaving) -> Coding:
    """Without those whose last row has left."""
    coding, n = leaving.schema.coding, before.layer.n_columns
    if coding.kind != "classes":
        return coding
    weights, slack = after.class_sums()[:, n], _ROUNDING[before.layer.dtype] * before.gram[n, n]
    is_gone = (weights <= slack) & np.isin(np.arange(len(weights)), leaving.codes)
    is_gone[after.survey.sample.y] = False
    return replace(coding, classes=coding.labels[~is_gone]) if is_gone.any() else coding


def _without_extremes(totals: Totals, schema: Schema) -> Totals:
    """Extremes may be a forgotten row's values. Only a drawn layer needs those of the columns."""
    columns, sample = totals.survey.columns, totals.survey.sample
    survey = Survey(columns, float(np.abs(sample.coding.encode(sample.y)).max()), sample)
    if totals.layer.init != "fixed":
        return replace(totals, survey=survey)
    measured = schema.measure(sample.X, CPU)
    columns = replace(columns, minimum=measured.minimum, maximum=measured.maximum)
    survey = replace(survey, columns=columns)
    coverage = Coverage.of_layer(survey, totals.layer, totals.n_rows)
    return replace(totals, survey=survey, coverage=coverage)


def _totals_without(job: Job, before: Totals, source: Source, leaving: _Leaving) -> Totals:
    sample = before.survey.sample
    sample = sample.at(leaving.others(sample, holds_all=sample.n_rows == before.n_kept))
    if source.n_rows > before.n_kept:
        _refuse(f"it has only {before.n_kept:,}")
    if not sample.n_rows or source.n_rows == before.n_kept:
        raise ValueError("Too few rows would be left for this model to go on. Fit a new one.")
    after = replace(
        before,
        gram=_subtracted(job, before, source),
        survey=replace(before.survey, sample=sample),
        n_forgotten=before.n_forgotten + source.n_rows,
    )
    after = after.recoded(_remaining_classes(before, after, leaving))
    return _without_extremes(after, leaving.schema)


def without_rows(stream: Stream, source: Source) -> Stream:
    """The stream on the same nodes. Alpha is kept until the rows have changed much."""
    last, before = stream.checkpoint, stream.all_rows()[1]
    if last.past or before.is_estimated:
        raise ValueError(
            "This stream has drawn new nodes for later rows, so it cannot take earlier ones out "
            "exactly. Start a stream with init=layer, whose nodes stay."
        )
    job = silent_job(stream, source, source.n_rows)
    with job.running():
        leaving = source.fold(partial(_Leaving.of, stream.schema), _Leaving.joined)
        totals = _totals_without(job, before, source, leaving)
    schema = replace(stream.schema, coding=totals.survey.sample.coding)

    held: Totals | Chunk = totals
    if isinstance(stream.held, Chunk):
        held = leaving.taken_from(join(stream.held, *stream.pending), schema.coding, holds_all=True)
    level_rows = stream.level_rows
    if level_rows and level_rows.chunks:
        rows = leaving.taken_from(join(*level_rows.coded_as(stream.schema.coding)), schema.coding)
        level_rows = LevelRows((rows,) if rows.n_rows else ())

    known: dict[Any, Any] = {"totals": totals}
    n_since = last.n_since + (stream.n_rows - last.content.n_rows) + source.n_rows
    has_same_outputs = schema.coding.n_outputs == last.schema.coding.n_outputs
    if 2 * n_since >= totals.n_kept or not has_same_outputs or _has_changed_scale(before, totals):
        n_since = 0
    elif stream.settings.options.alpha is None:
        known["selection"] = last.selection
    checkpoint = Checkpoint(schema, stream.settings, held, None, Memo(known), n_since)
    after = Stream(schema, stream.settings, checkpoint, held, (), level_rows, stream.device)
    if stream.settings.layer.fixed:
        return after
    # A level may be a forgotten row's name. One with an input stays while rows may still have it.
    X = totals.survey.sample.X
    holds_all = X.shape[0] == totals.n_kept
    schema = schema.keeping_levels((lambda j: X[:, j]) if holds_all else after.codes_in_use)
    return replace(after, schema=schema, checkpoint=replace(checkpoint, schema=schema))
