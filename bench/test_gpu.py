"""Fits, predictions and operations on a GPU, beside peers by hand. All data is synthetic."""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from bench import operations
from bench.by_hand import InCuml, InCupy, InTorch, filters_in_torch
from bench.fixed import choices, ours
from bench.operations import HALF, share_of_ceiling, time_operation
from bench.peers import NotRun, require, require_memory
from bench.results import Rows
from bench.tables import share, show, speeds, table, target, targets
from bench.tasks import draw_nodes, friedman
from gpuelm import ELMRegressor
from gpuelm.backend import CPU, cuda
from gpuelm.backend.cuda.dense import DenseBackend
from gpuelm.backend.errors import CudaUnavailableError, cuda_is_required
from gpuelm.hidden.filter_draw import draw_filters


@dataclass(frozen=True)
class Job:
    """With no `n_hidden`, a fit at gpuelm's defaults. `home` is where the rows lie."""

    n_rows: int
    n_features: int
    n_hidden: int | None
    n_outputs: int = 1
    stage: str = "fit"
    home: str = "device"

    def __str__(self):
        nodes = f"L = {self.n_hidden:,}" if self.n_hidden else "defaults"
        outputs = f", {self.n_outputs} outputs" * (self.n_outputs > 1)
        return (
            f"{self.stage} {self.n_rows:,} × {self.n_features}{outputs}, {nodes}, {self.home} rows"
        )

    def shrunk(self):
        nodes = self.n_hidden and 20 + self.n_hidden // 1000
        return replace(self, n_rows=200, n_features=min(self.n_features, 70), n_hidden=nodes)


MAIN, DEFAULT = Job(10**6, 20, 4000), Job(10**6, 20, None)
# The longest come last, where a slow card runs out of time.
JOBS = [MAIN, DEFAULT, Job(10**6, 20, 1000), replace(MAIN, stage="predict")]
JOBS += [replace(MAIN, home="host"), Job(60_000, 784, 32_000, 10), Job(10**6, 20, 16_000)]
OURS = {"gpuelm": "auto", "gpuelm, no tensor cores": False}
PEERS = {"CuPy float32": InCupy, "cuML Ridge": InCuml}
PEERS |= {f"PyTorch {name}": partial(InTorch, name) for name in ("float32", "TF32", "float16")}
CEILINGS = operations.CEILINGS | operations.HALF_CEILINGS
OPERATIONS = operations.OPERATIONS | operations.HALF_OPERATIONS
SIZES = operations.Sizes(n_rows=400_000, gram_rows=100_000)
STAND_IN = "the stand-in for CuPy"
_SECONDS, _SECONDS_A_JOB, _MOST_ROUNDS, _EQUAL_SCORE = 220, 15, 5, 0.001
_FIRST_ROWS, _SECONDS_A_PROCESS = 100_000, 45
_task = lru_cache(1)(friedman)


@pytest.fixture(scope="module")
def seconds_left():
    end = time.perf_counter() + _SECONDS
    return lambda: end - time.perf_counter()


@pytest.fixture
def say(capsys, pytestconfig):
    """Prints at once, so that a run that is cut short has shown its results."""

    def say(text):
        with capsys.disabled():
            print("" if pytestconfig.getoption("emulated") else f"\n{text}", end="", flush=True)

    return say


@pytest.fixture(scope="module")
def _cupy_in_force(pytestconfig):
    is_emulated = pytestconfig.getoption("emulated")
    with import_module("tests.harness.standin").installed() if is_emulated else nullcontext():
        yield is_emulated


@pytest.fixture
def cupy(_cupy_in_force, record, monkeypatch):
    """CuPy, with every fallback to the CPU turned into an error."""
    try:
        cuda.device_count()
    except CudaUnavailableError as error:
        if cuda_is_required():
            raise
        if "gpu" not in (record.saved or {}):  # results brought from a GPU machine stay
            record(model="gpuelm", note=f"Skipped: {error}")
        pytest.skip(str(error))
    monkeypatch.setenv("GPUELM_REQUIRE_CUDA", "1")
    record(gpu=STAND_IN if _cupy_in_force else cuda.describe(0))
    return import_module("cupy")


