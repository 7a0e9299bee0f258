"""Each backend operation alone, and the machine's ceilings that they are compared with.

A builder takes a backend and sizes. It returns the function to time and the work that it does: in
floating-point operations, in bytes that must be read, or in exponentials.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.tables import show, table
from bench.tasks import draw_nodes, friedman_rows
from gpuelm._progress import SILENT
from gpuelm.backend import FusedBlock, Rescaling
from gpuelm.backend.cpu import variants
from gpuelm.hidden.nodes import AdditiveNodes
from gpuelm.linalg.krylov.recurrence import Recurrence
from gpuelm.linalg.operators import Hashing

RANK_K, BANDWIDTH, EXP, HALF = "rank-k", "bandwidth", "exp", "half"
_UNITS = {RANK_K: "GFLOP/s", BANDWIDTH: "GB/s", EXP: "G exp/s", HALF: "GFLOP/s"}
_SIGMOID_TERMS = 10  # the multiplications of the compiled sigmoid


@dataclass(frozen=True)
class Sizes:
    """H is `n_rows` × `n_hidden`, far larger than any cache. Gram matrices take `gram_rows`."""

    n_rows: int
    gram_rows: int
    n_hidden: int = 2000


QUICK = Sizes(200, 100, 24)


def _random(backend, n_rows, n_columns, dtype="float32"):
    """A matrix of full rank, repeated from a corner where it is large."""
    corner = np.random.default_rng(0).random((min(n_rows, 4096), n_columns), np.float32) - 0.5
    corner, matrix = backend.upload(corner, dtype), backend.empty((n_rows, n_columns), dtype)
    for start in range(0, n_rows, 4096):
        matrix[start : start + 4096] = corner[: n_rows - start]
    return matrix


def _on_all_workers(backend, task, n_rows):
    return lambda: backend.split(task, n_rows, backend.workers())


def _layer(backend, sizes):
    X, _ = friedman_rows(sizes.n_rows)
    nodes = AdditiveNodes("sigmoid", **draw_nodes(X, sizes.n_hidden)).arrays
    return backend.upload(X, "float32"), backend.load_nodes(nodes, "float32")


def rank_k_ceiling(backend, sizes):
    """NumPy hands ``A.T @ A`` to syrk. CuPy hands it to gemm, which does twice the work."""
    A = _random(backend, sizes.gram_rows, sizes.n_hidden)
    return lambda: A.T @ A, A.size * sizes.n_hidden * (1 if backend.name == "cpu" else 2)


def bandwidth_ceiling(backend, sizes):
    A, v = _random(backend, sizes.n_rows, sizes.n_hidden), _random(backend, 1, sizes.n_hidden)[0]
    return lambda: A @ v, A.nbytes


def bandwidth_by_rows(backend, sizes):
    """Some CPUs read one stream faster than the several of a matrix-vector product."""
    A, v = _random(backend, sizes.n_rows, sizes.n_hidden), _random(backend, 1, sizes.n_hidden)[0]
    return _on_all_workers(backend, lambda i, j: np.vecdot(A[i:j], v), sizes.n_rows), A.nbytes


def exp_ceiling(backend, sizes):
    """On a CPU, tiles that stay in cache. On a GPU one large array, so memory may set the rate."""
    tile_rows = 32 if backend.name == "cpu" else sizes.gram_rows
    tile, n_tiles = _random(backend, tile_rows, sizes.n_hidden), sizes.n_rows // tile_rows

    def task(start, stop):
        out = backend.empty(tile.shape, "float32")
        for _ in range(start, stop):
            backend.xp.exp(tile, out=out)

    return _on_all_workers(backend, task, n_tiles), n_tiles * tile.size


def features(backend, sizes):
    (Z, nodes), shift = _layer(backend, sizes), _random(backend, 1, sizes.n_hidden)[0]
    step = backend.block_bytes // (4 * sizes.n_hidden)

    def task(start, stop):
        block = backend.empty((min(step, stop - start), sizes.n_hidden), "float32")
        for first in range(start, stop, step):
            count = min(step, stop - first)
            backend.features(Z[first : first + count], nodes, block[:count], shift)

    return _on_all_workers(backend, task, sizes.n_rows), sizes.n_rows * sizes.n_hidden


def gram(backend, sizes):
    A, step = (
        _random(backend, sizes.gram_rows, sizes.n_hidden),
        backend.block_bytes // (4 * sizes.n_hidden),
    )

    def task(start, stop):
        out = backend.zeros((sizes.n_hidden, sizes.n_hidden), "float32")
        for first in range(start, stop, step):
            backend.syrk(A[first : min(first + step, stop)], out)

    return _on_all_workers(backend, task, sizes.gram_rows), A.size * sizes.n_hidden


def sketch(backend, sizes):
    A, hashing = _random(backend, sizes.n_rows, sizes.n_hidden), Hashing(4 * sizes.n_hidden, 0)

    def task(start, stop):
        S = backend.zeros((hashing.size, sizes.n_hidden), "float32")
        hashing.add(backend, S, iter([(start, A[start:stop])]), SILENT)

    return _on_all_workers(backend, task, sizes.n_rows), A.nbytes


def lanczos_step(backend, sizes):
    """Both products, the reorthogonalisation and the scaling."""
    A, U = _random(backend, sizes.n_rows, sizes.n_hidden), _random(backend, 1, sizes.n_rows)

    def sweep(V, scale):
        V, scale = backend.cast(V, "float32"), backend.cast(scale, "float32")

        def task(start, stop):
            return backend.sweep(A[start:stop], V, U[:, start:stop], scale, None)

        first, *rest = backend.split(task, sizes.n_rows, backend.workers())
        return sum(rest, first)

    started = sweep(backend.zeros((1, sizes.n_hidden)), backend.zeros((1,)) - 1)
    return Recurrence(backend, sweep, started, 1e-7, sizes.n_hidden).step, A.nbytes


def greville_step(backend, sizes):
    """A column projected twice off a float64 basis, which is four reads of it, and the update."""
    n_rows, count = sizes.n_rows, sizes.n_hidden // 8
    basis = backend.zeros((1, count + 1, n_rows))
    basis[0, :count] = _random(backend, count, n_rows, "float64") * math.sqrt(12 / n_rows)
    column, residual = backend.zeros((1, n_rows)) + 1, _random(backend, 1, n_rows, "float64")
    leverage, floor = backend.zeros((n_rows,)), backend.zeros((1,))

    def step():
        backend.orthonormalize(basis, count, column.copy(), floor)
        backend.greville_update(basis[0, count], residual, leverage)

    return step, 4 * 8 * count * n_rows


def predict(backend, sizes):
    (Z, nodes), coef = _layer(backend, sizes), _random(backend, 1, sizes.n_hidden)

    def task(start, stop):
        backend.predict(Z[start:stop], nodes, coef)

    return _on_all_workers(backend, task, sizes.n_rows), sizes.n_rows * sizes.n_hidden


def _fused(backend, sizes, use):
    """Call ``use(block)`` on each worker's rows. The work is the multiply-adds of the features."""
    (Z, nodes), shift = _layer(backend, sizes), _random(backend, 1, sizes.n_hidden)[0]
    block = FusedBlock(Z, backend.fusable(nodes), shift, Z[:, :2])
    function = _on_all_workers(backend, lambda i, j: use(block[i:j, :]), sizes.n_rows)
    return function, sizes.n_rows * sizes.n_hidden * 2 * (Z.shape[1] + _SIGMOID_TERMS)


