"""One cheap pass over the rows that checks them, measures each column and draws a sample."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Array, Backend
from gpuelm.data.sample import Sample
from gpuelm.data.source import Rows, Source, stack
from gpuelm.data.stored import is_on_disk
from gpuelm.planner.rows import survey_rows


@dataclass(frozen=True, eq=False)
class Columns:
    """Unweighted statistics of each input column."""

    count: int
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.minimum), np.abs(self.maximum))

    def merge(self, other: "Columns") -> "Columns":
        count = self.count + other.count
        share, gap = other.count / count, other.mean - self.mean
        within = np.hypot(self.std * np.sqrt(1 - share), other.std * np.sqrt(share))
        std = np.hypot(within, gap * np.sqrt(share * (1 - share)))
        low, high = np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        return Columns(count, low, high, self.mean + share * gap, std)


@dataclass(frozen=True, eq=False)
class Survey:
    """What is known of the rows before any node is drawn. `target_size` is the largest ``|y|``."""

    columns: Columns
    target_size: float
    sample: Sample

    def merge(self, other: "Survey", size: int) -> "Survey":
        columns, sample = self.columns.merge(other.columns), self.sample.merge(other.sample, size)
        return Survey(columns, max(self.target_size, other.target_size), sample)

    def decayed(self, factor: float) -> "Survey":
        """The survey after every weight was multiplied by `factor`."""
        old, is_weighted = self.sample, self.sample.is_weighted or factor != 1
        faded = {name: getattr(old, name) * factor for name in ("weight", "priority", "threshold")}
        return replace(self, sample=replace(old, **faded, is_weighted=is_weighted))

    def on(self, backend: Backend) -> "Survey":
        return replace(self, sample=self.sample.on(backend))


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


def _measure_sparse(X: Array, home: Backend, names: np.ndarray | None) -> Columns:
    check_finite(X, home, names)
    (n_rows, n_features), X = X.shape, X.astype(np.float64)
    low, high = (extreme(axis=0).toarray().ravel() for extreme in (X.min, X.max))
    span = np.where(high > low, high - low, 1.0)
    mean = np.bincount(X.indices, X.data, n_features) / n_rows
    stored = np.bincount(X.indices, ((X.data - mean[X.indices]) / span[X.indices]) ** 2, n_features)
    zeros = n_rows - np.bincount(X.indices, minlength=n_features)
    std = np.hypot(np.sqrt(stored) * span, np.sqrt(zeros) * mean) / np.sqrt(n_rows)
    return Columns(n_rows, low, high, mean, std)


def measure(X: Array, home: Backend, names: np.ndarray | None = None) -> Columns:
    return (_measure_sparse if scipy.sparse.issparse(X) else _measure_dense)(X, home, names)


def _survey_rows(rows: Rows, seed: int, size: int, names: Any, is_local: bool) -> Survey:
    home, xp, is_sparse = rows.home, rows.home.xp, scipy.sparse.issparse(rows.X)
    step = survey_rows(home, rows.row_bytes, rows.read_bytes)
    step = max(step, 4096) if is_sparse else step  # each batch costs a pass over the columns
    is_quantity = rows.y is not None and rows.coding.kind == "regression"
    # A file is read only once, so its sampled rows are picked up on the way.
    is_file = is_on_disk(rows.X) or is_on_disk(rows.y)
    picked: dict[int, tuple[Array, Array]] = {}

    def task(start: int, stop: int) -> tuple[Columns, float]:
        columns, target_size = None, float(rows.y is not None and not is_quantity)
        for batch in rows.batches(start, stop, step):
            new = measure(batch.X, home, names)
            columns = new if columns is None else columns.merge(new)
            if is_quantity:
                target_size = max(target_size, float(xp.max(xp.abs(home.cast(batch.y, "float64")))))
            if is_file:
                ends = np.searchsorted(ascending, [batch.start, batch.start + batch.n_rows])
                inside = ascending[slice(*ends)] - batch.start
                picked[batch.start] = batch.X[inside], None if batch.y is None else batch.y[inside]
        assert columns is not None
        return columns, target_size

    with home.active():
        sample = Sample.choose(rows, seed, size)
        positions = sample.numbers - rows.n_before
        ascending = np.sort(positions) if is_file else np.empty(0)
        parts = home.split(task, rows.n_rows, min(home.workers(), 4, 1 + rows.n_rows // (8 * step)))
        if is_file:
            Xs, ys = zip(*(picked[start] for start in sorted(picked)), strict=True)
            order = np.searchsorted(ascending, positions)
            X, y = stack(Xs)[order], None if rows.y is None else stack(ys)[order]
        else:
            X, y = rows.take(positions)
    columns, target_sizes = zip(*parts, strict=True)
    sample = replace(sample, X=X, y=y).on(home if is_local else CPU)
    return Survey(reduce(Columns.merge, columns), max(target_sizes), sample)


def survey(source: Source, seed: int, size: int, names: np.ndarray | None = None) -> Survey:
    """Check that X is finite, measure its columns, and sample at most `size` rows."""
    task = partial(_survey_rows, seed=seed, size=size, names=names, is_local=source.local)
    return source.fold(task, partial(Survey.merge, size=size))