def test_first_fit(cupy, record, quick, say, seconds_left, tmp_path, pytestconfig):
    """Two fresh processes share caches that start empty. Their time counts against the races'."""
    n_rows = 200 if quick else _FIRST_ROWS
    command = [sys.executable, "-m", "bench.first_fit", str(n_rows)]
    command += ["--emulated"] * pytestconfig.getoption("emulated")
    # CUDA_CACHE_PATH is the driver's cache, which NVRTC uses too.
    caches = {"CUPY_CACHE_DIR": str(tmp_path / "cupy"), "CUDA_CACHE_PATH": str(tmp_path / "cuda")}
    environment = os.environ | caches | {"CUPY_CACHE_IN_MEMORY": "0"}
    record(model="gpuelm", first_fits=[])
    for cache in "empty", "full":
        output = subprocess.check_output(
            command, cwd=Path(__file__).parents[1], env=environment, timeout=_SECONDS_A_PROCESS
        )
        seconds = json.loads(output.splitlines()[-1])
        record.row["first_fits"].append({"rows": n_rows, "cache": cache, "stages": seconds})
        figures = ", ".join(f"{stage} {show(value)} s" for stage, value in seconds.items())
        say(f"a fresh process, {cache} kernel cache: {figures} ")


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, "ceiling") for name in CEILINGS]
    + [(name, version) for name in OPERATIONS for version in ("gpuelm", "portable")],
)
def test_operation(name, version, cupy, timed, record, quick, say, seconds_left):
    record(model=version)
    backend, sizes = cuda.get_backend(0), operations.QUICK if quick else SIZES
    require_memory(6 * sizes.n_rows * sizes.n_hidden, backend.available_memory())
    if name.startswith(HALF) and not backend.has_tensor_cores():
        raise NotRun("the card has no tensor cores")
    if version == "portable":
        block_bytes, backend = backend.block_bytes, DenseBackend(cupy, 0)
        backend.block_bytes = block_bytes
    synchronize = cupy.cuda.Device(0).synchronize
    time_operation(name, backend, sizes, timed, record, budget=0.3, synchronize=synchronize)
    say(f"{name}, {version}: {operations.rate(record.row)} ")


def _release_memory(cupy):
    """Each library keeps a pool, which the next one cannot use."""
    cupy.get_default_memory_pool().free_all_blocks()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _to_host(predicted):
    if hasattr(predicted, "cpu"):
        return predicted.cpu().numpy()
    return predicted if isinstance(predicted, np.ndarray) else predicted.get()


def _seconds(cupy, function):
    cupy.cuda.Device(0).synchronize()
    start = time.perf_counter()
    function()
    cupy.cuda.Device(0).synchronize()
    return time.perf_counter() - start


