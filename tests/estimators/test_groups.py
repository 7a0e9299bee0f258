"""Rows that must be left out together: twins that are found, and groups that are given."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss

from gpuelm import ELMClassifier, ELMRegressor, GrowingELMRegressor
from gpuelm.backend.cpu import threads
from gpuelm.data.inputs import group_numbers
from gpuelm.training.selection.validation import Validation
from tests.helpers import METHODS, by_method, coverage, curved, fixed_layer

pytestmark = [
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore:Many rows have twins"),
]
methods = pytest.mark.parametrize("method", METHODS)


@pytest.fixture
def rng():
    return np.random.default_rng(3)


@pytest.fixture
def found(monkeypatch):
    """The sampled rows' groups in the latest fit, as a list of one."""
    latest, create = [None], Validation.__init__

    def spy(self, *arguments, **keywords):
        create(self, *arguments, **keywords)
        latest[0] = self.alike

    monkeypatch.setattr(Validation, "__init__", spy)
    return latest


def panel(rng, n_subjects, n_visits):
    """Each subject has traits and a level of its own, and each visit one more input."""
    subject = np.repeat(np.arange(n_subjects), n_visits)
    X = np.c_[rng.normal(size=(n_subjects, 4))[subject], rng.normal(size=len(subject))]
    return X, X[:, 0] + X[:, 4] + rng.normal(size=n_subjects)[subject], subject


@methods
@pytest.mark.parametrize("jitter", [0, 0.01])
def test_copies_cost_neither_accuracy_nor_coverage(method, jitter, rng):
    (X, y), new = curved(200, noise=0.8), curved(2000, noise=0.8, seed=1)
    copies = np.tile(X, (6, 1)) + jitter * rng.normal(size=(1200, 4))
    model = by_method(method, copies, np.tile(y, 6), 250)
    assert model.score(*new) > by_method(method, X, y, 250).score(*new) - 0.1
    assert coverage(model, *new) > 0.78  # a hundred groups calibrate it


def wide_and_sparse(X):
    return scipy.sparse.csr_array(np.pad(X, [(0, 0), (0, 70)]))


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, wide_and_sparse])
def test_an_oversampled_class_is_not_overconfident(convert):
    (X, y), (new, truth) = (curved(n, noise=1.5, seed=n) for n in (500, 2000))
    rows = np.r_[np.arange(500), np.tile(np.flatnonzero(y > 2), 7)]
    model = ELMClassifier(300, random_state=0).fit(convert(X[rows]), y[rows] > 2)
    weight = np.where(truth > 2, 8, 1)
    assert log_loss(truth > 2, model.predict_proba(convert(new)), sample_weight=weight) < 0.75


def test_copies_are_found_among_more_rows_than_the_sample_holds():
    (X, y), new = curved(300, noise=0.8), curved(2000, noise=0.8, seed=1)
    model = ELMRegressor(300, random_state=0).fit(np.tile(X, (100, 1)), np.tile(y, 100))
    assert model.score(*new) > ELMRegressor(300, random_state=0).fit(X, y).score(*new) - 0.05


def test_a_given_ridge_still_gets_honest_intervals():
    (X, y), new = curved(150, noise=0.8), curved(2000, noise=0.8, seed=1)
    model = ELMRegressor(400, alpha=0.01, random_state=0).fit(np.tile(X, (2, 1)), np.tile(y, 2))
    assert 0.82 < coverage(model, *new) < 0.97


def designs(rng):
    yield rng.integers(5, size=(3000, 3))
    yield rng.integers(60, size=(3000, 1))
    yield np.eye(80)[rng.integers(80, size=2000)]
    yield np.c_[np.eye(90)[rng.integers(90, size=2000)], rng.normal(size=2000)]
    runs = np.array([*itertools.product([-1, 1], repeat=4)])
    yield np.tile(np.c_[runs, runs[:, :3] * runs[:, 1:]], (30, 1))
    yield make_blobs(2000, 5, centers=10, cluster_std=0.05, random_state=0)[0]
    yield from (rng.normal(size=(n, d)) for n in (40, 300, 4000) for d in (1, 2, 30))
    yield np.linspace(0, 1, 500)[:, None]


def test_designs_clusters_and_independent_rows_have_no_twins(rng, found):
    for X in designs(rng):
        y = np.sin(X @ rng.normal(size=X.shape[1])) + 0.1 * rng.normal(size=len(X))
        ELMRegressor(10, init="normal", gain=1, direct_links=False).fit(X, y)
        assert found[0] is None, X.shape


