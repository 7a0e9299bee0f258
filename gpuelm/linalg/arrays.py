"""A least-squares problem whose matrix is at hand."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuelm.backend.memory import Budget
from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.problem import Problem, Shape, ValidationRows


class ArrayProblem(Problem):
    """The rows of A and Y, (N, K). Errors are measured on the rows from `first_probed` on."""

    def __init__(
        self,
        backend: Backend,
        A: Array,
        Y: Array,
        shape: Shape,
        weight: np.ndarray | None = None,
        first_probed: int = 0,
    ) -> None:
        self.backend, self.shape = backend, shape
        # As much again as the matrix, and room for its Gram matrices.
        self.budget = Budget(64 * shape.width * (shape.n_rows + shape.width), 0)
        self._A, self._Y, self._first_probed = A, Y, first_probed
        self._weight = np.ones(shape.n_rows) if weight is None else weight

    def blocks(
        self, start: int, stop: int, size: int, out: Array | None = None
    ) -> Iterator[tuple[int, Array]]:
        backend, dtype = self.backend, self.shape.dtype
        for first in range(start, stop, size):
            rows = slice(first, min(first + size, stop))
            A, Y = (backend.cast(part[rows, :], dtype) for part in (self._A, self._Y))
            block = backend.xp.concat([A, backend.xp.ones_like(A[:, :1]), Y], axis=1)
            block *= backend.upload(np.sqrt(self._weight[rows, None]), dtype)
            if out is not None:
                out[rows, :] = block
            yield first, block

    def probe(self, size: int) -> ValidationRows:
        rows = slice(self._first_probed, min(self._first_probed + size, self.shape.n_rows))
        weight = self._weight[rows]
        shape = replace(self.shape, n_rows=len(weight))
        problem = ArrayProblem(self.backend, self._A[rows, :], self._Y[rows, :], shape, weight)
        return ValidationRows(problem, np.arange(rows.start, rows.stop), weight, weight)
