import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpuelm.data.source import Rows
from gpuelm.data.survey import survey


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("n_features", [3, 40])
def test_columns_are_measured_across_batches(form, n_features):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((9000, n_features)) * (rng.random((9000, n_features)) < 0.5)
    X[:, 0] = 1e9 + np.arange(9000) / 9000
    columns = survey(Rows(form(X), read_bytes=20_000), 0, 100).columns
    assert_array_equal([columns.minimum, columns.maximum], [X.min(axis=0), X.max(axis=0)])
    assert_allclose([columns.mean, columns.std], [X.mean(axis=0), X.std(axis=0)], rtol=1e-5)


def test_the_sample_ignores_how_the_rows_were_cut():
    X = np.arange(20_000.0)[:, None]
    fine, coarse = (survey(Rows(X, read_bytes=size), 7, 300).sample for size in (2000, 10**7))
    assert_array_equal(fine.X, coarse.X)
    assert_array_equal(fine.X[:, 0], fine.numbers)
    assert fine.threshold == coarse.threshold
    assert np.histogram(fine.numbers, 4, (0, 20_000))[0].min() > 50


def test_sampled_rows_stand_for_the_weight_of_all():
    X = np.random.default_rng(0).random((4000, 1))
    weight = np.exp(8 * X[:, 0])
    samples = [survey(Rows(X, weight=weight), 10**6 * seed, 400).sample for seed in range(40)]
    for size in 400, 100:
        totals = [s.head(size).represented_weight @ s.head(size).X[:, 0] for s in samples]
        assert np.mean(totals) == pytest.approx(weight @ X[:, 0], rel=0.04)
