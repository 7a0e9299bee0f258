"""Passes over a problem's rows: how many workers, how tall a block, and which rows to keep."""

from dataclasses import dataclass
from typing import NamedTuple

from gpuelm.backend import Backend
from gpuelm.backend.portable import HALF_RUN
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64, gram_bytes
from gpuelm.planner.shape import Shape

#: The time to read an entry in a sweep, and to compute one for a block, in flops.
SWEEP_FLOPS, _MAKING_FLOPS = 30, 100
_MIN_BLOCK_ROWS, _PREFERRED_BLOCK_ROWS = 64, 512
_WIDEST_OWN_GRAM = 6000

#: Workers, and the rows in a block.
Pass = tuple[int, int]


class Kept(NamedTuple):
    """The first `n_rows` rows are cached in `size` bytes. `spare` is left for computing blocks."""

    n_rows: int
    size: int
    spare: Budget


def keep(shape: Shape, budget: Budget) -> Kept:
    """Cache as many rows as fit, or none if that is under two thirds of them: it saves little."""
    fitting = min(int(min(budget.cache, 0.9 * budget.limit) // shape.row_bytes), shape.n_rows)
    n_rows = fitting if 3 * fitting >= 2 * shape.n_rows else 0
    return Kept(n_rows, n_rows * shape.row_bytes, budget.less(n_rows * shape.row_bytes))


def fused_rows(size: int, shape: Shape, making_bytes: int) -> int:
    """The rows of a fused block, in about the memory of a stored one of `size` rows."""
    return size * min(4, 1 + shape.row_bytes // making_bytes)


@dataclass(frozen=True)
class Passes:
    """Plans for each kind of pass. Computing a row needs `making_bytes` of scratch memory."""

    shape: Shape
    backend: Backend
    budget: Budget
    making_bytes: int

    def _block_rows(self, spare: float, workers: int, copies: float = 1, cap: int = 0) -> int:
        """Rows in a block, so that each worker's `copies` of it fit in `spare` bytes in all."""
        row = self.shape.row_bytes
        # Making a block takes a tile that may be as large as the block.
        fitting = spare / workers // ((copies + 1) * row + self.making_bytes)
        preferred = self.backend.block_bytes // (row + self.making_bytes)
        cap = cap or max(_PREFERRED_BLOCK_ROWS, preferred)
        return int(max(1, min(cap, fitting, self.shape.n_rows)))

    def _plan(self, flops_per_row: float, worker_bytes: float, spare: float) -> Pass:
        cores = self.backend.workers(self.shape.n_rows * flops_per_row)
        least_block = _MIN_BLOCK_ROWS * (2 * self.shape.row_bytes + self.making_bytes)
        by_memory = int(spare // (worker_bytes + least_block))
        # A lone worker spreads each rank-k update over all the cores, which beats a few workers.
        workers = min(cores, by_memory) if 2 * by_memory > cores else 1
        return (workers, self._block_rows(spare - workers * worker_bytes, workers))

    def gram(self) -> Pass:
        shape = self.shape
        # With few rows, a matrix for each worker costs more than one worker's shared updates do.
        # With many columns those are as quick, and spare the memory.
        is_shared = shape.n_rows <= 2 * shape.width or shape.width > _WIDEST_OWN_GRAM
        flops = 0 if is_shared else shape.width**2
        return self._plan(flops, gram_bytes(shape), self.budget.limit)

    def half_gram(self) -> Pass:
        """Blocks of a multiple of HALF_RUN rows. With temporaries, each takes 4 times its size."""
        workers, size = self.gram()
        spare = self.budget.limit - workers * gram_bytes(self.shape)
        cap = max(HALF_RUN, size - size % HALF_RUN)
        return (workers, self._block_rows(spare, workers, copies=3, cap=cap))

    def gather(self) -> Pass:
        whole = self.shape.n_rows * self.shape.row_bytes
        return self._plan(_MAKING_FLOPS * self.shape.width, 0, self.budget.limit - whole)

    def transpose(self) -> Pass:
        """Blocks are transposed as they are made, which is quickest while they are in cache."""
        workers, size = self._plan(_MAKING_FLOPS * self.shape.width, 0, self.budget.limit)
        cached = self.backend.block_bytes // 8 // self.shape.row_bytes
        return (workers, min(size, max(256, cached)))

    def qr(self) -> tuple[Pass, int]:
        """Also returns how many rows to stack under R for each factorisation."""
        shape, limit = self.shape, self.budget.limit
        row = 5 * FLOAT64 * shape.width  # the blocks, their stack, and three copies inside QR
        triangle = row * min(shape.width, shape.n_rows)
        workers, size = self._plan(2 * shape.width**2, 2 * triangle, limit)
        fitting = (limit / workers - triangle) // (2 * row + self.making_bytes)
        per_step = int(max(1, min(fitting, max(8 * shape.width, size))))
        workers = min(workers, 1 + shape.n_rows // (4 * shape.width))
        return (workers, min(size, per_step)), per_step

    def sweep(self, n_vectors: int, makes_rows: bool, worker_bytes: int) -> Pass:
        """The caller has already taken one worker's `worker_bytes` out of the budget."""
        flops = self.shape.width * (4 * n_vectors + SWEEP_FLOPS * (3 if makes_rows else 1))
        return self._plan(flops, worker_bytes, self.budget.limit + worker_bytes)

    def validation(self, copies: int) -> Pass:
        """For a task that multiplies each block by a square matrix, and holds `copies` of it."""
        n_rows, width = self.shape.n_rows, self.shape.width
        workers = self.backend.workers(n_rows * width * (_MAKING_FLOPS + width))
        return (workers, self._block_rows(self.budget.limit, workers, copies))
