"""The backend interface, with the array-API reference version of every operation.

Conventions that all backends keep:

- Matrices are C-ordered, float32 or float64. A set of K vectors of length n is a (K, n) array.
- A symmetric matrix is held in its lower triangle. What lies above the diagonal is finite and
  otherwise undefined.
- Only factorisations, and methods that return host values, may wait for the device.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpuelm.backend import moments
from gpuelm.backend.columns import ColumnCodes, ColumnMap
from gpuelm.backend.filters import Filters, convolve
from gpuelm.backend.memory import available_host_memory
from gpuelm.backend.nodes import Array, NodeArrays, Rescaling

T = TypeVar("T")

#: The most rows that one float16 product sums over. Tensor cores truncate, so errors add up.
HALF_RUN = 8192
#: The lower triangle of a Gram matrix is covered by panels of this many of its rows.
HALF_PANEL = 1024
_HALF_PADDING = 64  # 128 bytes, the alignment at which tensor cores are fed fastest
# A run of ``integer_syrk`` takes this many bits of a column, whose length is then below sqrt(2³¹).
_INTEGER_RUN_BITS, _LONGEST_COLUMN = 8192, 46_300


@dataclass(frozen=True)
class Rates:
    """The time that work takes on a device, in units of one float32 operation of a large syrk."""

    byte: float  # reading a byte from memory
    float64: float  # a float64 operation
    entry: float  # computing an entry of H, besides the product with the inputs
    syrk_entry: float  # syrk's overhead per entry of its input
    cholesky: float  # a float64 factorisation of order n, divided by n³
    eigh: float  # likewise
    eigh_column: float  # the latency of each of eigh's n sequential steps
    step: float  # an iteration's overhead, besides its pass over the rows
    sketched_row: float  # drawing a row's bucket and sign
    fresh_byte: float = 0.0  # first writing to a byte that the system has yet to map
    sent_byte: float = 0.0  # copying a byte from the host to the device
    half: float = math.inf  # a float16 operation on tensor cores
    int16: float = math.inf  # an operation of ``integer_syrk`` in 16 bits
    int8: float = math.inf  # and in 8


class Backend:
    """One device of one array library. Instances are shared between threads."""

    #: What ``device_`` reports.
    name = "cpu"
    #: The size that a row block of H should have, where memory allows.
    block_bytes = 1 << 22
    #: The steps that an iterative solver takes between synchronisations with the host.
    sync_interval = 1
    #: Fitted to bench/test_auto_solver.py on two cores with AVX2.
    rates = Rates(5, 2, 80, 200, cholesky=0.9, eigh=16, eigh_column=0, step=2e8, sketched_row=1.5e4)
    #: The share of its free memory that ``memory_limit="auto"`` takes.
    memory_share = 0.5
    #: The most that ``memory_limit="auto"`` spends on keeping H.
    cache_bytes = 4 * 10**9
    #: The largest order that the device's own ``eigh`` takes. Above it, the host does the work.
    largest_eigh = math.inf

    def __init__(self, xp: Any, device: Any) -> None:
        self.xp = xp
        self.device = device

    # Arrays and execution. A ``dtype`` argument is a name, such as "float32".

    def active(self) -> AbstractContextManager[Any]:
        """Make this device the calling thread's current one. All other calls belong inside."""
        return nullcontext()

    def exclusive(self) -> AbstractContextManager[Any]:
        """``active``, and reserve the cores for a job that calls ``split`` many times."""
        return self.active()

    def available_memory(self) -> int:
        """Bytes that can still be allocated on this device."""
        return available_host_memory()

    def empty(self, shape: tuple[int, ...], dtype: str = "float64") -> Array:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: str = "float64") -> Array:
        return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.device)

    def cast(self, array: Array, dtype: str) -> Array:
        """Return the array in `dtype`: the array itself if it already is."""
        return self.xp.astype(array, getattr(self.xp, dtype), copy=False)

    def dtype_of(self, array: Array) -> str:
        """The precision to compute with `array` in: its own if float32, else float64."""
        return "float32" if array.dtype == self.xp.float32 else "float64"

    def upload(self, array: np.ndarray, dtype: str | None = None) -> Array:
        """Return a host array of any layout on this device, C-ordered. It may share memory."""
        return self.xp.asarray(np.asarray(array, dtype=dtype, order="C"), device=self.device)

    def to_host(self, array: Array) -> np.ndarray:
        """Return an array of this device as a NumPy array. It may share memory."""
        return np.array(np.from_dlpack(array))  # older NumPy makes the view read-only

    def contiguous(self, array: Array) -> Array:
        """Return an array of this device C-ordered, copying it only if it is not."""
        return array

    def fetch(self, *arrays: Array) -> list[np.ndarray]:
        """Bring several arrays to the host in one transfer, in float64."""
        if not arrays:
            return []
        flat = [self.xp.reshape(self.cast(array, "float64"), (-1,)) for array in arrays]
        parts = np.split(self.to_host(self.xp.concat(flat)), np.cumsum([f.shape[0] for f in flat]))
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=False)]

    def workers(self, flops: float = math.inf) -> int:
        """How many tasks ``split`` can usefully run at once, for a job of this size."""
        return 1

    def split(self, task: Callable[[int, int], T], n_rows: int, workers: int) -> list[T]:
        """Run ``task(start, stop)`` on up to `workers` ranges that cover the rows, in order."""
        return [task(0, n_rows)]

    def map(
        self, function: Callable[[Any], T], items: Sequence[Any], flops: float = math.inf
    ) -> list[T]:
        """Apply `function` to the items, in parallel if `flops` in all are worth it.

        A worker that is free takes the next item, so the longest should come first.
        """
        results: list[Any] = [None] * len(items)
        waiting = iter(range(len(items)))

        def work(start: int, stop: int) -> None:
            for i in waiting:
                results[i] = function(items[i])

        self.split(work, len(items), self.workers(flops))
        return results

    # Indexing and small statistics

    def arange(self, start: int, stop: int) -> Array:
        return self.xp.arange(start, stop, dtype=self.xp.int64, device=self.device)

    def take(self, array: Array, rows: Array) -> Array:
        """``array[rows]`` for a vector of positions."""
        return self.xp.take(array, rows, axis=0)

    def bincount(self, codes: Array, weight: Array, n_bins: int) -> Array:
        """The total float64 weight of each code."""
        total, step = self.zeros((n_bins,)), max(1, self.block_bytes // (8 * n_bins))
        for start in range(0, codes.shape[0], step):
            rows = slice(start, min(start + step, codes.shape[0]))
            is_member = self.arange(0, n_bins)[:, None] == codes[rows]
            total += self.cast(is_member, "float64") @ weight[rows]
        return total

    def nonzero_or_one(self, array: Array) -> Array:
        """A divisor: the array with 1 for each entry that is not above 0."""
        return self.xp.where(array > 0, array, 1.0)

    def interp(self, x: Array, knots: Array, values: Array) -> Array:
        """``numpy.interp`` for a vector x, in float64."""
        xp, last = self.xp, knots.shape[0] - 1
        after = xp.searchsorted(knots, x, side="right")
        low, high = xp.maximum(after - 1, 0), xp.minimum(after, last)
        start, first = self.take(knots, low), self.take(values, low)
        gap = self.nonzero_or_one(self.take(knots, high) - start)
        return first + (self.take(values, high) - first) / gap * (x - start)

    # Columns. X is a matrix of any layout and real dtype, and the arithmetic is in float64.

    def measure_columns(self, X: Array) -> moments.Moments:
        return moments.measure_columns(self, X)

    def all_finite(self, X: Array) -> bool:
        return bool(self.xp.all(self.xp.isfinite(X)))

    def code_columns(self, X: Array, codes: ColumnCodes) -> Array:
        return codes.apply(self.cast(X, "float64"), self.xp)

    def map_columns(self, X: Array, steps: ColumnMap, out: Array | None = None) -> Array:
        """The mapped rows: in float64, or in `out`, which may be a range of columns."""
        Z = steps.apply(self.cast(X, "float64"), self.xp)
        if out is None:
            return Z
        out[...] = self.cast(Z, self.dtype_of(out))
        return out

    # Hidden nodes

    def load_nodes(self, nodes: NodeArrays, dtype: str) -> Any:
        """Prepare host or device nodes for ``activate``, ``features`` and ``predict``."""
        load = self.upload if isinstance(nodes.vector, np.ndarray) else self.cast
        return NodeArrays(nodes.activation, load(nodes.matrix, dtype), load(nodes.vector, dtype))

    def activate(self, products: Array, nodes: Any, squares: Array | None = None) -> Array:
        """Return the nodes' outputs from ``products = Z @ matrix``, which may be overwritten.

        Radial nodes also need `squares`, the squared norms of the rows of Z.
        """
        xp, function = self.xp, nodes.activation.portable
        if not nodes.activation.is_radial:
            return function(xp, products + nodes.vector)
        assert squares is not None
        distances = squares[:, None] - 2 * products + xp.sum(nodes.matrix**2, axis=0)
        return function(xp, -xp.clip(distances, min=0.0) / nodes.vector**2)

    def features(self, Z: Array, nodes: Any, out: Array, shift: Array | None = None) -> None:
        """``out <- nodes(Z) - shift``, all in the dtype that the nodes were loaded in.

        Z is (n, d). `out` is (n, n_nodes) and may be a range of columns of a wider matrix.
        """
        squares = self.xp.sum(Z * Z, axis=1) if nodes.activation.is_radial else None
        H = self.activate(Z @ nodes.matrix, nodes, squares)
        out[...] = H if shift is None else H - shift

    def predict(self, Z: Array, nodes: Any, coef: Array) -> Array:
        """Return ``nodes(Z) @ coef.T``, of shape (n, K), for `coef` of shape (K, n_nodes).

        Z may be far taller than a block: the working memory stays near ``block_bytes``.
        """
        n_rows, n_nodes, dtype = Z.shape[0], coef.shape[1], self.dtype_of(Z)
        result = self.empty((n_rows, coef.shape[0]), dtype)
        step = max(1, self.block_bytes // (8 * n_nodes))
        for start in range(0, n_rows, step):
            stop = min(start + step, n_rows)
            H = self.empty((stop - start, n_nodes), dtype)
            self.features(Z[start:stop, :], nodes, H)
            result[start:stop, :] = H @ coef.T
        return result

    def load_filters(self, filters: Filters) -> Any:
        """Prepare host filters for ``convolve``."""
        return filters

    def convolve(
        self, Z: Array, lengths: Array, filters: Any, out: Array, shift: Array | None = None
    ) -> None:
        """``out <- nodes(Z) - shift``, for convolutional nodes, in float32.

        Row i of Z holds a series of ``lengths[i] >= 1`` times (int64), and then anything. `out` may
        be a range of columns of a wider matrix.
        """
        convolve(self, Z, lengths, filters, out, shift)

    def fusable(self, nodes: Any) -> Any:
        """Loaded nodes as a ``FusedBlock`` holds them, or None if the backend takes none.

        ``sweep``, ``sketch`` and ``integer_syrk`` then take such a block in place of a matrix.
        """
        return None

    # Dense linear algebra

    def matmul(self, A: Array, B: Array) -> Array:
        """``A @ B``, for a tall A. Unlike the operator, it uses all cores inside ``exclusive``."""
        return A @ B

    def syrk(self, A: Array, out: Array, *, outer: bool = False) -> None:
        """``out += A.T @ A``, or ``A @ A.T`` if `outer`, in the lower triangle.

        Both have one dtype. A may be a range of columns of a wider matrix.
        """
        out += A @ A.T if outer else A.T @ A

    def integer_syrk(self, A: Array, out: Array, bits: int) -> Array:
        """``syrk`` of a float32 matrix that is first rounded to integers of 8 or 16 `bits`.

        Each run of rows has a unit for each column: the least that divides its largest entry, and
        at which neither an integer nor a 32-bit sum of products overflows. Returns the sum of each
        column's squared rounding errors, in float64. A column that is not finite gives NaN.
        """
        xp, run, errors = self.xp, _INTEGER_RUN_BITS // bits, self.zeros((A.shape[1],))
        for start in range(0, A.shape[0], run):
            rows = self.cast(A[start : min(start + run, A.shape[0]), :], "float64")
            largest = self.nonzero_or_one(xp.max(xp.abs(rows), axis=0))
            length = self.nonzero_or_one(xp.sqrt(xp.sum(rows * rows, axis=0)))
            steps = xp.clip(xp.floor(_LONGEST_COLUMN * largest / length), max=2.0 ** (bits - 1) - 1)
            rounded = xp.round(rows * (steps / largest)) * (largest / steps)
            errors += xp.sum((rows - rounded) ** 2, axis=0)
            out += self.cast(rounded.T @ rounded, "float32")
        return errors

    def symmetric(self, A: Array) -> Array:
        """Return the symmetric matrix that has A's lower triangle."""
        return self.xp.tril(A) + self.xp.tril(A, k=-1).mT

    def cholesky(
        self, A: Array, diagonal: np.ndarray, dtype: str, *, overwrite: bool = False
    ) -> Array | None:
        """Factor ``A + diag(diagonal)`` in `dtype`. Return None if it is not positive definite.

        A may be a corner of a larger matrix, and is left as it is unless `overwrite` allows
        otherwise. Only the lower triangle of the factor is defined.
        """
        xp = self.xp
        eye = xp.eye(A.shape[0], dtype=xp.float64, device=self.device)
        shifted = self.symmetric(A) + eye * self.upload(diagonal, "float64")
        try:
            factor = xp.linalg.cholesky(self.cast(shifted, dtype))
        except np.linalg.LinAlgError:
            return None
        return factor if bool(xp.all(xp.isfinite(factor))) else None

    def queue_cholesky(self, A: Array, diagonal: np.ndarray, dtype: str) -> Array | None:
        """``cholesky`` without a wait. A failure may then show only as a factor whose solves give
        values that are not finite."""
        return self.cholesky(A, diagonal, dtype)

    def solve_triangular(self, factor: Array, B: Array, *, transposed: bool = False) -> Array:
        """Solve ``F x = b``, or ``F.T x = b``, for each row b of B. B is left as it is.

        F is the lower triangle of `factor`. Both have one dtype, and either may be a slice.
        """
        lower = self.xp.tril(factor)
        return self.contiguous(self.xp.linalg.solve(lower.T if transposed else lower, B.T).T)

    def eigh(self, A: Array) -> tuple[Array, Array]:
        """Return the ascending eigenvalues of a symmetric matrix, and eigenvectors as columns."""
        values, vectors = self.xp.linalg.eigh(self.symmetric(A))
        return values, vectors

    def qr(self, A: Array) -> Array:
        """Return R of the thin QR factorisation, of shape (min(A.shape), A.shape[1])."""
        return self.xp.linalg.qr(A)[1]

    def svd(self, A: Array) -> tuple[Array, Array, Array]:
        """Return the thin SVD (U, s, Vt) of a matrix that is not much taller than wide."""
        return self.xp.linalg.svd(A, full_matrices=False)

    # Tensor cores. Only these methods see float16, so the array library must have that dtype.

    def has_tensor_cores(self) -> bool:
        """Whether the methods below run on tensor cores, which have passed their check."""
        return False

    def half_block(self, n_rows: int, width: int) -> Array:
        """Zeros in float16, with at least `width` columns."""
        return self.zeros((n_rows, self.half_width(width)), "float16")

    @staticmethod
    def half_width(width: int) -> int:
        return width + -width % _HALF_PADDING

    def store_half(self, A: Array, out: Array, rescaling: Rescaling) -> None:
        """``out <- rescaling(A)``, in float16. Overflow silently gives infinity."""
        with np.errstate(over="ignore", invalid="ignore"):
            A = (A if rescaling.shift is None else A - rescaling.shift) * rescaling.scale
            if rescaling.root is not None:
                A *= rescaling.root[:, None]
            out[...] = self.cast(A, "float16")

    def half_features(self, Z: Array, nodes: Any, out: Array, rescaling: Rescaling) -> None:
        """``store_half`` of ``nodes(Z)``, for float32 nodes. Their products may be in TF32."""
        H = self.empty(out.shape, "float32")
        self.features(Z, nodes, H)
        self.store_half(H, out, rescaling)

    def half_syrk(self, A: Array, out: Array) -> None:
        """``syrk`` from a float16 A into a float32 `out`."""
        with np.errstate(invalid="ignore"):
            self.syrk(self.cast(A, "float32"), out)

    # Iterative solvers

    def sketch(self, S: Array, A: Array, buckets: np.ndarray, signs: np.ndarray) -> None:
        """``S[buckets[i]] += signs[i] * A[i]`` for every row i of A.

        `buckets` (int64, all different) and `signs` (±1, in A's dtype) are host arrays.
        """
        # The array API has no scatter, so every bucket gathers a row, with weight 0 if unused.
        source, weight = np.zeros(S.shape[0], np.int64), np.zeros((S.shape[0], 1), signs.dtype)
        source[buckets], weight[buckets, 0] = np.arange(len(buckets)), signs
        S += self.xp.take(A, self.upload(source), axis=0) * self.upload(weight)

    def sweep(self, A: Array, V: Array, U: Array, scale: Array, mask: Array | None) -> Array:
        """The half of a Lanczos step that reads A, (n, m), for K recurrences at once.

        ``U <- mask * (V @ A.T - scale[:, None] * U)``, in place. Returns a float64 array of shape
        (K, m + 1): ``U @ A`` and, in the last column, the squared norm of each row of U.

        V is (K, m) and `scale` (K,). U and `mask` (zeros and ones) are (K, n) and may be ranges
        of columns of wider arrays of one shape. All have A's dtype.
        """
        xp = self.xp
        P = V @ A.T - scale[:, None] * U
        P = P if mask is None else P * mask
        U[...] = P
        squares = xp.sum(self.cast(P, "float64") ** 2, axis=1, keepdims=True)
        return xp.concat([self.cast(P @ A, "float64"), squares], axis=1)

    def next_direction(self, swept: Array, V: Array, floor: Array) -> tuple[Array, Array]:
        """Finish a sweep: return ``Aᵀu - gamma v``, (K, m), and gamma, (K,), all in float64.

        gamma is the norm of a row of ``sweep``'s U, and u is that row normalised. Where gamma is at
        most `floor`, (K,), the recurrence has broken down and both results are zero.
        """
        xp = self.xp
        gamma = xp.sqrt(swept[:, -1])
        alive = gamma > floor
        gamma = xp.where(alive, gamma, xp.zeros_like(gamma))
        inverse = self.cast(alive, "float64") / xp.where(alive, gamma, xp.ones_like(gamma))
        return swept[:, :-1] * inverse[:, None] - gamma[:, None] * V, gamma

    def orthonormalize(
        self, basis: Array, count: int, vectors: Array, floor: Array
    ) -> tuple[Array, Array]:
        """Extend K orthonormal bases, (K, capacity, n), by one vector each, (K, n).

        Each vector is projected twice off the first `count` rows of its basis, scaled to length 1
        and stored as row `count`. Returns the summed projections, (K, count), and the length
        before scaling, (K,). Where that is at most `floor`, (K,), the stored row and the length
        are zero. All arrays have one dtype, and `vectors` may be overwritten.
        """
        xp = self.xp
        Q, rest = basis[:, :count, :], vectors[:, None, :]
        total = self.zeros((basis.shape[0], 1, count), self.dtype_of(basis))
        for _ in range(2 if count else 0):
            projections = rest @ xp.matrix_transpose(Q)
            rest = rest - projections @ Q
            total += projections
        length = xp.sqrt(xp.sum(rest[:, 0, :] ** 2, axis=1))
        alive = length > floor
        inverse = xp.astype(alive, length.dtype) / xp.where(alive, length, xp.ones_like(length))
        basis[:, count, :] = rest[:, 0, :] * inverse[:, None]
        return total[:, 0, :], xp.where(alive, length, xp.zeros_like(length))

    def greville_update(self, q: Array, residual: Array, leverage: Array) -> Array:
        """Update a least-squares fit for the new basis vector q, (n,), of length 1 or 0.

        ``t = residual @ q``, ``residual -= outer(t, q)`` and ``leverage += q[:N]²``, in place.
        `residual` is (K, n) and `leverage` (N,) with N <= n: the entries past N belong to a ridge
        penalty. Returns K + 2 float64 numbers: t, then the sums over the first N entries of the
        squared residuals and of the squared leave-one-out residuals,
        ``residual / max(1 - leverage, eps)``.
        """
        xp, n_rows = self.xp, leverage.shape[0]
        t = residual @ q
        residual -= t[:, None] * q
        leverage += q[:n_rows] ** 2
        squares = xp.sum(self.cast(residual[:, :n_rows], "float64") ** 2, axis=0)
        divisor = xp.clip(1 - self.cast(leverage, "float64"), min=float(xp.finfo(q.dtype).eps))
        errors = xp.stack([xp.sum(squares), xp.sum(squares / divisor**2)])
        return xp.concat([self.cast(t, "float64"), errors])
