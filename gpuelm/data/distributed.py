"""Dask collections as a row source, and lazy predictions for them. Imported on first use."""

import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, pairwise
from typing import Any, ClassVar, TypeVar

import dask
import dask.array
import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Backend, to_numpy
from gpuelm.data.column_types import Types, inference_rows
from gpuelm.data.frames import Frame, has_plain_numbers
from gpuelm.data.inputs import (
    check_row_count,
    check_rows,
    dense_array,
    group_numbers,
    is_dask,
    refuse_series,
)
from gpuelm.data.source import Rows
from gpuelm.data.targets import NO_TARGETS, Coding

T = TypeVar("T")
# The tasks that end a frame's shuffle, which also underlies its merges and sorts.
_SHUFFLE = re.compile(r"((disk|task|simple|p2p)shuffle|hashjoinp2p)-[0-9a-f]{32}")
_REORDERING = re.compile("shuffle|join|merge|sort")


def is_frame(collection: Any) -> bool:
    return not isinstance(collection, dask.array.Array)


def _hstack(*blocks: Any) -> Any:
    """Dask's own concatenation would drop masks, and cast to the dtype of the first block."""
    if scipy.sparse.issparse(blocks[0]):
        return scipy.sparse.hstack(blocks, format="csr")
    return np.hstack(list(map(to_numpy, blocks)))


class Partitions:
    """A Dask collection as a list of delayed blocks of whole rows.

    Row order after a shuffle differs from run to run, and Dask's optimiser would shuffle X and y
    separately. So such a graph is left unoptimised, and all its columns share one shuffle.
    """

    def __init__(self, collection: Any) -> None:
        names = {str(k[0] if isinstance(k, tuple) else k) for k in collection.__dask_graph__()}
        self.shuffles = set(filter(_SHUFFLE.fullmatch, names))
        blocks = collection.to_delayed(optimize_graph=not any(map(_REORDERING.search, names)))
        self.known_counts: tuple[float, ...] = (np.nan,) * len(blocks)
        if not is_frame(collection):
            self.known_counts = collection.chunks[0]
            grid = blocks.reshape(len(blocks), -1)
            blocks = [row[0] if len(row) == 1 else dask.delayed(_hstack)(*row) for row in grid]
        self.blocks = list(blocks)

    def counts(self) -> tuple[int, ...]:
        if np.isnan(self.known_counts).any():
            return dask.compute(*(block.shape[0] for block in self.blocks))
        return tuple(map(int, self.known_counts))

    def align(self, values: Any, name: str, counts: tuple[int, ...]) -> list[Any]:
        """Split y, the weights or the groups into delayed blocks with these `counts` of rows."""
        if values is None or np.isscalar(values):
            return [values] * len(counts)
        if not is_dask(values):
            values = dask.array.from_array(dense_array(values), chunks=-1, name=False)
        other = Partitions(values)
        if other.shuffles != self.shuffles:
            raise ValueError(
                f"The rows of X and {name} cannot be paired safely: they do not come from the same "
                "shuffle, merge or sort, after which the order of rows differs from run to run. "
                "Pass columns of one Dask DataFrame as they are, or persist() that frame first."
            )
        other_counts = other.counts()
        check_row_count(name, sum(other_counts), sum(counts))
        if other_counts == counts:
            return other.blocks
        edges = np.cumsum([0, *other_counts])
        aligned = []
        for start, stop in pairwise(np.cumsum([0, *counts])):
            overlaps = (edges[:-1] < stop) & (edges[1:] > start) & (np.diff(edges) > 0)
            slices = []
            for i in np.flatnonzero(overlaps):
                local_rows = slice(max(0, start - edges[i]), stop - edges[i])
                slices.append(dask.delayed(_rows_at)(other.blocks[i], local_rows))
            aligned.append(dask.delayed(np.concatenate)(slices) if slices else None)
        return aligned


def example_row(X: Any) -> Any:
    """One row of zeros with X's columns and precision. Only an unknown width is computed."""
    if is_frame(X):
        import pandas as pd

        if X.ndim != 2:
            raise ValueError("Expected a 2D array, but X is a Series. Use its to_frame().")
        is_float32 = all(dtype == np.float32 for dtype in X.dtypes)
        zeros = np.zeros((1, len(X.columns)), np.float32 if is_float32 else np.float64)
        return pd.DataFrame(zeros, columns=X.columns)
    refuse_series(X.shape)
    if X.ndim != 2:
        raise ValueError(f"Expected a 2D array, but X has the shape {X.shape}. Reshape your data.")
    if np.isnan(X.shape[1]):
        X = X.copy().compute_chunk_sizes()
    return np.zeros((1, int(X.shape[1])), np.float32 if X.dtype == np.float32 else np.float64)