@pytest.mark.parametrize("model", ["gpuelm", "PyTorch"])
def test_series(model, cupy, record, quick, say, pytestconfig):
    """Convolutional nodes alone. The note gives the share of them that agree with the CPU's."""
    n_series, length, n_nodes = (20, 40, 200) if quick else (10_000, 500, 10_000)
    job = f"{n_nodes:,} convolutional nodes on {n_series:,} series of length {length}"
    rng, backend = np.random.default_rng(0), cuda.get_backend(0)
    Z = rng.standard_normal((n_series, length), np.float32).cumsum(axis=1) / 10
    nodes = draw_filters(Z, 1, n_nodes, rng)
    record(model=model)
    if model == "gpuelm":
        function = partial(nodes.on(backend, "float32").outputs, cupy.asarray(Z))
    else:
        device = "cpu" if pytestconfig.getoption("emulated") else "cuda"
        if device == "cuda" and not require("torch").cuda.is_available():
            raise NotRun("this PyTorch has no CUDA")
        series = require("torch").tensor(Z, device=device)
        function = partial(filters_in_torch, series, nodes.filters, backend.available_memory())
    some = slice(None, None, n_series // 20)
    found, expected = _to_host(function()[some]), nodes.on(CPU, "float32").outputs(Z[some])
    agreement = np.isclose(found, expected, atol=1e-4).mean()
    seconds = min(_seconds(cupy, function) for _ in range(3))
    row = {"job": job, "model": model, "rows": n_series, "note": f"{agreement:.2%} agree"}
    record(race=[row | {"seconds": seconds}])
    say(f"{job}: {model}: {show(seconds)} s, {row['note']} ")
    _release_memory(cupy)
    assert agreement > 0.999 or model != "gpuelm"  # PyTorch convolves in TF32


def _enter(model, job, task, nodes, X, y, cupy):
    """Fit once, which compiles the kernels. Return the function to time, and the model's row."""
    if model in PEERS:
        estimator = PEERS[model](cupy, nodes, cuda.get_backend(0).available_memory())
    elif nodes:
        estimator = ours(nodes, device="cuda:0", tensor_cores=OURS[model])
    else:
        estimator = ELMRegressor(device="cuda:0", tensor_cores=OURS[model], random_state=0)
        estimator.set_params(verbose=False, n_hidden=min(1000, job.n_rows // 8))
    predicted = _to_host(estimator.fit(X, y).predict(task.X_test.astype("float32")))
    if not np.isfinite(predicted).all():
        raise NotRun("its predictions are not finite")
    row = {"score": task.score(predicted), "note": choices(estimator) if model in OURS else ""}
    return partial(estimator.fit, X, y) if job.stage == "fit" else partial(
        estimator.predict, X
    ), row


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_race(job, cupy, record, quick, say, seconds_left):
    job, backend = job.shrunk() if quick else job, cuda.get_backend(0)
    task = _task(job.n_rows, job.n_features, job.n_outputs)
    X, y = (array.astype("float32") for array in (task.X, task.y))
    X, y = (cupy.asarray(X), cupy.asarray(y)) if job.home == "device" else (X, y)
    nodes = job.n_hidden and draw_nodes(task.X, job.n_hidden)
    rows, functions, faults = {}, {}, []
    record(race=[])

    run = partial(_seconds, cupy)
    # A fit in float32 takes about this long, from the time of a product of a thousandth its size.
    A = backend.zeros((job.n_rows // 10, (job.n_hidden or 1000) // 10), "float32")
    slowest = 0 if quick else 1000 * min(run(lambda: A.T @ A) for _ in range(2))
    for model in [*OURS, *(PEERS if nodes else ())]:
        row = rows[model] = {"job": str(job), "model": model, "rows": job.n_rows}
        record.row["race"].append(row)
        try:
            if seconds_left() < 2 * slowest:
                raise NotRun("out of time")
            _release_memory(cupy)
            functions[model], found = _enter(model, job, task, nodes, X, y, cupy)
            row |= found | {"seconds": run(functions[model])}
        except Exception as error:
            functions.pop(model, None)
            row["note"] = str(error) if isinstance(error, NotRun) else f"failed: {error!r:.200}"
            faults += [error] * (model in OURS and not isinstance(error, NotRun))
        figures = f"{show(row.get('seconds'))} s, R² {show(row.get('score'), '.4f')}"
        say(f"{job}: {model}: {figures} {row['note']} ")

    # More rounds, taking turns. Each timed call follows one that has filled its library's pool.
    a_round = 2 * sum(rows[model]["seconds"] for model in functions) or math.inf
    for _ in range(min(_MOST_ROUNDS, int(min(_SECONDS_A_JOB, seconds_left()) // a_round))):
        for model, function in () if quick else functions.items():
            _release_memory(cupy)
            function()
            rows[model]["seconds"] = min(rows[model]["seconds"], run(function))
    if faults:
        raise faults[0]


def _targets(rows, races):
    main = races.where(job=str(MAIN))
    is_equal = main.most("score", model="gpuelm") >= main.most("score") - _EQUAL_SCORE
    speedup = main.speedup("gpuelm", "PyTorch TF32") if is_equal else math.nan
    seconds = races.least("seconds", job=str(DEFAULT), model="gpuelm")
    half_share = share_of_ceiling(rows, "half-gram", "gpuelm")
    yield target(f"{MAIN}: speed over PyTorch in TF32, at an equal score", speedup, "≥", 2)
    yield target(str(DEFAULT), seconds, "<", 0.1, ".3f", " s")
    yield share("the float16 Gram matrix, of the half-precision ceiling", half_share, "≥", 0.6)


def _first_fits(rows, has_times):
    for runs in filter(None, rows.values("first_fits")):
        yield f"Seconds in a fresh process, at the defaults on {runs[0]['rows']:,} × 20 host rows:"
        lines = []
        for run in runs:
            times = [show(seconds if has_times else None) for seconds in run["stages"].values()]
            lines.append([run["cache"], *times])
        yield table(["kernel cache", *runs[0]["stages"]], lines)


def report(rows):
    races = Rows(row for race in rows.values("race") for row in race)
    if not (gpus := rows.distinct("gpu")):
        yield rows[0]["note"]
    elif STAND_IN in gpus:
        ran = len(rows.values("seconds") + races.values("seconds"))
        yield f"{ran} cases ran on {STAND_IN}, on the CPU. Their times say nothing of a GPU."
        lines = ([r["job"], r["model"], show(r.get("score"), ".4f"), r["note"]] for r in races)
        yield table(["job", "model", "test R²", "note"], lines)
        yield from _first_fits(rows, has_times=False)
    else:
        yield gpus[-1]
        yield from _first_fits(rows, has_times=True)
        yield speeds(races, memory=False)
        yield '"gpuelm" uses our kernels and gemmEx, and "portable" only CuPy on the same GPU.'
        yield operations.shares_table(rows)
        gains = ((name, rows.where(job=name).speedup("gpuelm", "portable")) for name in OPERATIONS)
        lines = ([name, show(gain, ".2f", "×")] for name, gain in gains)
        yield table(["operation", "speed of fused over portable"], lines)
        yield targets(_targets(rows, races))
