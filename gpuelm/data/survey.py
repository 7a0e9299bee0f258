"""One cheap pass over the rows that checks them, measures each column and draws a sample."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain

import numpy as np
import scipy.sparse

from gpuelm.backend.cpu import CPU
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.sample import Sample, merge_samples, priorities
from gpuelm.data.source import Batch, Rows, Source
from gpuelm.planner.rows import survey_rows


@dataclass(frozen=True, eq=False)
class Columns:
    """Unweighted statistics of each input column."""

    count: int
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    def merge(self, other: "Columns") -> "Columns":
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        within = np.hypot(self.std * np.sqrt(1 - share), other.std * np.sqrt(share))
        return Columns(
            count,
            np.minimum(self.minimum, other.minimum),
            np.maximum(self.maximum, other.maximum),
            self.mean + share * gap,
            np.hypot(within, gap * np.sqrt(share * (1 - share))),
        )


@dataclass(frozen=True, eq=False)
class Survey:
    """What is known of the rows before any node is drawn. `target_size` is the largest ``|y|``."""

    columns: Columns
    target_size: float
    sample: Sample

    def merge(self, other: "Survey", size: int) -> "Survey":
        return Survey(
            self.columns.merge(other.columns),
            max(self.target_size, other.target_size),
            merge_samples([self.sample, other.sample], size),
        )


def check_finite(X: Array, home: Backend, names: np.ndarray | None) -> None:
    """Refuse rows that hold a NaN or an infinity, and name the column."""
    if scipy.sparse.issparse(X):
        bad = ~np.isfinite(X.data)
        columns, values = X.indices[bad], X.data[bad]
    elif (home is CPU and np.isfinite(X).all()) or bool(home.xp.all(home.xp.isfinite(X))):
        return
    else:
        X = home.to_host(X)
        rows, columns = np.nonzero(~np.isfinite(X))
        values = X[rows, columns]
    if len(columns):
        column = int(columns[0]) if names is None else names[columns[0]]
        raise ValueError(
            f"X contains {'NaN' if np.isnan(values[0]) else 'infinity'} in column {column!r}. "
            "Drop those rows or fill the values in, for example with sklearn.impute.SimpleImputer."
        )


def _measure_dense(X: Array, home: Backend, names: np.ndarray | None) -> Columns:
    xp, axis = home.xp, 0
    values = home.cast(X, "float64")
    if X.shape[1] < 32 or home is not CPU:  # reducing down few or strided columns is slow
        values, axis = home.contiguous(values.T), 1
    low, high = xp.min(values, axis=axis, keepdims=True), xp.max(values, axis=axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        # Work on [0, 1], where squares neither overflow nor underflow.
        span = xp.where(high > low, high - low, xp.ones_like(low))
        unit = values - low
        unit /= span
        mean = xp.mean(unit, axis=axis, keepdims=True)
        unit -= mean
        unit *= unit
        std = xp.sqrt(xp.mean(unit, axis=axis, keepdims=True))
        packed = xp.stack([low, high, low + mean * span, std * span])
    measured = home.to_host(packed).reshape(4, -1)
    if not np.isfinite(measured).all():
        check_finite(X, home, names)
        raise ValueError("X has a column whose range overflows float64. Divide it by a constant.")
    return Columns(X.shape[0], *measured)


def _measure_sparse(X: Array, names: np.ndarray | None) -> Columns:
    check_finite(X, CPU, names)
    (n_rows, n_features), X = X.shape, X.astype(np.float64)
    low, high = (extreme(axis=0).toarray().ravel() for extreme in (X.min, X.max))
    span = np.where(high > low, high - low, 1.0)
    mean = np.bincount(X.indices, X.data, n_features) / n_rows
    stored = np.bincount(X.indices, ((X.data - mean[X.indices]) / span[X.indices]) ** 2, n_features)
    zeros = n_rows - np.bincount(X.indices, minlength=n_features)
    std = np.hypot(np.sqrt(stored) * span, np.sqrt(zeros) * mean) / np.sqrt(n_rows)
    return Columns(n_rows, low, high, mean, std)


def _candidates(batch: Batch, rows: Rows, seed: int, size: int, bar: float) -> Sample:
    """The rows of a batch that may enter a sample whose threshold has reached `bar`."""
    numbers = rows.n_before + batch.start + np.arange(batch.n_rows)
    priority = priorities(numbers, batch.weight, seed)
    if np.count_nonzero(priority > bar) > size:
        bar = np.partition(priority, -size - 1)[-size - 1]
    chosen = np.flatnonzero(priority > bar)
    if rows.home is CPU:
        X = batch.X if len(chosen) == batch.n_rows else batch.X[chosen]
    else:
        X = rows.home.to_host(rows.home.xp.take(batch.X, rows.home.upload(chosen), axis=0))
    y = None if batch.y is None else batch.y[chosen]
    weight = np.ones(len(chosen)) if batch.weight is None else batch.weight[chosen]
    return Sample(X, y, weight, numbers[chosen], priority[chosen], bar)


def _survey_rows(rows: Rows, seed: int, size: int, names: np.ndarray | None) -> Survey:
    home = rows.home
    step = survey_rows(home, rows.row_bytes, rows.read_bytes)
    if scipy.sparse.issparse(rows.X):
        step = max(step, 4096)  # each batch costs a pass over the columns

    def task(start: int, stop: int) -> tuple[Columns, float, list[Sample]]:
        columns, samples, target_size, bar = None, [], 0.0, 0.0
        for batch in rows.batches(start, stop, step):
            if scipy.sparse.issparse(batch.X):
                measured = _measure_sparse(batch.X, names)
            else:
                measured = _measure_dense(batch.X, home, names)
            columns = measured if columns is None else columns.merge(measured)
            if batch.y is not None:
                regression = rows.coding.kind == "regression"
                target_size = max(target_size, float(np.abs(batch.y).max()) if regression else 1)
            samples.append(_candidates(batch, rows, seed, size, bar))
            if sum(sample.n_rows for sample in samples) > 2 * size:
                samples = [merge_samples(samples, size)]
                bar = samples[0].threshold
        assert columns is not None
        return columns, target_size, samples

    with home.active():
        parts = home.split(task, rows.n_rows, min(home.workers(), 4, 1 + rows.n_rows // (8 * step)))
    columns, target_sizes, samples = zip(*parts, strict=True)
    sample = merge_samples([*chain.from_iterable(samples)], size)
    return Survey(reduce(Columns.merge, columns), max(target_sizes), sample)


def survey(source: Source, seed: int, size: int, names: np.ndarray | None = None) -> Survey:
    """Check that X is finite, measure its columns, and sample at most `size` rows."""
    task = partial(_survey_rows, seed=seed, size=size, names=names)
    return source.fold(task, partial(Survey.merge, size=size))
