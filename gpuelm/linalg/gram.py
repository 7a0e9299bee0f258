"""The Gram matrix of a problem's blocks, and factors of it that are sound when it is singular."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.linalg.problem import Problem
from gpuelm.linalg.rounding import checked_squares

# float32 sums are moved to float64 after this many rows, which bounds their rounding error.
_FLUSH_ROWS = 8192


def gather_gram(problem: Problem) -> Array:
    """The lower triangle of ``BᵀB`` for ``B = [A | 1 | Y]``, in float64, without storing B."""
    backend, shape = problem.backend, problem.shape
    square = (shape.width, shape.width)
    workers, size = problem.passes().gram()

    def task(start: int, stop: int) -> Array:
        recent, total, pending = backend.zeros(square, shape.dtype), None, 0
        for first, block in problem.blocks(start, stop, size):
            backend.syrk(block, recent)
            pending += block.shape[0]
            last = first + block.shape[0] == stop
            if last or (pending >= _FLUSH_ROWS and shape.dtype == "float32"):
                if total is None:
                    total = backend.cast(recent, "float64")
                else:
                    total += recent
                if not last:
                    recent[...], pending = 0.0, 0
            problem.progress.advance(block.shape[0])
        return total

    problem.progress.stage("Gram matrix", shape.n_rows)
    gram, *others = backend.split(task, shape.n_rows, workers)
    for other in others:
        gram += other
    return gram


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
        cls, backend: Backend, gram: Array, penalty: np.ndarray, floor: np.ndarray, dtype: str
    ) -> "Factor":
        """Factor with a ridge of at least `penalty` and `floor`, and more if rounding needs it."""
        for attempt in range(48):
            ridge = np.maximum(penalty, floor * 2.0**attempt)
            if attempt and np.array_equal(ridge, penalty):
                continue
            lower = backend.cholesky(gram, ridge, dtype)
            if lower is not None:
                return cls(backend, lower, ridge)
        raise np.linalg.LinAlgError("The Gram matrix has no Cholesky factor at any ridge.")

    def half_solve(self, B: Array, *, transposed: bool = False) -> Array:
        """``lower⁻¹ b``, or ``lower⁻ᵀ b``, for each row b, in the factor's dtype."""
        B = self.backend.cast(B, self.backend.dtype_of(self.lower))
        return self.backend.solve_triangular(self.lower, B, transposed=transposed)

    def solve(self, B: Array) -> Array:
        return self.backend.cast(self.half_solve(self.half_solve(B), transposed=True), "float64")
