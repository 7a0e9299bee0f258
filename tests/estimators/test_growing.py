"""What the growing estimators compute: the fit, the stops, candidates, pruning and warm starts."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from gpuelm import GrowingELMClassifier, GrowingELMRegressor
from gpuelm.hidden.activations import CHOICES
from gpuelm.training.models.growth.nodes import Supply

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
FIXED = {"init": "normal", "gain": 2.0, "direct_links": False, "n_candidates": 1, "random_state": 0}
MIXED = ("sigmoid", "rbf", "relu")


def data(n_rows=300, seed=0, noise=0.2):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 4))
    Y = np.column_stack([np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2], np.abs(X[:, 3])])
    return X, 50 + 10 * (Y + noise * rng.standard_normal(Y.shape))


def regressor(*args, **parameters):
    return GrowingELMRegressor(*args, **(FIXED | parameters))


def assert_is_a_refit(model, X, y, weight=None):
    reference = Ridge(model.alpha_, fit_intercept=model.fit_intercept, solver="svd")
    reference.fit(model.hidden_layer_.transform(X), y, weight)
    bound = 1e-7 * np.abs(reference.coef_).max()
    np.testing.assert_allclose(model.coef_, reference.coef_, atol=bound)
    np.testing.assert_allclose(model.intercept_, reference.intercept_, atol=10 * bound)


@pytest.mark.parametrize("activation", [*CHOICES, MIXED], ids=str)
@pytest.mark.parametrize(("alpha", "extras"), [(0, False), (0.3, True), ("auto", True)])
def test_the_weights_and_history_are_those_of_a_weighted_ridge_fit(activation, alpha, extras):
    X, Y = data()
    weight = 40 * np.random.default_rng(1).integers(0, 4, len(X))
    model = regressor(37, activation=activation, alpha=alpha, target_rmse=0, n_candidates=3)
    model.set_params(fit_intercept=extras, direct_links=extras).fit(X, Y, weight)
    assert_is_a_refit(model, X, Y, weight)
    squares = np.mean((model.predict(X) - Y) ** 2, axis=1)
    assert model.history_["train_error"][-1] ** 2 == pytest.approx(
        np.average(squares, weights=weight)
    )


def test_the_leave_one_out_error_is_that_of_refits():
    (X, Y), weight = data(40), np.linspace(1, 3, 40)
    model = regressor(9, alpha=0.1, target_rmse=0).fit(X, Y, weight)
    H, others = model.hidden_layer_.transform(X), ~np.eye(40, dtype=bool)
    outputs = np.vstack([Ridge(0.1).fit(H[k], Y[k], weight[k]).predict(H[~k]) for k in others])
    expected = np.average(np.mean((outputs - Y) ** 2, axis=1), weights=weight)
    assert model.history_["loo_error"][-1] ** 2 == pytest.approx(expected)


def test_growth_stops_at_the_first_step_that_reaches_the_target(recwarn):
    X, Y = data()
    model = regressor(initial_hidden=4, step=3, target_rmse=4.0, alpha=0).fit(X, Y)
    history = model.history_
    assert list(history) == ["n_hidden", "train_error", "loo_error", "seconds"]
    assert history["n_hidden"].tolist() == list(range(4, model.n_hidden_ + 1, 3))
    assert history["train_error"][-1] <= 4.0 < history["train_error"][-2]
    assert (np.diff(history["seconds"], prepend=0) > 0).all()
    assert not recwarn.list
    assert_is_a_refit(model, X, Y)


def test_a_missed_target_warns_and_keeps_max_hidden():
    X, Y = data()
    with pytest.warns(
        ConvergenceWarning, match=r"max_hidden=10, short of target_rmse=0.1"
    ) as caught:
        model = regressor(10, step=4, target_rmse=0.1).fit(X, Y)
    assert caught[0].filename == __file__
    assert (model.history_["n_hidden"].tolist(), model.n_hidden_) == ([1, 5, 9, 10], 10)
    with pytest.warns(ConvergenceWarning, match="short of target_accuracy=1"):
        GrowingELMClassifier(2, target_accuracy=1, **FIXED).fit(X, Y[:, 0] > 50)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel"])
def test_the_target_accuracy_is_the_weighted_accuracy_of_predict(kind):
    X, Y = data(noise=0)
    labels = {"binary": Y[:, 0] > 50, "multiclass": np.digitize(Y[:, 0], [45, 55])}.get(
        kind, (Y > 55).astype(int)
    )
    weight = np.linspace(0, 5, len(X))
    model = GrowingELMClassifier(target_accuracy=0.85, alpha=0, **FIXED).fit(X, labels, weight)
    accuracy = model.history_["train_accuracy"]
    assert accuracy[-1] == pytest.approx(model.score(X, labels, weight))
    assert accuracy[:-1].max() < 0.85 <= accuracy[-1]


def test_class_weights_multiply_the_rows_weights():
    X, Y = data()
    labels, parameters = np.where(Y[:, 0] > 55, "high", "low"), FIXED | {"alpha": 1.0}
    weight, factor = np.linspace(1, 3, len(X)), np.where(labels == "high", 5, 1)
    by_class = GrowingELMClassifier(20, class_weight={"high": 5}, **parameters)
    by_class.fit(X, labels, weight)
    by_row = GrowingELMClassifier(20, **parameters).fit(X, labels, weight * factor)
    np.testing.assert_allclose(by_class.predict_proba(X), by_row.predict_proba(X))


def test_with_no_target_the_best_size_is_kept_and_growth_ends_early():
    X, Y = data(400, noise=0.5)
    model = regressor(alpha=0).fit(X, Y)
    sizes, errors = model.history_["n_hidden"], model.history_["loo_error"]
    assert 10 < model.n_hidden_ == sizes[errors.argmin()] < sizes[-1] < 300
    assert_is_a_refit(model, X, Y)


def test_candidates_reach_a_target_with_fewer_nodes():
    X, Y = data(1000)
    models = [regressor(target_rmse=4.5, alpha=0, n_candidates=n) for n in (1, "auto", 300)]
    for model in models:
        assert np.sqrt(np.mean((model.fit(X, Y).predict(X) - Y) ** 2)) <= 4.5
    one, auto, many = (model.n_hidden_ for model in models)
    assert many < auto < 0.7 * one


@pytest.mark.parametrize("n_candidates", ["auto", 16])
@pytest.mark.parametrize("alpha", ["auto", 0])
def test_pure_noise_is_not_learned(n_candidates, alpha):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X, y = rng.standard_normal((2300, 5)), rng.standard_normal(2300)
        model = GrowingELMRegressor(n_candidates=n_candidates, alpha=alpha, random_state=seed)
        assert model.fit(X[:300], y[:300]).score(X[300:], y[300:]) > -0.1
        assert model.history_["n_hidden"][-1] < 200 or model.alpha_ >= 100


@pytest.mark.parametrize("prune", [False, True])
def test_the_defaults_learn_and_their_intervals_cover(prune):
    (X, Y), (X_new, Y_new) = data(800), data(3000, seed=1)
    model = GrowingELMRegressor(prune=prune, random_state=0).fit(X, Y)
    lower, upper = model.predict_interval(X_new)
    assert model.score(X_new, Y_new) > 0.75
    assert 0.87 < np.mean((lower <= Y_new) & (Y_new <= upper)) < 0.96


@pytest.mark.parametrize("activation", ["sigmoid", "rbf", MIXED], ids=str)
@pytest.mark.parametrize("alpha", [0, 0.1])
def test_pruning_removes_planted_duplicates_and_matches_a_refit(monkeypatch, activation, alpha):
    drawn = Supply.candidates
    monkeypatch.setattr(Supply, "candidates", lambda self, i, n: drawn(self, i // 2, n))
    X, Y = data()
    model = regressor(80, activation=activation, alpha=alpha, target_rmse=0)

    def distinct():
        return len(np.unique(model.hidden_layer_.transform(X).round(9), axis=1).T)

    assert (model.fit(X, Y).n_hidden_, distinct()) == (80, 40)
    assert model.set_params(prune=True).fit(X, Y).n_hidden_ == distinct() < 40
    assert_is_a_refit(model, X, Y)


def test_pruning_keeps_a_target_that_was_reached():
    X, Y = data()
    grown, pruned = (regressor(target_rmse=2.5, alpha=0, prune=p).fit(X, Y) for p in (False, True))
    assert np.sqrt(np.mean((pruned.predict(X) - Y) ** 2)) <= 2.5
    assert pruned.n_hidden_ <= grown.n_hidden_
    free = regressor(grown.n_hidden_, target_rmse=0, alpha=0, prune=True).fit(X, Y)
    assert np.sqrt(np.mean((free.predict(X) - Y) ** 2)) > 2.5


@pytest.mark.parametrize("activation", ["sigmoid", "rbf", MIXED], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        {"target_rmse": 0, "alpha": 0},
        {"init": "auto", "gain": "auto", "direct_links": "auto", "step": 2},
    ],
    ids=["fixed", "auto"],
)
def test_warm_growth_equals_uninterrupted_growth(activation, changes):
    X, Y = data(400)
    whole = regressor(91, activation=activation, **changes).fit(X, Y)
    warm = regressor(11, activation=activation, warm_start=True, **changes).fit(X, Y)
    warm = pickle.loads(pickle.dumps(warm.set_params(max_hidden=71, random_state=5).fit(X, Y)))
    warm.set_params(max_hidden=91).fit(X, Y)
    np.testing.assert_array_equal(warm.hidden_layer_.transform(X), whole.hidden_layer_.transform(X))
    np.testing.assert_allclose(warm.predict(X), whole.predict(X), rtol=1e-7)
    for key in "n_hidden", "train_error", "loo_error":
        np.testing.assert_allclose(warm.history_[key], whole.history_[key], rtol=1e-6)


def test_a_warm_start_on_rows_with_a_constant_column_keeps_the_earlier_nodes():
    X, Y = data()
    model = regressor(15, activation="rbf", warm_start=True).fit(X, Y)
    before = model.hidden_layer_.transform(X)
    model.set_params(max_hidden=25).fit(np.c_[np.full(len(X), 1.5), X[:, 1:]], Y)
    after = model.hidden_layer_.transform(X)[:, : before.shape[1]]
    np.testing.assert_allclose(after, before, atol=1e-12)


def test_a_warm_start_stops_where_uninterrupted_growth_does():
    X, Y = data(200)
    whole = regressor(alpha=1e6).fit(X, Y)
    last = whole.history_["n_hidden"][-1]
    warm = regressor(int(last) - 10, alpha=1e6, warm_start=True).fit(X, Y)
    assert warm.n_hidden_ > last - 20  # the error still falls, but too slowly to go on for
    warm.set_params(max_hidden=1000).fit(X, Y)
    assert warm.history_["n_hidden"][-1] == last < 1000
    assert warm.n_hidden_ == whole.n_hidden_


def test_a_warm_start_keeps_the_nodes_and_the_ridge_and_fits_the_new_rows():
    (X, Y), (X_new, Y_new) = data(), data(200, seed=1)
    model = GrowingELMRegressor(40, prune=True, direct_links=False, warm_start=True, random_state=0)
    size, alpha = model.fit(X, Y).n_hidden_, model.alpha_
    H = model.hidden_layer_.transform(X)
    model.set_params(max_hidden=60, prune=False, target_rmse=0).fit(3 * X_new, Y_new)
    wider = model.hidden_layer_.transform(X)
    np.testing.assert_allclose(wider[:, :size], H, atol=1e-14)
    assert (model.alpha_, len(np.unique(wider.round(9), axis=1).T)) == (alpha, 60)
    assert_is_a_refit(model, 3 * X_new, Y_new)


def test_the_fitted_state_does_not_grow_with_the_rows():
    small, large = (
        len(pickle.dumps(regressor(20, alpha=1.0, target_rmse=0).fit(*data(n))))
        for n in (6000, 24_000)
    )
    assert large < 1.01 * small < 30_000
