"""Data that is not one array in memory: HDF5 files, a Dask cluster and a stream of batches.

Every job is Friedman #1 with 20 inputs and 1,000 nodes.
"""

import tempfile
from pathlib import Path

import pytest

from bench.fixed import choices, ours
from bench.peers import Hpelm, guarded, require, require_memory, svd_note
from bench.tables import share, speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, draw_nodes, friedman, friedman_rows
from bench.timing import in_fresh_process, measure
from gpuelm import ELMRegressor

CHUNK, BATCH = 25_000, 100
FINAL, EVERY = "100,000 rows in batches of 100", "20,000 rows, predicting after each batch"
STREAMERS = ("gpuelm", "gpuelm-defaults", "scikit-elm")


def _setting(quick):
    """A task to score on, and the nodes."""
    task = friedman(QUICK_ROWS if quick else 10_000)
    return task, draw_nodes(task.X, QUICK_NODES if quick else 1000)


@pytest.fixture(scope="module")
def hdf5_rows(pytestconfig, quick):
    return 5000 if quick else pytestconfig.getoption("hdf5_rows")


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


def _write_files(folder, n_rows):
    """X and y in float64, a file each, as hpelm wants them."""
    h5py = require("h5py")
    with h5py.File(folder / "X.h5", "w") as inputs, h5py.File(folder / "y.h5", "w") as outputs:
        X = inputs.create_dataset("data", (n_rows, 20), "f8")
        y = outputs.create_dataset("data", (n_rows, 1), "f8")
        for start in range(0, n_rows, CHUNK):
            rows = slice(start, start + CHUNK)
            X[rows], y[rows, 0] = friedman_rows(min(CHUNK, n_rows - start), seed=start)


def _fit_files(model, folder, quick, time_limit):
    (task, nodes), paths = _setting(quick), [str(folder / name) for name in ("X.h5", "y.h5")]
    if model == "hpelm":
        with guarded(model, time_limit) as printed:
            peer = Hpelm(nodes).build(20, 1, "HPELM")
            found = measure(lambda: peer.train(*paths, "r"), budget=0)
            predicted, note = peer.project(task.X_test) @ peer.nnet.get_B(), svd_note(printed)
    else:
        ours(draw_nodes(task.X, 20)).fit(task.X[:300], task.y[:300])
        with require("h5py").File(paths[0]) as inputs, require("h5py").File(paths[1]) as outputs:
            X, y = inputs["data"], outputs["data"]
            if model == "gpuelm-in-memory":
                X, y = X[:], y[:]
            found = measure(lambda: ours(nodes).fit(X, y), budget=0)
        predicted, note = found.result.predict(task.X_test), choices(found.result)
    peak = found.before and found.before + found.peak
    return {"seconds": found.times[0], "peak": peak, "score": task.score(predicted), "note": note}


@pytest.mark.parametrize("model", ["gpuelm", "gpuelm-in-memory", "hpelm"])
def test_hdf5(model, folder, hdf5_rows, record, quick, pytestconfig):
    record(part="hdf5", job=f"HDF5, {hdf5_rows:,} rows", model=model, rows=hdf5_rows)
    if model == "gpuelm-in-memory":
        require_memory(200 * hdf5_rows)
    if not (folder / "y.h5").exists():
        _write_files(folder, hdf5_rows)
    record(
        **in_fresh_process(_fit_files, model, folder, quick, pytestconfig.getoption("time_limit"))
    )


@pytest.mark.parametrize("n_workers", [1, 2])
def test_gpuelm_dask(n_workers, timed, record, quick):
    n_chunks, size = (4, QUICK_ROWS) if quick else (16, CHUNK)
    name = "gpuelm" if n_workers == 1 else "gpuelm-2-workers"
    record(part="dask", job="Dask, one-thread workers", model=name, rows=n_chunks * size)
    dask, arrays, distributed = map(require, ("dask", "dask.array", "distributed"))
    task, nodes = _setting(quick)
    one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": one_thread}),
        distributed.LocalCluster(
            n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers, parts = list(client.nthreads()), []
        for seed in range(n_chunks):
            chunk = client.scatter(
                list(friedman_rows(size, seed=seed)), workers=[workers[seed % n_workers]]
            )
            shapes = (size, 20), (size,)
            parts.append(
                [arrays.from_delayed(*pair, "f8") for pair in zip(chunk, shapes, strict=True)]
            )
        X, y = (arrays.concatenate(column) for column in zip(*parts, strict=True))
        ours(draw_nodes(task.X, 20)).fit(X, y)
        model = timed(lambda: ours(nodes).fit(X, y))
    record(score=task.score(model.predict(task.X_test)), peak=None, note=choices(model))


def _streamer(model, nodes):
    if model == "gpuelm":
        return ours(nodes)
    if model == "gpuelm-defaults":
        return ELMRegressor(len(nodes["bias"]), device="cpu", verbose=False, random_state=0)
    return require("skelm").ELMRegressor(n_neurons=len(nodes["bias"]), random_state=0)


def _stream(model, nodes, X, y, predict_each):
    estimator, deferred = _streamer(model, nodes), model == "scikit-elm-deferred"
    options = {"compute_output_weights": False} if deferred else {}
    for start in range(0, len(X), BATCH):
        rows = slice(start, start + BATCH)
        estimator.partial_fit(X[rows], y[rows], **options)
        if predict_each:
            estimator.predict(X[rows])
    if deferred:
        estimator.partial_fit(None, None)
    estimator.predict(X[:BATCH])
    return estimator


@pytest.mark.parametrize(
    ("predict", "model"),
    [("last", model) for model in (*STREAMERS, "scikit-elm-deferred")]
    + [("each", model) for model in STREAMERS],
)
def test_batches(predict, model, timed, record, quick, pytestconfig):
    (task, nodes), each = _setting(quick), predict == "each"
    X, y = friedman_rows(QUICK_ROWS if quick else 20_000 if each else 100_000)
    record(part="batches", job=EVERY if each else FINAL, model=model, rows=len(X))
    with guarded(model, pytestconfig.getoption("time_limit")):
        _stream(model, draw_nodes(X, 20), X[:200], y[:200], each)
        fitted = timed(lambda: _stream(model, nodes, X, y, each))
        record(score=task.score(fitted.predict(task.X_test)))


def report(rows):
    yield (
        '"gpuelm" has every parameter fixed, and the peers are at their defaults. For HDF5 the '
        "peak is the whole process's, and the files are fresh in the page cache."
    )
    yield speeds(rows)
    jobs = rows.values("job", part="hdf5", model="gpuelm")
    files, cluster = rows.where(job=tuple(jobs)), rows.where(part="dask")
    peak = files.most("peak", model="gpuelm") / 1e6
    lines = [
        target("HDF5: peak", peak, "<", 1000, ",.0f", " MB"),
        share("HDF5: speed over in memory", files.speedup("gpuelm", "gpuelm-in-memory"), "≥", 0.8),
        target("HDF5: speed over hpelm.HPELM", files.speedup("gpuelm", "hpelm"), "≥", 2),
        target(
            "Dask: two workers over one", cluster.speedup("gpuelm-2-workers", "gpuelm"), "≥", 1.6
        ),
    ]
    for job, bound in (FINAL, 3), (EVERY, 1):
        for model in "gpuelm", "gpuelm-defaults":
            speedup = rows.where(job=job).speedup(model, "scikit-elm")
            lines.append(target(f"{job}: {model} over scikit-elm", speedup, "≥", bound))
    yield targets(lines)
