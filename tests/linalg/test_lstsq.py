from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator, lsqr
from sklearn.exceptions import ConvergenceWarning

from gpuelm.linalg import lanczos_lstsq, sketch_lstsq
from tests.helpers import conditioned, ridge

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
both = pytest.mark.parametrize("solve", [lanczos_lstsq, sketch_lstsq])


def sides(n_rows, *shape):
    return np.random.default_rng(5).standard_normal((n_rows, *shape))


def objective(A, x, b, alpha):
    return norm(A @ x - b) ** 2 + alpha * norm(x) ** 2


@pytest.mark.parametrize("alpha", [0, 0.3])
@pytest.mark.parametrize("k", [1, 5, 11])
def test_lanczos_iterates_are_lsqr_iterates(backend, k, alpha):
    A, B = conditioned(70, 25, 4), sides(70, 2)
    result = lanczos_lstsq(backend.upload(A), backend.upload(B), rank=k, alpha=alpha)
    expected = np.column_stack([lsqr(A, b, np.sqrt(alpha), 0, 0, 0, k)[0] for b in B.T])
    assert (result.n_iter, result.converged) == (k, False)
    assert_allclose(backend.to_host(result.solution), expected, atol=1e-11)
    assert_allclose(backend.to_host(result.residual_norm), norm(A @ expected - B, axis=0))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sketch_reaches_the_ridge_objective_in_few_passes(backend, dtype):
    A, b = conditioned(900, 23, 1e6), sides(900)
    b += 30 * A @ sides(23)
    result = sketch_lstsq(backend.upload(A, dtype), backend.upload(b), alpha=1e-5, random_state=0)
    x = backend.to_host(result.solution)
    assert (x.dtype, result.converged) == (dtype, True)
    assert 0 < result.n_iter < 25
    assert objective(A, x, b, 1e-5) <= 1.001 * objective(A, ridge(A, b, 1e-5), b, 1e-5)


def test_sketch_resolves_a_condition_that_a_gram_matrix_cannot():
    A, b = conditioned(3000, 30, 1e10), sides(3000)
    best = norm(A @ ridge(A, b, 0) - b)
    assert sketch_lstsq(A, b, random_state=0).residual_norm == pytest.approx(best, rel=1e-7)


def test_sketch_copes_with_rows_that_alone_span_a_direction():
    A = np.zeros((2000, 40))
    A[np.random.default_rng(0).choice(2000, 40, replace=False), np.arange(40)] = 1
    b = sides(2000)
    for seed in range(5):
        assert_allclose(sketch_lstsq(A, b, random_state=seed).solution, A.T @ b, atol=1e-3)


@both
@pytest.mark.parametrize("alpha", [0, 0.1])
@pytest.mark.parametrize("shape", [(400, 12), (9, 20), (1, 1), (50, 1)])
def test_singular_and_wide_systems_give_the_minimum_norm(solve, shape, alpha):
    A = conditioned(*shape, 10)
    A, B = np.column_stack([A, A[:, 0], np.zeros(len(A))]), sides(shape[0], 3)
    B[:, 1], B[:, 2] = 0, 1
    result = solve(A, B, alpha=alpha, random_state=0)
    assert result.converged
    assert_allclose(
        result.solution, ridge(A, B, alpha), atol=2e-3 if solve is sketch_lstsq else 1e-9
    )
    assert not result.solution[:, 1].any()


def exact_ridge(A, b, alpha):
    """The normal equations, solved in rational arithmetic."""
    M = np.vectorize(Fraction, [object])(np.column_stack([A, b]))
    M = (M.T @ M + Fraction(alpha) * np.eye(M.shape[1], dtype=object))[:-1]
    for i in range(len(M)):
        pivot = M[i] / M[i, i]
        M = M - np.outer(M[:, i], pivot)
        M[i] = pivot
    return M[:, -1].astype(float)


