"""A Gaussian kernel's length for each input, as in a Gaussian process.

The lengths and the noise maximise the marginal likelihood of some examples, with the signal's
variance profiled out: they minimise ``n log(yᵀ A⁻¹ y) + log det A``, for ``A = K + noise I``.
"""

import numpy as np
from scipy.optimize import minimize

from gpuelm.backend import CPU
from gpuelm.hidden.metric import Projection, Stretch
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import SOFT_LIMIT, Scaler
from gpuelm.training.selection.kernels import GAUSSIAN, nodes_at

# Each evaluation takes time in the cube of the rows.
_MOST_ROWS, _MOST_EVALUATIONS = 400, 25
# The precision of a Gaussian prior that ties each log length to their mean.
_PRIOR = 0.5
# Bounds on the logarithms of an inverse length over its start, and of the noise's variance.
_SCALE_BOUNDS, _NOISE_BOUNDS = (-8.0, 5.0), (-22.0, 6.0)
# The largest size of a stretched input.
_REACH = 4.0


def _deviance(
    parameters: np.ndarray, Z: np.ndarray, Y: np.ndarray, weight: np.ndarray
) -> tuple[float, np.ndarray]:
    """The objective for each row, and its gradient in the log inverse lengths and the log noise."""
    n, log_scales, noise = len(Z), parameters[:-1], np.exp(parameters[-1]) / weight
    U = Z * np.exp(log_scales)
    K = nodes_at(GAUSSIAN, U, 1.0).kernel_matrix(CPU)
    factor = CPU.cholesky(K, noise, "float64")
    if factor is None:
        return np.inf, np.zeros_like(parameters)
    log_determinant, inverse = 2 * np.log(factor.diagonal()).sum(), CPU.invert(factor)
    dual = inverse @ Y
    misfit, apart = np.sum(dual * Y), log_scales - log_scales.mean()
    value = n * np.log(misfit) + log_determinant + _PRIOR * apart @ apart

    in_matrix = inverse - n / misfit * dual @ dual.T
    W = in_matrix * K
    in_scales = 4 * (np.sum(U * (W @ U), axis=0) - W.sum(axis=1) @ U**2) + 2 * _PRIOR * apart
    return value / n, np.r_[in_scales, in_matrix.diagonal() @ noise] / n


def fit_stretch(examples: Examples, scaler: Scaler) -> Stretch:
    """A smooth target is harder to follow in softly clipped inputs. So the clip is undone, as far
    as that leaves every example within ``_REACH``."""
    largest = np.maximum(np.abs(examples.Z).max(axis=0), 1)
    bends = np.clip(1 / largest**2 - 1 / _REACH**2, 0, 0.999 / SOFT_LIMIT**2)
    return Stretch(bends * (scaler.kind == "robust"))


def fit_lengths(examples: Examples, n_rows: int) -> Projection:
    """The stage that divides each input by its length, from at most `n_rows` examples."""
    rows = slice(None, None, 1 + (len(examples) - 1) // min(n_rows, _MOST_ROWS))
    Z, Y, weight = examples.Z[rows], examples.Y[rows], examples.weight[rows]
    d, center, Y = Z.shape[1], Z.mean(axis=0), Y - np.average(Y, 0, weight)
    scales = np.full(d, (4 * Z.var(axis=0).sum() or 1) ** -0.5)
    if Y.any():
        solution = minimize(
            _deviance,
            np.r_[np.zeros(d), -2.0],
            args=((Z - center) * scales, Y / np.abs(Y).max(), weight / weight.mean()),
            method="L-BFGS-B",
            jac=True,
            bounds=[_SCALE_BOUNDS] * d + [_NOISE_BOUNDS],
            options={"maxfun": _MOST_EVALUATIONS, "ftol": 1e-4},
        )
        scales *= np.exp(solution.x[:-1])
    return Projection(np.arange(d), scales, np.zeros((d, 0)), center * scales)
