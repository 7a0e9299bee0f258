"""Batches of small ridge problems, against scikit-learn's refits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV

from gpuelm.linalg.batch import solve_batch


@pytest.mark.parametrize("n_rows", [25, 200], ids=["wide", "tall"])
def test_each_problem_gets_its_own_ridge_of_least_leave_one_out_error(backend, n_rows):
    rng, n = np.random.default_rng(0), 30
    A, weight = rng.standard_normal((n_rows, n)), rng.uniform(0.2, 1, n_rows)
    A[:, :3] *= 5
    Y = A[:, :3] @ rng.standard_normal((3, 2)) + 4 * rng.standard_normal((n_rows, 2)) + 10
    blocks = np.zeros((2, n_rows, n + 3))
    blocks[..., :n] = matrices = A, 10 * A + 3 * rng.standard_normal(A.shape)
    found = solve_batch(backend, *map(backend.upload, (blocks, Y, weight)))
    for matrix, coef, squares in zip(matrices, *map(backend.to_host, found), strict=True):
        peer = RidgeCV(10 ** (np.arange(-9, 25) / 3)).fit(matrix, Y, weight)
        assert_allclose(coef[:, :n], peer.coef_, atol=1e-8)
        assert squares.mean() == pytest.approx(-peer.best_score_)
