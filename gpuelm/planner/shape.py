"""The size of a least-squares problem, and what the caller has fixed."""

from dataclasses import dataclass
from enum import Enum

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
    def order(self) -> int:
        """The order of the matrix that an eigendecomposition would take."""
        return self.n_rows if self.is_wide else self.n_columns

    @property
    def eps(self) -> float:
        return float(np.finfo(self.dtype).eps)


class Outputs(Enum):
    """How a choice of alpha or rank treats several outputs."""

    POOLED = "one error curve, the mean over the outputs"
    SHARED = "a curve for each, and one alpha for all that are not left constant"
    EACH = "a curve and an alpha for each"


@dataclass(frozen=True)
class Options:
    """What a solver is asked for. An `alpha` of None is to be chosen."""

    alpha: float | None = None
    rank: int | str | None = "auto"
    tol: float | None = None
    max_iter: int | None = None
    seed: int = 0
    outputs: Outputs = Outputs.POOLED
    #: A guess at the best alpha, where the caller has one.
    start_alpha: float | None = None
    #: "float16" or "int8" rounds the rows for a Gram matrix that only proposes an answer. None
    #: keeps the problem's dtype.
    gram_dtype: str | None = None
    #: Whether Gram matrices may be summed in integers, where that is quicker.
    allows_integers: bool = False
    #: Whether the direct solver corrects an answer that rounding has spoilt, by further passes.
    refines: bool = False
    #: Whether it may keep the rows between those passes.
    keeps_rows: bool = False

    @property
    def chooses(self) -> bool:
        """Whether the ridge or the rank is left open."""
        return self.alpha is None and isinstance(self.rank, str)
