"""The row source: (X, y, weight) batches from memory or from disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import scipy.sparse

from gpuelm.backend.cpu import CPU
from gpuelm.backend.cpu.threads import stop_if_abandoned
from gpuelm.backend.portable import Array, Backend
from gpuelm.data.targets import NO_TARGETS, Coding
from gpuelm.planner.rows import READ_BYTES

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive rows. X is an array of the source's home, or CSR; the rest is on the host."""

    start: int
    X: Array
    y: np.ndarray | None
    weight: np.ndarray | None

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])

    def part(self, start: int, stop: int) -> "Batch":
        y, weight = (None if v is None else v[start:stop] for v in (self.y, self.weight))
        return Batch(self.start + start, self.X[start:stop, :], y, weight)


class Source(Protocol):
    """Rows that can be summarised, wherever they lie."""

    #: Whether a solver may pass over the rows many times, in this process.
    local: ClassVar[bool]

    @property
    def n_rows(self) -> int: ...
    @property
    def n_features(self) -> int: ...
    @property
    def row_bytes(self) -> int: ...
    @property
    def coding(self) -> Coding: ...
    @property
    def home(self) -> Backend: ...

    def fold(self, task: Callable[["Rows"], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on each part of the rows where it lies, and merge the results in order."""
        ...

    def configured(self, **fields: Any) -> "Source":
        """The rows with these fields of ``Rows`` set, less those of weight 0."""
        ...


def is_on_disk(array: Any) -> bool:
    """Whether this is a memmap, or an HDF5, Zarr or similar array that is read by slicing."""
    if isinstance(array, np.ndarray):
        return isinstance(array, np.memmap)
    return all(hasattr(array, name) for name in ("chunks", "shape", "dtype", "attrs")) and (
        not hasattr(array, "dims") or hasattr(array, "id")  # xarray has these too
    )


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows in this process. A row's weight is its own, times its class's, times its decay.

    `index` lists the rows that count, where some have weight 0; all positions refer to it. Of the
    whole data set, `n_before` rows come before these and `n_after` after them.
    """

    local: ClassVar[bool] = True

    X: Any
    y: Any = None
    weight: Any = None
    coding: Coding = NO_TARGETS
    home: Backend = CPU
    class_weights: np.ndarray | None = None
    forgetting: float = 1.0
    index: np.ndarray | None = None
    n_before: int = 0
    n_after: int = 0
    read_bytes: int = READ_BYTES

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0]) if self.index is None else len(self.index)

    @property
    def n_features(self) -> int:
        return int(self.X.shape[1])

    @property
    def row_bytes(self) -> int:
        """The size of a row of X and y in float64."""
        targets = 8 * sum(self.coding.shape)
        if scipy.sparse.issparse(self.X):
            return targets + 16 * (1 + self.X.nnz // max(1, self.X.shape[0]))
        return targets + 8 * self.n_features

    def fold(self, task: Callable[["Rows"], T], merge: Callable[[T, T], T]) -> T:
        return task(self)

    def configured(self, **fields: Any) -> "Rows":
        return replace(self, **fields)._without_idle_rows()

    def _without_idle_rows(self) -> "Rows":
        unweighted = self.weight is None and (
            self.class_weights is None or self.class_weights.all()
        )
        if unweighted or self.n_rows == 0:
            return self

        step = max(1, self.read_bytes // 8)

        def counts(start: int) -> np.ndarray:
            stop = min(start + step, self.n_rows)
            weight = self._weigh(self._slice(self.y, start, stop), start, stop)
            return np.asarray(weight) > 0

        kept = np.concatenate([counts(i) for i in range(0, self.n_rows, step)])
        return self if kept.all() else replace(self, index=np.flatnonzero(kept))

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        """Yield the rows from `start` to `stop`, at most `size` at a time."""
        if not is_on_disk(self.X):
            for first in range(start, stop, size):
                stop_if_abandoned()
                yield self.read(first, min(first + size, stop))
            return
        for piece in self._read_ahead(start, stop):
            for first in range(0, piece.n_rows, size):
                stop_if_abandoned()
                yield piece.part(first, first + size)

    def _read_ahead(self, start: int, stop: int) -> Iterator[Batch]:
        """Read large pieces, each while the one before it is in use."""
        size = max(1, self.read_bytes // self.row_bytes)
        chunk = (getattr(self.X, "chunks", None) or (1,))[0]
        if chunk <= 4 * size:  # whole chunks, so that none is decompressed twice
            size = max(1, size // chunk) * chunk
        edges = [start, *range(start - start % size + size, stop, size), stop]
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self.read, edges[0], edges[1])
            for i in range(1, len(edges)):
                piece = ahead.result()
                if i + 1 < len(edges):
                    ahead = reader.submit(self.read, edges[i], edges[i + 1])
                yield piece

    def read(self, start: int, stop: int) -> Batch:
        y = self._slice(self.y, start, stop)
        weight = self._weigh(y, start, stop)
        if self.forgetting != 1:
            ages = self.n_after + self.n_rows - 1 - np.arange(start, stop)
            decay = np.exp(ages * np.log(self.forgetting))
            decay[decay < 1e-200] = 0  # subnormal numbers slow every product down
            weight = decay if weight is None else weight * decay
        if self.index is not None and self.home is not CPU:
            with self.home.active():
                X = self.home.xp.take(self.X, self.home.upload(self.index[start:stop]), axis=0)
        elif self.home is not CPU:
            X = self.X[start:stop, :]
        else:
            X = self._slice(self.X, start, stop)
        return Batch(start, X, y, weight)

    def _slice(self, array: Any, start: int, stop: int) -> Any:
        if array is None:
            return None
        if self.index is None:
            part = array[start:stop]
        elif isinstance(array, np.ndarray) or not is_on_disk(array):
            part = array[self.index[start:stop]]
        else:  # files are quick to slice and slow to index; the gaps may be long
            rows = self.index[start:stop]
            runs = np.split(rows, np.flatnonzero(np.diff(rows // max(256, stop - start))) + 1)
            part = np.concatenate([array[run[0] : run[-1] + 1][run - run[0]] for run in runs])
        return np.array(part) if isinstance(part, np.memmap) else part

    def _weigh(self, y: np.ndarray | None, start: int, stop: int) -> np.ndarray | None:
        weight = self._slice(self.weight, start, stop)
        if weight is not None:
            weight = np.asarray(weight, np.float64)
        if self.class_weights is None or y is None:
            return weight
        if self.coding.kind == "multilabel":
            by_class = np.where(y > 0, self.class_weights[1], self.class_weights[0]).prod(axis=1)
        else:
            by_class = self.class_weights[self.coding.codes(y)]
        return by_class if weight is None else weight * by_class


def stack(parts: list[Any]) -> Any:
    """Join host arrays, or CSR matrices, by rows."""
    if any(scipy.sparse.issparse(part) for part in parts):
        return scipy.sparse.vstack([scipy.sparse.csr_array(part) for part in parts], format="csr")
    return np.concatenate(parts)
