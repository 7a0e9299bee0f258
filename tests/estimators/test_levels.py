"""Categories of many levels, whose effects are fitted after the solve."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor
from gpuelm.hidden.effects import LevelEffects
from tests.frames import fed
from tests.harness.tools import require_module

FIXED = {"init": "normal", "gain": 1.0, "random_state": 0}
NOISE = 0.25
EFFECTS = np.random.default_rng(5).normal(size=700)


def shops(n_rows=5000, seed=0):
    """Codes of shops with a few rows each, a price, and the target with and without its noise."""
    rng = np.random.default_rng(seed)
    shop, price = rng.integers(len(EFFECTS), size=n_rows), rng.normal(size=n_rows)
    truth = EFFECTS[shop] - 0.7 * price
    return np.column_stack([shop, price]), truth + NOISE * rng.normal(size=n_rows), truth


def framed(X):
    return pd.DataFrame({"shop": [f"no. {code:g}" for code in X[:, 0]], "price": X[:, 1]})


X, y, TRUE = shops()
NEW, NEW_Y, NEW_TRUE = shops(1000, seed=1)


def elm(kind=ELMRegressor, **settings):
    return kind(30, **FIXED | {"categorical_features": [0]} | settings)


def has_effects(model):
    return bool(model._fitted().model.layer.effects)


def assert_learnt(found, bound=0.8 * NOISE):
    """Without effects, the error is near 1. With seven rows a level, it is at least 0.4 NOISE."""
    assert root_mean_squared_error(NEW_TRUE, found) < bound


@pytest.fixture(scope="module", autouse=True)
def few_links():
    """So that small tables have more levels than links."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpuelm.planner.rows.MOST_LEVELS", 32)
        yield


@pytest.fixture(scope="module")
def plain():
    return elm().fit(X, y)


def test_effects_are_those_of_a_ridge_on_indicators(plain):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(X[:, :1])
    A, B = (np.column_stack([encoder.transform(rows[:, :1]), rows[:, 1]]) for rows in (X, NEW))
    expected = RidgeCV([0.03, 0.06, 0.1]).fit(A, y).predict(B)
    assert has_effects(plain)
    assert root_mean_squared_error(expected, plain.predict(NEW)) < 0.3 * NOISE


def test_a_table_is_looked_up_alike_on_every_backend(backend):
    levels = np.array([-1e308, -2, np.float32(0.1), 3, 2.0**52])
    table = LevelEffects(1, levels, np.arange(1.0, 11).reshape(5, 2))
    keys = np.array([np.nan, 0.1, 2.0**52, -2, -3, 2.0**52 + 1, 2.5, 1e300, 1e-300])
    rows = backend.upload(np.column_stack([0 * keys, keys]))
    found = backend.to_host(table.to(backend.upload).apply(rows, backend.xp))
    assert_array_equal(found, np.vstack([table.effects[[0, 2, 4, 1]], np.zeros((5, 2))]))


@pytest.mark.parametrize("library", ["strict", pytest.param("emulated", marks=pytest.mark.long)])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_other_arrays_give_the_same(library, method, use_cupy):
    if library == "strict":
        strict = require_module("array_api_strict")
        upload, fetch = lambda a: strict.asarray(a, device=strict.Device("device1")), np.from_dlpack
    else:
        upload, fetch = use_cupy(library).asarray, lambda array: array.get()
    rows = X[:2000], y[:2000], 1.0 + np.arange(2000) % 3
    expected, model = getattr(elm(), method)(*rows), getattr(elm(), method)(*map(upload, rows))
    assert has_effects(model)
    for question in "predict", "input_gradient":
        found = fetch(getattr(model, question)(upload(NEW)))
        assert_allclose(found, getattr(expected, question)(NEW), atol=1e-5)


def test_a_new_level_has_no_effect_and_a_gap_has_its_own():
    gappy, is_gap = X.copy(), np.arange(len(X)) % 500 == 0
    gappy[is_gap, 0] = np.nan
    model = elm().fit(gappy, np.where(is_gap, 4 - 0.7 * X[:, 1], y))
    assert_allclose(model.predict([[9999, 0], [np.nan, 0]]), [0, 4], atol=0.3)


def test_levels_that_say_nothing_get_no_effects():
    assert not has_effects(elm().fit(X, y - EFFECTS[X[:, 0].astype(int)]))


