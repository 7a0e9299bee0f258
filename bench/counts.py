"""``python -m bench.counts``: what the large fit asks of a GPU, counted on CuPy's stand-in.

The real launch code runs. The three kernels that pass over H would take the emulator hours at this
size, so their launches are counted and NumPy supplies their results. Nothing here is a time.
"""

import os
from collections import Counter
from unittest import mock

from bench.fixed import choices, ours
from bench.tables import table
from bench.tasks import draw_nodes, friedman
from gpuelm.backend.cpu import CPU
from gpuelm.backend.cuda.backend import CudaBackend
from gpuelm.backend.nodes import NodeArrays
from tests.harness import standin
from tests.harness.standin.array import unwrap, wrap
from tests.harness.standin.libraries import RawKernel

N_ROWS, N_HIDDEN = 200_000, 4000
traffic = Counter()


def _features(Z, nodes, out, shift=None):
    loaded = CPU.load_nodes(
        NodeArrays(nodes.activation, *unwrap((nodes.matrix, nodes.vector))), "float32"
    )
    CPU.features(unwrap(Z), loaded, unwrap(out), unwrap(shift))
    traffic["features: bytes of H written"] += out.nbytes


def _sketch(S, A, buckets, signs):
    CPU.sketch(unwrap(S), unwrap(A), buckets, signs)
    traffic["sketch: bytes of H read"] += A.nbytes


def _sweep(A, *rest):
    traffic["sweep: bytes of H read"] += A.nbytes
    return wrap(CPU.sweep(unwrap(A), *unwrap(rest)))


def _count_only(kernel, grid, block, arguments):
    standin.COUNTERS.launches[kernel._kernel.instance] += 1


def _by_numpy(name, compute):
    launch = getattr(CudaBackend, name)

    def operation(backend, *arguments):
        with mock.patch.object(RawKernel, "__call__", _count_only):
            launch(backend, *arguments)
        return compute(*arguments)

    return mock.patch.object(CudaBackend, name, operation)


def main():
    os.environ["GPUELM_REQUIRE_CUDA"] = "1"
    task = friedman(N_ROWS)
    with (
        standin.installed() as counters,
        mock.patch.object(CudaBackend, "available_memory", lambda _: 16 * 10**9),
    ):
        model = ours(draw_nodes(task.X, N_HIDDEN), device="cuda", dtype="float32", solver="sketch")
        model.fit(task.X[:8], task.y[:8])  # the kernels' first-use checks need the emulator
        counters.reset()
        with (
            _by_numpy("features", _features),
            _by_numpy("sketch", _sketch),
            _by_numpy("sweep", _sweep),
        ):
            model.set_params(solver="auto", dtype="auto").fit(task.X, task.y)
    score = task.score(model.set_params(device="cpu").predict(task.X_test))
    print(f"{N_ROWS:,} rows, {N_HIDDEN:,} nodes: {choices(model)}, test R² {score:.4f}\n")
    counts = {
        **{f"launches of {name}": count for name, count in counters.launches.items()},
        "host syncs": counters.syncs,
        "bytes uploaded": counters.bytes_up,
        "bytes downloaded": counters.bytes_down,
        **traffic,
    }
    print(table(["", "count"], ([name, f"{count:,}"] for name, count in counts.items())))


if __name__ == "__main__":
    main()
