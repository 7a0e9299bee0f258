"""Fixtures for each device and dtype. ``pytest -m gpu`` selects the tests on a real GPU."""

import os
from importlib import import_module

import pytest
from threadpoolctl import threadpool_limits

from gpuelm.backend import cuda as cuda_backend
from gpuelm.backend.cpu import CPU, variants
from gpuelm.backend.errors import CudaUnavailableError
from gpuelm.backend.portable import Backend
from tests.harness.emulator import thread_order
from tests.harness.tools import missing, require_emulator, require_module

REAL = pytest.param("real", marks=pytest.mark.gpu)


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    """Without a GPU, deselect its tests, or fail if the run requires one, as ``make gpu`` does."""
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not on_gpu:
        return
    try:
        cuda_backend.device_count()
    except CudaUnavailableError as error:
        if os.environ.get("GPUELM_REQUIRE_CUDA", "") not in ("", "0"):
            pytest.exit(f"these tests need a GPU: {error}", returncode=1)
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=on_gpu)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture
def emulated(monkeypatch):
    """The stand-in in place of CuPy. Yields its counters, with the module as ``.cupy``."""
    require_emulator()
    monkeypatch.setenv("GPUELM_REQUIRE_CUDA", "1")
    with import_module("tests.harness.standin").installed() as counters:
        yield counters


@pytest.fixture
def use_cupy(request, monkeypatch):
    """``use_cupy("emulated")`` or ``use_cupy("real")`` puts that CuPy in force and returns it."""

    def use(which):
        if which == "emulated":
            return request.getfixturevalue("emulated").cupy
        assert request.node.get_closest_marker("gpu"), "a test on a real GPU needs the gpu marker"
        monkeypatch.setenv("GPUELM_REQUIRE_CUDA", "1")
        return import_module("cupy")

    return use


@pytest.fixture(params=["emulated", REAL])
def cuda(request, use_cupy):
    """The CuPy in force, with every fallback turned into an error."""
    return use_cupy(request.param)


@pytest.fixture(params=["forward", "reverse", REAL])
def gpu(request, use_cupy):
    """The backend of GPU 0: emulated in each thread order, and real."""
    is_real = request.param == "real"
    use_cupy("real" if is_real else "emulated")
    backend = cuda_backend.get_backend(0)
    with thread_order("forward" if is_real else request.param), backend.active():
        yield backend


@pytest.fixture(params=["numpy", "strict", "emulated", REAL])
def backend(request, use_cupy):
    """Each backend in turn, made active."""
    if request.param == "numpy":
        chosen = CPU
    elif request.param == "strict":
        strict = require_module("array_api_strict")
        chosen = Backend(strict, strict.Device("device1"))
    else:
        use_cupy(request.param)
        chosen = cuda_backend.get_backend(0)
    with chosen.active():
        yield chosen


@pytest.fixture
def without_spread(monkeypatch):
    """For tests that forbid an operation to the solver, which the intervals' own fits use."""

    def even(job, model, sample, validation, held_out, importances):
        return None, 1 + 0 * held_out.known().outputs

    monkeypatch.setattr("gpuelm.training.models.finish.fit_spread", even)


@pytest.fixture
def one_thread():
    """For tests of many decompositions, which crawl when parallel tests' BLAS threads collide."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def use_cpu_kernels(monkeypatch):
    """``use_cpu_kernels(variant)`` puts those compiled kernels in force, and returns them."""

    def forget():
        variants.current.cache_clear()
        variants.for_activation.cache_clear()
        variants.for_filters.cache_clear()
        vars(CPU).pop("rates", None)

    def use(variant):
        if variant != "none" and not variants.runnable():
            missing("gpuelm was installed without its compiled kernels")
        monkeypatch.setenv(variants.SETTING, variant)
        forget()
        return variants.current()

    yield use
    monkeypatch.undo()
    forget()