@methods
def test_a_replicated_design_is_learnt_by_heart(method, rng):
    X = rng.integers(4, size=(3000, 2))
    y = rng.normal(size=(4, 4))[tuple(X.T)]
    assert by_method(method, X, y + 0.3 * rng.normal(size=3000)).score(X, y) > 0.98


def clinics(rng):
    """Sixty clinics of 30 patients, and as many clinics again that the fit does not see."""
    traits = rng.normal(size=(1060, 3))
    outcome, clinic = traits[:, 1] + rng.normal(size=1060), np.arange(1800) % 60
    y = outcome[clinic] + 0.2 * rng.normal(size=1800)
    return traits[clinic], y, (traits[:60], outcome[:60]), (traits[60:], outcome[60:])


@methods
def test_where_twins_matter_the_model_hedges(method, rng):
    X, y, known, new = clinics(rng)
    model = by_method(method, X, y)
    assert model.score(*known) > 0.55
    assert model.score(*new) > -0.4


@pytest.mark.parametrize("method", ["direct", "growth", "stream"])
def test_and_it_warns_once(method, rng):
    X, y, _, _ = clinics(rng)
    with pytest.warns(UserWarning, match="Pass groups") as caught:
        by_method(method, X, y).predict_interval(X[:1])
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_groups_settle_the_hedge_either_way(rng):
    X, y, known, new = clinics(rng)
    assert by_method("direct", X, y, groups=range(len(y))).score(*known) > 0.99
    assert by_method("direct", X, y, groups=np.arange(1800) % 60).score(*new) > 0.35


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["text", "one-hot", "sparse"])
def test_nested_levels_are_no_twins(form, rng):
    town = rng.integers(120, size=4000)
    X = pd.DataFrame({"town": town, "county": town // 6, "state": town // 30}).astype("category")
    X = X if form == "text" else pd.get_dummies(X).to_numpy(float)
    X = scipy.sparse.csr_array(X) if form == "sparse" else X
    y = rng.normal(size=120)[town] + 0.3 * rng.normal(size=4000)
    assert by_method("direct", X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.88


def test_copies_along_one_input_are_twins(rng, found):
    x = np.repeat(rng.normal(size=(150, 1)), 4, axis=0)
    by_method("direct", x, np.repeat(rng.normal(size=150), 4), 30)
    assert len(np.unique(found[0])) == 150


def test_a_lookup_table_without_noise_is_learnt_by_heart(rng):
    cells = rng.integers(7, size=(2000, 2))
    y = rng.normal(size=(7, 7))[tuple(cells.T)]
    assert by_method("direct", cells, y).score(cells, y) > 0.99


def test_copied_answers_to_a_questionnaire_are_twins(rng, found):
    X = pd.DataFrame(rng.choice(list("abc"), (300, 12))).iloc[np.arange(900) // 3]
    by_method("direct", X, np.repeat(rng.normal(size=300), 3), 30)
    assert len(np.unique(found[0])) == len(X.drop_duplicates())


@pytest.mark.parametrize("method", [m.replace("stream", "resumable") for m in METHODS])
def test_given_groups_are_left_out_together(method, rng):
    (X, y, subject), (new, truth, _) = panel(rng, 240, 6), panel(rng, 2000, 1)
    model = by_method(method, X, y, groups=subject)
    assert model.score(new, truth) > 0.55  # the best possible is 0.67
    assert coverage(model, new, truth) > 0.83


@pytest.mark.parametrize("method", ["direct", "dask"])
@pytest.mark.parametrize(
    ("n_subjects", "n_visits", "n_nodes"), [(40, 9, 30), (10, 3, 60), (30, 200, 20)]
)
def test_the_curve_is_that_of_refits_without_each_fold(method, n_subjects, n_visits, n_nodes, rng):
    (X, y, subject), (layer, features) = panel(rng, n_subjects, n_visits), fixed_layer(5, n_nodes)
    weight, fold = 1 + (np.arange(len(y)) % 3) * (len(y) < 5000), group_numbers(subject, len(y)) % 5
    model = by_method(method, X, y, sample_weight=weight, groups=subject, **layer)
    H, errors = features(X), np.zeros(len(y))
    for rows in fold == np.arange(5)[:, None]:
        ridge = Ridge(model.alpha_).fit(H[~rows], y[~rows], weight[~rows])
        errors[rows] = (y[rows] - ridge.predict(H[rows])) ** 2
    curve, rtol = model.selection_curve_, 1e-6 if len(y) < 5000 else 0.03  # a sample's error
    assert_allclose(
        curve["error"][curve["alpha"] == model.alpha_], np.average(errors, weights=weight), rtol
    )
    assert_allclose(model.predict(X), Ridge(model.alpha_).fit(H, y, weight).predict(H), atol=1e-6)


@pytest.mark.parametrize("method", ["direct", "svd"])
def test_twins_and_folds_do_not_depend_on_the_cores(method, found, monkeypatch):
    X, y = curved(150, noise=0.8)
    copies = np.tile(X, (4, 1)) + np.random.default_rng(0).normal(0, 0.005, (600, 4))

    def fit():
        model = ELMRegressor(40, solver=method, dtype="float64", random_state=0)
        return model.fit(copies, np.tile(y, 4)).predict_interval(X)

    alone, groups = fit(), found[0]
    monkeypatch.setattr(threads, "workers_for", lambda flops: 3)
    assert_allclose(fit(), alone, atol=1e-7)
    assert_array_equal(found[0], groups)
    assert len(np.unique(groups)) > 140
    assert not (np.bincount(groups) % 4).any()  # close rows may share a group


def test_growth_reports_the_errors_of_its_folds(rng):
    X, y, subject = panel(rng, 50, 5)
    model = GrowingELMRegressor(40, direct_links=False, random_state=0).fit(X, y, groups=subject)
    H, errors = model.hidden_layer_.transform(X), np.zeros(250)
    for rows in group_numbers(subject, 250) % 5 == np.arange(5)[:, None]:
        errors[rows] = y[rows] - Ridge(model.alpha_).fit(H[~rows], y[~rows]).predict(H[rows])
    assert_allclose(model.history_["loo_error"].min(), np.sqrt(np.mean(errors**2)))


def test_the_labels_of_groups_do_not_matter(rng):
    X, y, subject = panel(rng, 30, 5)
    model, text = ELMRegressor(30, random_state=0), np.char.add("id", (99 - subject).astype(str))
    expected = model.fit(X, y, groups=subject).predict(X)
    dates = np.datetime64("2020-01-01") - subject
    for labels in text, list(text), pd.Series(text, dtype="category"), subject / 7, dates:
        assert_array_equal(model.fit(X, y, groups=labels).predict(X), expected)


def test_rows_of_weight_zero_keep_the_groups_aligned(rng):
    (X, y, subject), model = panel(rng, 30, 6), ELMRegressor(30, random_state=0)
    kept = np.arange(180) % 6 < 4
    expected = model.fit(X[kept], y[kept], groups=subject[kept]).selection_curve_["error"]
    assert_allclose(model.fit(X, y, kept, groups=subject).selection_curve_["error"], expected, 1e-4)


@pytest.mark.parametrize("method", ["direct", "lanczos", "growth"])
@pytest.mark.parametrize("n_groups", [1, 2, 3, 60])
def test_any_number_of_groups_gives_a_model(method, n_groups):
    X, y = curved(60, 2)
    assert by_method(method, X, y, 30, groups=np.arange(60) % n_groups).score(X, y) > 0.5


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([1, 2], "X has 4 rows, but groups has 2"),
        (np.ones((4, 2)), "one label for each row"),
        (3, "one label for each row"),
        ([1, 1, 2, np.nan], "missing labels"),
        (["a", "a", None, "b"], "missing labels"),
        (pd.array([1, 1, None, 2], "Int64"), "missing labels"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=message):
        ELMRegressor().fit(*curved(4), groups=groups)


@pytest.mark.parametrize("method", ["direct", "svd", "lanczos", "growth"])
@pytest.mark.parametrize("are_given", [False, True])
@pytest.mark.long
def test_devices_agree(backend, method, are_given, rng, found):
    X, y = (np.repeat(array, 3, axis=0) for array in curved(70, 2, noise=0.3))
    Y = np.c_[y + 4 * X[:, 0], np.repeat(rng.normal(size=70), 3)]
    groups = np.arange(210) // 3 if are_given else None
    expected = by_method(method, X, Y, 12, groups=groups).predict_interval(X)
    model = by_method(method, *map(backend.upload, (X, Y)), 12, groups=groups)
    assert len(np.unique(found[0])) == 70
    assert_allclose(model.predict_interval(X), expected, atol=1e-4)
