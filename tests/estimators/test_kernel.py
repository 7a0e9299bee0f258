"""The kernel ELM, against KernelRidge and its normal equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuelm
from gpuelm import KernelELMClassifier, KernelELMRegressor
from gpuelm.backend import to_numpy
from tests.helpers import RADIAL, coverage, curved

pytestmark = pytest.mark.usefixtures("one_thread")
GAMMA, (NEW, TRUTH) = 0.3, curved(1500, seed=1)
FIXED = {"gamma": GAMMA, "alpha": 0.05, "scaling": None, "random_state": 0}


def matrix(kernel, A, B):
    return RADIAL[kernel](cdist(A, B) * (GAMMA if kernel == "laplacian" else GAMMA**0.5))


@pytest.mark.parametrize("kernel", RADIAL)
@pytest.mark.parametrize("copies", [False, True])
def test_with_all_rows_as_centres_it_is_kernel_ridge(kernel, copies):
    X, y = curved(300)
    X, Y = X[np.arange(300) // (1 + copies)] + 50, np.c_[y, 100 * X[:, 0]]
    weight = np.random.default_rng(0).uniform(10, 300, 300)
    model = KernelELMRegressor(kernel, fit_intercept=False, **FIXED).fit(X, Y, weight)
    expected = KernelRidge(0.05, kernel="precomputed").fit(matrix(kernel, X, X), Y, weight)
    error = model.predict(NEW + 50) - expected.predict(matrix(kernel, NEW + 50, X))
    assert (np.abs(error) / Y.std(axis=0)).max() < 1e-6 * (1 + 99 * copies)
    assert_allclose(model.centers_, X)
    if not copies:
        assert_allclose(
            model.coef_.T / Y.std(axis=0), expected.dual_coef_ / Y.std(axis=0), atol=1e-4
        )


@pytest.mark.parametrize("kernel", RADIAL)
@pytest.mark.parametrize(("n_rows", "n_centers"), [(60, 60), (700, 60), (30_000, 300)])
def test_the_objective_is_that_of_the_kernel_norm(kernel, n_rows, n_centers):
    X, y = curved(n_rows)
    model = KernelELMRegressor(kernel, n_centers=n_centers, **FIXED).fit(X, y)
    H, K = (matrix(kernel, rows, model.centers_) for rows in (X, model.centers_))
    assert_allclose(model.predict(X), H @ model.coef_ + model.intercept_, atol=2e-3)
    centred = H - H.mean(axis=0)
    best = np.linalg.lstsq(centred.T @ centred + 0.05 * K, centred.T @ y, rcond=1e-14)[0]
    found, least = (np.var(y - H @ c) * n_rows + 0.05 * c @ K @ c for c in (model.coef_, best))
    assert found < least * (1 + 2e-3)


def test_the_sketch_solver_whitens_only_its_sketch_and_its_validation_rows(monkeypatch):
    whitened, solve = [], gpuelm.linalg.norm.Norm.solve
    monkeypatch.setattr(
        "gpuelm.linalg.norm.Norm.solve",
        lambda s, b, B, **k: whitened.append(len(B)) or solve(s, b, B, **k),
    )
    X, y = curved(40_000)
    model = KernelELMRegressor("cauchy", n_centers=1000, **FIXED).fit(X, y)
    assert sum(whitened) < 20_000
    assert model.score(NEW, TRUTH) > 0.97


@pytest.mark.parametrize("frequency", [0.3, 6])
def test_gamma_and_alpha_follow_the_target(frequency):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (2400, 2))
    y = np.sin(frequency * X[:, 0]) * np.cos(frequency * X[:, 1]) + 0.1 * rng.normal(size=2400)
    model = KernelELMRegressor(n_centers=400, random_state=0).fit(X[:1400], y[:1400])
    assert np.sqrt(np.mean((model.predict(X[1400:]) - y[1400:]) ** 2)) < 0.125
    assert coverage(model, X[1400:], y[1400:]) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("n_centers", [25, 120])
def test_on_each_backend(backend, n_centers):
    X, y = curved(120)
    model, expected = (
        KernelELMClassifier("laplacian", n_centers=n_centers, random_state=0).fit(rows, y > 0)
        for rows in (backend.upload(X), X)
    )
    assert_allclose(
        to_numpy(model.predict_proba(backend.upload(X))), expected.predict_proba(X), atol=1e-5
    )


def test_an_exact_fit_that_cannot_fit_is_refused_at_once():
    X = np.broadcast_to(np.zeros(3), (2_000_000, 3))
    with pytest.raises(MemoryError, match="n_centers"):
        KernelELMRegressor(n_centers=len(X)).fit(X, X[:, 0])


@pytest.mark.parametrize(
    "bad", [{"kernel": "poly"}, {"gamma": 0}, {"n_centers": 0}, {"n_centers": 10**30}]
)
def test_bad_parameters(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        KernelELMRegressor(**bad).fit(NEW, TRUTH)


@parametrize_with_checks(
    [KernelELMRegressor(n_centers=40), KernelELMClassifier("cauchy", n_centers=40)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeating rows changes the centres"
        for kind in ("dense", "sparse")
    },
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scaling", ["auto", "standard", "shared"])
@pytest.mark.parametrize("n_centers", [50, 300])
def test_an_input_that_was_constant_is_ignored(scaling, n_centers, tmp_path):
    X, y = curved(200)
    model = KernelELMRegressor(n_centers=n_centers, scaling=scaling, random_state=0)
    model.fit(np.c_[X, np.zeros(200), np.full(200, 2023)], y).save(tmp_path / "model")
    same, moved = (np.c_[NEW, np.tile(pair, (len(NEW), 1))] for pair in ([0, 2023], [1, -1e6]))
    assert_allclose(gpuelm.load(tmp_path / "model").predict(moved), model.predict(same), atol=1e-9)
