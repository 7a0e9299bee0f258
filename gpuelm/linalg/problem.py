"""A least-squares problem as row blocks, and what every solver returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend.memory import Budget
from gpuelm.backend.portable import Array, Backend

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    """The size of ``minimise ‖A x + b - Y‖² + alpha ‖x‖²``, where b is 0 unless `intercept`.

    Its rows come in blocks ``[A | 1 | Y]``, each row times the root of its weight. The column of
    ones is always there, so the first `n_unknowns` columns are the design matrix. Rows that are not
    `local` can only be summarised, by ``Problem.total``.
    """

    n_rows: int
    n_columns: int
    n_targets: int
    intercept: bool
    dtype: str
    local: bool = True

    @property
    def n_unknowns(self) -> int:
        return self.n_columns + self.intercept

    @property
    def width(self) -> int:
        return self.n_columns + 1 + self.n_targets

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)


class Problem(ABC):
    """Row blocks on one device. `row_bytes` is what making one row takes besides the block."""

    shape: Shape
    backend: Backend
    budget: Budget
    progress: Progress = SILENT
    row_bytes: int = 0

    @abstractmethod
    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        """Yield (first row, block) with at most `size` rows each.

        Blocks are written to their own rows of `out` if given, and otherwise share one buffer.
        """

    @abstractmethod
    def probe(self, size: int) -> "ValidationRows":
        """A sample of at most `size` of the rows, to measure errors on."""

    def total(self, statistic: Callable[["Problem"], Array]) -> Array:
        """Add up a statistic over the parts of the problem, each computed where its rows lie."""
        return statistic(self)

    def block_rows(self, spare_bytes: float, workers: int = 1, copies: float = 1) -> int:
        """Rows in a block, so that each worker's `copies` of it fit in `spare_bytes` in all."""
        row = self.shape.width * self.shape.itemsize
        # A feature map works on a tile that may be as large as the block.
        fitting = spare_bytes / workers // ((copies + 1) * row + self.row_bytes)
        liked = max(512, self.backend.block_bytes // (row + self.row_bytes))
        return int(max(1, min(liked, fitting, self.shape.n_rows)))

    def plan(self, flops_per_row: float, worker_bytes: float, spare: float) -> tuple[int, int]:
        """Return (workers, block rows) for a pass in which each worker holds `worker_bytes`."""
        cores = self.backend.workers(self.shape.n_rows * flops_per_row)
        row = 2 * self.shape.width * self.shape.itemsize + self.row_bytes
        by_memory = int(spare // (worker_bytes + 64 * row))
        # A lone worker spreads each rank-k update over all the cores, which beats a few workers.
        workers = min(cores, by_memory) if 2 * by_memory > cores else 1
        return workers, self.block_rows(spare - workers * worker_bytes, workers)

    def map_blocks(self, task: Callable[[Array], T], spare: float, copies: float = 3) -> list[T]:
        """Return `task` of each block in order. It may hold `copies` blocks' worth of memory."""
        n_rows, width = self.shape.n_rows, self.shape.width
        workers = self.backend.workers(n_rows * width * (100 + width))
        size = self.block_rows(spare, workers, copies)

        def work(start: int, stop: int) -> list[T]:
            return [task(block) for _, block in self.blocks(start, stop, size)]

        return [result for part in self.backend.split(work, n_rows, workers) for result in part]

    def gather(self) -> Array:
        """All the rows as one block."""
        shape = self.shape
        out = self.backend.empty((shape.n_rows, shape.width), shape.dtype)
        spare = self.budget.limit - shape.n_rows * shape.width * shape.itemsize
        workers, size = self.plan(100 * shape.width, 0, spare)
        self.backend.split(
            lambda start, stop: sum(1 for _ in self.blocks(start, stop, size, out)),
            shape.n_rows,
            workers,
        )
        return out


@dataclass(frozen=True, eq=False)
class ValidationRows:
    """Sampled rows: their positions, own weights, and the weights that they stand for."""

    problem: Problem
    positions: np.ndarray
    weight: np.ndarray
    represented: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """Times the rows' weighted squared errors, these add up to the mean over all rows."""
        return self.represented / self.weight / self.represented.sum()

    def take(self, rows: np.ndarray) -> "ValidationRows":
        """The bookkeeping for some of the rows. `problem` keeps all of them."""
        return ValidationRows(
            self.problem, self.positions[rows], self.weight[rows], self.represented[rows]
        )


@dataclass(frozen=True)
class Options:
    """What the user fixed. An `alpha` of None is to be chosen."""

    alpha: float | None = None
    rank: int | str | None = "auto"
    tol: float | None = None
    max_iter: int | None = None
    seed: int = 0


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Targets, (m, K), and what a fit without each row gives for it, with the rows' weights."""

    targets: np.ndarray
    outputs: np.ndarray
    weight: np.ndarray

    @property
    def error(self) -> float:
        """The weighted mean squared error, pooled over the outputs."""
        if not len(self.weight):
            return np.inf
        squares = np.mean((self.targets - self.outputs) ** 2, axis=1)
        return float(np.average(squares, weights=self.weight))


@dataclass(frozen=True, eq=False)
class Solution:
    """`coef` is (K, n_unknowns), float64, on the host.

    `curve` holds the values that were tried, under "alpha" or "rank", and their "error". `coarse`
    says that rounding in the problem's dtype has cost accuracy.
    """

    coef: np.ndarray
    held_out: HeldOut
    alpha: float
    rank: int | None = None
    n_iter: int = 1
    curve: dict[str, np.ndarray] | None = None
    coarse: bool = False
    converged: bool = True
