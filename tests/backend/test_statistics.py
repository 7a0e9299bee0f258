"""Each backend's indexing and small statistics, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_fetch_keeps_shapes_and_values(backend, rng):
    arrays = [rng.random((2, 3)).astype("float32"), np.array(7), np.zeros(0), rng.random(5) < 0.5]
    for ours, theirs in zip(backend.fetch(*map(backend.upload, arrays)), arrays, strict=True):
        assert_array_equal(ours, theirs.astype(float), strict=True)


def test_put(backend):
    arrays = np.zeros(4), np.array([3, 0]), np.array([1.0, 2.0])
    assert backend.to_host(backend.put(*map(backend.upload, arrays))).tolist() == [2, 0, 0, 1]


@pytest.mark.parametrize("count", [1, 49, 50, 51])
def test_largest(backend, rng, count):
    values = rng.standard_normal(50)
    found = backend.to_host(backend.largest(backend.upload(values), count))
    assert_array_equal(values[found], sorted(values, reverse=True)[:count])


def test_bincount(backend, rng, monkeypatch):
    monkeypatch.setattr(backend, "block_bytes", 800)  # several steps, and a ragged last one
    codes, weight = rng.integers(0, 6, 101), rng.random(101)
    found = backend.bincount(backend.upload(codes), backend.upload(weight), 7)
    assert_allclose(backend.to_host(found), [weight[codes == code].sum() for code in range(7)])


@pytest.mark.parametrize("n_rows", [1, 2, 100])
def test_quantiles(backend, rng, n_rows):
    X, levels = rng.integers(-5, 5, (n_rows, 3)), [0.0, 0.01, 0.5, 0.75, 1.0]
    found = backend.to_host(backend.quantiles(backend.upload(X), levels))
    assert_allclose(found, np.quantile(X, levels, axis=0), atol=1e-14)


@pytest.mark.parametrize("knots", [[0.5], [-1.0, 0.0, 0.0, 2.0]])
def test_interp_with_ties_and_beyond_both_ends(backend, rng, knots):
    arrays = np.linspace(-3, 3, 13), np.array(knots), rng.random(len(knots))
    assert_allclose(
        backend.to_host(backend.interp(*map(backend.upload, arrays))), np.interp(*arrays)
    )


def test_eigh_of_a_stack_reads_the_lower_triangles(backend, rng):
    A = rng.standard_normal((3, 9, 9))
    values, vectors = map(backend.to_host, backend.eigh(backend.upload(A), check=False))
    assert_allclose(np.tril(vectors * values[:, None] @ vectors.mT), np.tril(A), atol=1e-13)
    assert (np.diff(values) > 0).all()
