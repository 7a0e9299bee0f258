"""Each variant of the compiled kernels that runs here, against SciPy and the portable versions."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpuelm import ELMRegressor
from gpuelm.backend import FusedBlock
from gpuelm.backend.cpu import CPU, compiled, variants
from gpuelm.backend.errors import DeviceFallbackWarning
from gpuelm.backend.portable import Backend
from gpuelm.hidden.activations import ACTIVATIONS
from tests import series
from tests.harness.tools import missing, require_module
from tests.helpers import curved, fixed_layer, layer, node_arrays

PORTABLE = Backend(np, "cpu")
EPS = np.finfo(np.float32).eps


@pytest.fixture(params=variants.runnable() or ["baseline"])
def kernels(request, use_cpu_kernels):
    return use_cpu_kernels(request.param)


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)


def outputs(Z, nodes, dtype="float32", backend=CPU):
    out = np.empty((len(Z), nodes.size), dtype)
    backend.features(Z.astype(dtype), backend.load_nodes(nodes, dtype), out)
    return out


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (103, 7, 531), (31, compiled.WIDEST_INPUT + 1, 70)])
def test_features_and_predictions(kernels, draw, activation, shape, monkeypatch):
    monkeypatch.setattr(compiled, "_FLOPS_IN_A_CALL", 1)  # many calls
    Z, nodes, H = layer(draw, activation, *shape)
    loaded, shift, coef = CPU.load_nodes(nodes, "float32"), draw(shape[2]), draw(4, shape[2])
    wide = np.zeros((shape[0], shape[2] + 2), np.float32)
    CPU.features(np.asfortranarray(Z), loaded, wide[:, 1:-1], shift)
    assert_allclose(wide, np.pad(H - shift, ((0, 0), (1, 1))), atol=30 * EPS)
    transposed = np.empty(shape[::-2], np.float32).T
    CPU.features(Z, loaded, transposed)
    assert_allclose(transposed, H, atol=30 * EPS)
    assert_allclose(CPU.predict(Z, loaded, coef), H @ coef.T, atol=500 * EPS)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "sine", "relu"])
def test_additive_nodes_are_right_to_three_units_of_the_last_place(kernels, activation, dtype):
    x = np.geomspace(1e-20, 1.5 if activation == "sine" else 79, 20_001).astype(dtype)
    x = np.r_[-x, x][:, None]
    exact = ACTIVATIONS[activation].portable(np, x.astype(np.longdouble))
    nodes = node_arrays(activation, np.ones((1, 1)), np.zeros(1))
    assert_allclose(outputs(x, nodes, dtype), exact.astype(float), rtol=3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_are_treated_as_by_the_portable_version(kernels, activation):
    Z = np.array([[np.nan, np.inf, -np.inf, 1e18, -1e18, 0.5]], np.float32).T
    nodes = node_arrays(activation, np.array([[1.0, -2.0, 0.0]]), np.ones(3))
    with np.errstate(all="ignore"):
        assert_allclose(outputs(Z, nodes), outputs(Z, nodes, backend=PORTABLE), 1e-5, 1e-30)


def test_a_rows_prediction_does_not_depend_on_its_batch(kernels, draw):
    Z, nodes, _ = layer(draw, "sigmoid", 53, 9, 700)
    loaded, coef = CPU.load_nodes(nodes, "float32"), draw(4, 700)
    alone = np.vstack([CPU.predict(row[None], loaded, coef) for row in Z])
    assert_array_equal(CPU.predict(Z, loaded, coef), alone)


@pytest.mark.parametrize("activation", ["tanh", "cauchy"])
def test_a_fused_block_serves_as_its_matrix(kernels, draw, activation, monkeypatch):
    monkeypatch.setattr(compiled, "_FLOPS_IN_A_CALL", 1)
    Z, nodes, H = layer(draw, activation, 1201, 5, 77)
    shift, stored, root = draw(77), draw(1201, 6)[:, ::2], draw(1201)
    block = FusedBlock(Z, CPU.fusable(CPU.load_nodes(nodes, "float32")), shift, stored, root)
    block, A = block[7:, :], (np.c_[H - shift, stored] * root[:, None])[7:]
    V, U, mask = draw(4, 80), np.zeros((4, len(A)), np.float32), np.float32(draw(4, len(A)) > 0)
    swept = CPU.sweep(block, V, U, draw(4), mask)
    assert_allclose(U, mask * (V @ A.T), atol=1e-4)
    assert_allclose(swept[:, :-1], U @ A, atol=1e-2)
    S, signs = np.zeros(A.shape, np.float32), np.sign(draw(len(A)))
    CPU.sketch(S, block, np.arange(len(A))[::-1], signs)
    assert_allclose(S[::-1], A * signs[:, None], atol=1e-5)
    gram = np.zeros((80, 80), np.float32)
    CPU.integer_syrk(block, gram, 16)
    assert_allclose(np.tril(gram), np.tril(A.T @ A), atol=2e-4 * np.sum(A**2, axis=0).max())


def awkward_columns(draw, n_rows):
    A = draw(n_rows, 140) * np.float32(np.geomspace(1e-12, 1e12, 140))
    A[:, 0], A[:, 1], A[:, 2], A[:, 3] = 0, 0.3, -0.3, np.sign(A[:, 3])
    A[n_rows // 2, 4:8] *= 1e6
    return A


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("n_rows", [1, 3, 1025, 5003])
def test_integer_sums_are_those_of_the_portable_version(kernels, draw, n_rows, bits):
    A = awkward_columns(draw, n_rows)
    actual, expected = np.zeros((2, 140, 140), np.float32)
    errors, exact_errors = (
        CPU.integer_syrk(A, actual, bits),
        PORTABLE.integer_syrk(A, expected, bits),
    )
    lengths = np.linalg.norm(A.astype(float), axis=0)
    assert (np.abs(np.tril(actual - expected)) <= 1e-4 * np.outer(lengths, lengths)).all()
    assert_allclose(actual[1:4, 1], A[:, 1:4].astype(float).T @ A[:, 1], 1e-5, 1e-6 * n_rows)
    if bits == 8:
        assert (np.abs(errors - exact_errors) <= 1e-3 * exact_errors + 1e-12 * lengths**2).all()
    else:
        assert (errors <= (2.5e-4 * lengths) ** 2).all()


@pytest.mark.parametrize("bits", [8, 16])
def test_the_portable_version_is_near_the_exact_gram_matrix(draw, bits):
    strict = require_module("array_api_strict")
    backend = Backend(strict, strict.Device("device1"))
    A, out = draw(1500, 7), backend.zeros((7, 7), "float32")
    errors = backend.to_host(backend.integer_syrk(backend.upload(A), out, bits))
    step = 3.3 / 127 if bits == 8 else 512**0.5 / 46_300
    assert_allclose(errors, 1500 * step**2 / 12, rtol=0.4)
    assert_allclose(np.tril(backend.to_host(out)), np.tril(A.T @ A), atol=100 * step)


@pytest.mark.parametrize("bits", [8, 16])
def test_sums_beyond_32_bits_do_not_overflow(kernels, bits):
    A, gram = np.full((300_000, 2), [1, -1], np.float32), np.zeros((2, 2), np.float32)
    CPU.integer_syrk(A, gram, bits)
    assert_allclose(np.tril(gram), [[300_000, 0], [-300_000, 300_000]], rtol=1e-5)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_column_that_float32_cannot_square_spoils_only_its_own_sums(kernels, draw, bits, value):
    A, gram = draw(40, 3), np.zeros((3, 3), np.float32)
    A[17, 1] = value
    CPU.integer_syrk(A, gram, bits)
    assert np.isfinite(gram[np.tril_indices(3)]).tolist() == [True, False, False, True, False, True]


def test_arrays_of_the_wrong_shape_never_reach_c(kernels, draw):
    nodes = kernels.load_nodes(layer(draw, "relu", 1, 3, 5)[1])
    for call in (
        lambda: kernels.predict(draw(2, 4), nodes, draw(1, 5)),
        lambda: kernels.predict(draw(2, 3), nodes, draw(1, 6)),
        lambda: kernels.fill(FusedBlock(draw(2, 3), nodes, None, draw(2, 0)), draw(2, 4)),
        lambda: kernels.sweep(draw(4, 3), draw(1, 3), draw(1, 3), None),
        lambda: kernels.integer_syrk(draw(4, 3), draw(2, 2), 16),
    ):
        with pytest.raises(ValueError, match="shape"):
            call()


@pytest.mark.parametrize("method", ["predict", "integer_syrk"])
def test_ctrl_c_is_noticed_after_a_small_part_of_the_work(kernels, draw, method, monkeypatch):
    """The signal arrives in the first call to C."""
    name, calls = "gram" if method == "integer_syrk" else method, []

    def interrupted(*arguments):
        calls.append(arguments)
        signal.raise_signal(signal.SIGINT)

    assert threading.current_thread() is threading.main_thread()
    monkeypatch.setattr(compiled.threads, "workers_for", lambda flops: 1)
    nodes = kernels.load_nodes(layer(draw, "sigmoid", 1, 20, 4000)[1])
    monkeypatch.setattr(kernels._call, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        if method == "predict":
            kernels.predict(draw(50_000, 20), nodes, draw(1, 4000))
        else:
            kernels.integer_syrk(draw(512, 4000), np.zeros((4000, 4000), np.float32), 16)
    (arguments,) = calls
    if method == "predict":
        assert arguments[2] * 4000 < 1e7  # entries of H
    else:
        assert (arguments[2] - arguments[1]) * kernels._panel * 4000 * 512 < 1e9  # multiply-adds


def test_this_installation_has_kernels():
    if not variants.runnable():
        missing("gpuelm was installed without its compiled kernels")
    if not os.environ.get(variants.SETTING):
        assert variants.current().variant == variants.runnable()[0]


@pytest.mark.parametrize("broken", ["sweep", "features"])
def test_a_faulty_kernel_gives_one_warning_and_the_right_answer(
    broken, use_cpu_kernels, monkeypatch
):
    (X, y), (parameters, _) = curved(500), fixed_layer(4, 50)
    model = ELMRegressor(alpha=1.0, dtype="float32", solver="sketch", random_state=0, **parameters)
    use_cpu_kernels("baseline")
    use_cpu_kernels("none")
    expected, opening = model.fit(X, y).predict(X), variants.open_library

    def open_broken(path):
        functions = opening(path)
        setattr(functions, broken, lambda *arguments: None)
        return functions

    monkeypatch.setattr(variants, "open_library", open_broken)
    with pytest.warns(DeviceFallbackWarning, match=f"{broken}.*Reinstall") as caught:
        use_cpu_kernels("baseline")
        for _ in range(2):
            assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-3)
    assert len(caught) == 1


def test_an_unknown_variant_is_refused(use_cpu_kernels):
    use_cpu_kernels("baseline")
    with pytest.raises(ValueError, match=r"GPUELM_CPU_KERNELS is 'fast'.*auto, none"):
        use_cpu_kernels("fast")


@pytest.mark.parametrize("shape", series.SHAPES)
def test_convolve(kernels, shape, monkeypatch):
    monkeypatch.setattr(compiled, "_FLOPS_IN_A_CALL", 1)
    Z, lengths, filters = series.integer_problem(*shape)
    out, shift = np.zeros((len(Z), filters.size + 2), "f4"), np.arange(filters.size, dtype="f4") % 3
    kernels.convolve(Z, lengths, filters, out[:, 1:-1], shift)
    expected = series.nodes_by_definition(Z, lengths, filters) - shift
    assert_allclose(out, np.pad(expected, ((0, 0), (1, 1))), atol=20 * EPS)


def test_a_run_may_be_longer_than_16_bits_count(kernels):
    Z, lengths, filters = series.integer_problem([70_000], 1, [1], 96)
    Z[:, :68_000], out = 1, np.zeros((1, 96), "f4")
    kernels.convolve(Z, lengths, filters, out, None)
    assert_allclose(out, series.nodes_by_definition(Z, lengths, filters), atol=20 * EPS)
