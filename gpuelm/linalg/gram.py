"""The Gram matrix of a problem's blocks, and factors of it that are sound when it is singular."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import Blocks, Problem
from gpuelm.linalg.rounding import checked_squares
from gpuelm.planner.blocks import Pass

_FLUSH_ROWS, _CORNER = 8192, 256
_MAX_DOUBLINGS = 47


def sum_blocks(
    problem: Problem,
    plan: Pass,
    blocks: Callable[[int, int, int], Blocks],
    update: Callable[[Array, Array], None],
    order: int,
    flush_rows: float,
) -> Array:
    """The float64 sum of what ``update(block, out)`` adds to a matrix in the problem's dtype.

    That matrix is moved to the sum after every `flush_rows`, which bounds its rounding error.
    """
    backend, (workers, size) = problem.backend, plan

    def task(start: int, stop: int) -> Array:
        recent = backend.zeros((order, order), problem.shape.dtype)
        total, pending = None, 0
        for first, block in blocks(start, stop, size):
            update(block, recent)
            pending += block.shape[0]
            is_last = first + block.shape[0] == stop
            if is_last or pending >= flush_rows:
                total = backend.cast(recent, "float64") if total is None else iadd(total, recent)
                if not is_last:
                    recent[...], pending = 0.0, 0
            problem.progress.advance(block.shape[0])
        return total

    problem.progress.stage("Gram matrix", problem.shape.n_rows, "rows")
    with np.errstate(invalid="ignore"):  # the solver reports an overflow
        return reduce(iadd, backend.split(task, problem.shape.n_rows, workers))


def gather_gram(problem: Problem) -> Array:
    """The lower triangle of ``BᵀB`` for ``B = [A | 1 | Y]``, in float64, without storing B."""
    plan, shape = problem.passes().gram(), problem.shape
    flush_rows = _FLUSH_ROWS if shape.dtype == "float32" else np.inf
    return sum_blocks(problem, plan, problem.blocks, problem.backend.syrk, shape.width, flush_rows)


def gather_integer_gram(problem: Problem, bits: int) -> Array:
    """``gather_gram`` of float32 rows that are rounded to integers, and below it a further row:
    each column's sum of squared rounding errors.

    In 16 bits, an entry's error is under 2·10⁻⁴ of its column's usual size. That acts like a ridge
    of a fiftieth of float32's ``rounding_floor``, so the matrix serves as one from float32 does.
    """
    backend, width = problem.backend, problem.shape.width
    errors = [backend.zeros((width,))]

    def update(block: Array, out: Array) -> None:
        errors.append(backend.integer_syrk(block, out[:width, :width], bits))

    if math.isinf(backend.rates.int8 if bits == 8 else backend.rates.int16):  # a worker's device
        return backend.xp.concat([gather_gram(problem), errors[0][None, :]])
    plan = problem.passes().gram()
    gram = sum_blocks(problem, plan, problem.fused_blocks, update, width + 1, _FLUSH_ROWS)
    gram[width, :width] = reduce(iadd, errors)
    return gram[:, :width]


class Rounding(NamedTuple):
    """How the errors of a Gram matrix differ from those of one sum in its problem's dtype."""

    #: The factor by which averaging reduces them.
    averaging: float = 1.0
    #: For each column, what rounding the rows had added to the diagonal. It was taken off again.
    noise: np.ndarray | None = None

    @classmethod
    def averaged(cls, problem: Problem) -> "Rounding":
        """``gather_gram``'s float32 sums have independent errors, so k of them gain sqrt(k)."""
        shape = problem.shape
        rows = _FLUSH_ROWS + problem.backend.block_bytes // shape.row_bytes
        return cls(max(1.0, shape.n_rows / rows) ** 0.5 if shape.dtype == "float32" else 1.0)

    def floor(self, usual: np.ndarray) -> np.ndarray:
        """The ridge that outweighs the errors, from each unknown's ``rounding_floor``."""
        return usual / self.averaging + (0.0 if self.noise is None else self.noise[: len(usual)])


def gather_int8_gram(problem: Problem) -> tuple[Array, Rounding]:
    """The Gram matrix of all the problem's parts from 8 bits: a proposal, which must be checked.

    Rounding errors are nearly independent, so they mostly add a ridge, which is known.
    """
    backend, both = problem.backend, problem.total(partial(gather_integer_gram, bits=8))
    gram, noise = both[:-1, :], both[-1, :]
    for start in range(0, gram.shape[0], _CORNER):  # in pieces, to spare a second n×n matrix
        corner = slice(start, min(start + _CORNER, gram.shape[0]))
        identity = backend.xp.eye(corner.stop - start, dtype=gram.dtype, device=backend.device)
        gram[corner, corner] -= identity * noise[corner]
    return gram, Rounding.averaged(problem)._replace(noise=backend.to_host(noise))


def diagonal_of(backend: Backend, gram: Array) -> np.ndarray:
    return checked_squares(backend.to_host(backend.xp.linalg.diagonal(gram)))


@dataclass(frozen=True, eq=False)
class Factor:
    """``lower @ lower.T == gram + diag(ridge)``."""

    backend: Backend
    lower: Array
    ridge: np.ndarray

    @classmethod
    def of(
        cls,
        backend: Backend,
        gram: Array,
        penalty: np.ndarray,
        floor: np.ndarray,
        dtype: str,
    ) -> "Factor":
        """Factor with a ridge of at least `penalty` and `floor`, doubling the floor if need be."""
        for attempt in range(_MAX_DOUBLINGS + 1):
            ridge = np.maximum(penalty, floor * 2.0**attempt)
            if attempt and np.array_equal(ridge, penalty):
                continue
            lower = backend.cholesky(gram, ridge, dtype)
            if lower is not None:
                return cls(backend, lower, ridge)
        raise np.linalg.LinAlgError("The Gram matrix has no Cholesky factor at any ridge.")

    @classmethod
    def queued(cls, backend: Backend, gram: Array, ridge: np.ndarray, dtype: str) -> "Factor":
        """One attempt, with no wait. It may also fail later, as ``Backend.queue_cholesky`` says."""
        lower = backend.queue_cholesky(gram, ridge, dtype)
        if lower is None:
            raise np.linalg.LinAlgError("The Gram matrix has no Cholesky factor at this ridge.")
        return cls(backend, lower, ridge)

    def half_solve(self, B: Array, *, transposed: bool = False) -> Array:
        """``lower⁻¹ b``, or ``lower⁻ᵀ b``, for each row b, in the factor's dtype."""
        B = self.backend.cast(B, self.backend.dtype_of(self.lower))
        return self.backend.solve_triangular(self.lower, B, transposed=transposed)

    def solve(self, B: Array) -> Array:
        return self.backend.cast(self.half_solve(self.half_solve(B), transposed=True), "float64")