def _rows_at(block: Any, rows: np.ndarray | slice) -> Any:
    return block.iloc[rows] if hasattr(block, "iloc") else dense_array(block)[rows]


def inference_frame(X: Any) -> tuple[Frame | None, int]:
    """X's ``inference_rows`` and its number of rows, or (None, 0) if X is plain numbers."""
    example_row(X)  # checks its shape
    if has_plain_numbers(X) if is_frame(X) else X.dtype.kind in "biuf":
        return None, 0
    partitions = Partitions(X)
    edges = np.cumsum([0, *partitions.counts()]).tolist()
    rows = inference_rows(edges[-1])
    local_rows = (rows[(start <= rows) & (rows < stop)] - start for start, stop in pairwise(edges))
    parts = dask.compute(*map(dask.delayed(_rows_at), partitions.blocks, local_rows))
    if not is_frame(X):
        return Frame(np.concatenate(parts)), edges[-1]
    import pandas as pd

    # Partitions may each list other levels, and would then be joined as objects.
    categorical = {name: "category" for name, dtype in X.dtypes.items() if dtype.name == "category"}
    return Frame(pd.concat(parts).astype(categorical)), edges[-1]


def _counts_in(block: Any, columns: list[int]) -> list[Counter[Any]]:
    return list(map(Frame(_rows_at(block, slice(None))).counts, columns))


def count_entries(X: Any, columns: list[int]) -> list[Counter[Any]]:
    """How often each entry of these columns occurs, in one pass."""

    def merge(first: list[Counter[Any]], second: list[Counter[Any]]) -> list[Counter[Any]]:
        return list(map(operator.add, first, second))

    parts = [dask.delayed(_counts_in)(block, columns) for block in Partitions(X).blocks]
    return _merged(parts, merge)


def _merged(level: list[Any], merge: Callable[[T, T], T]) -> T:
    """Merge in a fixed binary tree, so that rounding does not depend on the schedule."""
    while len(level) > 1:
        pairs = [dask.delayed(merge)(*level[i : i + 2]) for i in range(0, len(level) - 1, 2)]
        level = pairs + level[2 * len(pairs) :]
    return level[0].compute()


def _broadcast(value: Any) -> Any:
    """A value as one task of the graph, so that it goes to each worker only once."""
    return dask.delayed([value], traverse=False)[0]


def _aligned_groups(X: Partitions, groups: Any, counts: tuple[int, ...]) -> list[Any]:
    """Each partition's ``group_numbers``."""
    if groups is None or not X.shuffles:
        numbers = None if groups is None else group_numbers(groups, sum(counts))
        return X.align(numbers, "groups", counts)
    # Row order differs from run to run, so each worker maps its own labels to their numbers.
    blocks = X.align(groups, "groups", counts)
    labels = np.ravel(groups.compute())
    table = dict(zip(labels.tolist(), group_numbers(labels, sum(counts)).tolist(), strict=True))
    look_up = _broadcast(lambda part: np.array([table[label] for label in np.ravel(part).tolist()]))
    return [None if b is None else dask.delayed(operator.call)(look_up, b) for b in blocks]


def _run_on_partition(
    task: Callable[[Rows], T],
    types: Types | None,
    partition: list,
    classify: bool,
    skips_blanks: bool,
    fields: dict,
) -> T:
    X, y, weight, groups = partition
    if classify and y.shape[1:] == (1,):
        y = np.asarray(to_numpy(y))[:, 0]
    rows = replace(check_rows(X, y, weight, classify, types, skips_blanks), groups=groups)
    return task(rows.configured(**fields) if fields else rows)


