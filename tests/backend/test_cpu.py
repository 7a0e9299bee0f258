"""The CPU backend's tiled operations against float64 NumPy, across the edges of their tiles."""

import numpy as np
import pytest
from scipy.special import expit

from gpuelm.backend.cpu import CPU, products, threads
from tests.helpers import node_arrays


@pytest.fixture(params=["auto", "NumPy with AVX2", "NumPy with AVX-512"], autouse=True)
def _each_path(request, monkeypatch, use_cpu_kernels):
    use_cpu_kernels("auto" if request.param == "auto" else "none")
    monkeypatch.setattr(threads, "has_wide_vectors", lambda: "512" in request.param)


@pytest.fixture
def draw(dtype):
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(dtype)


def assert_close(actual, expected, dtype):
    bound = 64 * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)


@pytest.mark.parametrize("n_vectors", [1, 3, 7, 30])
@pytest.mark.parametrize("shape", [(1, 5), (1043, 333), (2049, 9), (35, 3001)])
@pytest.mark.parametrize("masked", [False, True])
def test_sweep(monkeypatch, dtype, draw, n_vectors, shape, masked):
    monkeypatch.setattr(products, "_SWEEP_BYTES", 1024)  # many tiles, in several sums
    A, V, scale = draw(*shape), draw(n_vectors, shape[1]), draw(n_vectors)
    wide = draw(n_vectors, shape[0] + 4)
    before, U = wide.copy(), wide[:, 2:-2]
    mask = (draw(*wide.shape) > 0).astype(dtype)[:, 2:-2] if masked else None
    P = (V.astype(float) @ A.T - scale[:, None] * U) * (mask if masked else 1)
    swept = CPU.sweep(A, V, U, scale, mask)
    assert_close(U, P, dtype)
    assert_close(swept[:, :-1], P @ A, dtype)
    assert_close(swept[:, -1], (P**2).sum(axis=1), dtype)
    np.testing.assert_array_equal(wide[:, [0, 1, -2, -1]], before[:, [0, 1, -2, -1]])


@pytest.mark.parametrize("way", ["direct", "strided", "without SciPy's loop"])
def test_sketch(monkeypatch, dtype, draw, way):
    if way == "without SciPy's loop":
        monkeypatch.setattr(products, "csc_matvecs", None)
    S, A = (draw(n, 14)[:, ::2] if way == "strided" else draw(n, 7) for n in (50, 31))
    buckets, signs = np.random.default_rng(1).permutation(50)[:31], np.sign(draw(31))
    expected = S + (np.eye(50)[buckets].T * signs) @ A
    CPU.sketch(S, A, buckets, signs)
    assert_close(S, expected, dtype)


def test_sketch_refuses_a_bucket_that_does_not_exist(draw):
    with pytest.raises(IndexError):
        CPU.sketch(draw(5, 3), draw(2, 3), np.array([0, 5]), draw(2))


@pytest.mark.parametrize("n_nodes", [37, 1031])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_features_and_predictions(dtype, draw, activation, n_nodes):
    Z, shift, coef = draw(777, 11), draw(n_nodes), draw(5, n_nodes)
    nodes = node_arrays(
        activation, draw(11, n_nodes).astype(float) / 4, draw(n_nodes).astype(float)
    )
    H = (expit if activation == "sigmoid" else np.tanh)(Z @ nodes.matrix + nodes.vector)
    loaded, wide = CPU.load_nodes(nodes, dtype), draw(777, n_nodes + 2)
    before, buffer_size = wide[:, [0, -1]], np.getbufsize()
    CPU.features(Z, loaded, wide[:, 1:-1], shift)
    assert_close(wide[:, 1:-1], H - shift, dtype)
    np.testing.assert_array_equal(wide[:, [0, -1]], before)
    assert np.getbufsize() == buffer_size
    for weights in coef, coef[:1]:
        assert_close(CPU.predict(Z, loaded, weights), H @ weights.T, dtype)


@pytest.mark.parametrize(("n_outputs", "n_rows"), [(1, 50), (5, 30_000)])
def test_greville_update(dtype, draw, n_outputs, n_rows):
    q, residual = draw(n_rows + 3), draw(n_outputs, n_rows + 3)
    q /= np.linalg.norm(q)
    leverage = np.abs(draw(n_rows)) / 8
    t = residual.astype(float) @ q
    rest, raised = residual - np.outer(t, q), leverage + q[:-3].astype(float) ** 2
    sums = CPU.greville_update(q, residual, leverage)
    assert_close(residual, rest, dtype)
    assert_close(leverage, raised, dtype)
    assert_close(sums[:-2], t, dtype)
    squares = rest[:, :-3] ** 2
    assert_close(sums[-2:], [squares.sum(), (squares / (1 - raised) ** 2).sum()], dtype)
