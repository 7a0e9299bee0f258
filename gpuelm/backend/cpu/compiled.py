"""The backend's operations on a library of compiled kernels.

C checks nothing, so every array is checked here, or copied to the layout that a kernel takes.
"""

from collections.abc import Iterator
from ctypes import CDLL, addressof, c_char
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuelm.backend.cpu import library, threads
from gpuelm.backend.cpu.blas import addressable
from gpuelm.backend.filters import TAPS, Filters
from gpuelm.backend.nodes import Activation, FusedBlock, NodeArrays

#: With more inputs, BLAS multiplies them by the nodes, as a panel would leave the fastest cache.
WIDEST_INPUT = 512
# Ctrl-C is noticed between calls. This is some 10 ms.
_FLOPS_IN_A_CALL = 5e8
# An activation, or reading an entry from memory.
_ENTRY_FLOPS = 50
_BANK_FLOPS = 400  # for each time of a series
# So many runs of rows are rounded before they are multiplied, which spares starts of the threads.
_RUNS_AT_A_TIME = 4
_CACHE_LINE = 64

AnyBlock = np.ndarray | FusedBlock


@dataclass(frozen=True, eq=False)
class PanelNodes:
    """Nodes in the layout of the kernels that loaded them. `declared` points into `panels`."""

    panels: np.ndarray
    declared: library.Nodes

    @property
    def size(self) -> int:
        return int(self.declared.size)


