"""Automatic choices on ordinary data: never much worse than a linear ridge, or than the mean."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics import r2_score, roc_auc_score

from gpuelm import ELMClassifier, ELMRegressor, GrowingELMClassifier, GrowingELMRegressor
from tests import tables
from tests.helpers import METHODS, by_method, coverage, curved, fixed_layer, peak_bytes

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore:Many rows have twins"),
]
methods = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def baseline(X, y, new, truth):
    constant = r2_score(truth, np.broadcast_to(y.mean(axis=0), truth.shape))
    return max(RidgeCV().fit(X, y).score(new, truth), constant)


@pytest.mark.parametrize("seed", [100, 101])
@pytest.mark.parametrize("kind", tables.KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.long
def test_the_default_is_never_far_under_a_linear_ridge_or_the_mean(kind, seed):
    X, y, *new = table = kind(np.random.default_rng(seed))
    model = ELMRegressor(random_state=seed).fit(X, y)
    hedge = 0.15 * (kind in tables.WITH_TWINS)  # without groups, known twins have their say
    assert model.score(*new) > baseline(*table) - 0.05 - hedge
    assert coverage(model, *new) > 0.8


@methods
@pytest.mark.parametrize(
    "kind", [tables.plane, tables.skewed, tables.drift, tables.outlier, tables.unequal_outputs]
)
@pytest.mark.long
def test_nor_is_any_other_method(kind, method):
    X, y, *new = table = kind(np.random.default_rng(102))
    assert by_method(method, X, y).score(*new) > baseline(*table) - 0.05


@methods
@pytest.mark.long
def test_a_weak_signal_in_many_rows_is_found(method, rng):
    X = rng.normal(size=(100_000, 4))
    model = by_method(method, X, 0.04 * X[:, 1] + rng.normal(size=len(X)), 24)
    assert r2_score(0.04 * X[:3000, 1], model.predict(X[:3000])) > 0.6


def test_a_weak_signal_is_found_by_cholesky_factors_too(rng, monkeypatch):
    monkeypatch.setattr("gpuelm.linalg.direct.solver.prefers_factors", lambda *_: True)
    test_a_weak_signal_in_many_rows_is_found("direct", rng)


@pytest.mark.parametrize("method", ["direct", "sketch"])
def test_noise_in_many_rows_is_not(method, rng):
    X = rng.normal(size=(60_000, 4))
    assert by_method(method, X, rng.normal(size=len(X)), 40).predict(X).std() < 0.01


@pytest.mark.parametrize(("method", "rare"), [*((m, True) for m in METHODS), ("direct", False)])
@pytest.mark.long
def test_a_rare_class_gets_its_probabilities(method, rare, rng):
    X = rng.normal(size=(120_000, 4))
    truth = expit(1.2 * X[:, 0] - 6.5)
    y = (rng.random(len(X)) < truth) == rare
    found = by_method(method, X, y, 24, classify=True).predict_proba(X)[:, int(rare)]
    assert roc_auc_score(y == rare, found) > roc_auc_score(y == rare, truth) - 0.03
    for rows in X[:, 0] > 2, X[:, 0] > -9:
        assert found[rows].mean() == pytest.approx(truth[rows].mean(), rel=0.35)


@methods
@pytest.mark.parametrize("n_bits", [2, 3])
def test_a_handful_of_rows_is_fitted(method, n_bits):
    X = np.array([*itertools.product([0.0, 1.0], repeat=n_bits)])
    for y in X.sum(axis=1) % 2, X.prod(axis=1):
        assert by_method(method, X, y).score(X, y) > 0.85
        assert by_method(method, X, y, classify=True).score(X, y) == 1


@methods
def test_intervals_of_the_mean_cover(method, rng):
    X, y = rng.normal(size=(8000, 3)), rng.standard_t(5, 8000)
    assert 0.87 < coverage(by_method(method, X[:4000], y[:4000], 50), X[4000:], y[4000:]) < 0.93


@methods
def test_intervals_follow_skewed_errors(method, rng):
    X = rng.normal(size=(9000, 3))
    y = rng.exponential(np.exp(0.4 * X[:, 0]))
    lower, upper = by_method(method, X[:4000], y[:4000], 50).predict_interval(X[4000:])
    assert np.mean(lower < -0.3) < 0.05
    for missed in y[4000:] < lower, y[4000:] > upper:
        assert 0.03 < missed.mean() < 0.075


@pytest.mark.parametrize("n_rows", [60, 400, 3000])
@pytest.mark.parametrize("rank", ["auto", "gcv", None])
def test_lanczos_has_finite_intervals_on_a_noise_free_target(n_rows, rank):
    (X, y), new = curved(n_rows, 2, noise=0), curved(2000, 2, noise=0, seed=1)
    model = ELMRegressor(100, solver="lanczos", rank=rank, random_state=0).fit(X, y)
    assert np.isfinite(model.predict_interval(new[0])).all()
    assert coverage(model, *new) > 0.8


@methods
@pytest.mark.parametrize("n_rows", [150, 900])
@pytest.mark.long
def test_noisy_outputs_and_a_clean_one_leave_each_other_alone(method, n_rows, rng):
    X = rng.uniform(-2, 2, (n_rows + 1000, 2))
    Y = np.c_[1e-3 * np.sin(2 * X[:, 0]) * X[:, 1], 50 * rng.normal(size=(len(X), 17))]
    model = by_method(method, X[:n_rows], Y[:n_rows])
    scores = r2_score(Y[n_rows:], model.predict(X[n_rows:]), multioutput="raw_values")
    assert scores[0] > 0.95
    assert scores[1:].min() > -0.15  # the worst of 17 may fit some noise
    assert isinstance(model.alpha_, float)
    assert 0.85 < coverage(model, X[n_rows:], Y[n_rows:]) < 0.95


@pytest.mark.parametrize("method", ["direct", "sketch", "stream", "dask", "factors"])
@pytest.mark.parametrize("n_rows", [50, 700])
def test_each_output_gets_the_ridge_that_it_would_alone(method, n_rows, rng, monkeypatch):
    if method == "factors":
        for module in "solver", "dual":
            monkeypatch.setattr(f"gpuelm.linalg.direct.{module}.prefers_factors", lambda *_: True)
    (X, y), (layer, features) = curved(n_rows, 2, noise=0), fixed_layer(2, 60)
    Y, method = (
        y[:, None] + [0.01, 0.3, 2] * rng.normal(size=(n_rows, 3)),
        method.replace("factors", "direct"),
    )
    model = by_method(method, X, Y, alpha="each", **layer)
    assert model.alpha_[0] < model.alpha_[2]
    expected = Ridge(model.alpha_, solver="svd").fit(features(X), Y).predict(features(X))
    assert_allclose(model.predict(X), expected, atol=1e-3)
    if method != "sketch":  # whose walk goes as far as any output wants
        assert_allclose(model.alpha_, [by_method(method, X, y, **layer).alpha_ for y in Y.T])


def test_each_in_growth_and_in_a_classifier(rng):
    X, y = curved(1000, 2, noise=0)
    Y = y[:, None] + [0, 2] * rng.normal(size=(1000, 2))
    grown = GrowingELMRegressor(80, alpha="each", random_state=0).fit(X, Y)
    assert grown.alpha_[0] < grown.alpha_[1] / 10
    assert r2_score(np.c_[y, y], grown.predict(X)) > 0.9
    for estimator in ELMClassifier, GrowingELMClassifier:
        labels = np.digitize(y, [-0.5, 0.5])
        model = estimator(80, alpha="each", random_state=0).fit(X, labels)
        assert (model.alpha_.shape, model.score(X, labels) > 0.85) == ((3,), True)


@pytest.mark.parametrize(
    "model",
    [
        ELMRegressor(alpha="each", solver="svd"),
        ELMRegressor(alpha="each", solver="lanczos"),
        GrowingELMRegressor(alpha="each", target_rmse=0.1),
    ],
)
def test_each_is_refused_where_it_means_nothing(model):
    with pytest.raises(ValueError, match="alpha='each' does not work with"):
        model.fit(*curved(50))


@pytest.mark.parametrize("noise_only", [False, True])
def test_the_history_of_balanced_outputs_is_in_their_own_units(noise_only, rng):
    X, y = curved(300)
    Y = np.c_[y, 1e3 * (X[:, 0] * (not noise_only) + rng.normal(size=300))]
    model = GrowingELMRegressor(60, n_candidates=1, direct_links=False, random_state=0).fit(X, Y)
    H, last = np.c_[model.hidden_layer_.transform(X), np.ones(300)], model.n_hidden_ - 1
    penalty = np.diag([model.alpha_] * model.n_hidden_ + [0])
    leverage = np.vecdot(H, np.linalg.solve(H.T @ H + penalty, H.T).T)[:, None]
    residuals = Y - model.predict(X)
    left_out = residuals / (1 - leverage * [1, not noise_only])
    assert_allclose(model.history_["train_error"][last], np.sqrt(np.mean(residuals**2)))
    assert_allclose(model.history_["loo_error"][last], np.sqrt(np.mean(left_out**2)))


@methods
def test_a_plane_goes_on_outside_its_rows_but_a_far_outlier_is_not_followed(method, rng):
    X = rng.uniform(-1, 1, (80, 3))
    model = by_method(method, X, X @ [3, -1, 2] + 5)
    assert_allclose(model.predict(3 * X), 3 * X @ [3, -1, 2] + 5, atol=0.01)
    assert np.abs(model.predict(np.diag([1e3, -1e6, 1e300])) - 5).max() < 6


def test_a_linear_target_of_more_inputs_than_nodes(rng):
    X = rng.normal(size=(2500, 300))
    y = X @ rng.normal(size=300)
    assert (
        ELMRegressor(100, random_state=0).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.99
    )
    model = ELMClassifier(100, random_state=0).fit(X[:1500], y[:1500] > 0)
    assert model.score(X[1500:], y[1500:] > 0) > 0.8


def test_links_are_not_chosen_where_memory_would_refuse_them(rng):
    X = rng.normal(size=(2500, 1000))
    model = ELMRegressor(50, memory_limit="30MB", random_state=0).fit(X, X.sum(axis=1))
    assert not model.direct_links_


@pytest.mark.long
def test_the_calibration_of_many_classes_takes_little_memory(rng):
    y = rng.integers(500, size=5000)
    X = rng.normal(size=(5000, 10)) + 3 * rng.normal(size=(500, 10))[y]
    model = ELMClassifier(100, init="normal", gain=2, random_state=0)
    assert peak_bytes(lambda: model.fit(X, y)) < 8 * 8 * 5000 * 500  # 8 copies of the outputs
    top = model.predict_proba(X).max(axis=1).mean()
    assert top == pytest.approx(model.score(X, y), abs=0.1)
