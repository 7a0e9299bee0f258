"""The size of a least-squares problem, and what the caller has fixed."""

from dataclasses import dataclass

import numpy as np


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
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def is_wide(self) -> bool:
        """Whether the N×N form is the smaller one."""
        return self.local and self.n_rows < self.n_unknowns

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)


@dataclass(frozen=True)
class Options:
    """What the user fixed. An `alpha` of None is to be chosen.

    With `tensor_cores`, the direct and sketch solvers make their Gram matrix from float16.
    `outputs` says how a choice treats them: as one "pooled" error, apart but with a "shared" ridge,
    or "each" with its own. With a ridge to start `near`, the direct solver walks from there.
    """

    alpha: float | None = None
    rank: int | str | None = "auto"
    tol: float | None = None
    max_iter: int | None = None
    seed: int = 0
    tensor_cores: bool = False
    outputs: str = "pooled"
    near: float | None = None

    @property
    def chooses(self) -> bool:
        """Whether the ridge or the rank is left open."""
        return self.alpha is None and isinstance(self.rank, str)
