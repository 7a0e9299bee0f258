"""Feature maps on the CPU. A node's argument is ``[z, ‖z‖², 1] @ matrix``, a single product.

The compiled kernels do all of it for float32 nodes on narrow inputs. Otherwise BLAS multiplies a
tile of rows, and the activation follows while the tile is in cache: compiled, or by NumPy.
"""

from collections.abc import Iterator

import numpy as np

from gpuelm._cache import cached_property
from gpuelm.backend.cpu import variants
from gpuelm.backend.cpu.compiled import WIDEST_INPUT, Kernels, PanelNodes, can_write
from gpuelm.backend.cpu.library import FLOAT64_ACTIVATIONS
from gpuelm.backend.cpu.products import multiply
from gpuelm.backend.cpu.threads import stop_if_abandoned
from gpuelm.backend.nodes import Activation, Array, FusedBlock, NodeArrays

_TILE_BYTES = 3 << 19
_LONG_ROW = 512


class CpuNodes:
    """Nodes in each form that is asked for. `kernels` is None on the NumPy path."""

    def __init__(self, nodes: NodeArrays, dtype: str) -> None:
        self._nodes, self._dtype, self.activation = nodes, dtype, nodes.activation
        self.kernels: Kernels | None = None
        if dtype == "float32" or nodes.activation.name in FLOAT64_ACTIVATIONS:
            self.kernels = variants.for_activation(nodes.activation)
        is_narrow = len(nodes.matrix) <= WIDEST_INPUT
        self.are_fused = self.kernels is not None and dtype == "float32" and is_narrow
        #: What `matrix` multiplies the arguments by.
        self.scale = 1.0 if self.kernels else nodes.activation.input_scale

    @cached_property
    def matrix(self) -> np.ndarray:
        matrix = self._nodes.affine(self._dtype)
        matrix *= self.scale
        return matrix

    @cached_property
    def panels(self) -> PanelNodes:
        assert self.kernels is not None
        return self.kernels.load_nodes(self._nodes)

    def apply(self, tile: np.ndarray, out: np.ndarray, shift: np.ndarray | None = None) -> None:
        """``out <- g - shift``, from products with `matrix`, which may be overwritten."""
        if self.kernels is None:
            _apply_by_numpy(self.activation, tile, out, shift)
        elif can_write(out, self._dtype):
            self.kernels.activate(self.activation, tile, out, shift)
        else:
            addressable = np.empty(out.shape, self._dtype)
            self.apply(tile, addressable, shift)
            out[...] = addressable


def _apply_by_numpy(g: Activation, tile: Array, out: Array, shift: Array | None) -> None:
    if shift is None:
        g.in_place(tile, out)
        return
    work = tile
    with np.errstate():  # undoes setbufsize on exit
        if out.shape[1] >= _LONG_ROW:
            # A buffer shorter than a row stops NumPy copying rows to broadcast over them. Writing g
            # straight to `out` hides memory latency, but costs one loop call per row.
            np.setbufsize(_LONG_ROW // 2)
            work = out
        (g.centred or g.in_place)(tile, work)
        if g.centred:
            work -= 2 * shift - 1  # g - shift = ((2 g - 1) - (2 shift - 1)) / 2
            np.multiply(work, 0.5, out=out)
        else:
            np.subtract(work, shift, out=out)


def _preactivations(Z: np.ndarray, nodes: CpuNodes) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield each tile's rows and pre-activations. All tiles reuse one buffer."""
    (n_rows, n_features), (depth, n_nodes) = Z.shape, nodes.matrix.shape
    # BLAS repacks the matrix for every product, so wide inputs need taller tiles to amortise that.
    step = max(_TILE_BYTES // (n_nodes * Z.itemsize) // 32 * 32, min(2 * depth, 1024), 16)
    step = max(1, min(step, n_rows))
    inputs = np.ones((step, depth), Z.dtype)
    buffer = np.empty((step, n_nodes), Z.dtype)
    for start in range(0, n_rows, step):
        stop_if_abandoned()
        z = Z[start : start + step]
        inputs[: len(z), :n_features] = z
        if nodes.activation.is_radial:
            inputs[: len(z), n_features] = np.einsum("ij,ij->i", z, z)
        tile = multiply(inputs[: len(z)], nodes.matrix, buffer[: len(z)])
        yield slice(start, start + len(z)), tile


def activate(products: Array, nodes: CpuNodes, squares: Array | None = None) -> Array:
    """``Backend.activate``, in place."""
    if nodes.activation.is_radial:
        assert squares is not None
        products *= -2
        products += squares[:, None]
        products *= nodes.matrix[-2]
    else:
        products *= nodes.scale
    products += nodes.matrix[-1]
    nodes.apply(products, products)
    return products


def features(Z: np.ndarray, nodes: CpuNodes, out: np.ndarray, shift: Array | None = None) -> None:
    if nodes.kernels and nodes.are_fused and can_write(out):
        nodes.kernels.fill(FusedBlock(Z, nodes.panels, shift, out[:, :0]), out)
        return
    for rows, tile in _preactivations(Z, nodes):
        nodes.apply(tile, out[rows], shift)


def predict(Z: np.ndarray, nodes: CpuNodes, coef: np.ndarray) -> np.ndarray:
    if nodes.kernels and nodes.are_fused:
        return nodes.kernels.predict(Z, nodes.panels, coef)
    if len(Z) == 1 and not nodes.activation.is_radial:  # setting up a tile would take longer
        row = Z.dot(nodes.matrix[:-1])
        row += nodes.matrix[-1]
        nodes.apply(row, row)
        return row.dot(coef.T)
    result = np.empty((len(Z), len(coef)), Z.dtype)
    centred = None if nodes.kernels else nodes.activation.centred
    for rows, tile in _preactivations(Z, nodes):
        if centred:
            centred(tile, tile)
        else:
            nodes.apply(tile, tile)
        if len(coef) == 1:  # unlike @, dot releases the GIL for a short result
            tile.dot(coef.T, result[rows])
        else:
            multiply(tile, coef.T, result[rows])
    if centred:
        result += coef.sum(axis=1, dtype=np.float64).astype(Z.dtype)
        result *= 0.5
    return result
