"""``B = [A | 1 | Y]`` as an operator: all that the iterative solvers ask of their matrix."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, reduce
from itertools import pairwise, starmap
from operator import iadd
from typing import TypeVar

import numpy as np

from gpuelm._progress import SILENT, Progress
from gpuelm.backend import Array, Backend
from gpuelm.linalg.norm import Norm
from gpuelm.linalg.problem import Blocks, Problem
from gpuelm.planner.blocks import Kept
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Shape

T = TypeVar("T")


class Operator(ABC):
    backend: Backend
    shape: Shape
    progress: Progress = SILENT
    #: Whether the host should test convergence after every step, as a needless pass is dear.
    rereads = False

    def vectors(self, count: int) -> Array:
        """`count` zero vectors with an entry for each row, as ``sweep`` takes them for U."""
        return self.backend.zeros((count, self.shape.n_rows), self.shape.dtype)

    @abstractmethod
    def sweep(self, V: Array, U: Array, scale: Array, mask: Array | None = None) -> Array:
        """``Backend.sweep`` over all the rows, for V, (K, width), and `scale` in float64."""

    @abstractmethod
    def sketch(self, hashing: "Hashing") -> Array:
        """The rows hashed into ``hashing.size`` rows."""


class Hashing:
    """A sparse sketch: each row is added, with a random sign, to one of `size` buckets.

    Each run of `size` rows is spread over the buckets by a permutation of its own. So the buckets
    fill evenly, no two rows of a run collide, and the result depends on the seed alone.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size, self._seed = size, seed

    def run(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The buckets and signs of one run of rows."""
        rng = np.random.default_rng([self._seed, number])
        return rng.permutation(self.size), rng.integers(0, 2, self.size) * 2.0 - 1

    def add(self, backend: Backend, S: Array, blocks: Blocks, progress: Progress) -> Array:
        run, dtype = lru_cache(maxsize=1)(self.run), backend.dtype_of(S)
        for first, block in blocks:
            # Cut the block wherever a new run starts.
            cuts = range(self.size - first % self.size, block.shape[0], self.size)
            for start, stop in pairwise([0, *cuts, block.shape[0]]):
                number, offset = divmod(first + start, self.size)
                buckets, signs = (values[offset : offset + stop - start] for values in run(number))
                backend.sketch(S, block[start:stop, :], buckets, signs.astype(dtype))
            progress.advance(block.shape[0])
        return S


class BlockOperator(Operator):
    """A problem's blocks, of which the first are kept from pass to pass."""

    def __init__(self, problem: Problem, kept: Kept) -> None:
        self.backend, self.shape, self.progress = problem.backend, problem.shape, problem.progress
        self._problem, self._n_kept, self._passes = problem, kept.n_rows, problem.passes(kept.spare)
        self._kept: Array | None = None

    def scan(
        self, task: Callable[[Blocks], T], n_vectors: int, held: int = 0, *, fused: bool = False
    ) -> list[T]:
        """Run `task` on each worker's blocks, which may be `fused` where they are not kept.

        A worker holds `held` bytes meanwhile.
        """
        shape, problem, n_kept = self.shape, self._problem, self._n_kept
        kept, n_others = self._kept, shape.n_rows - n_kept
        first_pass = kept is None
        if kept is None:
            kept = self.backend.empty((n_kept, shape.width), shape.dtype)
        workers, size = self._passes.sweep(n_vectors, first_pass or n_others > 0, held)

        def blocks_of(start: int, stop: int) -> Blocks:
            """One worker's blocks. Each gets as many stored rows, so that all finish together."""
            first, last = (row * n_kept // shape.n_rows for row in (start, stop))
            if first < last and first_pass:
                yield from problem.blocks(first, last, size, kept)
            elif first < last:
                yield first, kept[first:last, :]
            if start - first < stop - last:
                blocks = problem.fused_blocks if fused else problem.blocks
                yield from blocks(n_kept + start - first, n_kept + stop - last, size)

        results = self.backend.split(lambda i, j: task(blocks_of(i, j)), shape.n_rows, workers)
        self._kept = kept
        return results

    def sweep(self, V: Array, U: Array, scale: Array, mask: Array | None = None) -> Array:
        backend = self.backend
        V, scale = (backend.cast(array, self.shape.dtype) for array in (V, scale))

        def one(first: int, block: Array) -> Array:
            rows = slice(first, first + block.shape[0])
            return backend.sweep(
                block, V, U[:, rows], scale, None if mask is None else mask[:, rows]
            )

        parts = self.scan(lambda blocks: reduce(iadd, starmap(one, blocks)), V.shape[0], fused=True)
        self.progress.advance(1, "passes")
        return reduce(iadd, parts)

    def product(self, V: Array) -> Array:
        """``V @ B.T``, in the problem's dtype."""
        V = self.backend.cast(V, self.shape.dtype)
        out = self.backend.empty((self.shape.n_rows, V.shape[0]), self.shape.dtype)

        def task(blocks: Blocks) -> None:
            for first, block in blocks:
                out[first : first + block.shape[0], :] = block @ V.T

        self.scan(task, V.shape[0])
        return out.T

    def sketch(self, hashing: Hashing) -> Array:
        backend, shape = self.backend, self.shape

        def task(blocks: Blocks) -> Array:
            S = backend.zeros((hashing.size, shape.width), shape.dtype)
            return hashing.add(backend, S, blocks, self.progress)

        self.progress.stage("Sketch", shape.n_rows, "rows")
        held = hashing.size * shape.row_bytes
        return reduce(iadd, self.scan(task, n_vectors=1, held=held, fused=True))


class RereadOperator(BlockOperator):
    """Makes the rows again for each pass, wherever they lie, and so takes no mask.

    A vector u with an entry for each row is held as the short vector c with ``u = B c``. That loses
    digits with each step, so it suits only a few steps.
    """

    rereads = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem, Kept(0, 0, problem.budget.less(2 * square_bytes(problem.shape))))

    def vectors(self, count: int) -> Array:
        return self.backend.zeros((count, self.shape.width))

    def sweep(self, V: Array, U: Array, scale: Array, mask: Array | None = None) -> Array:
        U[...] = V - scale[:, None] * U
        swept = self._problem.total(_normal_product, self.backend.cast(U, self.shape.dtype))
        self.progress.advance(1, "passes")
        return swept


def _normal_product(problem: Problem, C: Array) -> Array:
    """``[BᵀB c | ‖B c‖²]`` for each row c of C."""
    backend, K, dtype = problem.backend, C.shape[0], problem.shape.dtype
    zero = backend.zeros((K,), dtype)

    def one(_: int, block: Array) -> Array:
        return backend.sweep(block, C, backend.zeros((K, block.shape[0]), dtype), zero, None)

    def task(blocks: Blocks) -> Array:
        return reduce(iadd, starmap(one, blocks))

    return reduce(iadd, RereadOperator(problem).scan(task, K, fused=True))


class WhitenedOperator(Operator):
    """``A T⁻ᵀ``, with T applied to vectors and to the sketch, and never to all the rows."""

    def __init__(self, operator: Operator, norm: Norm) -> None:
        self._operator, self._norm = operator, norm
        self.backend, self.shape = operator.backend, operator.shape
        self.rereads = operator.rereads

    def vectors(self, count: int) -> Array:
        return self._operator.vectors(count)

    def sweep(self, V: Array, U: Array, scale: Array, mask: Array | None = None) -> Array:
        V = self._norm.solve(self.backend, 1.0 * V, transposed=True)
        return self._norm.solve(self.backend, self._operator.sweep(V, U, scale, mask))

    def sketch(self, hashing: Hashing) -> Array:
        backend, S = self.backend, self._operator.sketch(hashing)
        workers = backend.workers(hashing.size * self.shape.width**2)
        backend.split(lambda i, j: self._norm.solve(backend, S[i:j, :]), hashing.size, workers)
        return S


def operator_of(problem: Problem, kept: Kept | None) -> Operator:
    """The problem as an operator that keeps these rows, or with None rereads all of them."""
    plain, norm = problem.unwhitened()
    operator = RereadOperator(plain) if kept is None else BlockOperator(plain, kept)
    return WhitenedOperator(operator, norm) if norm else operator
