"""What a first job on a GPU costs, as ``device="auto"`` and the progress bar see it."""

import io
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from gpuelm import ELMRegressor
from gpuelm.backend import CPU, choose_backend, cuda, devices
from gpuelm.backend.cuda import startup
from gpuelm.training import job
from tests.harness import standin
from tests.harness.tools import require_module
from tests.helpers import curved

X, y = curved(80)
ROOT = Path(__file__).parents[2]
A_SECOND = 1e11  # the operations of two cores
STAMP = startup._stamp  # which the stand-in replaces


@pytest.fixture
def cache(emulated, monkeypatch, tmp_path):
    """A new process on two cores. Yields CuPy's cache folder, which is empty."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setattr(devices, "has_wide_vectors", lambda: False)
    with (
        mock.patch.object(CPU, "workers", lambda flops=0: 2),
        mock.patch.object(startup, "_stamp", STAMP),
        standin.cold_start(),
    ):
        yield tmp_path


def chosen(cpu_seconds, n_bytes=0):
    return choose_backend("auto", CPU, cpu_seconds * A_SECOND, n_bytes).name


def fit(**parameters):
    return ELMRegressor(9, alpha=1.0, device="cuda", **parameters).fit(X, y)


def fit_in_an_earlier_process(cache):
    with standin.cold_start():
        fit()
    (cache / "kernel.cubin").touch()


def test_a_cold_gpu_gets_only_the_jobs_that_outlast_its_start(cache):
    assert chosen(8) == "cpu"
    assert cuda.devices.existing_backend() is None
    assert chosen(10) == "cuda:0"


def test_a_full_cache_spares_the_compiling(cache):
    fit_in_an_earlier_process(cache)
    assert chosen(3) == "cpu"
    assert chosen(4) == "cuda:0"


def test_a_fit_pays_for_the_start_of_its_own_gpu(cache, emulated):
    fit()
    assert (chosen(0.2), chosen(0.5)) == ("cpu", "cuda:0")
    with emulated.cupy.cuda.Device(1):
        assert chosen(0.5) == "cpu"


def test_a_fit_that_fails_pays_for_nothing(cache):
    with pytest.raises(ValueError, match="memory"):
        fit(memory_limit=1)
    assert chosen(4) == "cpu"
    assert not any(cache.iterdir())


@pytest.mark.parametrize("doubt", ["missing", "emptied", "foreign", "in memory", "new release"])
def test_in_doubt_the_cache_is_cold(cache, monkeypatch, doubt):
    fit_in_an_earlier_process(cache)
    if doubt == "missing":
        monkeypatch.setenv("CUPY_CACHE_DIR", str(cache / "missing"))
    elif doubt == "in memory":
        monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    elif doubt == "new release":
        monkeypatch.setattr(startup, "VERSION", "99")
    else:
        next(cache.glob("*.cubin" if doubt == "emptied" else "gpuelm-*")).unlink()
    assert chosen(8) == "cpu"
    fit()  # even where it cannot leave its stamp


def test_sending_the_rows_and_the_speed_of_both_devices_count(cache):
    fit()
    assert chosen(1, n_bytes=1e9) == "cuda:0"
    assert chosen(1, n_bytes=1e10) == "cpu"
    with mock.patch.object(CPU, "workers", lambda flops=0: 10_000):
        assert chosen(1e6) == "cpu"


class Chosen(Exception):
    """Carries the CPU's seconds out of a fit, before its work begins."""


def estimated_seconds(X, **parameters):
    def stop(flops, n_bytes):
        raise Chosen(flops / A_SECOND)

    with mock.patch.object(devices, "_faster_backend", stop), pytest.raises(Chosen) as caught:
        ELMRegressor(**parameters).fit(X, np.zeros(X.shape[0]))
    return caught.value.args[0]


def test_a_fit_is_costed_by_the_solver_that_the_cpu_would_use(monkeypatch):
    monkeypatch.setattr(type(CPU), "available_memory", lambda self: 10**10)
    rows = np.zeros((200_000, 20), "float32")
    assert 6 < estimated_seconds(rows, n_hidden=4000) < 10  # measured at 8.7 s
    assert estimated_seconds(rows, n_hidden=4000, solver="direct") > 30


def test_a_sparse_row_costs_its_entries():
    assert estimated_seconds(scipy.sparse.eye(20_000, 100_000, format="csr"), n_hidden=500) < 1


def test_a_dask_worker_weighs_all_the_rows_that_it_can_expect():
    dask, arrays = require_module("dask"), require_module("dask.array")
    costs = []

    def on_the_cpu(flops, n_bytes):
        costs.append(flops)
        return CPU

    with mock.patch.object(devices, "_faster_backend", on_the_cpu):
        ELMRegressor(9, direct_links=False).fit(arrays.from_array(X, chunks=(20, -1)), y)
    assert costs[-4:] == [80 * 9**2] * 4

    rows = SimpleNamespace(local=False, n_rows=600)
    settings = {"n_workers": 2, "threads_per_worker": 3, "processes": False}
    with require_module("distributed").Client(dashboard_address=None, **settings):
        assert job.rows_per_thread(rows) == 100
        with dask.config.set(scheduler="threads"):
            assert job.rows_per_thread(rows) == 600


@pytest.mark.long
def test_a_job_shorter_than_the_start_does_not_import_cupy(tmp_path):
    program = """if True:
        import sys
        from gpuelm.backend import CPU, choose_backend
        assert choose_backend("auto", CPU, 7 * 5e10 * CPU.workers()) is CPU
        assert "cupy" not in sys.modules
    """
    environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


def says_it_compiles(verbose, is_terminal=False):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with mock.patch.object(sys, "stderr", stream):
        fit(verbose=verbose)
    return "compiling GPU kernels" in stream.getvalue()


@pytest.mark.parametrize(
    ("verbose", "is_terminal", "says"),
    [(True, False, True), ("auto", True, True), ("auto", False, False), (False, True, False)],
)
def test_a_first_fit_says_at_once_that_it_compiles(cache, monkeypatch, verbose, is_terminal, says):
    monkeypatch.setattr("gpuelm._progress._AUTO_DELAY", 9999)
    assert says_it_compiles(verbose, is_terminal) == says
    assert not says_it_compiles(verbose, is_terminal)


def test_with_a_full_cache_it_does_not(cache):
    fit_in_an_earlier_process(cache)
    assert not says_it_compiles(True)


@pytest.mark.long
def test_make_gpu_reports_a_first_fit_with_each_cache(emulated):
    command = [sys.executable, "-m", "bench", "gpu", "--emulated", "-k", "first_fit"]
    report = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "first predict" in report
    assert "| empty" in report and "| full" in report
