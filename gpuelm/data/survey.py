"""One cheap pass over the rows that checks them, measures each column and draws a sample."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Array, Backend, move
from gpuelm.backend.moments import Moments
from gpuelm.data.sample import Sample
from gpuelm.data.source import Rows, Source, stack
from gpuelm.data.stored import is_on_disk
from gpuelm.planner.rows import survey_rows


@dataclass(frozen=True, eq=False)
class Columns:
    """Unweighted statistics of each input column's entries, which are 0 if all are `missing`."""

    count: int
    minimum: np.ndarray
    maximum: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    missing: np.ndarray

    @property
    def size(self) -> np.ndarray:
        return np.maximum(np.abs(self.minimum), np.abs(self.maximum))

    def merge(self, other: "Columns") -> "Columns":
        mine, theirs = self.count - self.missing, other.count - other.missing
        share, shift = theirs / np.maximum(mine + theirs, 1), other.mean - self.mean
        within = np.hypot(self.std * np.sqrt(1 - share), other.std * np.sqrt(share))
        std = np.hypot(within, shift * np.sqrt(share * (1 - share)))
        # A side with no entries in a column takes the other side's extremes.
        ends = np.array([self.minimum, self.maximum]), np.array([other.minimum, other.maximum])
        first, second = np.where(mine, ends[0], ends[1]), np.where(theirs, ends[1], ends[0])
        low, high = np.minimum(first[0], second[0]), np.maximum(first[1], second[1])
        count, missing = self.count + other.count, self.missing + other.missing
        return Columns(count, low, high, self.mean + share * shift, std, missing)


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


def check_finite(
    X: Array, home: Backend, names: np.ndarray | None, takes_gaps: bool = False
) -> list[int]:
    """Refuse an infinity, or unless it `takes_gaps` a NaN. Return the columns that have gaps."""
    if scipy.sparse.issparse(X):
        gaps, infinite = (np.unique(X.indices[test(X.data)]) for test in (np.isnan, np.isinf))
    elif home.all_finite(X):
        return []
    else:
        found = home.measure_columns(X)
        gaps = np.flatnonzero(found.missing)
        infinite = np.flatnonzero(np.isinf(found.minimum) | np.isinf(found.maximum))
    bad = infinite if len(infinite) or takes_gaps else gaps
    if len(bad):
        fault, name = "infinity" if len(infinite) else "NaN", int(bad[0])
        cure = "fill the values in, for example with sklearn.impute.SimpleImputer"
        raise ValueError(
            f"X contains {fault} in column {name if names is None else names[name]!r}. Drop those "
            f"rows or {'replace it by NaN, which marks a gap' if takes_gaps else cure}."
        )
    return gaps.tolist()


def _measure_sparse(X: Array) -> Moments:
    if np.isnan(X.data).any():
        return CPU.measure_columns(X.toarray())
    (n_rows, n_features), X = X.shape, X.astype(np.float64)
    low, high = (extreme(axis=0).toarray().ravel() for extreme in (X.min, X.max))
    span = np.where(high > low, high - low, 1.0)
    mean = np.bincount(X.indices, X.data, n_features) / n_rows
    stored = np.bincount(X.indices, ((X.data - mean[X.indices]) / span[X.indices]) ** 2, n_features)
    zeros = n_rows - np.bincount(X.indices, minlength=n_features)
    std = np.hypot(np.sqrt(stored) * span, np.sqrt(zeros) * mean) / np.sqrt(n_rows)
    return Moments(low, high, mean, std, np.zeros(n_features, np.int64))


def measure(
    X: Array, home: Backend, names: np.ndarray | None = None, takes_gaps: bool = True
) -> Columns:
    with np.errstate(invalid="ignore"):
        found = _measure_sparse(X) if scipy.sparse.issparse(X) else home.measure_columns(X)
    is_finite = np.isfinite(found).all()
    if not is_finite or (found.missing.any() and not takes_gaps):
        check_finite(X, home, names, takes_gaps)
    if not is_finite:
        raise ValueError("X has a column whose range overflows float64. Divide it by a constant.")
    return Columns(X.shape[0], *found)


def measure_series(X: Array, home: Backend, n_channels: int) -> Columns:
    """Each channel's statistics. Their count is that of the series, and none is missing."""
    xp = home.xp
    with np.errstate(invalid="ignore"):
        found = home.measure_columns(xp.reshape(X, (-1, n_channels)))
    if not np.isfinite(found).all():
        raise ValueError("X contains infinity. Replace it by NaN, which marks a gap.")
    if found.missing.all():
        n_known = xp.sum(home.cast(~xp.isnan(X), "float32"), axis=1)
        if not home.to_host(n_known).all():
            raise ValueError("X holds an empty series, which is NaN throughout. Leave it out.")
    return Columns(X.shape[0], *found._replace(missing=0 * found.missing))


#: Checks a batch's X on its backend, and measures it.
Measure = Callable[[Array, Backend], Columns]


def _survey_rows(rows: Rows, seed: int, size: int, measure: Measure) -> Survey:
    home, xp, is_sparse = rows.home, rows.home.xp, scipy.sparse.issparse(rows.X)
    step = survey_rows(home, rows.row_bytes, rows.read_bytes)
    step = max(step, 4096) if is_sparse else step  # each batch costs a pass over the columns
    is_regression = rows.y is not None and rows.coding.kind == "regression"
    # A file is read only once, so its sampled rows are picked up on the way.
    is_file = is_on_disk(rows.X) or is_on_disk(rows.y)
    picked: dict[int, tuple[Array, Array]] = {}

    def task(start: int, stop: int) -> tuple[Columns, float]:
        columns, target_size = None, float(rows.y is not None and not is_regression)
        for batch in rows.batches(start, stop, step):
            new = measure(batch.X, home)
            columns = new if columns is None else columns.merge(new)
            if is_regression:
                y = home.cast(batch.y, "float64")
                lowest, highest = home.fetch(xp.min(y), xp.max(y))
                target_size = max(target_size, -float(lowest), float(highest))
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
            sampled = rows.at(home.upload(positions)).read(0, sample.n_rows)
            X, y = move(sampled.X, home, CPU), move(sampled.y, home, CPU)
    columns, target_sizes = zip(*parts, strict=True)
    return Survey(reduce(Columns.merge, columns), max(target_sizes), replace(sample, X=X, y=y))


def survey(source: Source, seed: int, size: int, measure: Measure = measure) -> Survey:
    """Check X's values, measure its columns, and sample at most `size` rows."""
    task = partial(_survey_rows, seed=seed, size=size, measure=measure)
    return source.fold(task, partial(Survey.merge, size=size))
