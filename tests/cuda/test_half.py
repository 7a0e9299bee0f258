"""The float16 kernels and the calls of ``gemmEx``, against float64 NumPy."""

import warnings

import numpy as np
import pytest

from gpuelm.backend.cuda.backend import CudaBackend
from gpuelm.backend.cuda.gemm import Gemm
from gpuelm.backend.cuda.selfcheck import KernelError, _check_gemm
from gpuelm.backend.errors import DeviceFallbackWarning
from gpuelm.backend.nodes import Rescaling
from gpuelm.hidden.activations import CHOICES
from tests.harness.standin import gemm, runtime
from tests.helpers import layer, node_arrays

HALF_EPS = float(np.finfo(np.float16).eps)


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32).astype(float)


def write_half(gpu, Z, nodes, first, *vectors):
    """A float16 block with the nodes' columns from `first` on, and those columns."""
    block, columns = (
        gpu.half_block(len(Z), first + nodes.size + 1),
        slice(first, first + nodes.size),
    )
    rescaling = Rescaling(*(gpu.upload(vector, "float32") for vector in vectors))
    Z, nodes = gpu.upload(Z, "float32"), gpu.load_nodes(nodes, "float32")
    gpu.half_features(Z, nodes, block[:, columns], rescaling)
    return block.get().astype(float), columns


@pytest.mark.parametrize("activation", CHOICES)
@pytest.mark.parametrize(
    ("shape", "first"),
    [((1, 1, 1), 0), ((131, 17, 261), 5), ((70, 64, 256), 8), ((9, 3, 2), 7), ((37, 65, 259), 3)],
)
def test_half_features(gpu, draw, activation, shape, first):
    Z, nodes, H = layer(draw, activation, *shape)
    scale, shift, root = draw(shape[2]), draw(shape[2]), draw(shape[0])
    for vectors, expected in [
        ([scale], H * scale),
        ([scale, shift, root], (H - shift) * scale * root[:, None]),
    ]:
        block, columns = write_half(gpu, Z, nodes, first, *vectors)
        # Each entry is rounded once, but for wide inputs, whose factors are rounded to TF32 too.
        slack = (2e-3 if shape[1] > 64 else 2e-6) * np.abs(expected).max()
        np.testing.assert_allclose(block[:, columns], expected, rtol=HALF_EPS / 2, atol=slack)
        block[:, columns] = 0
        assert not block.any()


@pytest.mark.parametrize("n_features", [2, 65])
def test_more_tiles_than_blocks(gpu, draw, n_features):
    Z, nodes, H = layer(draw, "sigmoid", 8300, n_features, 9)
    block, columns = write_half(gpu, Z, nodes, 0, np.ones(9))
    np.testing.assert_allclose(block[:, columns], H, atol=HALF_EPS)


@pytest.mark.parametrize("n_features", [1, 65])
def test_what_float16_cannot_hold_becomes_infinite(gpu, n_features):
    nodes = node_arrays("relu", np.eye(n_features, 9), np.zeros(9))
    Z = np.array([[65504.0], [7e4], [np.nan]]) * np.eye(1, n_features)
    block, _ = write_half(gpu, Z, nodes, 0, -np.ones(9))
    np.testing.assert_equal(block[:, 0], [-65504, -np.inf, np.nan])


def test_rows_that_are_not_aligned_alike_take_the_portable_version(gpu, draw):
    Z, nodes, H = layer(draw, "tanh", 5, 3, 11)
    out, rescaling = gpu.zeros((5, 11), "float16"), Rescaling(gpu.upload(np.ones(11), "float32"))
    gpu.half_features(gpu.upload(Z, "float32"), gpu.load_nodes(nodes, "float32"), out, rescaling)
    np.testing.assert_allclose(out.get(), H, atol=HALF_EPS)


@pytest.mark.parametrize("shape", [(1, 1), (8200, 70), (33, 2100)])
def test_half_syrk_adds_the_lower_triangle(gpu, draw, shape):
    A, block = draw(*shape).astype(np.float16), gpu.half_block(*shape)
    block[:, : shape[1]] = gpu.upload(A)
    out = gpu.zeros((block.shape[1],) * 2, "float32") + 1
    gpu.half_syrk(block, out)
    A = block.get().astype(float)
    # A tensor core's sums are truncated, so that their errors add up over a run of 8,192 rows.
    np.testing.assert_allclose(np.tril(out.get()), np.tril(1 + A.T @ A), atol=1e-4 * len(A))


def test_panels_spare_nearly_half_of_the_product(emulated):
    gpu = CudaBackend(emulated.cupy, 0)
    gpu.half_syrk(gpu.half_block(2, 4096), gpu.zeros((4096, 4096), "float32"))
    assert emulated.gemm_flops == {"float16": 2 * 2 * 4096**2 * 10 // 16}


@pytest.mark.parametrize(("major", "kind"), [(7, "float32"), (8, "TF32")])
def test_wide_products_are_in_tf32_where_the_card_has_it(emulated, monkeypatch, draw, major, kind):
    monkeypatch.setitem(runtime.CARD, "major", major)
    write_half(CudaBackend(emulated.cupy, 0), *layer(draw, "sine", 3, 65, 2)[:2], 0, np.ones(2))
    assert emulated.gemm_calls == {kind: 1}


def test_the_stand_in_rounds_to_tf32(emulated):
    cupy = emulated.cupy
    A, out = cupy.asarray([[1 + 2.0**-10, 1 + 2.0**-12]], "float32"), cupy.empty((1, 2), "float32")
    Gemm(cupy, 0).multiply(cupy.ones((1, 1), "float32"), A, out)
    assert out.get().tolist() == [[1 + 2.0**-10, 1]]


# An argument's position in gemmEx, and a mistake in it.
MISTAKES = {
    "handle": (0, lambda handle: handle + 1),
    "transa": (1, lambda flag: 1 - flag),
    "transb": (2, lambda flag: 1 - flag),
    "m": (3, lambda m: m - 1),
    "k": (5, lambda k: k + 1),
    "Atype": (8, lambda code: 2 - code),
    "lda": (9, lambda leading: leading + 8),
    "ldb": (12, lambda leading: leading - 8),
    "Ctype": (15, lambda code: 2),
    "ldc": (16, lambda leading: leading - 1),
    "computeType": (17, lambda code: 64),
}


@pytest.fixture(params=MISTAKES)
def mistake(request, emulated, monkeypatch):
    position, change = MISTAKES[request.param]

    def call(*arguments):
        gemm.gemmEx(*arguments[:position], change(arguments[position]), *arguments[position + 1 :])

    monkeypatch.setattr(emulated.cupy.cuda.cublas, "gemmEx", call)


@pytest.mark.parametrize("kind", ["float16", "float32"])
def test_a_wrong_argument_fails_the_check(emulated, mistake, kind):
    with pytest.raises((AssertionError, gemm.CUBLASError, KernelError)):
        _check_gemm(emulated.cupy, Gemm(emulated.cupy, 0), kind)


def test_a_failed_check_turns_tensor_cores_off_with_one_warning(emulated, mistake, monkeypatch):
    monkeypatch.delenv("GPUELM_REQUIRE_CUDA")
    gpu, out = CudaBackend(emulated.cupy, 0), emulated.cupy.zeros((64, 64), "float32")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeviceFallbackWarning)
        assert not gpu.has_tensor_cores()
        gpu.half_syrk(gpu.half_block(3, 64) + 1, out)
    assert ["cuBLAS call gemmEx (float16)" in str(w.message) for w in caught] == [True]
    assert (np.diag(out.get()) == 3).all()
