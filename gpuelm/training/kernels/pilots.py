"""Small kernel models on the sample, which choose a width or learn a metric."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend import Array, Backend
from gpuelm.hidden.nodes import Nodes, RadialNodes
from gpuelm.hidden.sampler import Examples
from gpuelm.linalg.batch import solve_batch
from gpuelm.linalg.norm import factor_of
from gpuelm.planner.shape import Options


def distinct_rows(backend: Backend, Z: Array) -> np.ndarray:
    """The ascending positions of the rows that equal no earlier one."""
    direction = backend.upload(np.random.default_rng(0).standard_normal((Z.shape[1], 1)))
    # Along a long contiguous row, CuPy's order of adding depends on the row's address.
    keys = backend.to_host(backend.xp.sum(backend.contiguous(Z.T) * direction, axis=0))
    return np.sort(np.unique(keys, return_index=True)[1])


def nodes_at(backend: Backend, kernel: str, centers: Array, width: float) -> Nodes:
    widths = backend.zeros((centers.shape[0],)) + width
    return RadialNodes(kernel, backend.contiguous(backend.cast(centers, "float64").T).T, widths)


def kernel_factor(backend: Backend, nodes: Nodes, dtype: str) -> Array:
    """The kernel matrix's Cholesky factor, for nodes of one width on the host or the backend."""
    arrays = nodes.arrays
    centers = (
        backend.upload(arrays.matrix.T)
        if isinstance(arrays.matrix, np.ndarray)
        else backend.contiguous(arrays.matrix.T)
    )
    K = backend.empty((nodes.size,) * 2)
    backend.features(centers, backend.load_nodes(arrays, "float64"), K)
    return factor_of(backend, K, dtype)


@dataclass(frozen=True, eq=False)
class Pilot:
    """H, the output weights (K, n_nodes), and the rows' weighted squared leave-one-out errors."""

    H: Array
    coef: Array
    squares: Array

    @classmethod
    def fit(cls, examples: Examples, Z: Array, nodes: Nodes, options: Options) -> "Pilot":
        """Z, in float32, takes the place of the examples' own. With groups, half have errors."""
        backend, Y, n = examples.backend, examples.Y, nodes.size
        assert Y is not None
        H, T = backend.empty((Z.shape[0], n), "float32"), kernel_factor(backend, nodes, "float32")
        backend.features(Z, backend.load_nodes(nodes.arrays, "float32"), H)
        block = backend.empty((1, Z.shape[0], n + 1 + Y.shape[1]), "float32")
        block[0, :, :n] = backend.solve_triangular(T, H)
        first = examples.half if examples.splits else 0
        coef, squares = solve_batch(backend, block, Y, examples.pilot_weight, first, options)
        coef = backend.solve_triangular(T, backend.cast(coef[0, :, :n], "float32"), transposed=True)
        return cls(H, coef, backend.xp.where(backend.xp.isnan(squares[0, :]), 1e30, squares[0, :]))