def test_each_output_has_its_own_effects():
    model = elm().fit(X, np.column_stack([y, 1e4 * X[:, 1], -100 * y]))
    found = model.predict(NEW) / [1, 1e4, -100]
    assert_learnt(found[:, 0])
    assert_learnt(found[:, 2])
    assert_allclose(found[:, 1], NEW[:, 1], atol=0.1)


def test_weights_count():
    is_wrong = np.arange(2 * len(X)) >= len(X)
    model = elm().fit(np.vstack([X, X]), np.r_[y, -y], np.where(is_wrong, 1e-3, 1.0))
    assert_learnt(model.predict(NEW))


@pytest.mark.parametrize("kind", ["two classes", "three classes", "multilabel"])
def test_classifiers(kind):
    def labels(y):
        if kind == "multilabel":
            return np.column_stack([y > 0, y > 1]).astype(int)
        return np.digitize(y, [0] if kind == "two classes" else [-0.6, 0.6])

    model, expected = elm(ELMClassifier).fit(X, labels(y)), labels(NEW_Y)
    is_right, chances = model.predict(NEW) == expected, model.predict_proba(NEW)
    assert is_right.mean() > (0.62 if kind == "three classes" else 0.82)
    confidence = np.maximum(chances, 1 - chances) if kind == "multilabel" else chances.max(axis=1)
    assert confidence.mean() == pytest.approx(is_right.mean(), abs=0.04)


def test_intervals_cover_new_rows(plain):
    lower, upper = plain.predict_interval(NEW, 0.9)
    assert np.mean((lower <= NEW_Y) & (upper >= NEW_Y)) == pytest.approx(0.9, abs=0.04)
    assert np.mean(upper - lower) < 5 * NOISE


def test_counts():
    counts = np.random.default_rng(0).poisson(10 * np.exp(TRUE / 2))
    assert_learnt(2 * np.log(elm(loss="poisson").fit(X, counts).predict(NEW) / 10), 0.4)


def test_the_huber_loss_resists_wild_targets():
    wild = y + 1000 * (np.arange(len(y)) % 50 == 0)
    assert_learnt(elm(loss="huber").fit(X, wild).predict(NEW), 0.5)


@pytest.mark.parametrize("quantile", [0.1, 0.8])
def test_quantiles(quantile):
    found = elm(loss="quantile", quantile=quantile).fit(X, y).predict(NEW)
    assert np.mean(found > NEW_Y) == pytest.approx(quantile, abs=0.04)
    assert np.std(found - NEW_TRUE) < 1.5 * NOISE


@pytest.mark.long
@pytest.mark.parametrize("name", ["AutoELMRegressor", "GrowingELMRegressor"])
def test_other_estimators(name):
    model = getattr(gpuelm, name)(40, random_state=0).fit(framed(X), y)
    assert_learnt(model.predict(framed(NEW)))


@pytest.mark.long
def test_a_warm_start_fits_the_effects_again():
    model = gpuelm.GrowingELMRegressor(10, warm_start=True, **FIXED).fit(framed(X), -y)
    assert_learnt(model.set_params(max_hidden=20).fit(framed(X), y).predict(framed(NEW)))


@pytest.mark.long
def test_a_warm_start_learns_new_levels():
    early = X[:, 0] < 400
    model = gpuelm.GrowingELMRegressor(10, warm_start=True, **FIXED).fit(framed(X[early]), y[early])
    assert_learnt(model.set_params(max_hidden=20).fit(framed(X), y).predict(framed(NEW)))


def test_a_resumable_fit_goes_on_with_new_levels():
    early = X[:, 0] < 400
    model = elm(resumable=True).fit(framed(X[early]), y[early])
    assert_learnt(model.partial_fit(framed(X[~early]), y[~early]).predict(framed(NEW)))


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_dask_counts_the_rows_of_every_partition(method):
    order = np.argsort(X[:, 0])
    table = require_module("dask.dataframe").from_pandas(framed(X[order]).assign(y=y[order]), 4)
    model = getattr(elm(), method)(table[["shop", "price"]], table["y"])
    assert_learnt(model.predict(framed(NEW)))
    expected = model.predict(framed(X[order]))
    assert_allclose(model.predict(table[["shop", "price"]]).compute(), expected, atol=1e-9)


def test_gradients_and_importances(plain):
    step = np.array([0, 1e-6])
    expected = (plain.predict(NEW + step) - plain.predict(NEW - step)) / 2e-6
    assert_allclose(plain.input_gradient(NEW)[:, 1], expected, atol=1e-6)
    assert plain.feature_importances_[0] > plain.feature_importances_[1] > 0


