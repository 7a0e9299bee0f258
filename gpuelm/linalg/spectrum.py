"""Many filtered solutions at once, and their leave-one-out errors, from one decomposition."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.portable import Array, Backend
from gpuelm.linalg.problem import HeldOut, Shape, ValidationRows
from gpuelm.linalg.selection import Errors, held_out, left_out, residuals_of


@dataclass(frozen=True, eq=False)
class Spectrum:
    """``AᵀA == vectors @ diag(values) @ vectors.T``, with A centred if there is an intercept.

    `moments` is ``Yᵀ A vectors``, (K, r). `means` holds the weighted mean of each column of a
    block, or zeros without an intercept, and `weight` the total weight. A solution is given by its
    gains, (r,), which stand in for ``1 / values``. Only `vectors` is on the device.
    """

    backend: Backend
    shape: Shape
    values: np.ndarray
    vectors: Array
    moments: np.ndarray
    means: np.ndarray
    weight: float

    def coef(self, gains: np.ndarray) -> np.ndarray:
        backend, n = self.backend, self.shape.n_columns
        coef = backend.to_host(backend.upload(self.moments * gains) @ self.vectors.T)
        if not self.shape.intercept:
            return coef
        return np.column_stack([coef, self.means[n + 1 :] - coef @ self.means[:n]])

    def leave_one_out(self, probe: ValidationRows, gains: np.ndarray) -> tuple[Errors, np.ndarray]:
        """The errors and the leverages, (m, n), of the probe's rows under each row of `gains`."""
        backend, shape, xp = self.backend, self.shape, self.backend.xp
        n, dtype = shape.n_columns, shape.dtype
        vectors, means = backend.cast(self.vectors, dtype), backend.upload(self.means, dtype)
        filters, moments = backend.upload(gains, dtype), backend.upload(self.moments, dtype)
        per_pass = max(1, min(shape.n_targets, n // len(gains)))  # bounds the size of `errors`

        def measure(block: Array) -> np.ndarray:
            root = block[:, n : n + 1]
            centred = block - root * means
            Z = centred[:, :n] @ vectors
            targets = backend.contiguous(centred[:, n + 1 :].T)
            squares = backend.zeros((len(gains), block.shape[0]))
            for k in range(0, shape.n_targets, per_pass):
                stop = min(k + per_pass, shape.n_targets)
                weights = xp.reshape(moments[k:stop, None, :] * filters, (-1, Z.shape[1]))
                errors = xp.reshape(weights @ Z.T, (stop - k, len(gains), -1))
                errors -= targets[k:stop, None, :]
                errors *= errors
                squares += xp.sum(errors, axis=0)
            Z *= Z
            leverage = Z @ filters.T + root**2 * (shape.intercept / self.weight)
            return backend.to_host(xp.stack([squares.T, backend.cast(leverage, "float64")]))

        spare = probe.problem.budget.limit - 3 * 8 * n * len(self.values)
        squares, leverage = np.concatenate(probe.problem.map_blocks(measure, spare, 5), axis=1)
        squares = left_out(np.sqrt(squares / shape.n_targets), leverage, dtype) ** 2
        return Errors(probe, squares), leverage


def outputs_by_leverage(probe: ValidationRows, coef: np.ndarray, leverage: np.ndarray) -> HeldOut:
    """Leave-one-out outputs of a linear smoother, from its coefficients and the rows' leverages."""
    backend, shape = probe.problem.backend, probe.problem.shape
    device_coef = backend.upload(coef, shape.dtype)

    def measure(block: Array) -> np.ndarray:
        return backend.to_host(backend.xp.stack(residuals_of(block, device_coef, shape)))

    parts = probe.problem.map_blocks(measure, probe.problem.budget.limit / 4)
    targets, residuals = np.concatenate(parts, axis=1).astype(np.float64)
    return held_out(probe, targets, left_out(residuals, leverage[:, None], shape.dtype))
