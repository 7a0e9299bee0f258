"""Fits, predictions and operations on a GPU, beside CuPy by hand. All data is synthetic."""

from contextlib import nullcontext
from functools import lru_cache
from importlib import import_module

import pytest

from bench import operations
from bench.fixed import ALPHA, choices, ours
from bench.operations import CEILINGS, OPERATIONS, time_operation
from bench.peers import NotRun, require_memory
from bench.results import Rows
from bench.tables import show, speeds, table
from bench.tasks import draw_nodes, friedman
from gpuelm.backend import cuda
from gpuelm.backend.cuda.dense import DenseBackend
from gpuelm.backend.errors import CudaUnavailableError, cuda_is_required

# Rows, inputs and nodes.
JOBS = [(200_000, 20, 4000), (1_000_000, 20, 1000), (50_000, 784, 4000)]
SIZES = operations.Sizes(n_rows=400_000, gram_rows=100_000)
STAND_IN = "the stand-in for CuPy"
_task = lru_cache(1)(friedman)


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


class ByHand:
    """Ridge regression on sigmoid features in float32, written in CuPy with H held whole."""

    def __init__(self, cupy, nodes):
        self.cupy = cupy
        self.weights = cupy.asarray(nodes["weights"].astype("float32"))
        self.bias = cupy.asarray(nodes["bias"].astype("float32"))

    def _features(self, X):
        """sigmoid(z) - 1/2, as tanh(z/2)/2 with the outer half left to the caller."""
        H = self.cupy.asarray(X) @ (self.weights / 2)
        H += self.bias / 2
        return self.cupy.tanh(H, out=H)

    def fit(self, X, y):
        cupy, H, y = self.cupy, self._features(X), self.cupy.asarray(y)
        means = H.mean(axis=0)
        H -= means
        gram = H.T @ H + 4 * ALPHA * cupy.eye(H.shape[1], dtype="float32")
        self.coef = cupy.linalg.solve(gram, H.T @ (y - y.mean()))
        self.intercept = y.mean() - means @ self.coef
        return self

    def predict(self, X):
        result = self._features(X) @ self.coef + self.intercept
        return result if isinstance(X, self.cupy.ndarray) else self.cupy.asnumpy(result)


@pytest.mark.parametrize("model", ["gpuelm", "by-hand-cupy"])
@pytest.mark.parametrize("stage", ["fit", "predict"])
@pytest.mark.parametrize("home", ["host", "device"])
@pytest.mark.parametrize(("n_rows", "n_features", "n_hidden"), JOBS)
def test_model(n_rows, n_features, n_hidden, home, stage, model, cupy, timed, record, quick):
    if quick:
        n_rows, n_features, n_hidden = n_rows // 1000, min(n_features, 70), n_hidden // 100
    job = f"{stage} {n_rows:,} × {n_features}, L = {n_hidden:,}, data on the {home}"
    record(job=job, model=model, rows=n_rows)
    task = _task(n_rows, n_features)
    X, y, X_test = (array.astype("float32") for array in (task.X, task.y, task.X_test))
    if home == "device":
        X, y = cupy.asarray(X), cupy.asarray(y)
    nodes = draw_nodes(task.X, n_hidden)
    if model == "gpuelm":
        estimator = ours(nodes, device="cuda:0")
    else:
        require_memory(5 * n_rows * n_hidden, cuda.get_backend(0).available_memory())
        estimator = ByHand(cupy, nodes)
    # A whole untimed fit, as the solver decides which kernels have to be compiled.
    predicted = estimator.fit(X, y).predict(X_test)
    function = (lambda: estimator.fit(X, y)) if stage == "fit" else (lambda: estimator.predict(X))
    timed(function, budget=1.0, synchronize=cupy.cuda.Device(0).synchronize)
    try:
        record(score=task.score(predicted), note=choices(estimator) if model == "gpuelm" else "")
    except ValueError as error:
        if model == "gpuelm":
            raise
        raise NotRun("its predictions are not finite") from error


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, "ceiling") for name in CEILINGS]
    + [(name, version) for name in OPERATIONS for version in ("gpuelm", "portable")],
)
def test_operation(name, version, cupy, timed, record, quick):
    record(model=version)
    backend, sizes = cuda.get_backend(0), operations.QUICK if quick else SIZES
    require_memory(6 * sizes.n_rows * sizes.n_hidden, backend.available_memory())
    if version == "portable":
        block_bytes, backend = backend.block_bytes, DenseBackend(cupy, 0)
        backend.block_bytes = block_bytes
    synchronize = cupy.cuda.Device(0).synchronize
    time_operation(name, backend, sizes, timed, record, budget=1.0, synchronize=synchronize)


def report(rows):
    if not (gpus := rows.distinct("gpu")):
        yield rows[0]["note"]
    elif STAND_IN in gpus:
        ran = len(rows.values("seconds"))
        yield f"{ran} cases ran on {STAND_IN}, on the CPU. Their times say nothing of a GPU."
        scored = (row for row in rows if "score" in row)
        lines = ([row["job"], row["model"], show(row["score"], ".4f")] for row in scored)
        yield table(["job", "model", "test R²"], lines)
    else:
        yield gpus[-1]
        yield speeds(Rows(row for row in rows if "rows" in row), memory=False)
        yield '"gpuelm" uses the fused kernels, and "portable" only CuPy on the same GPU.'
        yield operations.shares_table(rows)
        gains = ((name, rows.where(job=name).speedup("gpuelm", "portable")) for name in OPERATIONS)
        lines = ([name, show(gain, ".2f", "×")] for name, gain in gains)
        yield table(["operation", "speed of fused over portable"], lines)
