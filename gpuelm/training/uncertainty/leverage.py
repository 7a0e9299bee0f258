"""Random readouts whose disagreement shows how far a row is from the training rows.

The nodes are taken for a Gaussian process, whose ridge is fitted by maximum likelihood on a few of
the rows. Then ``hᵀ (HᵀH + ridge I)⁻¹ h`` is the posterior variance at h over the noise's. The
readouts are random signs times that matrix's square root, so their squares add up to about this.
"""

from typing import NamedTuple

import numpy as np

from gpuelm.backend import CPU
from gpuelm.linalg.rounding import nonzero_or_one

_DRAWS = 32
# As shares of the largest eigenvalue. Rounding allows no less.
_RIDGES = np.logspace(-10, 2, 37)


class Draws(NamedTuple):
    coef: np.ndarray
    intercept: np.ndarray
    #: Each of the few rows' own leverage, had it been left out.
    left_out: np.ndarray


def _likeliest_ridge(values: np.ndarray, squares: np.ndarray) -> float:
    """For a kernel matrix's eigenvalues, and the targets' squares along its vectors, (m, K)."""
    ridges = values[-1] * _RIDGES
    variances = values + ridges[:, None]
    scales = np.maximum(1 / variances @ squares, 1e-300)
    deviance = len(values) * np.log(scales).mean(axis=1) + np.log(variances).sum(axis=1)
    return float(ridges[np.argmin(deviance)])


def posterior_draws(H: np.ndarray, Y: np.ndarray, n_rows: float) -> Draws:
    """From m rows that stand for `n_rows`."""
    means, multiplicity = H.mean(axis=0, dtype=np.float64), max(1.0, n_rows / len(H))
    H, Y, kernel = H - means, Y - Y.mean(axis=0), np.zeros((len(H),) * 2)
    CPU.syrk(H, kernel, outer=True)
    kernel += (np.trace(kernel) or 1) / len(H)  # the intercept, which is all but free
    values, vectors = CPU.eigh(kernel)
    values, Y = values.clip(0), Y / nonzero_or_one(np.abs(Y).max(axis=0))
    ridge = (
        _likeliest_ridge(values[:-1] + 1e-300, (vectors[:, :-1].T @ Y) ** 2) if len(H) > 2 else 0
    )
    ridge = max(ridge / multiplicity, _RIDGES[0] * values[-1])

    signs = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS, H.shape[1]))
    filters = 1 / (values + ridge + np.sqrt(ridge * (values + ridge)))
    coef = signs - ((signs @ H.T @ vectors) * filters) @ vectors.T @ H
    coef /= np.sqrt(_DRAWS * ridge * multiplicity)
    unexplained = vectors**2 @ (ridge / (values + ridge))
    return Draws(coef, -coef @ means, (1 / unexplained - 1).clip(0) / multiplicity)
