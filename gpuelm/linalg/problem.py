"""A least-squares problem as row blocks, and what every solver returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend import Array, Backend, Rescaling
from gpuelm.planner.blocks import Passes
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Shape

#: Each block, after the number of its first row.
Blocks = Iterator[tuple[int, Array]]


class Problem(ABC):
    """Row blocks on one device. `making_bytes` is what making a row takes besides the block."""

    shape: Shape
    backend: Backend
    budget: Budget
    progress: Progress = SILENT
    making_bytes: int = 0
    #: Whether A is the rows' own kernel matrix, and the penalty ``xᵀ A x``.
    is_kernel: bool = False

    @abstractmethod
    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        """Yield blocks with at most `size` rows each.

        Blocks are written to their own rows of `out` if given, and otherwise share one buffer.
        """

    @abstractmethod
    def validation_rows(self, size: int) -> "ValidationRows":
        """A sample of at most `size` of the rows, to measure errors on."""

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

    def map_blocks(self, task: Callable[[Array], Array], budget: Budget, copies: int = 3) -> Array:
        """Join `task` of each block along the last but one axis. It may hold `copies` blocks."""
        workers, size = self.passes(budget).validation(copies)

        def work(start: int, stop: int) -> list[Array]:
            return [task(block) for _, block in self.blocks(start, stop, size)]

        parts = self.backend.split(work, self.shape.n_rows, workers)
        return self.backend.xp.concat([result for part in parts for result in part], axis=-2)

    def gather(self) -> Array:
        """All the rows as one block."""
        shape, (workers, size) = self.shape, self.passes().gather()
        out = self.backend.empty((shape.n_rows, shape.width), shape.dtype)
        self.backend.split(lambda i, j: list(self.blocks(i, j, size, out)), shape.n_rows, workers)
        return out


@dataclass(frozen=True, eq=False)
class ValidationRows:
    """Sampled rows, on the device: their positions, own weights, and the weights they stand for.

    `offset`, (m, K), has been taken off their targets, and goes back onto out-of-sample outputs.
    """

    problem: Problem
    positions: Array
    weight: Array
    represented: Array
    offset: Array | None = None

    def __len__(self) -> int:
        return int(self.positions.shape[0])

    def at(self, index: Array) -> "ValidationRows":
        """Some of the rows. The problem still holds them all."""
        take, parts = (
            self.problem.backend.take,
            (self.positions, self.weight, self.represented, self.offset),
        )
        return ValidationRows(self.problem, *(p if p is None else take(p, index) for p in parts))

    def stored(self) -> "ValidationRows":
        """The same rows, made once and kept, if they leave most of the budget."""
        problem = self.problem
        size = problem.shape.n_rows * problem.shape.row_bytes
        if isinstance(problem, _Stored) or not problem.budget.share(1 / 8).holds(size):
            return self
        return replace(self, problem=_Stored(problem))

    @property
    def shares(self) -> Array:
        """Times the rows' weighted squared errors, these add up to the mean over all rows."""
        return self.represented / self.weight / self.problem.backend.xp.sum(self.represented)


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Targets, (m, K), what a fit without each row gives for it, and weights: all in float64."""

    backend: Backend
    targets: Array
    outputs: Array
    weight: Array
    positions: Array  # among all rows
    offset: Array | float = 0.0  # the part of both that was not the solver's

    def __len__(self) -> int:
        return int(self.weight.shape[0])

    def constant_in(self, which: np.ndarray, values: np.ndarray) -> "HeldOut":
        """As if the solver had given these constant `values` for some outputs."""
        which, values = map(self.backend.upload, (which, values))
        return replace(
            self, outputs=self.backend.xp.where(which, values + self.offset, self.outputs)
        )

    @property
    def error(self) -> float:
        """The weighted mean squared error, pooled over the outputs."""
        if not len(self):
            return np.inf
        xp = self.backend.xp
        squares = xp.mean((self.targets - self.outputs) ** 2, axis=1)
        return float(xp.sum(squares * self.weight) / xp.sum(self.weight))


@dataclass(frozen=True, eq=False)
class Solution:
    """`coef` is (K, n_unknowns), float64, on the host.

    `curve` holds the values that were tried, under "alpha" or "rank", and their "error". `coarse`
    says that rounding in the problem's dtype has cost accuracy, and `tensor_cores` that they
    made the Gram matrix. Where a ridge was chosen, `ridges` has each output's, or one for all, and
    `alpha` is the least. `ranks` may do the same for `rank`, which is the largest.
    """

    coef: np.ndarray
    held_out: HeldOut
    alpha: float
    rank: int | None = None
    n_iter: int = 1
    curve: dict[str, np.ndarray] | None = None
    coarse: bool = False
    converged: bool = True
    tensor_cores: bool = False
    ridges: np.ndarray | None = None
    ranks: np.ndarray | None = None


class _Stored(Problem):
    """Another problem's rows. Its blocks are views, which must not be written to."""

    def __init__(self, problem: Problem) -> None:
        self.backend, self.shape, self.budget = problem.backend, problem.shape, problem.budget
        self._rows, self._problem = problem.gather(), problem

    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        assert out is None
        return ((i, self._rows[i : min(i + size, stop), :]) for i in range(start, stop, size))

    def validation_rows(self, size: int) -> ValidationRows:
        return self._problem.validation_rows(size)


class ArrayProblem(Problem):
    """The rows of A and Y, (N, K). Those from `first_validated` on are the validation rows."""

    def __init__(
        self,
        backend: Backend,
        A: Array,
        Y: Array,
        shape: Shape,
        weight: Array | None = None,
        first_validated: int = 0,
    ) -> None:
        self.backend, self.shape = backend, shape
        # A few copies of the matrix, and of its Gram matrix.
        self.budget = Budget(8 * (shape.n_rows * shape.row_bytes + square_bytes(shape)))
        self._A, self._Y, self._first_validated = A, Y, first_validated
        self._weight = backend.zeros((shape.n_rows,)) + 1 if weight is None else weight

    def blocks(self, start: int, stop: int, size: int, out: Array | None = None) -> Blocks:
        backend, dtype = self.backend, self.shape.dtype
        for first in range(start, stop, size):
            rows = slice(first, min(first + size, stop))
            A, Y = (backend.cast(part[rows, :], dtype) for part in (self._A, self._Y))
            block = backend.xp.concat([A, backend.xp.ones_like(A[:, :1]), Y], axis=1)
            block *= backend.cast(backend.xp.sqrt(self._weight[rows, None]), dtype)
            if out is not None:
                out[rows, :] = block
            yield first, block

    def validation_rows(self, size: int) -> ValidationRows:
        rows = slice(self._first_validated, min(self._first_validated + size, self.shape.n_rows))
        weight = self._weight[rows]
        shape = replace(self.shape, n_rows=rows.stop - rows.start)
        problem = ArrayProblem(self.backend, self._A[rows, :], self._Y[rows, :], shape, weight)
        return ValidationRows(problem, self.backend.arange(rows.start, rows.stop), weight, weight)
