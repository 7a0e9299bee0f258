"""A least-squares problem whose matrix is at hand."""

from collections.abc import Iterator
from dataclasses import replace

from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.problem import Problem, ValidationRows
from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Shape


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

    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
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