def _aligned(shape: tuple[int, ...], dtype: str = "float32") -> np.ndarray:
    """An empty array of 4-byte entries that starts a cache line."""
    size = int(np.prod(shape))
    room = np.empty(size + _CACHE_LINE // 4, dtype)
    start = -room.ctypes.data % _CACHE_LINE // 4
    return room[start : start + size].reshape(shape)


def _dense(array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """The array, or a copy that is contiguous and aligned."""
    if array.shape != shape:
        raise ValueError(f"a kernel needs an array of the shape {shape}, not {array.shape}")
    if array.dtype == dtype and array.flags.carray:
        return array
    return np.array(array, dtype, order="C")


def _address(array: Any) -> int | None:
    if array is None:
        return None
    if array.flags.carray and array.size:  # a third of the time, which one row's prediction notices
        return addressof(c_char.from_buffer(array))
    return array.ctypes.data


def _stride(matrix: np.ndarray) -> int:
    return matrix.strides[0] // matrix.itemsize


def can_write(matrix: np.ndarray, dtype: str = "float32") -> bool:
    """Whether a kernel can take this matrix as its output."""
    return matrix.dtype == dtype and matrix.flags.writeable and addressable(matrix) is matrix


def _require_output(matrix: np.ndarray, shape: tuple[int, ...], dtype: str = "float32") -> None:
    if matrix.shape != shape or not can_write(matrix, dtype):
        raise ValueError(f"a kernel needs a {dtype} output of the shape {shape}, in whole rows")


def _pieces(count: int, flops_each: float, multiple: int = library.STRIP) -> Iterator[slice]:
    """Ranges of rows, or panels, that each make a short call."""
    step = max(1, int(_FLOPS_IN_A_CALL / max(flops_each, 1) / multiple)) * multiple
    for start in range(0, count, step):
        threads.stop_if_abandoned()
        yield slice(start, min(start + step, count))


class _Rows:
    """A stored or fused block as the kernels take it."""

    def __init__(self, block: AnyBlock) -> None:
        self.n_rows, self.width = block.shape
        self._nodes, self._Z, self._shift, self._root = library.Nodes(), None, None, None
        stored = block
        if isinstance(block, FusedBlock):
            self._nodes, stored = block.nodes.declared, block.stored
            self._Z = _dense(block.Z, (self.n_rows, self._nodes.n_inputs))
            if block.shift is not None:
                self._shift = _dense(block.shift, (self._nodes.size,))
            if block.root is not None:
                self._root = _dense(block.root, (self.n_rows,))
        self._stored = addressable(np.asarray(stored, np.float32))
        if self._stored.shape != (self.n_rows, self.width - self._nodes.size):
            raise ValueError("the parts of a fused block do not fit together")
        self.row_flops = self.width * (_ENTRY_FLOPS + 2 * self._nodes.n_inputs)

    def __getitem__(self, rows: slice) -> library.Block:
        Z, root = (None if array is None else array[rows] for array in (self._Z, self._root))
        stored = self._stored[rows]
        arrays = map(_address, (Z, self._shift, stored, root))
        sizes = len(stored), self._nodes.n_inputs, stored.shape[1], _stride(stored)
        return library.Block(self._nodes, *arrays, *sizes)


class Kernels:
    """One variant of the kernels. The contracts are those of ``Backend``'s methods."""

    def __init__(self, variant: str, functions: CDLL) -> None:
        self.variant, self._call = variant, functions
        self._panel = int(functions.panel_width())

    def load_nodes(self, nodes: NodeArrays) -> PanelNodes:
        matrix, width = nodes.affine("float32"), self._panel
        panels = _aligned((-(-nodes.size // width), len(matrix), width))
        n_whole, n_left = divmod(nodes.size, width)
        whole, left = np.split(matrix, [n_whole * width], axis=1)
        panels[:n_whole] = whole.reshape(len(matrix), n_whole, width).transpose(1, 0, 2)
        panels[n_whole:] = 0
        panels[n_whole:, :, :n_left] = left
        number = library.ACTIVATIONS.index(nodes.activation.name)
        declared = library.Nodes(_address(panels), len(nodes.matrix), nodes.size, number)
        return PanelNodes(panels, declared)

    def fill(self, block: FusedBlock, out: np.ndarray) -> None:
        """``out <- block``"""
        _require_output(out, block.shape)
        A = _Rows(block)
        for rows in _pieces(A.n_rows, A.row_flops):
            self._call.features(A[rows], _address(out[rows]), _stride(out))

    def activate(
        self, g: Activation, x: np.ndarray, out: np.ndarray, shift: np.ndarray | None = None
    ) -> None:
        """``out <- g(x) - shift``, where `out` may be x. Only some g come in float64."""
        is_long = x.dtype == np.float64 and g.name in library.FLOAT64_ACTIVATIONS
        dtype = "float64" if is_long else "float32"
        _require_output(out, x.shape, dtype)
        x = addressable(np.asarray(x, dtype))
        shift = None if shift is None else _dense(shift, x.shape[1:], dtype)
        function = self._call.activate_doubles if is_long else self._call.activate
        number, width = library.ACTIVATIONS.index(g.name), x.shape[1]
        for rows in _pieces(len(x), 3 * width * _ENTRY_FLOPS):
            source = _address(x[rows]), *x[rows].shape, _stride(x)
            function(number, *source, _address(shift), _address(out[rows]), _stride(out))

    def predict(self, Z: np.ndarray, nodes: PanelNodes, coef: np.ndarray) -> np.ndarray:
        (n_rows, n_inputs), (n_outputs, size), declared = Z.shape, coef.shape, nodes.declared
        row_flops = size * (_ENTRY_FLOPS + 2 * (n_inputs + n_outputs))
        if n_rows > library.STRIP and n_rows * row_flops > _FLOPS_IN_A_CALL:
            parts = [self.predict(Z[rows], nodes, coef) for rows in _pieces(n_rows, row_flops)]
            return np.concatenate(parts)
        Z, coef = _dense(Z, (n_rows, declared.n_inputs)), _dense(coef, (n_outputs, declared.size))
        out = np.empty((n_rows, n_outputs), np.float32)
        self._call.predict(declared, _address(Z), n_rows, _address(coef), n_outputs, _address(out))
        return out

    def convolve(
        self,
        Z: np.ndarray,
        lengths: np.ndarray,
        filters: Filters,
        out: np.ndarray,
        shift: np.ndarray | None,
    ) -> None:
        """The filters' arrays must have their stated shapes, and name only channels that exist."""
        _require_output(out, (len(Z), filters.size))
        Z, lengths = _dense(Z, Z.shape), _dense(lengths, (len(Z),), np.int64)
        longest, n_banks = int(lengths.max(initial=1)), len(filters.taps)
        if lengths.min(initial=1) < 1 or longest * filters.n_channels > Z.shape[1]:
            raise ValueError("a series is empty, or longer than its row")
        arrays = [
            np.ascontiguousarray(getattr(filters, name), dtype)
            for names, dtype in ((library.FILTER_FLOATS, "f4"), (library.FILTER_INTEGERS, "i8"))
            for name in names.split()
        ]
        declared = library.Filters(*map(_address, arrays), filters.n_channels, filters.size)
        shift = None if shift is None else _dense(shift, (filters.size,))
        room, bank_flops = np.empty(TAPS * longest + 1, np.float32), _BANK_FLOPS * longest
        for rows in _pieces(len(Z), n_banks * bank_flops, multiple=1):
            series = _address(Z[rows]), len(Z[rows]), _stride(Z), _address(lengths[rows])
            target = _address(shift), _address(out[rows]), _stride(out), _address(room)
            for banks in _pieces(n_banks, bank_flops, multiple=1):
                self._call.convolve(declared, banks.start, banks.stop, *series, *target)

    def sweep(
        self, block: AnyBlock, V: np.ndarray, U: np.ndarray, mask: np.ndarray | None
    ) -> np.ndarray:
        """``U <- mask * (U + V @ block.T)``. Returns ``U @ block``, in float64."""
        A, count = _Rows(block), len(V)
        _require_output(U, (count, A.n_rows))
        V, total = _dense(V, (count, A.width)), np.zeros((count, A.width))
        mask = None if mask is None else _dense(mask, U.shape)
        room = _aligned((library.STRIP, A.width))
        for rows in _pieces(A.n_rows, A.row_flops + 4 * count * A.width):
            vectors = _address(V), count, _address(U[:, rows]), _stride(U)
            masks = None if mask is None else _address(mask[:, rows]), A.n_rows
            self._call.sweep(A[rows], *vectors, *masks, _address(total), _address(room))
        return total

    def sketch(
        self, S: np.ndarray, block: AnyBlock, buckets: np.ndarray, signs: np.ndarray
    ) -> None:
        A = _Rows(block)
        _require_output(S, (len(S), A.width))
        buckets, signs = _dense(buckets, (A.n_rows,), "int64"), _dense(signs, (A.n_rows,))
        if ((buckets < 0) | (buckets >= len(S))).any():
            raise IndexError("a bucket lies outside the sketch")
        room = _aligned((library.STRIP, A.width))
        for rows in _pieces(A.n_rows, A.row_flops):
            arrays = map(_address, (buckets[rows], signs[rows], S))
            self._call.sketch(A[rows], *arrays, _stride(S), _address(room))

    def integer_syrk(self, block: AnyBlock, out: np.ndarray, bits: int) -> np.ndarray:
        A, run = _Rows(block), library.RUN_WORDS * 32 // bits
        _require_output(out, (A.width, A.width))
        runs = [slice(start, start + run) for start in range(0, A.n_rows, run)]
        workers = threads.workers_for(A.n_rows * A.width**2)
        count = min(len(runs), _RUNS_AT_A_TIME if workers > 1 else 1)
        n_panels, errors = -(-A.width // self._panel), np.zeros(A.width)
        integers = _aligned((count, n_panels, library.RUN_WORDS, self._panel), "uint32")
        columns = _aligned((count, 3, n_panels * self._panel))  # their units, errors and sums
        for first in range(0, len(runs), count or 1):
            blocks, packs = [A[rows] for rows in runs[first : first + count]], []
            for i, part in enumerate(blocks):
                arrays = map(_address, (integers[i], *columns[i]))
                packs.append(library.Packed(*arrays, -(-part.n_rows * bits // 32), A.width, bits))
            self._pack(blocks, packs, n_panels, workers)
            self._multiply(packs, out, n_panels, workers)
            errors += columns[: len(packs), 1, : A.width].sum(axis=0)
        return errors

    def _pack(
        self, blocks: list[library.Block], packs: list[library.Packed], n_panels: int, workers: int
    ) -> None:
        def pack(start: int, stop: int) -> None:
            room = _aligned((4 * library.RUN_WORDS, self._panel))
            for block, packed in zip(blocks, packs, strict=True):
                flops = block.n_rows * self._panel * (_ENTRY_FLOPS + 2 * block.nodes.n_inputs)
                for some in _pieces(stop - start, flops, multiple=1):
                    panels = start + some.start, start + some.stop
                    self._call.pack(block, packed, *panels, _address(room))

        threads.split(pack, n_panels, workers)

    def _multiply(
        self, packs: list[library.Packed], out: np.ndarray, n_panels: int, workers: int
    ) -> None:
        """Each worker fills a band of the lower triangle."""
        bands = list(pairwise(threads.triangle_edges(n_panels, workers)))

        def multiply(band: int, _: int) -> None:
            start, stop = bands[band]
            for packed in packs:
                flops = 2 * packed.n_words * self._panel**2 * stop
                for some in _pieces(stop - start, flops, multiple=1):
                    panels = start + some.start, start + some.stop
                    self._call.gram(packed, *panels, _address(out), _stride(out))

        threads.split(multiply, workers, workers)
