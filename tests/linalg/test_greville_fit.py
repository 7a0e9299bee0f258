"""The growing ridge fit, its choice among candidates and its pruning, against plain refits."""

import numpy as np
import pytest

from gpuelm.backend.cpu import CPU
from gpuelm.linalg.greville.choice import choose
from gpuelm.linalg.greville.fit import LOO, TRAIN, GrowingFit
from gpuelm.linalg.greville.pruning import prune


def problem(n_columns, n_rows=50):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((n_rows, n_columns)) + rng.standard_normal((n_rows, 1))
    return A, A[:, [1, 4]] @ [[1, 2], [-1, 1]] + rng.standard_normal((n_rows, 2))


def ridge(A, Y, alpha):
    """The weights, and the least value of the objective."""
    A = np.vstack([A, np.sqrt(alpha) * np.eye(A.shape[1])])
    Y = np.vstack([Y, np.zeros((A.shape[1], Y.shape[1]))])
    x = np.linalg.lstsq(A, Y)[0]
    return x, np.sum((A @ x - Y) ** 2)


def left_out_squares(A, Y, alpha):
    others = ~np.eye(len(A), dtype=bool)
    return sum(
        np.sum((A[i] @ ridge(A[k], Y[k], alpha)[0] - Y[i]) ** 2) for i, k in enumerate(others)
    )


def filled(fit, A, n_candidates=1):
    rows = fit.blank(A.shape[1] // n_candidates, n_candidates)
    rows[:, : len(A)] = fit.backend.upload(A.T)
    return rows


@pytest.mark.parametrize("alpha", [0, 1e-12, 3.0])
@pytest.mark.parametrize("blocks", [[1] * 9, [1, 5, 3]], ids=["singly", "blocks"])
def test_every_size_has_the_errors_of_a_refit(backend, blocks, alpha):
    A, Y = problem(9)
    fit = GrowingFit(backend, backend.upload(Y.T), 9, alpha)
    parts = np.split(A, np.cumsum(blocks)[:-1], axis=1)
    scores = np.vstack([fit.add(filled(fit, part)) for part in parts])
    for size in 9, 6, 2:
        x = ridge(A[:, :size], Y, alpha)[0]
        expected = np.sum((A[:, :size] @ x - Y) ** 2), left_out_squares(A[:, :size], Y, alpha)
        np.testing.assert_allclose(scores[size - 1, [TRAIN, LOO]], expected, rtol=1e-10)
        fit.truncate(size)
        np.testing.assert_allclose(fit.weights().T, x, atol=1e-11)
        now = fit.read_scores(backend.to_host(fit.scores())[None])
        np.testing.assert_allclose(now[0, [TRAIN, LOO]], expected, rtol=1e-10)


def test_dependent_columns_get_no_weight_and_change_no_score(backend):
    A, Y = problem(8)
    A[:, 2], A[:, 5], A[:, 6] = A[:, 0], 0, 1e-30 * A[:, 6]
    fit = GrowingFit(backend, backend.upload(Y.T), 8, 0)
    scores = np.vstack([fit.add(filled(fit, part), 1.0) for part in (A[:, :2], A[:, 2:])])
    np.testing.assert_allclose(scores[[2, 5, 6]], scores[[1, 4, 4]])
    expected = np.zeros((8, 2))
    expected[[0, 1, 3, 4, 7]] = ridge(A[:, [0, 1, 3, 4, 7]], Y, 0)[0]
    np.testing.assert_allclose(fit.weights().T, expected, atol=1e-12)


def test_more_columns_than_rows_interpolate_with_no_leave_one_out_error(backend):
    A, Y = problem(12, n_rows=6)
    fit = GrowingFit(backend, backend.upload(Y.T), 13, 0)
    scores = np.vstack([fit.add(filled(fit, part)) for part in (A, A[:, :1])])
    np.testing.assert_array_equal(np.isinf(scores[:, LOO]), np.arange(13) >= 5)
    np.testing.assert_allclose(A @ fit.weights().T[:12], Y, atol=1e-11)


@pytest.mark.parametrize("alpha", [0, 3.0])
def test_each_place_takes_the_candidate_that_a_refit_prefers(backend, alpha):
    A, Y = problem(2 + 6 * 5)
    fit = GrowingFit(backend, backend.upload(Y.T), 8, alpha)
    fit.add(filled(fit, A[:, :2]))
    best, rows, _ = choose(fit, fit.project(filled(fit, A[:, 2:], 5), 0), 6, only_significant=False)
    fit.add_projected(best)
    chosen = [0, 1]
    for place in np.arange(2, 32).reshape(6, 5):
        chosen.append(min(place, key=lambda j: ridge(A[:, [*chosen, j]], Y, alpha)[1]))
    assert (rows + 2).tolist() == chosen[2:]
    np.testing.assert_allclose(fit.weights().T, ridge(A[:, chosen], Y, alpha)[0], atol=1e-11)


def test_charges_make_leave_one_out_honest_on_noise():
    rng = np.random.default_rng(1)
    A, y = rng.standard_normal((8000, 40 * 16)), rng.standard_normal((8000, 1))
    fit = GrowingFit(CPU, y[:800].T.copy(), 40, 0)
    pool = fit.project(filled(fit, A[:800], 16), 0)
    assert np.count_nonzero(choose(fit, pool, 40, only_significant=True)[2]) <= 4
    best, rows, penalties = choose(fit, pool, 40, only_significant=False)
    claimed = fit.add_projected(best)[-1, LOO] / np.sum(y[:800] ** 2)
    true = np.sum((A[800:, rows] @ fit.weights().T - y[800:]) ** 2) / np.sum(y[800:] ** 2)
    assert claimed < 0.8 * true
    assert claimed * np.exp(penalties.sum()) == pytest.approx(true, rel=0.1)


@pytest.mark.parametrize("alpha", [0, 3.0])
def test_pruning_is_backward_elimination_by_refits(backend, alpha):
    A, Y = problem(12)
    A[:, 9] = A[:, 8] + 1e-6 * A[:, 9]  # its removal makes the downdated lengths stale
    fit = GrowingFit(backend, backend.upload(Y.T), 12, alpha)
    fit.add(filled(fit, A))
    kept, weights = prune(fit, 1, np.zeros(0, int), lambda scores: True, 5)
    path = [list(range(12))]
    while len(left := path[-1]) > 2:
        smaller = ([i for i in left if i != j] for j in left[1:])
        path.append(min(smaller, key=lambda columns: ridge(A[:, columns], Y, alpha)[1]))
    assert kept.tolist() == min(path, key=lambda columns: left_out_squares(A[:, columns], Y, alpha))
    assert len(kept) < 12
    np.testing.assert_allclose(weights.T, ridge(A[:, kept], Y, alpha)[0], atol=1e-8)