@dataclass(frozen=True, eq=False)
class DaskRows:
    """Delayed (X, y, weight, groups) partitions, none empty. `counts` omits rows of weight 0."""

    local: ClassVar[bool] = False
    home: ClassVar[Backend] = CPU

    partitions: list[tuple[Any, ...]]
    counts: tuple[int, ...]
    n_features: int
    coding: Coding
    fields: dict[str, Any]  # the arguments of ``Rows.configured``
    types: Types | None
    skips_blanks: bool

    @classmethod
    def of(
        cls,
        X: Any,
        y: Any,
        weight: Any,
        classify: bool,
        groups: Any,
        types: Types | None,
        skips_blanks: bool,
    ) -> "DaskRows":
        n_features = example_row(X).shape[1]
        parts = Partitions(X)
        counts = parts.counts()
        if not sum(counts):
            raise ValueError("X has no rows, but at least 1 is needed.")
        shape = NO_TARGETS.shape
        if y is not None:
            y = y if is_dask(y) else dense_array(y)
            shape = () if y.ndim == 1 else (example_row(y) if is_dask(y) else y).shape[1:]
        if not classify:
            coding = Coding("regression", shape)
        else:
            coding = Coding("classes") if shape in ((), (1,)) else Coding("multilabel", shape)
        targets = parts.align(y, "y", counts)
        weights = parts.align(weight, "sample_weight", counts)
        numbers = _aligned_groups(parts, groups, counts)
        partitions = list(zip(parts.blocks, targets, weights, numbers, strict=True))
        rows = cls(partitions, counts, n_features, coding, {}, types, skips_blanks)
        return rows._without_empty(counts)

    @property
    def n_rows(self) -> int:
        return sum(self.counts)

    @property
    def has_groups(self) -> bool:
        return self.partitions[0][3] is not None

    @property
    def row_bytes(self) -> int:
        return 8 * (self.n_features + sum(self.coding.shape))

    def _without_empty(self, counts: tuple[int, ...]) -> "DaskRows":
        partitions = list(compress(self.partitions, counts))
        return replace(self, partitions=partitions, counts=tuple(filter(None, counts)))

    def _tasks(self, task: Callable[[Rows], Any]) -> list[Any]:
        classify = self.coding.kind != "regression"
        run_on_partition = partial(
            _run_on_partition, classify=classify, skips_blanks=self.skips_blanks
        )
        shared_task, shared_types = _broadcast(task), _broadcast(self.types)
        tasks = []
        before = 0
        for partition, count in zip(self.partitions, self.counts, strict=True):
            fields = dict(self.fields)
            if fields:
                fields["n_before"] += before
                fields["n_after"] = self.n_rows - before - count
            run = dask.delayed(partial(run_on_partition, fields=fields))
            tasks.append(run(shared_task, shared_types, list(partition)))
            before += count
        return tasks

    def configured(self, **fields: Any) -> "DaskRows":
        rows = replace(self, coding=fields["coding"], fields=fields)
        is_unweighted = self.partitions[0][2] is None and fields["class_weights"] is None
        if is_unweighted and not fields["n_blank"]:
            return rows
        return rows._without_empty(dask.compute(*rows._tasks(operator.attrgetter("n_rows"))))

    def fold(self, task: Callable[[Rows], T], merge: Callable[[T, T], T]) -> T:
        return _merged(self._tasks(task), merge)


def _call(method: Callable[[Any], Any], example: np.ndarray, X: Any) -> Any:
    """A block's results, in the declared dtype whatever the block's own."""
    return np.asarray(to_numpy(method(X)), example.dtype) if X.shape[0] else example[:0]


def map_method(method: Callable[[Any], Any], X: Any, example: np.ndarray) -> Any:
    """A Dask array of the method's results, like `example`, for each of X's partitions."""
    partitions = Partitions(X)
    call = _broadcast(partial(_call, method, example))
    results = []
    for block, count in zip(partitions.blocks, partitions.known_counts, strict=True):
        result = dask.delayed(operator.call)(call, block)
        shape = count, *example.shape[1:]
        results.append(dask.array.from_delayed(result, shape, meta=example[:0]))
    return dask.array.concatenate(results)


def compute_together(predicted: Any, X: Any, y: Any, weight: Any) -> list[Any]:
    """Compute X's lazy predictions, y and the weights in one run, so that their rows match."""
    parts, counts = Partitions(predicted), Partitions(X).counts()
    lazy = parts.blocks, parts.align(y, "y", counts), parts.align(weight, "sample_weight", counts)
    return [
        blocks[0] if np.ndim(blocks[0]) == 0 else np.concatenate(list(map(dense_array, blocks)))
        for blocks in dask.compute(*(list(compress(column, counts)) for column in lazy))
    ]