def fused_predict(backend, sizes):
    coef = _random(backend, 1, sizes.n_hidden)
    kernels = variants.current()
    return _fused(backend, sizes, lambda block: kernels.predict(block.Z, block.nodes, coef))


def fused_sweep(backend, sizes):
    def use(block):
        V, U = _random(backend, 1, block.shape[1]), backend.zeros((1, block.shape[0]), "float32")
        backend.sweep(block, V, U, U[:, 0].copy(), None)

    return _fused(backend, sizes, use)


def fused_sketch(backend, sizes):
    hashing = Hashing(4 * sizes.n_hidden, 0)

    def use(block):
        S = backend.zeros((hashing.size, block.shape[1]), "float32")
        hashing.add(backend, S, iter([(0, block)]), SILENT)

    return _fused(backend, sizes, use)


def integer_gram(backend, sizes, bits):
    """With the rounding and packing of a stored matrix."""
    A = _random(backend, sizes.gram_rows, sizes.n_hidden)

    def task(start, stop):
        backend.integer_syrk(A[start:stop], backend.zeros((sizes.n_hidden,) * 2, "float32"), bits)

    return _on_all_workers(backend, task, sizes.gram_rows), A.size * sizes.n_hidden


def half_ceiling(backend, sizes):
    """CuPy's own product of square float16 matrices."""
    order = backend.half_width(4 * sizes.n_hidden)
    A = _random(backend, order, order, "float16")
    return lambda: A @ A, 2 * order**3


