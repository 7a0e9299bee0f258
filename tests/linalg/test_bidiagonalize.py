import numpy as np
import pytest
import scipy.sparse
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

from gpuelm.linalg import bidiagonalize
from tests.helpers import conditioned


def run(backend, A, start, n_steps, **options):
    result = bidiagonalize(backend.upload(A), backend.upload(start), n_steps, **options)
    return [backend.to_host(part).astype(float) for part in (result.U, result.B, result.V)]


def departure(Q):
    return norm(Q.T @ Q - np.eye(Q.shape[1]), 2)


@pytest.mark.parametrize(
    ("dtype", "condition"), [("float64", 10), ("float64", 1e12), ("float32", 1e4)]
)
@pytest.mark.parametrize("mode", ["full", "one-sided", "none"])
def test_identities(backend, dtype, condition, mode):
    A = conditioned(83, 21, condition).astype(dtype)
    start = np.random.default_rng(1).standard_normal(83)
    U, B, V = run(backend, A, start, 19, reorthogonalize=mode)
    eps = np.finfo(dtype).eps
    assert (U.shape, B.shape, V.shape) == ((83, 20), (20, 19), (21, 19))
    assert np.array_equal(B, np.tril(np.triu(B, -1)))
    assert_allclose(U[:, 0], start / norm(start), atol=4 * eps)
    assert norm(A @ V - U @ B, 2) <= 10 * eps
    if mode != "none":
        assert departure(V) <= 10 * eps
    if mode == "full":
        assert departure(U) <= 10 * eps
        assert norm(A.T @ U[:, :-1] - V @ B[:-1].T, 2) <= 10 * eps


def test_orthogonality_is_lost_without_reorthogonalisation():
    A = conditioned(200, 60, 1e8)
    assert departure(bidiagonalize(A, np.ones(200), 50, reorthogonalize="none").V) > 0.1


def test_all_steps_give_the_singular_values():
    A = conditioned(90, 40, 1e10)
    B = bidiagonalize(A, np.random.default_rng(0).standard_normal(90), 99).B
    assert_allclose(*(np.linalg.svd(M, compute_uv=False) for M in (A, B)), atol=1e-14)


@pytest.mark.parametrize(
    ("start", "steps"), [([1, 1, 1, 0, 0], 3), ([1, 1, 0, 0, 1], 2), ([0, 0, 0, 0, 1], 0)]
)
def test_breakdown_stops_cleanly(backend, start, steps):
    A = np.eye(5, 4) * [1.0, 2, 3, 4]
    U, B, V = run(backend, A, np.array(start, float), 4)
    assert B.shape == (steps + 1, steps)
    assert_allclose(A @ V, U @ B, atol=1e-14)
    assert departure(U) < 1e-14


def test_wide_matrix_runs_out_of_rows():
    A = conditioned(6, 15, 10)
    result = bidiagonalize(A, np.arange(1, 7), 10)
    assert result.V.shape == (15, 6)
    assert_allclose(A @ result.V, result.U @ result.B, atol=1e-14)


@pytest.mark.parametrize("wrap", [scipy.sparse.csr_array, aslinearoperator, np.asfortranarray])
def test_operators_give_what_arrays_do(wrap):
    A, start = conditioned(40, 12, 10), np.arange(40)
    assert_allclose(bidiagonalize(wrap(A), start, 6).B, bidiagonalize(A, start, 6).B, atol=1e-13)


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_extreme_magnitudes_in_float32(size):
    A, start = conditioned(40, 12, 10), np.arange(40.0)
    B = bidiagonalize((A * size).astype("float32"), start * size, 6).B
    assert_allclose(B / size, bidiagonalize(A, start, 6).B, atol=1e-5)


@pytest.mark.parametrize(
    ("A", "start", "options", "message"),
    [
        (np.eye(3), np.zeros(3), {}, "zero vector"),
        (np.eye(3), [1, np.nan, 0], {}, "start contains NaN"),
        (np.diag([1, np.nan, 1]), np.ones(3), {}, "A contains NaN"),
        (aslinearoperator(np.diag([1, np.inf, 1])), np.ones(3), {}, "NaN or infinity"),
        (np.eye(3), np.ones(4), {}, "start has 4 rows, but A has 3"),
        (np.eye(3), np.ones(3), {"reorthogonalize": "some"}, "one-sided"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_input(A, start, options, message):
    with pytest.raises(ValueError, match=message):
        bidiagonalize(A, start, 2, **options)
