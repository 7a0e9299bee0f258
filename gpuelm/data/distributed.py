"""Dask collections as a row source, and lazy predictions for them. Imported on first use."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import dask
import dask.array
import numpy as np

from gpuelm.backend import CPU, Backend, to_numpy
from gpuelm.data.inputs import check_row_count, check_rows, group_numbers, host_array, is_dask
from gpuelm.data.source import Rows
from gpuelm.data.targets import Coding

T = TypeVar("T")


def _is_frame(collection: Any) -> bool:
    return not isinstance(collection, dask.array.Array)


def _whole_rows(array: Any) -> Any:
    """An array whose blocks span all its columns."""
    if array.ndim == 2 and np.isnan(array.shape[1]):
        array = array.copy().compute_chunk_sizes()
    return array.rechunk({1: -1}) if array.ndim == 2 and array.numblocks[1] > 1 else array


def example_row(X: Any) -> Any:
    """One row of zeros with X's columns and precision, made without computing anything."""
    if _is_frame(X):
        import pandas as pd

        if X.ndim != 2:
            raise ValueError("Expected a 2D array, but X is a Series. Use its to_frame().")
        single = all(dtype == np.float32 for dtype in X.dtypes)
        zeros = np.zeros((1, len(X.columns)), np.float32 if single else np.float64)
        return pd.DataFrame(zeros, columns=X.columns)
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D array, but X has the shape {X.shape}. Reshape your data.")
    return np.zeros((1, _whole_rows(X).shape[1]), X.dtype)


def _shared(function: Callable[..., Any]) -> Any:
    """A function as one task of the graph, so that what it holds goes to each worker only once."""
    return dask.delayed([function], traverse=False)[0]


def _pieces(collection: Any) -> list[Any]:
    if _is_frame(collection):
        return list(collection.to_delayed())
    return list(_whole_rows(collection).to_delayed().ravel())


def _row_counts(collection: Any) -> tuple[int, ...]:
    if not _is_frame(collection) and not np.isnan(collection.shape[0]):
        return tuple(collection.chunks[0])
    return dask.compute(*(piece.shape[0] for piece in _pieces(collection)))


def _aligned(values: Any, name: str, counts: tuple[int, ...]) -> list[Any]:
    """y or the weights, cut where X is."""
    if values is None or np.isscalar(values):
        return [values] * len(counts)
    if not is_dask(values):
        values = dask.array.from_array(np.asarray(host_array(values)), chunks=-1, name=False)
    own = _row_counts(values)
    check_row_count(name, sum(own), sum(counts))
    pieces, edges = _pieces(values), np.cumsum([0, *own])
    if own == counts:
        return pieces
    cut = []
    for start, stop in zip(np.cumsum([0, *counts[:-1]]), np.cumsum(counts), strict=True):
        touched = np.flatnonzero((edges[:-1] < stop) & (edges[1:] > start))
        ranges = [(pieces[i], max(0, start - edges[i]), stop - edges[i]) for i in touched]
        slices = [dask.delayed(_cut)(*piece) for piece in ranges]
        cut.append(dask.delayed(np.concatenate)(slices) if slices else None)
    return cut


def _cut(piece: Any, start: int, stop: int) -> np.ndarray:
    return np.asarray(to_numpy(piece))[start:stop]


def _run(
    task: Callable[[Rows], T],
    X: Any,
    y: Any,
    weight: Any,
    groups: Any,
    classify: bool,
    fields: dict[str, Any],
) -> T:
    if y.shape[1:] == (1,) and classify:
        y = np.asarray(to_numpy(y))[:, 0]
    rows = replace(check_rows(X, y, weight, classify), groups=groups)
    return task(rows.configured(**fields) if fields else rows)


@dataclass(frozen=True, eq=False)
class DaskRows:
    """Delayed (X, y, weight, groups) partitions, none empty, with the rows that count in each."""

    local: ClassVar[bool] = False
    home: ClassVar[Backend] = CPU

    partitions: list[tuple[Any, ...]]
    counts: tuple[int, ...]
    n_features: int
    coding: Coding
    fields: dict[str, Any]

    @classmethod
    def of(cls, X: Any, y: Any, weight: Any, classify: bool, groups: Any) -> "DaskRows":
        n_features, counts = example_row(X).shape[1], _row_counts(X)
        if not sum(counts):
            raise ValueError("X has no rows, but at least 1 is needed.")
        if not is_dask(y):
            y = np.asarray(host_array(y))
        shape = () if y.ndim == 1 else (example_row(y) if is_dask(y) else y).shape[1:]
        if not classify:
            coding = Coding("regression", shape)
        else:
            coding = Coding("classes") if shape in ((), (1,)) else Coding("multilabel", shape)
        columns = _pieces(X), _aligned(y, "y", counts), _aligned(weight, "sample_weight", counts)
        groups = None if groups is None else group_numbers(groups, sum(counts))
        partitions = zip(*columns, _aligned(groups, "groups", counts), strict=True)
        rows = cls(list(partitions), counts, n_features, coding, {})
        return rows._keeping(counts)

    @property
    def n_rows(self) -> int:
        return sum(self.counts)

    @property
    def has_groups(self) -> bool:
        return self.partitions[0][3] is not None

    @property
    def row_bytes(self) -> int:
        return 8 * (self.n_features + sum(self.coding.shape))

    def _keeping(self, counts: tuple[int, ...]) -> "DaskRows":
        partitions = [part for part, count in zip(self.partitions, counts, strict=True) if count]
        return replace(self, partitions=partitions, counts=tuple(filter(None, counts)))

    def _tasks(self, task: Callable[[Rows], Any]) -> list[Any]:
        classify, shared = self.coding.kind != "regression", _shared(task)
        tasks, before = [], 0
        for partition, count in zip(self.partitions, self.counts, strict=True):
            fields = dict(self.fields)
            if fields:
                fields["n_before"] += before
                fields["n_after"] = self.n_rows - before - count
            run = dask.delayed(partial(_run, classify=classify, fields=fields))
            tasks.append(run(shared, *partition))
            before += count
        return tasks

    def configured(self, **fields: Any) -> "DaskRows":
        rows = replace(self, coding=fields["coding"], fields=fields)
        if self.partitions[0][2] is None and fields["class_weights"] is None:
            return rows
        return rows._keeping(dask.compute(*rows._tasks(operator.attrgetter("n_rows"))))

    def fold(self, task: Callable[[Rows], T], merge: Callable[[T, T], T]) -> T:
        """The tree is fixed, so neither the schedule nor a lost worker changes the result."""
        level = self._tasks(task)
        while len(level) > 1:
            pairs = [dask.delayed(merge)(*level[i : i + 2]) for i in range(0, len(level) - 1, 2)]
            level = pairs + level[2 * len(pairs) :]
        return level[0].compute()


def _call(method: Callable[[Any], Any], example: np.ndarray, X: Any) -> Any:
    return to_numpy(method(X)) if X.shape[0] else example[:0]


def map_method(method: Callable[[Any], Any], X: Any) -> Any:
    """A Dask array of the method's results, with a block for each of X's partitions."""
    example = method(example_row(X))
    call = _shared(partial(_call, method, example))
    pieces = _pieces(X)
    counts = [np.nan] * len(pieces) if _is_frame(X) else X.chunks[0]
    blocks = []
    for piece, count in zip(pieces, counts, strict=True):
        result, shape = dask.delayed(operator.call)(call, piece), (count, *example.shape[1:])
        blocks.append(dask.array.from_delayed(result, shape, meta=example[:0]))
    return dask.array.concatenate(blocks)
