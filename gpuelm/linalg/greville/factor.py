"""The small factor R of ``A = Q R`` and its pseudoinverse, under Greville's two updates."""

from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import norm, solve_triangular


@dataclass(frozen=True, eq=False)
class SmallFactor:
    """R, (rank, m), of full row rank, and R⁺, on the host in float64.

    The `independent` columns of R form an upper triangle.
    """

    R: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    inverse: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    independent: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))

    def appended(self, coordinates: np.ndarray, independent: np.ndarray) -> "SmallFactor":
        """The factor with more columns, given as the rows of `coordinates`."""
        (rank, first), (count, final_rank) = self.R.shape, coordinates.shape
        R, inverse = np.zeros((final_rank, first + count)), np.zeros((first + count, final_rank))
        R[:rank, :first], R[:, first:] = self.R, coordinates.T
        inverse[:first, :rank] = self.inverse
        for j, (z, is_new) in enumerate(zip(coordinates, independent, strict=True), first):
            known = inverse[:j, :rank]
            d = known @ z[:rank]
            if is_new:  # c = z[rank] q, so b is zero but for 1 / z[rank] in the new place
                inverse[:j, rank], inverse[j, rank] = -d / z[rank], 1 / z[rank]
                rank += 1
            elif d.any():
                size = np.hypot(1, norm(d, check_finite=False))
                inverse[j, :rank] = b = (d / size) @ known / size
                known -= np.outer(d, b)
        return SmallFactor(R, inverse, np.concatenate([self.independent, independent]))

    def solve(self, T: np.ndarray) -> np.ndarray:
        """``R⁺ T``.

        Multiplying by an explicit inverse leaves a residual of its condition number in roundings.
        So R⁺ only gives the dependent columns their share, and the triangle solves for the rest.
        """
        shared = ~self.independent
        X = np.zeros((len(shared), T.shape[1]))
        if len(T):
            X[shared] = self.inverse[shared] @ T
            triangle, rest = self.R[:, self.independent], T - self.R[:, shared] @ X[shared]
            X[self.independent] = solve_triangular(triangle, rest, check_finite=False)
        return X
