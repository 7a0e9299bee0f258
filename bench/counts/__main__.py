"""``python -m bench.counts``: launches, syncs, bytes and host time of whole fits."""

import os
from collections import Counter
from unittest import mock

from bench.counts.kernels import by_numpy
from bench.counts.meter import Meter
from bench.fixed import choices, ours
from bench.tables import table
from bench.tasks import draw_nodes, friedman
from gpuelm import ELMRegressor
from gpuelm.backend.cuda.backend import CudaBackend
from tests.harness import standin

_ROUNDS = 3


def default(task):
    return ELMRegressor(device="cuda", verbose=False, random_state=0)


def fixed(task):
    return ours(draw_nodes(task.X, 4000), device="cuda")


JOBS = [("default", default, rows) for rows in (24_000, 1_000_000)]
JOBS += [("L = 4,000, alpha fixed", fixed, 1_000_000)]


def count(build, n_rows, meter, counters):
    """The counts of one fit of device rows, and its least host time."""
    task, traffic, seconds = friedman(n_rows), Counter(), []
    model, (X, y) = build(task), (counters.cupy.asarray(a, "float32") for a in (task.X, task.y))
    with by_numpy(meter, traffic):
        for _ in range(_ROUNDS if build is default else 2):
            counters.reset()
            traffic.clear()
            seconds.append(meter.host_seconds(lambda: model.fit(X, y)))
    return {
        "choices": choices(model),
        "test R²": f"{task.score(model.set_params(device='cpu').predict(task.X_test)):.4f}",
        "launches of our kernels": f"{counters.launches.total():,}",
        "CuPy calls that launch": f"{meter.calls:,}",
        "gemmEx calls": f"{counters.gemm_calls.total():,}",
        "TFLOP on tensor cores": f"{counters.gemm_flops.total() / 1e12:.2f}",
        "host syncs": counters.syncs,
        "kB uploaded": f"{counters.bytes_up / 1e3:,.0f}",
        "kB downloaded": f"{counters.bytes_down / 1e3:,.0f}",
        "GB of H moved by our kernels": f"{traffic.total() / 1e9:.2f}",
        "host time, ms": f"{1e3 * min(seconds):.0f}",
    }


def main():
    os.environ["GPUELM_REQUIRE_CUDA"] = "1"
    with (
        Meter().attached() as meter,
        standin.installed() as counters,
        mock.patch.object(CudaBackend, "available_memory", lambda _: 12 * 10**9),
    ):
        columns = {
            f"{name}, {n:,} rows": count(build, n, meter, counters) for name, build, n in JOBS
        }
    names = next(iter(columns.values()))
    print(table(["", *columns], ([name, *(c[name] for c in columns.values())] for name in names)))


if __name__ == "__main__":
    main()