@pytest.mark.parametrize("seed", range(3))
def test_lanczos_has_lapacks_digits_despite_a_large_residual(backend, seed):
    A = np.vander(np.arange(21.0 + 4 * seed), 6, increasing=True)
    noise = np.random.default_rng(seed).standard_normal(len(A))
    b = A.sum(axis=1) + 1e7 * (noise - A @ exact_ridge(A, noise, 0))
    solution = backend.to_host(lanczos_lstsq(backend.upload(A), backend.upload(b)).solution)
    assert_allclose(solution, exact_ridge(A, b, 0), rtol=1e-4)


@both
@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csr_array, aslinearoperator])
@pytest.mark.parametrize("alpha", [0, 1e-14])
def test_a_polynomial_of_degree_ten_converges_to_its_minimum(solve, wrap, alpha):
    rng = np.random.default_rng(1)
    x = rng.uniform(-9, -3, 82)
    A, b = np.vander(x, 11), 1 + 0.05 * np.tanh(2 * x + 12) + 0.003 * rng.standard_normal(82)
    result = solve(wrap(A), b, alpha=alpha, random_state=0)
    assert result.converged
    assert_allclose(result.solution, exact_ridge(A, b, alpha), rtol=1e-4)


@both
def test_columns_of_unlike_sizes_still_give_the_minimum_norm(solve):
    A = sides(200, 3) * [1, 30, 1000]
    A, B = np.column_stack([A, 5 * A[:, 0], np.zeros(200)]), sides(200, 2) + A[:, :1]
    assert_allclose(solve(A, B, random_state=0).solution, ridge(A, B, 0), atol=1e-5)


def test_a_rank_above_the_matrix_rank_is_harmless():
    A, b = sides(60, 3) @ conditioned(3, 20, 5), np.arange(60.0)
    assert_allclose(lanczos_lstsq(A, b, rank=500).solution, ridge(A, b, 0), atol=1e-9)


@both
def test_zero_matrix(solve):
    result = solve(np.zeros((50, 3)), np.ones(50))
    assert not result.solution.any()
    assert result.residual_norm == pytest.approx(np.sqrt(50))


@both
@pytest.mark.parametrize("wrap", [scipy.sparse.csc_matrix, aslinearoperator, np.ndarray.tolist])
def test_other_kinds_of_matrix(solve, wrap):
    A = conditioned(700, 70, 100)
    assert_allclose(solve(wrap(A), A @ np.ones(70), random_state=0).solution, 1, atol=1e-8)


@both
def test_arguments_are_left_alone_at_extreme_magnitudes(solve):
    A, x = (1e30 * conditioned(300, 8, 10)).astype("float32"), 1e-25 * np.arange(1.0, 9)
    b = A @ x
    copies = A.copy(), b.copy()
    assert_allclose(solve(A, b, random_state=0).solution, x, rtol=1e-3)
    assert_allclose(solve(scipy.sparse.csr_array(A), b, random_state=0).solution, x, rtol=1e-3)
    assert_array_equal(A, copies[0])
    assert_array_equal(b, copies[1])


@pytest.mark.parametrize("wrap", [np.asarray, aslinearoperator])
def test_sketch_says_when_it_falls_back_and_still_solves(wrap):
    A, b = conditioned(2000, 30, 100), sides(2000)
    with pytest.warns(ConvergenceWarning, match="direct solve"):
        result = sketch_lstsq(wrap(A), b, alpha=1e-3, max_iter=1, random_state=0)
    assert not result.converged
    assert_allclose(result.solution, ridge(A, b, 1e-3), atol=1e-9)


@both
@pytest.mark.parametrize(
    ("A", "B", "options", "message"),
    [
        ([[1, np.nan]], [1], {}, "A contains NaN"),
        ([[1, 2]], [np.inf], {}, "B contains NaN or infinity"),
        ([[1, 2]], [1, 2], {}, "B has 2 rows"),
        ([1, 2], [1, 2], {}, "2 dimensions"),
        ([[1j]], [1], {}, "real numbers"),
        (np.empty((0, 2)), [], {}, "empty"),
        ([[1]], [1], {"alpha": -1}, "alpha must be"),
    ],
)
def test_bad_input(solve, A, B, options, message):
    with pytest.raises(ValueError, match=message):
        solve(A, B, **options)
