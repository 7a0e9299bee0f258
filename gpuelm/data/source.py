"""The row source: (X, y, weight) batches from memory or from disk."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from operator import mul
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Array, Backend, is_foreign, move
from gpuelm.backend.cpu.threads import stop_if_abandoned
from gpuelm.data.stored import is_on_disk
from gpuelm.data.targets import NO_TARGETS, Coding
from gpuelm.planner.rows import READ_BYTES, scalar_rows

T = TypeVar("T")


class Batch(NamedTuple):
    """Consecutive rows, on the backend ``Rows.home``. X may be CSR, and classes are codes."""

    start: int
    X: Array
    y: Array | None
    weight: Array | None

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])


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
    @property
    def has_groups(self) -> bool: ...

    def fold(self, task: Callable[["Rows"], T], merge: Callable[[T, T], T]) -> T:
        """Run `task` on each part of the rows where it lies, and merge the results in order."""
        ...

    def configured(self, **fields: Any) -> "Source":
        """The rows with these fields of ``Rows`` set, less those of weight 0, and y encoded."""
        ...


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows in this process. A row's weight is its own, times its class's, times its decay.

    `index` lists the rows that count, where some have weight 0; all positions refer to it. Of the
    whole data set, `n_before` rows come before these and `n_after` after them. Once ``configured``,
    the arrays are `home`'s, and classes are codes unless they have to be read from disk. `groups`
    numbers each row's group, and `class_boost`, shaped as `class_weights`, favours rare classes in
    a sample.
    """

    local: ClassVar[bool] = True

    X: Any
    y: Any = None
    weight: Any = None
    coding: Coding = NO_TARGETS
    home: Backend = CPU
    class_weights: np.ndarray | None = None
    forgetting: float = 1.0
    index: Array | None = None
    n_before: int = 0
    n_after: int = 0
    read_bytes: int = READ_BYTES
    groups: Array | None = None
    class_boost: np.ndarray | None = None
    #: The rows that got the weight 0 because they have no target.
    n_blank: int = 0

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0]) if self.index is None else int(self.index.shape[0])

    @property
    def n_features(self) -> int:
        return int(self.X.shape[1])

    @property
    def has_groups(self) -> bool:
        return self.groups is not None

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
        rows, home = replace(self, **fields), self.home
        y, weight = rows.y, rows.weight
        origin = home if is_foreign(y) else CPU
        with home.active():
            if origin is not home:
                y, weight = (self.part_of(values, 0, self.n_rows) for values in (y, weight))
            if rows.coding.kind == "classes" and not is_on_disk(y):
                y = origin.xp.concat([rows.coding.codes(y[i:j], origin) for i, j in rows.steps()])
            y, weight = move(y, origin, home), move(weight, origin, home)
            rows = replace(rows, y=y, weight=weight, groups=move(rows.groups, CPU, home))
            if weight is None and (rows.class_weights is None or rows.class_weights.all()):
                return rows
            xp, undecayed = home.xp, replace(rows, forgetting=1.0).weights()
            kept = xp.concat([xp.greater(part, 0.0) for _, _, part in undecayed])
            return rows if xp.all(kept) else replace(rows, index=xp.nonzero(kept)[0])

    def steps(self) -> Iterator[tuple[int, int]]:
        """Ranges that cover the rows, for a pass over y and the weights alone."""
        step = scalar_rows(self.home, self.read_bytes, self.coding.shape)
        return ((start, min(start + step, self.n_rows)) for start in range(0, self.n_rows, step))

    def weights(self) -> Iterator[tuple[int, int, Array | None]]:
        """Yield ranges that cover the rows, with their weights. X is not read."""
        for start, stop in self.steps():
            y = None if self.class_weights is None else self._targets(start, stop)
            yield start, stop, self._weigh(y, start, stop)

    def boosts(self, start: int, stop: int) -> Array | None:
        """How many times likelier these rows are to be sampled than their weights say."""
        if self.class_boost is None:
            return None
        boosts = self._by_class(self.class_boost, self._targets(start, stop))
        return self.home.xp.max(boosts, axis=1)

    def on(self, backend: Backend) -> "Rows":
        """Dense rows, copied whole to another backend, with their final weights."""
        if is_on_disk(self.X) or self.index is not None:
            X = backend.empty((self.n_rows, self.n_features), self.home.dtype_of(self.X))
            for batch in self.batches(0, self.n_rows, max(1, self.read_bytes // self.row_bytes)):
                part = backend.cast(move(batch.X, self.home, backend), backend.dtype_of(X))
                X[batch.start : batch.start + batch.n_rows, :] = part
        else:
            X = move(self.X, self.home, backend)
        with self.home.active():
            y = self._targets(0, self.n_rows)
            weight = self._weigh(y, 0, self.n_rows)
            groups = self.part_of(self.groups, 0, self.n_rows)
        y, weight, groups = (move(values, self.home, backend) for values in (y, weight, groups))
        return Rows(X, y, weight, self.coding, backend, groups=groups, class_boost=self.class_boost)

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
                cut = (v if v is None else v[first : first + size] for v in piece[1:])
                yield Batch(piece.start + first, *cut)

    def _read_ahead(self, start: int, stop: int) -> Iterator[Batch]:
        """Read large pieces, each while the one before it is in use."""
        size = max(1, self.read_bytes // self.row_bytes)
        chunk = getattr(self.X, "chunks", (1,))[0]
        if chunk <= 4 * size:  # whole chunks, so that none is decompressed twice
            size = max(1, size // chunk) * chunk
        edges = [start, *range(start - start % size + size, stop, size), stop]
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self.read, edges[0], edges[1])
            for first, last in pairwise(edges[1:]):
                piece, ahead = ahead.result(), reader.submit(self.read, first, last)
                yield piece
            yield ahead.result()

    def read(self, start: int, stop: int) -> Batch:
        with self.home.active():
            y = self._targets(start, stop)
            return Batch(start, self.part_of(self.X, start, stop), y, self._weigh(y, start, stop))

    def at(self, positions: Array) -> "Rows":
        """A lazy view of the rows at these positions, which must ascend if the rows are on disk."""
        index = positions if self.index is None else self.home.take(self.index, positions)
        return replace(self, index=index)

    def part_of(self, array: Any, start: int, stop: int) -> Any:
        """These rows of X, y or the weights, in memory."""
        if array is None:
            return None
        if self.index is None:
            part = array[start:stop, ...] if is_foreign(array) else array[start:stop]
        elif isinstance(array, np.ndarray) or not is_on_disk(array):
            part = self.home.take(array, self.index[start:stop])
        else:  # files are quick to slice and slow to index; the gaps may be long
            rows = self.index[start:stop]
            runs = np.split(rows, np.flatnonzero(np.diff(rows // max(256, stop - start))) + 1)
            part = stack([array[run[0] : run[-1] + 1][run - run[0]] for run in runs])
        return np.array(part) if isinstance(part, np.memmap) else part

    def _targets(self, start: int, stop: int) -> Array | None:
        y = self.part_of(self.y, start, stop)
        return self.coding.codes(y) if self.coding.kind == "classes" and is_on_disk(self.y) else y

    def _by_class(self, table: np.ndarray, y: Array) -> Array:
        """Each row's entry for its class, (n, 1), or for each label's absence or presence."""
        home, table = self.home, self.home.upload(table, "float64")
        if self.coding.kind == "classes":
            return home.take(table, y)[:, None]
        return home.xp.where(home.cast(y, "float64") > 0, table[1, :], table[0, :])

    def _weigh(self, y: Array, start: int, stop: int) -> Array | None:
        home, xp, factors = self.home, self.home.xp, []
        if self.weight is not None:
            factors.append(home.cast(self.part_of(self.weight, start, stop), "float64"))
        if self.class_weights is not None:
            factors.append(xp.prod(self._by_class(self.class_weights, y), axis=1))
        if self.forgetting != 1:
            ages = self.n_after + self.n_rows - 1 - home.cast(home.arange(start, stop), "float64")
            decay = xp.exp(ages * math.log(self.forgetting))
            factors.append(xp.where(decay < 1e-200, 0.0, decay))  # subnormals slow every product
        return reduce(mul, factors) if factors else None


def stack(parts: Sequence[Any]) -> Any:
    """Join host arrays, or CSR matrices, by rows. Shorter series are padded with NaN."""
    if any(scipy.sparse.issparse(part) for part in parts):
        return scipy.sparse.vstack([scipy.sparse.csr_array(part) for part in parts], format="csr")
    if len({part.shape[1:] for part in parts}) > 1:
        width = max(part.shape[1] for part in parts)
        parts = [np.c_[p, np.full((len(p), width - p.shape[1]), np.nan, np.float32)] for p in parts]
    return np.concatenate(parts)
