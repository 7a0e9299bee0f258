"""``init=layer``, ``merge``, ``forget`` and balanced streams, against fresh fits."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor, HiddenLayer, merge
from tests.harness.tools import require_module
from tests.helpers import curved
from tests.series import waves

X, y = curved(14_000)
LABELS = np.array(["a", "b", "c", "d"])[np.digitize(y, [-1, 0, 1])]
LAYER = HiddenLayer(40, random_state=0).fit(X[:500], y[:500])


def streamed(rows, targets=y, weight=None, **parameters):
    estimator = ELMClassifier if targets.dtype.kind == "U" else ELMRegressor
    model = estimator(**{"init": LAYER, "alpha": 0.1, "resumable": True} | parameters)
    return model.fit(X[rows], targets[rows], None if weight is None else weight[rows])


def readouts(model, inputs=X[:200]):
    return model.hidden_layer_.transform(inputs) @ model.coef_.T + model.intercept_


def assert_as_if_fitted_on(model, rows, targets=y, weight=None):
    fresh = clone(model).set_params(init=model.hidden_layer_, resumable=False, dtype="float64")
    fresh.set_params(solver="direct").fit(
        X[rows], targets[rows], None if weight is None else weight[rows]
    )
    assert_array_equal(getattr(model, "classes_", 0), getattr(fresh, "classes_", 0))
    assert_allclose(readouts(model), readouts(fresh), atol=1e-7 * np.abs(readouts(fresh)).max())


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        model.save(tmp_path / "model.elm")
        return gpuelm.load(tmp_path / "model.elm")

    return reload


def table(n_rows=900, seed=0):
    rng = np.random.default_rng(seed)
    size, shop = rng.random(n_rows), rng.integers(200, size=n_rows)
    frame = pd.DataFrame(
        {"size": np.where(size < 0.1, np.nan, size), "shop": [f"s{number}" for number in shop]}
    )
    return frame, np.sin(shop) + size


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize("of_a_model", [False, True])
def test_a_given_layer_is_the_whole_feature_map(of_a_model, resumable, reloaded):
    (frame, target), (later, later_target) = table(), table(seed=1)
    later["size"] *= 3
    layer = HiddenLayer(30, random_state=0).fit(frame)
    layer = (
        ELMRegressor(30, random_state=0).fit(frame, target).hidden_layer_ if of_a_model else layer
    )
    model = clone(ELMRegressor(init=layer, alpha=0.5, resumable=resumable)).fit(later, later_target)
    H = layer.transform(later)
    for each in model, reloaded(model), clone(reloaded(model)).fit(later, later_target):
        assert_allclose(each.hidden_layer_.transform(later), H, atol=1e-12)
        assert_allclose(each.predict(later), Ridge(0.5).fit(H, later_target).predict(H), atol=1e-7)
        assert_allclose(each.contributions(later).sum(1) + each.baseline_, each.predict(later))


def test_a_given_layer_outlasts_drift_and_takes_gaps():
    model, moved = ELMRegressor(init=LAYER), X + np.linspace(0, 30, len(X))[:, None]
    moved[9000::5, 0] = np.nan
    for rows in np.split(np.arange(len(X)), 14):
        model.partial_fit(moved[rows], y[rows])
    assert_allclose(model.hidden_layer_.transform(X), LAYER.transform(X), atol=1e-12)
    with pytest.raises(ValueError, match="init cannot change"):
        model.set_params(init=HiddenLayer(40).fit(X)).partial_fit(X[:9], y[:9])


def test_layers_in_a_grid_and_wrong_ones():
    search = GridSearchCV(ELMRegressor(), {"init": [FrozenEstimator(LAYER)]}, cv=2)
    assert search.fit(X[:400], y[:400]).best_estimator_.init_ == "fixed"
    for init, message in (HiddenLayer(), "not fitted"), (Ridge(), "not Ridge"):
        with pytest.raises(ValueError, match=message):
            ELMRegressor(init=init).fit(X, y)
    with pytest.raises(ValueError, match="3 features"):
        ELMRegressor(init=LAYER).fit(X[:, :3], y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("n_rows", [3, 900, 14_000])
def test_merged_regressors_in_unlike_units(n_rows, fit_intercept, reloaded):
    rows = np.argsort(y[:n_rows])
    Y, weight = np.c_[y, np.exp(5 * y)], 10.0 ** np.digitize(y, [-1, 0, 1])
    a, b, c = (streamed(r, Y, weight, fit_intercept=fit_intercept) for r in np.array_split(rows, 3))
    before = readouts(a)
    for model in merge([a, reloaded(b), c]), reloaded(merge([a, merge([b, c])])):
        assert_as_if_fitted_on(model, rows, Y, weight)
    assert_array_equal(readouts(a), before)


@pytest.mark.parametrize("sites", [["a", "b"], ["ab", "cd"], ["abc", "cd", "a"]])
def test_merged_classifiers_have_all_the_classes(sites):
    parts = [np.flatnonzero(np.isin(LABELS, list(site))) for site in sites]
    model = merge(streamed(rows, LABELS) for rows in parts)
    assert_as_if_fitted_on(model, np.concatenate(parts), LABELS)
    model.partial_fit(X[:700], LABELS[:700])
    assert_as_if_fitted_on(model, np.concatenate([*parts, np.arange(700)]), LABELS)


def test_merging_chooses_again_whatever_the_grouping():
    a, b, c = (streamed(r, alpha="auto") for r in np.array_split(np.argsort(y[:9000]), 3))
    left, right = merge([merge([a, b]), c]), merge([a, merge([b, c])])
    assert left.alpha_ == right.alpha_
    lower, upper = left.predict_interval(X[9000:])
    assert_allclose(right.predict_interval(X[9000:]), [lower, upper], atol=1e-6)
    assert 0.88 < np.mean((lower < y[9000:]) & (y[9000:] < upper)) < 0.92


def test_a_model_merges_with_one_that_took_its_layer():
    first = ELMRegressor(40, alpha=0.1, resumable=True, random_state=0).fit(X[:300], y[:300])
    model = merge([first, streamed(slice(300, 2000), init=first.hidden_layer_)])
    assert_as_if_fitted_on(model, slice(2000))


@pytest.mark.parametrize("init", [LAYER, "auto"], ids=["given", "drawn"])
@pytest.mark.parametrize("n_rows", [30, 900, 14_000])
def test_forgotten_rows_leave_the_sums_and_the_file(n_rows, init, reloaded, tmp_path):
    weight, gone = 1.0 + np.arange(len(X)) % 3, np.arange(0, n_rows, 3)
    model = streamed(slice(n_rows - 5), weight=weight, init=init, n_hidden=80, direct_links=False)
    model.partial_fit(X[n_rows - 5 : n_rows], y[n_rows - 5 : n_rows], weight[n_rows - 5 : n_rows])
    model = reloaded(reloaded(model).forget(X[gone], y[gone], weight[gone]))
    assert_as_if_fitted_on(model, np.setdiff1d(np.arange(n_rows), gone), weight=weight)
    contents = (tmp_path / "model.elm").read_bytes() + pickle.dumps(model)
    assert not any(row.tobytes() in contents for row in X[gone[-300:]])
    assert any(row.tobytes() in contents for row in X[1:30:3])


@pytest.mark.parametrize("size", [500, 6000])
@pytest.mark.long
def test_a_window_slides_for_a_thousand_rounds(size):
    model = streamed(slice(size))
    for start in range(0, 7000, 7):
        new, old = slice(size + start, size + start + 7), slice(start, start + 7)
        model.partial_fit(X[new], y[new]).forget(X[old], y[old])
    assert_as_if_fitted_on(model, slice(7000, 7000 + size))
    assert model._fitted().all_rows()[1].survey.sample.n_rows > 0.7 * size


def test_a_window_chooses_alpha_again_when_the_noise_has_changed():
    noisy = y + (np.arange(len(y)) > 600) * 5 * np.random.default_rng(0).standard_normal(len(y))
    model = streamed(slice(600), noisy, alpha="auto")
    first = model.alpha_
    for start in range(0, 1200, 50):
        new, old = slice(600 + start, 650 + start), slice(start, start + 50)
        model.partial_fit(X[new], noisy[new]).forget(X[old], noisy[old])
    assert model.alpha_ > 30 * first


@pytest.mark.parametrize("n_rows", [300, 14_000])
def test_a_class_leaves_with_its_last_row(n_rows, reloaded):
    model, rows = streamed(slice(n_rows), LABELS), np.arange(n_rows)
    for label in "bda":
        gone, rows = rows[LABELS[rows] == label], rows[LABELS[rows] != label]
        model = reloaded(model.forget(X[gone], LABELS[gone]))
        assert_as_if_fitted_on(model, rows, LABELS)
        assert_allclose(model.predict_proba(X[:9]).sum(axis=1), 1)


@pytest.mark.parametrize("size", [1e4, 1e12])
@pytest.mark.parametrize("n_rows", [300, 8000])
def test_forgetting_an_outlier_mends_the_model(n_rows, size):
    wrong = np.r_[size, y[1:]]
    model = streamed(slice(n_rows), wrong, alpha="auto").forget(X[:1], wrong[:1])
    fresh = streamed(slice(1, n_rows), alpha="auto")
    assert model.forget(X[1:2], y[1:2]).score(X, y) > fresh.score(X, y) - 0.02


@pytest.mark.parametrize("name_length", [2, 9])  # few levels, which all get an input, or many
def test_a_forgotten_customers_name_leaves_the_file(name_length, tmp_path):
    frame, target = table()
    frame["shop"], target[5] = frame["shop"].str[:name_length], 55.654321
    frame.loc[5, "shop"] = "Zoë Quist"
    model = ELMRegressor(20, resumable=True, random_state=0).fit(frame, target)
    model.forget(frame[5:6], target[5:6]).save(tmp_path / "model.elm")
    contents = (tmp_path / "model.elm").read_bytes()
    assert b"Quist" not in contents and b"55.654321" not in contents
    model = gpuelm.load(tmp_path / "model.elm").partial_fit(*table(2000, seed=1))
    assert model.score(*table(seed=2)) > 0.5


@pytest.mark.parametrize("form", ["sparse", "dask", "list", "cupy"])
def test_rows_may_come_back_in_another_form(form, request):
    forms = {
        "sparse": scipy.sparse.csr_array,
        "dask": lambda X: require_module("dask.array").from_array(X, (40, -1)),
        "list": np.ndarray.tolist,
        "cupy": lambda X: request.getfixturevalue("emulated").cupy.asarray(X),
    }
    assert_as_if_fitted_on(streamed(slice(900)).forget(forms[form](X[:99]), y[:99]), slice(99, 900))


def test_on_a_gpu(cuda):
    a, b = (streamed(rows, device="cuda") for rows in (slice(300), slice(300, 600)))
    model = merge([a, b]).forget(cuda.asarray(X[:50]), cuda.asarray(y[:50]))
    assert model.device_ == "cuda:0"
    assert_as_if_fitted_on(model, slice(50, 600))


def test_series_of_unequal_lengths(reloaded):
    series, classes = waves(90)
    series = [row[: 30 + i // 5] for i, row in enumerate(series)]
    layer = gpuelm.SequenceLayer(100, random_state=0).fit(series)
    model = gpuelm.SequenceELMRegressor(init=layer, alpha=2.0)
    a, b = (
        reloaded(clone(model).partial_fit(series[r], classes[r]))
        for r in (slice(40), slice(40, 90))
    )
    merged = reloaded(merge([a, b])).forget(series[:10], classes[:10])
    assert_allclose(
        merged.predict(series), model.fit(series[10:], classes[10:]).predict(series), atol=1e-7
    )


@pytest.mark.parametrize("n_rows", [900, 14_000])
def test_a_balanced_stream_is_the_balanced_fit(n_rows, reloaded):
    """With one common class, all the others are wholly in the sample."""
    labels = np.where(np.arange(len(X)) % 50, "usual", LABELS)
    model = ELMClassifier(init=LAYER, alpha=0.1, class_weight="balanced")
    for rows in np.array_split(np.arange(n_rows // 2), 5):
        model = reloaded(model.partial_fit(X[rows], labels[rows]))
    other = streamed(slice(n_rows // 2, n_rows), labels, class_weight="balanced")
    assert_as_if_fitted_on(
        merge([model, other]).forget(X[:60], labels[:60]), slice(60, n_rows), labels
    )


def test_with_several_common_classes_it_is_close_and_after_a_fit_exact():
    model = streamed(slice(13_000), LABELS, class_weight="balanced")
    assert_as_if_fitted_on(model, slice(13_000), LABELS)
    exact = streamed(slice(None), LABELS, class_weight="balanced")
    assert np.std(readouts(model.partial_fit(X[13_000:], LABELS[13_000:])) - readouts(exact)) < 0.02


def test_what_cannot_merge():
    model, frame = streamed(slice(99)), pd.DataFrame(X[:99], columns=list("abcd"))
    for other, message in [
        (streamed(slice(99), init="auto", n_hidden=40), "another feature map"),
        (streamed(slice(99), np.c_[y, y]), "other outputs"),
        (streamed(slice(99), resumable=False), "resumable=True"),
        (streamed(slice(99), forgetting=0.99), "forgetting below 1"),
        (streamed(slice(99), fit_intercept=False), "fit_intercept"),
        (ELMRegressor(9, resumable=True).fit(frame, y[:99]), "other columns"),
        (streamed(slice(99), LABELS), "ELMClassifier"),
        (ELMRegressor(), "not fitted"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            merge([model, other])
    with pytest.raises(ValueError, match="class_weight"):
        merge([streamed(slice(99), LABELS, class_weight=w) for w in (None, {"a": 5})])
    with pytest.raises(ValueError, match="list of fitted models"):
        merge(model)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (lambda: streamed(slice(99)), (X[90:110], y[90:110]), "11 of these are not among"),
        (lambda: streamed(slice(99)), (X[:9], y[:9], np.full(9, 2)), "never given"),
        (lambda: streamed(slice(99)), (X[:99], y[:99]), "Too few rows"),
        (lambda: streamed(slice(99)), (X[:9, :3], y[:9]), "3 features"),
        (lambda: streamed(slice(99)), (X[:9], X[:9]), "same outputs"),
        (lambda: streamed(slice(6000)), (X[:500] + 9, y[:500]), "would be negative"),
        (lambda: streamed(slice(6000)), (X[:9] * np.inf, y[:9]), "infinity"),
        (lambda: streamed(slice(6000), LABELS), (X[:9], ["e"] * 9), r"labels \['e'\]"),
        (lambda: streamed(slice(6000), LABELS), (X[:4000], ["a"] * 4000), "negative"),
        (lambda: streamed(slice(6000)), (X[:1], [1e6]), "negative"),
        (lambda: streamed(slice(99), resumable=False), (X[:9], y[:9]), "resumable=True"),
        (lambda: streamed(slice(99), forgetting=0.99), (X[:9], y[:9]), "forgetting below 1"),
        (
            lambda: streamed(slice(6000), init="auto", n_hidden=20).partial_fit(X + 30, y),
            (X[:9], y[:9]),
            "drawn new nodes",
        ),
    ],
)
def test_what_cannot_be_forgotten_changes_nothing(model, rows, message):
    model = model()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        model.forget(*rows)
    assert_array_equal(readouts(model), readouts(before))