def test_the_hidden_layer_times_the_weights_is_the_prediction(plain):
    layer = plain.hidden_layer_
    H, slopes = layer.transform(NEW), layer.derivative(NEW, (1,))
    assert len(layer.get_feature_names_out()) == H.shape[1]
    assert_allclose(H @ plain.coef_ + plain.intercept_, plain.predict(NEW), atol=1e-9)
    assert_allclose(slopes @ plain.coef_, plain.input_gradient(NEW)[:, 1], atol=1e-9)


@pytest.mark.long
def test_a_few_rows_of_a_level_count_among_many():
    rng = np.random.default_rng(3)
    shop, price = rng.integers(12, size=45_000), rng.normal(size=45_000)
    shop[:60] = np.repeat([12, 13, 14], 20)
    effects = np.r_[rng.normal(size=12), -7, 9, 6]
    target = effects[shop] + price + NOISE * rng.normal(size=45_000)
    model = elm().fit(framed(np.column_stack([shop, price])), target)
    found = model.predict(framed(np.array([[12, 0], [13, 0], [14, 0]])))
    assert_allclose(found, effects[12:], atol=1)


@pytest.mark.filterwarnings("ignore:X has missing values")
@pytest.mark.parametrize("gap_at_fit", [False, True])
def test_an_interval_is_the_same_level_beside_a_gap(gap_at_fit):
    ages = np.random.default_rng(0).integers(1, 100, 300)
    whole = pd.DataFrame({"age": pd.cut(ages, [0, 18, 40, 65, 99])})
    gappy, target = whole.mask(whole.index.to_numpy()[:, None] == 0), whole.age.cat.codes % 2
    train, new = (gappy, whole) if gap_at_fit else (whole, gappy)
    assert_allclose(elm().fit(train, target).predict(new)[1:], target[1:], atol=0.05)


def test_a_column_that_is_left_out_says_whether_it_was_present():
    has_voucher = np.arange(600) % 4 == 0
    vouchers = pd.Series([f"V-{i}" for i in range(600)]).where(has_voucher)
    table = pd.DataFrame({"price": X[:600, 1], "voucher": vouchers})
    target = table.price - 2 * has_voucher
    with pytest.warns(UserWarning, match="voucher"):
        model = elm(categorical_features=None).fit(table[:400], target[:400])
    assert model.score(table[400:], target[400:]) > 0.99


@pytest.mark.long
@pytest.mark.parametrize("n_shops", [15, 700])
def test_a_stream_that_is_sorted_by_level(n_shops):
    rng = np.random.default_rng(2)
    shop, price = np.sort(rng.integers(n_shops, size=12_000)), rng.normal(size=12_000)
    table, truth = framed(np.column_stack([shop, price])), EFFECTS[shop] + np.cos(2 * price)
    model = ELMRegressor(100, init="pairs", gain=2.0, random_state=0)
    fed(model, table, truth + NOISE * rng.normal(size=12_000))
    for rows in slice(1000), slice(-1000, None):
        assert root_mean_squared_error(truth[rows], model.predict(table[rows])) < 0.8 * NOISE


@pytest.mark.long
def test_a_stream_learns_levels_that_come_late_and_seldom():
    rng = np.random.default_rng(4)
    shop, price = rng.integers(6, size=10_000), rng.normal(size=10_000)
    shop[8000::50] = 6 + np.arange(40) % 4
    effects = np.r_[rng.normal(size=6), 5, -5, 3, -4]
    target = effects[shop] + price + NOISE * rng.normal(size=10_000)
    model = fed(elm(), framed(np.column_stack([shop, price])), target)
    new = framed(np.column_stack([np.arange(10), np.zeros(10)]))
    assert_allclose(model.predict(new), effects, atol=0.4)


def test_a_stream_that_forgets_follows_levels_that_change():
    model = fed(elm(forgetting=0.999), np.vstack([X, X]), np.r_[-y, y], 2500)
    assert root_mean_squared_error(NEW_TRUE, model.predict(NEW)) < 0.5


def test_a_stream_of_levels_takes_a_late_class():
    labels = np.where(y > 0, "up", "down")
    model = elm(ELMClassifier).partial_fit(X, labels)
    model.partial_fit(X[:30] + np.array([1000, 0]), np.full(30, "away"))
    assert model.score(NEW, np.where(NEW_Y > 0, "up", "down")) > 0.8
