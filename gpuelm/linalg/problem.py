"""A least-squares problem as row blocks, and what every solver returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend import Array, Backend, Rescaling
from gpuelm.planner.blocks import Passes
from gpuelm.planner.budget import Budget
from gpuelm.planner.shape import Shape

T = TypeVar("T")
#: Each block, after the number of its first row.
Blocks = Iterator[tuple[int, Array]]


class Problem(ABC):
    """Row blocks on one device. `making_bytes` is what making a row takes besides the block."""

    shape: Shape
    backend: Backend
    budget: Budget
    progress: Progress = SILENT
    making_bytes: int = 0
    #: The time to make an entry, in the units of ``Rates``.
    entry_flops: float = 0.0
    #: Whether A is the rows' own kernel matrix, and the penalty ``xᵀ A x``.
    is_kernel: bool = False
    #: The Gram matrix of all the rows, on the host, if only a sample of them is left.
    known_gram: np.ndarray | None = None

    @abstractmethod
    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        """Yield blocks with at most `size` rows each.

        Blocks are written to their own rows of `out` if given, and otherwise share one buffer.
        """

    @abstractmethod
    def validation_rows(self, size: int) -> "ValidationRows":
        """A sample of at most `size` of the rows, to measure errors on."""

    @property
    def is_fused(self) -> bool:
        """Whether ``fused_blocks`` stores no rows."""
        return False

    def fused_blocks(self, start: int, stop: int, size: int) -> Blocks:
        """The blocks, each as a ``FusedBlock`` if the backend takes that. It may then be taller."""
        return self.blocks(start, stop, size)

    def half_blocks(self, start: int, stop: int, size: int, scale: Array) -> Blocks:
        """The blocks with each column times its `scale`, in one ``Backend.half_block``."""
        buffer = self.backend.half_block(min(size, stop - start), self.shape.width)
        for first, block in self.blocks(start, stop, size):
            half = buffer[: block.shape[0], :]
            self.backend.store_half(block, half[:, : self.shape.width], Rescaling(scale))
            yield first, half

    def total(self, statistic: Callable[..., Array], *arrays: Array) -> Array:
        """Add up ``statistic(part, *arrays)`` over the problem's parts, each where its rows lie."""
        return statistic(self, *arrays)

    def unwhitened(self) -> tuple["Problem", Any]:
        """The problem before a ``Norm`` acted on its rows, and that norm or None."""
        return self, None

    def passes(self, budget: Budget | None = None) -> Passes:
        return Passes(self.shape, self.backend, budget or self.budget, self.making_bytes)

    def each_block(
        self, task: Callable[[int, Array], T], budget: Budget, copies: int = 3
    ) -> list[T]:
        """``task(first_row, block)`` of each block, in order. It may hold `copies` blocks."""
        workers, size = self.passes(budget).validation(copies)

        def work(start: int, stop: int) -> list[T]:
            return [task(first, block) for first, block in self.blocks(start, stop, size)]

        parts = self.backend.split(work, self.shape.n_rows, workers)
        return [result for part in parts for result in part]

    def map_blocks(
        self, task: Callable[[Array], np.ndarray], budget: Budget, copies: int = 3
    ) -> np.ndarray:
        """Join `task` of each block along the last but one axis."""
        results = self.each_block(lambda _, block: task(block), budget, copies)
        return np.concatenate(results, axis=-2, dtype=np.float64)

    def gather(self) -> Array:
        """All the rows as one new block."""
        shape = self.shape
        workers, size = self.passes().gather()
        out = self.backend.empty((shape.n_rows, shape.width), shape.dtype)
        self.backend.split(lambda i, j: list(self.blocks(i, j, size, out)), shape.n_rows, workers)
        return out


@dataclass(frozen=True, eq=False)
class ValidationRows:
    """m sampled rows as a problem of their own, and host arrays (m,) that describe them."""

    problem: Problem
    #: Their positions among all the rows.
    positions: np.ndarray
    weight: np.ndarray
    #: The weight of all the rows that each stands for.
    represented: np.ndarray
    #: Whether the other rows' training errors are as optimistic as theirs.
    are_typical: bool = True

    def __len__(self) -> int:
        return len(self.positions)

    def at(self, index: np.ndarray) -> "ValidationRows":
        """Some of the rows. The problem still holds them all."""
        return replace(
            self,
            positions=self.positions[index],
            weight=self.weight[index],
            represented=self.represented[index],
        )

    def stored(self) -> "ValidationRows":
        """The same rows, made once and kept, if they leave most of the budget."""
        problem, shape = self.problem, self.problem.shape
        if not problem.budget.share(1 / 8).holds(shape.n_rows * shape.row_bytes):
            return self
        stored = StoredProblem(problem.backend, problem.gather(), shape, problem.budget)
        return replace(self, problem=stored)

    @property
    def shares(self) -> np.ndarray:
        """Times the rows' weighted squared errors, these add up to the mean over all rows."""
        return self.represented / self.weight / self.represented.sum()

    def unweighted(self, residuals: np.ndarray, index: Any = slice(None)) -> np.ndarray:
        """``Solution.residuals``, from the weighted residuals of the rows at `index`."""
        result = np.full((len(self), residuals.shape[1]), np.nan)
        result[index] = residuals
        return result / np.sqrt(self.weight)[:, None]


def mean_square(residuals: np.ndarray, weight: np.ndarray) -> float:
    """The weighted mean of squared residuals, (m, K), over the rows that have no NaN."""
    is_known = np.isfinite(residuals).all(axis=1)
    if not is_known.any():
        return np.inf
    return float(np.average(np.mean(residuals[is_known] ** 2, axis=1), weights=weight[is_known]))


@dataclass(frozen=True, eq=False)
class Solution:
    """A solver's answer, in float64 on the host. G is K, or 1 where all outputs are alike."""

    #: (K, n_unknowns), or None where a value was only chosen.
    coef: np.ndarray | None
    #: (m, K): each validation row's residual under a fit without it, or NaN if that is unknown.
    residuals: np.ndarray
    #: (G,)
    ridges: np.ndarray
    ranks: np.ndarray | None = None
    n_iter: int = 1
    #: The values that were tried, under "alpha" or "rank", and their "error".
    curve: dict[str, np.ndarray] | None = None
    #: Whether rounding in the problem's dtype has cost accuracy.
    needs_precision: bool = False
    converged: bool = True
    #: ``Options.gram_dtype``, if the Gram matrix was really made in it.
    gram_dtype: str | None = None


@dataclass(eq=False)
class StoredProblem(Problem):
    """A matrix ``[A | 1 | Y]`` whose rows are already times the roots of their `weight`.

    The validation rows begin at `first_validated`. Blocks may be views, which must not be changed.
    """

    backend: Backend
    matrix: Array
    shape: Shape
    budget: Budget
    weight: np.ndarray | None = None
    first_validated: int = 0

    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        for first in range(start, stop, size):
            rows = slice(first, min(first + size, stop))
            block = self.backend.cast(self.matrix[rows, :], self.shape.dtype)
            if out is not None:
                out[rows, :] = block
            yield first, block

    def validation_rows(self, size: int) -> ValidationRows:
        start, stop = self.first_validated, min(self.first_validated + size, self.shape.n_rows)
        weight = np.ones(stop - start) if self.weight is None else self.weight[start:stop]
        shape = replace(self.shape, n_rows=stop - start)
        problem = StoredProblem(self.backend, self.matrix[start:stop, :], shape, self.budget)
        return ValidationRows(problem, np.arange(start, stop), weight, weight)
