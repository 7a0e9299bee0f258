"""The gamma and Tweedie losses, several quantiles in one fit, and AutoELM under a loss."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.linear_model import QuantileRegressor, TweedieRegressor
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

import gpuelm
from gpuelm import AutoELMRegressor, ELMRegressor
from tests.harness.tools import require_module

LEVELS = [0.9, 0.1, 0.5]


def claims(n_rows=2000, seed=0, zeros=False):
    """Inputs, amounts and their means."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 3))
    mean = 1000 * np.exp(np.sin(2 * X[:, 0]) + X[:, 1] / 2)
    y = mean * rng.gamma(3, 1 / 3, n_rows)
    return X, y * (rng.random(n_rows) < 0.4) / 0.4 if zeros else y, mean


def fanning(n_rows=2000, seed=0):
    """Inputs, targets and their true quantiles at `LEVELS`."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows, 3))
    center, sigma = np.sin(2 * X[:, :1]), 0.6 + 0.25 * X[:, 1:2]
    y = center + sigma * rng.standard_normal((n_rows, 1))
    return X, y[:, 0], center + sigma * norm.ppf(LEVELS)


@pytest.mark.parametrize("solver", ["direct", "sketch"])
@pytest.mark.parametrize("power", [0, 1, 1.2, 1.5, 1.9, 2, 3])
@pytest.mark.usefixtures("one_thread")
def test_the_objective_is_scikit_learns(power, solver):
    X, y, _ = claims(zeros=power < 2)
    weight, alpha = 1 + np.arange(2000) % 3, 0.5 * 1000.0 ** (2 - power)
    loss = "gamma" if power == 2 else "tweedie"
    ours = ELMRegressor(40, loss=loss, power=power, alpha=alpha, solver=solver, random_state=0)
    H = ours.set_params(direct_links=False).fit(X, y, weight).hidden_layer_.transform(X)
    peer = TweedieRegressor(power=power, alpha=0.5 / weight.sum(), link="log", tol=1e-9)
    peer.set_params(solver="newton-cholesky" if 1 <= power <= 2 else "lbfgs", max_iter=2000).fit(
        H, y / 1000, weight
    )

    def objective(mean, coef):
        deviance = mean_tweedie_deviance(y, mean, sample_weight=weight, power=power)
        return deviance * weight.sum() + alpha * coef @ coef

    expected = objective(1000 * peer.predict(H), peer.coef_)
    assert_allclose(objective(ours.predict(X), ours.coef_), expected, rtol=1e-5)


@pytest.mark.parametrize("estimator", [ELMRegressor, AutoELMRegressor])
@pytest.mark.parametrize("loss", ["gamma", "tweedie", "poisson"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.long
def test_amounts_in_any_unit(estimator, loss, unit):
    (X, y, _), (X_new, _, mean) = claims(zeros=loss != "gamma"), claims(seed=1)
    model = estimator(200 if estimator is ELMRegressor else 800, loss=loss, random_state=0).fit(
        X, unit * y
    )
    assert np.median(abs(np.log(model.predict(X_new) / (unit * mean)))) < 0.2


@pytest.mark.parametrize("estimator", [ELMRegressor, AutoELMRegressor])
@pytest.mark.parametrize("n_rows", [1500, 6000])
def test_quantiles_are_right_in_their_order_and_never_cross(estimator, n_rows):
    (X, y, _), (X_new, y_new, truth) = fanning(n_rows), fanning(5000, seed=1)
    model = estimator(200, loss="quantile", quantile=LEVELS, random_state=0).fit(X, y)
    predicted = model.predict(X_new)
    assert_allclose(np.mean(y_new[:, None] < predicted, axis=0), LEVELS, atol=0.035)
    assert np.mean(abs(predicted - truth)) < 0.13
    assert (np.diff(model.predict(10 * X_new)[:, [1, 2, 0]]) >= 0).all()
    assert model.score(X_new, y_new) > 0.45


def test_at_a_given_ridge_each_level_reaches_its_own_minimum():
    X, y, _ = fanning(400)
    model = ELMRegressor(8, loss="quantile", quantile=LEVELS, alpha=0, direct_links=False)
    H = model.set_params(random_state=0).fit(X, y).hidden_layer_.transform(X)
    for level, readout in zip(LEVELS, (H @ model.coef_.T + model.intercept_).T, strict=True):
        exact = QuantileRegressor(quantile=level, alpha=0).fit(H, y).predict(H)
        ours, least = (mean_pinball_loss(y, each, alpha=level) for each in (readout, exact))
        assert ours < 1.002 * least


@pytest.mark.parametrize("loss", ["gamma", "tweedie", "poisson", "huber", "quantile"])
@pytest.mark.parametrize("value", [3.0, 0.7, 1e5])
def test_a_constant_target(loss, value):
    X = claims(99)[0]
    model = ELMRegressor(30, loss=loss, random_state=0).fit(X, np.full(99, value))
    assert_allclose(model.predict(X), value, rtol=1e-4)


def test_autoelm_with_hubers_loss_ignores_outliers():
    (X, y, _), (X_new, _, truth) = fanning(), fanning(seed=1)
    y[::20] += 300
    predicted = AutoELMRegressor(400, loss="huber", random_state=0).fit(X, y).predict(X_new)
    assert np.mean(abs(predicted - truth[:, 2])) < 0.15


@pytest.mark.parametrize("estimator", [ELMRegressor, AutoELMRegressor])
@pytest.mark.parametrize("groups", [None, np.arange(900) // 3])
@pytest.mark.parametrize(
    "loss", [{"loss": "tweedie"}, {"loss": "quantile", "quantile": [0.5, 0.45, 0.55]}], ids=str
)
@pytest.mark.long
def test_tables_groups_files_and_onnx(estimator, loss, groups, tmp_path):
    X, y, _ = claims(900, zeros=loss["loss"] == "tweedie")
    X[:, 2] = np.arange(900) % 200
    model = estimator(100, categorical_features=[2], random_state=0, **loss)
    model.fit(X, y * (1 + X[:, 2] % 2), groups=groups).save(tmp_path / "model.elm")
    expected = model.predict(X)
    assert_allclose(gpuelm.load(tmp_path / "model.elm").predict(X), expected)
    assert (
        model.predict_interval(X)[0].shape == model.input_gradient(X).shape[:-1] == expected.shape
    )
    session = require_module("onnxruntime").InferenceSession(
        gpuelm.to_onnx(model).SerializeToString()
    )
    inputs = session.get_inputs()
    feed = {"X": X} if len(inputs) == 1 else {i.name: X[:, j].copy() for j, i in enumerate(inputs)}
    assert_allclose(session.run(None, feed)[0], expected, rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("levels", [[0.5], (0.2, 0.8), np.array([0.2, 0.8]), pd.Series([0.2, 0.8])])
def test_any_sequence_of_levels_gives_a_column_each(levels):
    X, y, _ = fanning(100)
    model = ELMRegressor(10, loss="quantile", quantile=levels).fit(X, y[:, None])
    assert model.predict(X).shape == (100, len(levels))


@pytest.mark.parametrize("loss", [{"loss": "tweedie"}, {"loss": "quantile", "quantile": LEVELS}])
def test_on_a_gpu(cuda, loss):
    X, y, _ = claims(300)
    model = ELMRegressor(10, alpha=0.01, random_state=0, **loss)
    expected = model.set_params(device="cpu").fit(X, y).predict(X)
    assert_allclose(model.set_params(device="cuda").fit(X, y).predict(X), expected, rtol=0.02)


@pytest.mark.parametrize("estimator", [ELMRegressor, AutoELMRegressor])
@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"loss": "gamma"}, [1, 0, 2], "'gamma' needs targets above 0, but y holds 0"),
        ({"loss": "tweedie"}, [1, -3, 2], "power=1.5 needs targets of at least 0, but y holds -3"),
        ({"loss": "tweedie", "power": 0.5}, [1, 2, 3], "power=0.5"),
        ({"loss": "tweedie", "power": np.nan}, [1, 2, 3], "power=nan"),
        ({"loss": "quantile", "quantile": [0.1, 0.1]}, [1, 2, 3], "0.1 more than once"),
        ({"loss": "quantile", "quantile": [0.1, 90]}, [1, 2, 3], "not 90"),
        ({"loss": "quantile", "quantile": []}, [1, 2, 3], r"not \[\]"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, np.eye(3), "one target"),
    ],
)
def test_bad_input_is_named(estimator, parameters, y, message):
    with pytest.raises(ValueError, match=message):
        estimator(**parameters).fit(np.eye(3), y)
