"""Launch shapes and argument lists of the kernels. No method here waits for the device.

An array that is only read may have any layout and dtype, and is copied if the kernel cannot take
it. One that is updated in place must pass ``is_writable_as``. A wrong shape or device is an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuelm.backend.cuda import layout, sources
from gpuelm.backend.cuda.layout import HALVES, misalignment, pack_size, stride
from gpuelm.backend.filters import BANK, MIXED, TAPS, THRESHOLDS, Filters, banks_for
from gpuelm.backend.nodes import NodeArrays, Rescaling
from gpuelm.backend.portable import Array

# These mirror the constants of the same names in the sources.
WARP, WARPS, THREADS = 32, 8, 256
THREAD_ROWS, TILE_ROWS = 8, 64
SWEEP_THREADS = 512

#: The fewest entries of a vector that one block of ``project`` reduces.
SPAN = 4096
#: The most partial sums per result in a two-stage reduction.
MAX_PARTS = 1024


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def instance_name(kernel: str, dtype: Any, *more: object) -> str:
    """The C++ name of a template instance, such as ``features<float, RBF>``."""
    return f"{kernel}<{', '.join([sources.C_TYPES[dtype.name], *map(str, more)])}>"


def sweep_columns(n_columns: int) -> int | None:
    """The columns a thread of ``sweep`` needs for this width, or None if a block is too small."""
    return next((n for n in sources.SWEEP_COLUMNS if n * SWEEP_THREADS >= n_columns), None)


class Launchers:
    """The kernels of one GPU, each compiled when it is first launched."""

    def __init__(self, cupy: Any, index: int) -> None:
        self._cupy, self.index = cupy, index
        self._functions: dict[str, Any] = {}
        self._processors = int(cupy.cuda.Device(index).attributes["MultiProcessorCount"])
        # Grid-stride loops get enough blocks for many waves, so that the last one costs little.
        self._blocks = 64 * self._processors

    def _launch(self, instance: str, grid: tuple, arguments: tuple, threads: int = THREADS) -> None:
        """Launch an instance. A Python int is passed as ``index_t``, and a float as ``double``."""
        if instance not in self._functions:
            code, entry = sources.program(instance)
            self._functions[instance] = self._cupy.RawModule(code=code).get_function(entry)
        self._functions[instance](grid, (threads,), arguments)

    def _expect(self, array: Array, shape: tuple[int, ...]) -> None:
        if self._cupy.cuda.runtime.getDevice() != self.index:
            raise RuntimeError(f"GPU {self.index} is not current: use backend.active().")
        if array.shape != shape:
            raise ValueError(f"Expected an array of shape {shape}, not {array.shape}.")
        if not isinstance(array, self._cupy.ndarray) or array.device.id != self.index:
            raise ValueError(f"Expected an array on GPU {self.index}, not on {array.device}.")

    def _dense(self, array: Array | None, shape: tuple[int, ...], dtype: Any) -> Array:
        """An input as a C-ordered array. None stays None, which is a null pointer."""
        if array is None:
            return None
        self._expect(array, shape)
        return self._cupy.ascontiguousarray(array, dtype=dtype)

    def _rows(self, array: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        """An input whose rows are contiguous, but may be any distance apart."""
        self._expect(array, shape)
        is_usable = array.dtype == dtype and layout.has_dense_rows(array)
        return array if is_usable else self._dense(array, shape, dtype)

    def _expect_writable(self, array: Array, shape: tuple[int, ...], dtype: Any) -> None:
        self._expect(array, shape)
        if not layout.is_writable_as(dtype.name, array):
            raise ValueError(f"A kernel can only update non-empty {dtype} arrays with dense rows.")

    def _grid(self, x: int, y: int) -> tuple[int, int]:
        """The grid for `x` by `y` tiles of a kernel with a grid-stride loop along x."""
        return min(x, ceil_div(self._blocks, y)), y

    def _sum_parts(self, partial: Array, out: Array) -> None:
        batch, n_parts, n_columns = partial.shape
        grid = (ceil_div(n_columns, WARP), batch)
        self._launch("sum_parts", grid, (out, partial, np.int32(n_parts), n_columns))

    # Hidden nodes

    def _inputs(self, Z: Array, nodes: NodeArrays, dtype: Any) -> tuple[Array, Array, Array]:
        """Z and the nodes' matrix and vector, C-ordered."""
        Z = self._dense(Z, Z.shape, dtype)
        W = self._dense(nodes.matrix, (Z.shape[1], nodes.size), dtype)
        return Z, W, self._dense(nodes.vector, (nodes.size,), dtype)

    def features(self, Z: Array, nodes: NodeArrays, out: Array, shift: Array | None) -> None:
        (n_rows, n_features), n_nodes, dtype = Z.shape, nodes.size, out.dtype
        self._expect_writable(out, (n_rows, n_nodes), dtype)
        Z, W, bias = self._inputs(Z, nodes, dtype)
        shift = self._dense(shift, (n_nodes,), dtype)
        grid = self._grid(
            ceil_div(n_rows, TILE_ROWS), ceil_div(n_nodes, WARP * 16 // dtype.itemsize)
        )
        arguments = out, stride(out), Z, W, bias, shift, n_rows, np.int32(n_features), n_nodes
        self._launch(
            instance_name("features", dtype, nodes.activation.name.upper()), grid, arguments
        )

    def convolve(
        self, Z: Array, lengths: Array, filters: Filters, out: Array, shift: Array | None
    ) -> None:
        """Each length must be from 1 to what its row holds, and each channel must exist."""
        n_rows, n_banks = Z.shape[0], banks_for(filters.size)
        self._expect_writable(out, (n_rows, filters.size), np.dtype(np.float32))
        Z = self._rows(Z, Z.shape, np.float32)
        arrays = (
            self._dense(lengths, (n_rows,), np.int64),
            self._dense(filters.taps, (n_banks, TAPS, BANK), np.float32),
            self._dense(filters.thresholds, (n_banks, THRESHOLDS, BANK), np.float32),
            self._dense(filters.channels, (n_banks, MIXED), np.int64),
            self._dense(filters.mix, (n_banks, MIXED), np.float32),
            self._dense(filters.dilations, (n_banks,), np.int64),
            self._dense(filters.differences, (n_banks,), np.int64),
            self._dense(filters.are_padded, (n_banks,), np.int64),
            self._dense(filters.scale, (filters.size,), np.float32),
            self._dense(shift, (filters.size,), np.float32),
        )
        sizes = n_rows, int(filters.n_channels), filters.size
        grid = self._grid(ceil_div(n_rows, THREADS // BANK), n_banks)
        self._launch("convolve", grid, (out, stride(out), Z, stride(Z), *arrays, *sizes))

    def _norms(self, nodes: NodeArrays, squares: Array, n_rows: int, dtype: Any) -> list[Array]:
        """The squared norms of the rows and of the centres, which only radial nodes have."""
        if not nodes.activation.is_radial:
            return [None, None]
        if squares is None:
            raise ValueError("Radial nodes need the squared norms of the rows.")
        centre_squares = self._dense(nodes.squares, (nodes.size,), dtype)
        return [self._dense(squares, (n_rows,), dtype), centre_squares]

    def activate(
        self, products: Array, nodes: NodeArrays, squares: Array, out: Array, shift: Array
    ) -> None:
        """``out <- Backend.activate(products) - shift``. If `products` is None, `out` has them."""
        n_rows, n_nodes, dtype = out.shape[0], nodes.size, out.dtype
        self._expect_writable(out, (n_rows, n_nodes), dtype)
        products = self._dense(products, (n_rows, n_nodes), dtype)
        bias = self._dense(nodes.vector, (n_nodes,), dtype)
        shift = self._dense(shift, (n_nodes,), dtype)
        norms = self._norms(nodes, squares, n_rows, dtype)
        grid = self._grid(ceil_div(n_rows, THREAD_ROWS), ceil_div(n_nodes, THREADS))
        arguments = out, stride(out), products, bias, shift, *norms, n_rows, n_nodes
        self._launch(
            instance_name("activate", dtype, nodes.activation.name.upper()), grid, arguments
        )

    def _to_half(
        self, kernel: str, nodes: NodeArrays, out: Array, rescaling: Rescaling, *inputs: Any
    ) -> None:
        n_rows, n_nodes, offset = out.shape[0], nodes.size, misalignment(out)
        self._expect(out, (n_rows, n_nodes))
        if not layout.takes_halves(out):
            raise ValueError(f"A kernel needs float16 rows a multiple of {HALVES} entries apart.")
        bias = self._dense(nodes.vector, (n_nodes,), np.float32)
        shift = self._dense(rescaling.shift, (n_nodes,), np.float32)
        scale = self._dense(rescaling.scale, (n_nodes,), np.float32)
        root = self._dense(rescaling.root, (n_rows,), np.float32)
        grid = self._grid(ceil_div(n_rows, TILE_ROWS), ceil_div(offset + n_nodes, THREADS))
        arguments = out, stride(out), bias, shift, scale, root, n_rows, n_nodes, np.int32(offset)
        self._launch(f"{kernel}<{nodes.activation.name.upper()}>", grid, arguments + inputs)

    def half_features(self, Z: Array, nodes: NodeArrays, out: Array, rescaling: Rescaling) -> None:
        n_features = Z.shape[1]
        Z = self._dense(Z, (out.shape[0], n_features), np.float32)
        W = self._dense(nodes.matrix, (n_features, nodes.size), np.float32)
        self._to_half("half_features", nodes, out, rescaling, Z, W, np.int32(n_features))

    def half_activate(
        self,
        multiply: Callable[[Array], None],
        nodes: NodeArrays,
        squares: Array | None,
        out: Array,
        rescaling: Rescaling,
    ) -> None:
        """``multiply(products)`` must write ``Z @ matrix`` to a buffer aligned as `out` is."""
        (n_rows, n_nodes), offset = out.shape, misalignment(out)
        width = HALVES * ceil_div(offset + n_nodes, HALVES)
        products = self._cupy.empty((n_rows, width), np.float32)
        multiply(products[:, offset : offset + n_nodes])
        norms = self._norms(nodes, squares, n_rows, np.float32)
        self._to_half("half_activate", nodes, out, rescaling, products, width, *norms)

    def predict(self, Z: Array, nodes: NodeArrays, coef: Array) -> Array:
        (n_rows, n_features), n_outputs, dtype = Z.shape, coef.shape[0], Z.dtype
        out = self._cupy.empty((n_rows, n_outputs), dtype)
        Z, W, bias = self._inputs(Z, nodes, dtype)
        coef = self._dense(coef, (n_outputs, nodes.size), dtype)
        instance = instance_name("predict", dtype, nodes.activation.name.upper())
        grid = (min(ceil_div(n_rows, TILE_ROWS), self._blocks),)
        sizes = n_rows, np.int32(n_features), nodes.size, np.int32(n_outputs)
        self._launch(instance, grid, (out, Z, W, bias, coef, *sizes))
        return out

    # Iterative solvers

    def sketch(self, S: Array, A: Array, buckets: Array, signs: Array) -> None:
        n_rows, n_columns = A.shape
        self._expect_writable(S, (S.shape[0], n_columns), S.dtype)
        A = self._rows(A, A.shape, S.dtype)
        buckets = self._dense(buckets, (n_rows,), np.int64)
        signs = self._dense(signs, (n_rows,), S.dtype)
        grid = (min(ceil_div(n_rows, WARPS), self._blocks),)
        arguments = S, stride(S), A, stride(A), buckets, signs, n_rows, n_columns
        self._launch(instance_name("sketch", S.dtype), grid, arguments)

    def sweep(self, A: Array, V: Array, U: Array, scale: Array, mask: Array | None) -> Array:
        (n_rows, n_columns), batch, dtype = A.shape, U.shape[0], U.dtype
        columns = sweep_columns(n_columns)
        assert columns is not None
        warps = ceil_div(n_columns, WARP * columns)
        # At up to 128 registers a thread, 16 warps fit a multiprocessor. All blocks are resident at
        # once, so the K blocks that read the same rows run together. With 64 rows or more a block,
        # writing the partial sums costs little beside reading A.
        resident = self._processors * (SWEEP_THREADS // WARP // warps)
        n_parts = max(1, min(n_rows // 64, resident // batch))
        partial = self._cupy.empty((batch, n_parts, n_columns + 1), np.float64)
        self._expect_writable(U, (batch, n_rows), dtype)
        A = self._rows(A, A.shape, dtype)
        V = self._dense(V, (batch, n_columns), dtype)
        scale = self._dense(scale, (batch,), dtype)
        mask = None if mask is None else self._rows(mask, (batch, n_rows), dtype)
        sizes = 0 if mask is None else stride(mask), n_rows, np.int32(n_columns)
        arguments = partial, U, stride(U), A, stride(A), V, scale, mask, *sizes
        self._launch(
            instance_name("sweep", dtype, columns), (batch, n_parts), arguments, warps * WARP
        )
        swept = self._cupy.empty((batch, n_columns + 1), np.float64)
        self._sum_parts(partial, swept)
        return swept

    def next_direction(self, swept: Array, V: Array, floor: Array) -> tuple[Array, Array]:
        batch, n_columns = V.shape
        out, gamma = self._cupy.empty(V.shape, np.float64), self._cupy.empty((batch,), np.float64)
        swept = self._dense(swept, (batch, n_columns + 1), np.float64)
        V, floor = self._dense(V, V.shape, np.float64), self._dense(floor, (batch,), np.float64)
        grid = self._grid(ceil_div(n_columns, THREADS), batch)
        self._launch("next_direction", grid, (out, gamma, swept, V, floor, n_columns))
        return out, gamma

    def _project(self, rows: Array, vectors: Array, out: Array) -> None:
        """``out[k, j] <- rows[k, j] @ vectors[k]``, for a C-ordered float64 `out`."""
        (batch, count, length), pack = rows.shape, pack_size(rows, vectors)
        span = SPAN * ceil_div(length, SPAN * MAX_PARTS)
        n_parts = ceil_div(length, span)
        partial = out if n_parts == 1 else self._cupy.empty((batch, n_parts, count), np.float64)
        strides = stride(rows, 0) // pack, stride(rows, 1) // pack
        grid = (ceil_div(count, WARPS), n_parts, batch)
        arguments = partial, rows, *strides, vectors, count, length // pack, span // pack
        self._launch(instance_name("project", rows.dtype, pack), grid, arguments)
        if n_parts > 1:
            self._sum_parts(partial, out)

    def orthonormalize(
        self, basis: Array, count: int, vectors: Array, floor: Array
    ) -> tuple[Array, Array]:
        cupy, (batch, capacity, length), dtype = self._cupy, basis.shape, basis.dtype
        if not 0 <= count < capacity:
            raise IndexError(f"A basis with room for {capacity} vectors has no row {count}.")
        self._expect_writable(basis, basis.shape, dtype)
        count, Q = int(count), basis[:, :count, :]
        vectors = self._dense(vectors, (batch, length), dtype)
        if cupy.may_share_memory(vectors, basis):
            vectors = vectors.copy()
        pack = pack_size(Q, vectors)
        strides = stride(Q, 0) // pack, stride(Q, 1) // pack
        n_parts = min(ceil_div(length, WARP * pack), ceil_div(self._blocks, batch), MAX_PARTS)
        squares = cupy.empty((batch, n_parts), np.float64)
        projections = cupy.empty((2, batch, count), np.float64)
        for turn in range(2 if count else 1):  # with nothing to subtract, only the norm is needed
            if count:
                self._project(Q, vectors, projections[turn])
            arguments = vectors, squares, Q, *strides, projections[turn], count, length // pack
            self._launch(instance_name("subtract", dtype, pack), (n_parts, 1, batch), arguments)
        totals, norms = cupy.empty((batch, count), dtype), cupy.empty((batch,), dtype)
        floor = self._dense(floor, (batch,), dtype)
        grid = (min(ceil_div(length, 4 * THREADS), n_parts), 1, batch)
        outputs = basis[:, count, :], stride(basis), norms, totals
        inputs = vectors, squares, np.int32(n_parts), projections, floor, count, length
        self._launch(instance_name("normalize", dtype), grid, outputs + inputs)
        return totals, norms

    def greville_update(self, q: Array, residual: Array, leverage: Array) -> Array:
        (n_outputs, length), n_rows, dtype = residual.shape, leverage.shape[0], residual.dtype
        if n_rows > length:
            raise ValueError(f"There are {n_rows} leverages for only {length} residuals.")
        q = self._dense(q, (length,), dtype)
        self._expect_writable(residual, residual.shape, dtype)
        self._expect_writable(leverage, (n_rows,), dtype)
        result = self._cupy.empty((n_outputs + 2,), np.float64)
        self._project(residual[None], q[None], result[:n_outputs])
        n_parts = min(ceil_div(length, THREADS), self._blocks, MAX_PARTS)
        partial = self._cupy.empty((1, n_parts, 2), np.float64)
        outputs = residual, stride(residual), leverage, partial
        inputs = q, result[:n_outputs], float(np.finfo(dtype).eps), n_outputs, n_rows, length
        self._launch(instance_name("greville_update", dtype), (n_parts,), outputs + inputs)
        self._sum_parts(partial, result[n_outputs:])
        return result