def half_gram(backend, sizes):
    """Twice the usual width. Only the triangle counts as work, though the panels reach past it."""
    width = backend.half_width(2 * sizes.n_hidden)
    A = _random(backend, sizes.gram_rows, width, "float16")
    out = backend.zeros((width, width), "float32")
    return lambda: backend.half_syrk(A, out), A.size * width


def half_features(backend, sizes):
    (Z, nodes), shift = _layer(backend, sizes), _random(backend, 1, sizes.n_hidden)[0]
    out = backend.half_block(sizes.gram_rows, sizes.n_hidden)[:, : sizes.n_hidden]
    rescaling = Rescaling(shift + 1, shift)
    return lambda: backend.half_features(Z[: len(out)], nodes, out, rescaling), out.nbytes


HALF_CEILINGS = {HALF: half_ceiling}
HALF_OPERATIONS = {"half-gram": (half_gram, HALF), "half-features": (half_features, BANDWIDTH)}
CEILINGS = {RANK_K: rank_k_ceiling, BANDWIDTH: bandwidth_ceiling, EXP: exp_ceiling}
OPERATIONS = {
    "features": (features, EXP),
    "gram": (gram, RANK_K),
    "sketch": (sketch, BANDWIDTH),
    "lanczos-step": (lanczos_step, BANDWIDTH),
    "greville-step": (greville_step, BANDWIDTH),
    "predict": (predict, EXP),
}
#: The compiled CPU kernels that have no counterpart above. Their limit is the multipliers' rate.
COMPILED = {
    "fused-predict": (fused_predict, RANK_K),
    "fused-sweep": (fused_sweep, RANK_K),
    "fused-sketch": (fused_sketch, RANK_K),
    "gram-16-bit": (partial(integer_gram, bits=16), RANK_K),
    "gram-8-bit": (partial(integer_gram, bits=8), RANK_K),
}


def time_operation(name, backend, sizes, timed, record, **options):
    """Time an operation, or the ceiling of that name."""
    found = (OPERATIONS | HALF_OPERATIONS | COMPILED).get(name)
    builder, ceiling = found or ((CEILINGS | HALF_CEILINGS)[name], name)
    # As a fit runs them: growth leaves BLAS its threads, and the solvers spread their own work.
    with backend.active() if name in (*CEILINGS, "greville-step") else backend.exclusive():
        function, work = builder(backend, sizes)
        function()
        timed(function, **options)
    record(job=name, ceiling=ceiling, work=work)


def share_of_ceiling(rows, job, model):
    """`rows` also hold the ceilings, under the model "ceiling"."""

    def best(found):
        return found.most("work") / found.least("seconds")

    found = rows.where(job=job, model=model)
    return best(found) / best(rows.where(job=tuple(found.values("ceiling")), model="ceiling"))


def rate(row):
    return f"{row['work'] / row['seconds'] / 1e9:,.2f} {_UNITS[row['ceiling']]}"


def shares_table(rows):
    return table(
        ["operation", "version", "ms", "rate", "share of its ceiling"],
        (
            [
                row["job"],
                row["model"],
                show(1e3 * row["seconds"], ",.2f"),
                rate(row),
                show(
                    share_of_ceiling(rows, row["job"], row["model"]), ".0%", f" of {row['ceiling']}"
                ),
            ]
            for row in rows
            if "work" in row
        ),
    )
