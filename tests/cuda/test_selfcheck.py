"""A kernel's check at first use, and what happens when it fails."""

import warnings

import numpy as np
import pytest

from gpuelm.backend.cuda import selfcheck, sources
from gpuelm.backend.cuda.backend import CudaBackend
from gpuelm.backend.cuda.columns import ColumnLaunchers
from gpuelm.backend.cuda.launchers import Launchers
from gpuelm.backend.errors import DeviceFallbackWarning
from gpuelm.hidden.activations import ACTIVATIONS, CHOICES
from tests.helpers import node_arrays

FAULTS = {
    "compile": ("const T h =", 'static_assert(N == 0, "planted"); const T h =', "Compile"),
    "disagree": ("constant) - offset", "constant) + offset", "differs"),
    "nan": ("*target = h", "*target = h * (T(0) / T(0))", "differs"),
}


def relu_features(gpu):
    nodes = gpu.load_nodes(node_arrays("relu", np.ones((2, 3)), np.ones(3)), "float64")
    out = gpu.empty((1, 3))
    gpu.features(gpu.upload(np.ones((1, 2))), nodes, out, gpu.upload(np.ones(3)))
    return gpu.to_host(out).tolist()


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    """Break the ``features`` kernel. Returns a word of the expected message."""
    (old, new, message), source = FAULTS[request.param], sources.source
    monkeypatch.setattr(sources, "source", lambda file: source(file).replace(old, new, 1))
    return message


def test_a_faulty_kernel_is_replaced_with_one_warning(cuda, fault, monkeypatch):
    monkeypatch.delenv("GPUELM_REQUIRE_CUDA")
    gpu = CudaBackend(cuda, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeviceFallbackWarning)
        assert relu_features(gpu) == relu_features(gpu) == [[2, 2, 2]]
    (message,) = [str(w.message) for w in caught if w.category is DeviceFallbackWarning]
    assert "features (float64, relu)" in message
    assert fault in message


def test_a_faulty_kernel_raises_when_cuda_is_required(cuda, fault):
    gpu = CudaBackend(cuda, 0)
    for _ in range(2):
        with pytest.raises(selfcheck.KernelError, match=fault):
            relu_features(gpu)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")])
def test_running_out_of_memory_is_not_held_against_a_kernel(emulated, error):
    def exhausted(*args):
        raise error

    gpu = CudaBackend(emulated.cupy, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launchers, "features", exhausted)
        with pytest.raises(type(error)):
            relu_features(gpu)
    assert relu_features(gpu) == [[2, 2, 2]]


def test_a_check_runs_once_and_is_counted_apart(emulated):
    gpu = CudaBackend(emulated.cupy, 0)
    for _ in range(3):
        relu_features(gpu)
    assert emulated.launches == {"features<double, RELU>": 3}
    assert emulated.checks.launches == {"features<double, RELU>": 1}
    assert (emulated.syncs, emulated.checks.syncs) == (3, 1)


def test_the_checks_launch_every_instance_and_no_other(emulated):
    variants = dict.fromkeys(["features", "activate", "predict"], ACTIVATIONS.values())
    variants |= dict.fromkeys(["sketch", "orthonormalize", "greville_update"], (None,))
    variants["sweep"] = sources.SWEEP_COLUMNS
    variants |= {"map_columns": sources.C_TYPES, "code_columns": [None], "measure_columns": [None]}
    launchers = ColumnLaunchers(emulated.cupy, 0)
    selfcheck.compare(emulated.cupy, launchers, "next_direction", "float64", None)
    selfcheck.compare(emulated.cupy, launchers, "convolve", "float32", None)
    for operation, choices in variants.items():
        for variant in choices:
            for dtype in sources.C_TYPES:
                selfcheck.compare(emulated.cupy, launchers, operation, dtype, variant)
    for operation in "half_features", "half_activate":
        for activation in map(ACTIVATIONS.get, CHOICES):
            selfcheck.compare(emulated.cupy, launchers, operation, "float16", activation)
    assert set(emulated.checks.launches) == set(sources.INSTANCES)
