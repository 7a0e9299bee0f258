"""Feature maps on the CPU: one product and a few in-place passes over a tile that stays in cache.

Every node becomes ``gain * g([z, ‖z‖², 1] @ matrix) + offset``, so the product also adds the bias
and forms an RBF's exponent.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuelm.backend.cpu.products import multiply
from gpuelm.backend.cpu.threads import stop_if_abandoned
from gpuelm.backend.nodes import Nodes

_TILE_BYTES = 3 << 19
_LONG_ROW = 512
# exp is slow where its result is subnormal, so its argument stays within these bounds.
_EXPONENT_LIMIT = {"float32": 80.0, "float64": 700.0}


@dataclass(frozen=True, eq=False)
class AffineNodes:
    """Nodes as one matrix. A sigmoid's is halved, as ``sigmoid(z) = tanh(z / 2) / 2 + 1 / 2``."""

    activation: str
    matrix: np.ndarray


def load(nodes: Nodes, dtype: str) -> AffineNodes:
    if nodes.activation == "rbf":
        matrix = nodes.exponent()
    else:
        matrix = np.vstack([nodes.weights, nodes.bias], dtype=dtype)
        if nodes.activation == "sigmoid":
            matrix *= 0.5
    return AffineNodes(nodes.activation, matrix.astype(dtype, copy=False))


def _apply(activation: str, tile: np.ndarray, out: np.ndarray) -> None:
    """``out <- g(tile)``. The tile may be overwritten."""
    if activation == "rbf":
        np.exp(tile.clip(-_EXPONENT_LIMIT[tile.dtype.name], 0, out=tile), out=out)
    elif activation == "relu":
        tile.clip(0, np.inf, out=out)
    elif activation == "sine":
        np.sin(tile, out=out)
    else:
        np.tanh(tile, out=out)


def _exact(activation: str, tile: np.ndarray, out: np.ndarray) -> None:
    """``out <- nodes`` to full relative accuracy, which the tanh form lacks in a sigmoid's tail."""
    if activation != "sigmoid":
        return _apply(activation, tile, out)
    tile *= -2
    with np.errstate(over="ignore"):
        np.exp(tile, out=tile)
    tile += 1
    np.reciprocal(tile, out=out)


def _products(Z: np.ndarray, nodes: AffineNodes) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the arguments of g, tile by tile, in one buffer."""
    (n_rows, n_features), (depth, n_nodes) = Z.shape, nodes.matrix.shape
    # BLAS repacks the matrix for every product, so a deep one needs taller tiles to pay for that.
    step = max(_TILE_BYTES // (n_nodes * Z.itemsize) // 32 * 32, min(2 * depth, 1024), 16)
    step = max(1, min(step, n_rows))
    inputs = np.ones((step, depth), Z.dtype)
    buffer = np.empty((step, n_nodes), Z.dtype)
    for start in range(0, n_rows, step):
        stop_if_abandoned()
        z = Z[start : start + step]
        inputs[: len(z), :n_features] = z
        if nodes.activation == "rbf":
            inputs[: len(z), n_features] = np.einsum("ij,ij->i", z, z)
        tile = multiply(inputs[: len(z)], nodes.matrix, buffer[: len(z)])
        yield slice(start, start + len(z)), tile


def activate(products: np.ndarray, nodes: AffineNodes, squares: np.ndarray | None) -> np.ndarray:
    """The nodes' outputs from ``Z @ weights``, in place."""
    if nodes.activation == "rbf":
        assert squares is not None
        products *= -2
        products += squares[:, None]
        products *= nodes.matrix[-2]
    elif nodes.activation == "sigmoid":
        products *= 0.5
    products += nodes.matrix[-1]
    _exact(nodes.activation, products, products)
    return products


def features(Z: np.ndarray, nodes: AffineNodes, out: np.ndarray, shift: np.ndarray | None) -> None:
    halve = nodes.activation == "sigmoid"
    if shift is not None and halve:
        shift = 2 * shift - 1
    long_rows = out.shape[1] >= _LONG_ROW
    with np.errstate():  # restores the buffer's size
        if long_rows:  # or NumPy copies several rows into its buffer to broadcast over them
            np.setbufsize(_LONG_ROW // 2)
        for rows, tile in _products(Z, nodes):
            part = out[rows]
            if shift is None:
                _exact(nodes.activation, tile, part)
                continue
            # g's arithmetic hides the wait for out's memory, but short rows cost a call each.
            work = part if long_rows else tile
            _apply(nodes.activation, tile, work)
            if halve:
                work -= shift
                np.multiply(work, 0.5, out=part)
            else:
                np.subtract(work, shift, out=part)


def predict(Z: np.ndarray, nodes: AffineNodes, coef: np.ndarray) -> np.ndarray:
    result = np.empty((len(Z), len(coef)), Z.dtype)
    for rows, tile in _products(Z, nodes):
        _apply(nodes.activation, tile, tile)
        if len(coef) == 1:  # unlike @, dot releases the GIL for a short result
            tile.dot(coef.T, result[rows])
        else:
            multiply(tile, coef.T, result[rows])
    if nodes.activation == "sigmoid":
        result += coef.sum(axis=1, dtype=np.float64).astype(Z.dtype)
        result *= 0.5
    return result
