"""Dask collections as a row source, and lazy predictions for them. Imported on first use."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import Any, ClassVar, TypeVar

import dask
import dask.array
import numpy as np

from gpuelm.backend import CPU, Backend, to_numpy
from gpuelm.data.column_types import Types, judged_rows
from gpuelm.data.frames import Frame, has_plain_numbers
from gpuelm.data.inputs import check_rows, group_numbers, host_array, is_dask
from gpuelm.data.partitions import Pieces, is_frame, n_columns
from gpuelm.data.source import Rows
from gpuelm.data.targets import NO_TARGETS, Coding

T = TypeVar("T")


def example_row(X: Any) -> Any:
    """One row of zeros with X's columns and precision, made without computing anything."""
    if is_frame(X):
        import pandas as pd

        if X.ndim != 2:
            raise ValueError("Expected a 2D array, but X is a Series. Use its to_frame().")
        single = all(dtype == np.float32 for dtype in X.dtypes)
        zeros = np.zeros((1, len(X.columns)), np.float32 if single else np.float64)
        return pd.DataFrame(zeros, columns=X.columns)
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D array, but X has the shape {X.shape}. Reshape your data.")
    return np.zeros((1, n_columns(X)), np.float32 if X.dtype == np.float32 else np.float64)


def _rows_at(piece: Any, rows: np.ndarray) -> Any:
    return piece.iloc[rows] if hasattr(piece, "iloc") else np.asarray(host_array(piece))[rows]


def judged_frame(X: Any) -> tuple[Frame | None, int]:
    """A collection's ``judged_rows``, unless it is plain numbers, and how many rows it has."""
    example_row(X)  # checks its shape
    if has_plain_numbers(X) if is_frame(X) else X.dtype.kind in "biuf":
        return None, 0
    pieces = Pieces(X)
    rows = judged_rows(int((edges := np.cumsum([0, *pieces.counts()]))[-1]))
    own = (rows[(start <= rows) & (rows < stop)] - start for start, stop in pairwise(edges))
    parts = dask.compute(*map(dask.delayed(_rows_at), pieces.pieces, own))
    if not is_frame(X):
        return Frame(np.concatenate(parts)), int(edges[-1])
    import pandas as pd

    # Partitions may each list other levels, and would then be joined as objects.
    categorical = {name: "category" for name, dtype in X.dtypes.items() if dtype.name == "category"}
    return Frame(pd.concat(parts).astype(categorical)), int(edges[-1])


def _shared(value: Any) -> Any:
    """A value as one task of the graph, so that it goes to each worker only once."""
    return dask.delayed([value], traverse=False)[0]


def _groups_beside(rows: Pieces, groups: Any, counts: tuple[int, ...]) -> list[Any]:
    """The groups' numbers. After a shuffle, each run of labels is looked up where it lies."""
    if groups is None or not rows.shuffles:
        numbers = None if groups is None else group_numbers(groups, sum(counts))
        return rows.beside(numbers, "groups", counts)
    pieces, labels = rows.beside(groups, "groups", counts), np.ravel(groups.compute())
    table = dict(zip(labels.tolist(), group_numbers(labels, sum(counts)).tolist(), strict=True))
    look_up = _shared(lambda own: np.array([table[label] for label in np.ravel(own).tolist()]))
    return [
        piece if piece is None else dask.delayed(operator.call)(look_up, piece) for piece in pieces
    ]


def _run(
    task: Callable[[Rows], T],
    X: Any,
    y: Any,
    weight: Any,
    groups: Any,
    types: Types | None,
    classify: bool,
    fields: dict[str, Any],
) -> T:
    if classify and y.shape[1:] == (1,):
        y = np.asarray(to_numpy(y))[:, 0]
    rows = replace(check_rows(X, y, weight, classify, types), groups=groups)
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
    types: Types | None

    @classmethod
    def of(
        cls, X: Any, y: Any, weight: Any, classify: bool, groups: Any, types: Types | None
    ) -> "DaskRows":
        n_features, pieces = example_row(X).shape[1], Pieces(X)
        if not sum(counts := pieces.counts()):
            raise ValueError("X has no rows, but at least 1 is needed.")
        shape = NO_TARGETS.shape
        if y is not None:
            y = y if is_dask(y) else np.asarray(host_array(y))
            shape = () if y.ndim == 1 else (example_row(y) if is_dask(y) else y).shape[1:]
        if not classify:
            coding = Coding("regression", shape)
        else:
            coding = Coding("classes") if shape in ((), (1,)) else Coding("multilabel", shape)
        beside = pieces.beside(y, "y", counts), pieces.beside(weight, "sample_weight", counts)
        partitions = zip(
            pieces.pieces, *beside, _groups_beside(pieces, groups, counts), strict=True
        )
        rows = cls(list(partitions), counts, n_features, coding, {}, types)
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
        tasks, before, types = [], 0, _shared(self.types)
        for partition, count in zip(self.partitions, self.counts, strict=True):
            fields = dict(self.fields)
            if fields:
                fields["n_before"] += before
                fields["n_after"] = self.n_rows - before - count
            run = dask.delayed(partial(_run, classify=classify, fields=fields))
            tasks.append(run(shared, *partition, types))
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
    """A block's results, in the declared dtype whatever the block's own."""
    return np.asarray(to_numpy(method(X)), example.dtype) if X.shape[0] else example[:0]


def map_method(method: Callable[[Any], Any], X: Any, example: np.ndarray) -> Any:
    """A Dask array of the method's results, like `example`, for each of X's partitions."""
    pieces, blocks = Pieces(X), []
    call = _shared(partial(_call, method, example))
    for piece, count in zip(pieces.pieces, pieces.known, strict=True):
        result, shape = dask.delayed(operator.call)(call, piece), (count, *example.shape[1:])
        blocks.append(dask.array.from_delayed(result, shape, meta=example[:0]))
    return dask.array.concatenate(blocks)


def compute_together(predicted: Any, X: Any, y: Any, weight: Any) -> list[Any]:
    """X's lazy predictions, its targets and its weights in memory, from one run of their tasks."""
    pieces, counts = Pieces(predicted), Pieces(X).counts()
    beside = pieces.beside(y, "y", counts), pieces.beside(weight, "sample_weight", counts)
    found = dask.compute(*(list(compress(column, counts)) for column in (pieces.pieces, *beside)))
    return [
        parts[0] if np.ndim(parts[0]) == 0 else np.concatenate(list(map(host_array, parts)))
        for parts in found
    ]
