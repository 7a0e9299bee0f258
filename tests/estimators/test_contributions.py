"""``contributions`` and ``baseline_``."""

import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor
from tests.files.fixtures.write import FOLDER
from tests.harness.tools import require_module


def additive(n_rows=1500, seed=0):
    X = np.random.default_rng(seed).uniform(-2, 2, (n_rows, 4))
    return X, np.column_stack([np.sin(2 * X[:, 0]), X[:, 1] ** 2, -X[:, 2], 0 * X[:, 3]])


def shops(n_rows=1500, seed=0):
    """A frame with a gap that matters, few and many levels, and a time. Also each column's part."""
    rng = np.random.default_rng(seed)
    size, kind, shop = (
        rng.random(n_rows),
        rng.integers(3, size=n_rows),
        rng.integers(400, size=n_rows),
    )
    size[::7], day = np.nan, rng.integers(300, size=n_rows)
    frame = pd.DataFrame({"size": size, "kind": np.array(["a", "$b$", "c"])[kind]})
    frame["shop"] = [f"s{number}" for number in shop]
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")
    parts = np.nan_to_num(size, nan=-2), 2.0 * kind, np.sin(shop), 1.0 * (day % 7 > 4)
    return frame, np.column_stack(parts)


def answer(model, X):
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    return np.log(model.predict(X)) if getattr(model, "loss", "") == "gamma" else model.predict(X)


MODELS = {
    "plain": lambda: ELMRegressor(300),
    "every activation": lambda: ELMRegressor(400, activation=("rbf", "tanh", "relu", "sine")),
    "stream": lambda: ELMRegressor(300, resumable=True),
    "kernel": lambda: gpuelm.KernelELMRegressor(n_centers=300),
    "growing": lambda: gpuelm.GrowingELMRegressor(150),
    "auto": lambda: gpuelm.AutoELMRegressor(900),
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.long
def test_an_additive_function_is_taken_apart(kind, monkeypatch):
    X, parts = additive()
    model = MODELS[kind]().set_params(random_state=0).fit(X, parts.sum(axis=1))
    # Without the last step, which would hide an integral that is wrong.
    monkeypatch.setattr("gpuelm.prediction.contributions._adding_up", lambda parts, *_: parts)
    found = model.contributions(X[:300])
    assert np.std(found - parts[:300], axis=0).max() < 0.08
    assert abs(found.mean(axis=0)).max() < 0.3
    far = 3 * X[:50]
    assert_allclose(model.contributions(far).sum(1) + model.baseline_, model.predict(far), atol=0.1)


def test_a_classifiers_parts_add_up_by_themselves(monkeypatch):
    X, parts = additive(600)
    model = ELMClassifier(100, random_state=0).fit(X, parts.argmax(axis=1))
    monkeypatch.setattr("gpuelm.prediction.contributions._adding_up", lambda parts, *_: parts)
    totals = model.contributions(X).sum(axis=2) + model.baseline_
    assert_allclose(totals, model.decision_function(X), atol=1e-6)


def test_they_are_the_integrated_gradients():
    X, parts = additive(300)
    model = ELMRegressor(40, scaling="standard", direct_links=False, alpha=0.1, random_state=0)
    model.fit(X, parts[:, 0] * parts[:, 1])
    points = model._fitted().background.points * X.std(axis=0) + X.mean(axis=0)
    t, weights = np.polynomial.legendre.leggauss(40)
    paths = points + (t[:, None, None] + 1) / 2 * (X[0] - points)
    gradients = model.input_gradient(paths.reshape(-1, 4)).reshape(paths.shape)
    expected = np.mean(np.tensordot(weights / 2, gradients, 1) * (X[0] - points), axis=0)
    assert_allclose(model.contributions(X[:1])[0], expected, atol=1e-7)


@pytest.mark.long
def test_categories_gaps_and_times_have_their_parts():
    frame, parts = shops(4000)
    found = ELMRegressor(300, random_state=0).fit(frame, parts.sum(axis=1)).contributions(frame)
    assert np.std(found - parts, axis=0).max() < 0.25


TASKS = {
    "two outputs": (ELMRegressor(60), lambda y: np.c_[y, 100 * y**2], (2, 4)),
    "gamma": (ELMRegressor(60, loss="gamma"), np.exp, (4,)),
    "quantiles": (ELMRegressor(60, loss="quantile", quantile=[0.6, 0.5, 0.55]), np.sin, (3, 4)),
    "two classes": (ELMClassifier(60), lambda y: y > 2, (4,)),
    "a rare class": (
        ELMClassifier(60),
        lambda y: np.where(np.arange(len(y)) % 40, y > 2, 2),
        (3, 4),
    ),
    "labels": (gpuelm.AutoELMClassifier(100), lambda y: np.c_[y > 2, y > 4], (2, 4)),
}


@pytest.mark.parametrize("task", TASKS)
def test_they_add_up_and_survive_a_file(task, tmp_path):
    (frame, parts), new, (model, target, shape) = shops(600), shops(40, 1)[0], TASKS[task]
    model = copy.copy(model).set_params(random_state=0).fit(frame, target(parts.sum(axis=1)))
    found = model.contributions(new)
    assert found.shape == (40, *shape)
    assert_allclose(found.sum(axis=-1) + model.baseline_, answer(model, new), atol=1e-9)
    model.save(tmp_path / "model.elm")
    assert_allclose(gpuelm.load(tmp_path / "model.elm").contributions(new), found, atol=1e-12)


def test_sparse_rows_and_new_gaps():
    X, parts = additive(300)
    model = ELMRegressor(50, random_state=0).fit(scipy.sparse.csr_array(X), parts.sum(axis=1))
    assert_allclose(model.contributions(scipy.sparse.csr_array(X)), model.contributions(X))
    X[0, 1] = np.nan
    with pytest.warns(UserWarning, match="missing values"):
        assert_allclose(model.contributions(X).sum(1) + model.baseline_, model.predict(X))


@pytest.mark.parametrize("n_rows", [3, 12, 300])
def test_the_background_holds_no_training_row(n_rows):
    X, parts = additive(n_rows)
    model = ELMRegressor(20, scaling="standard").fit(X.repeat(3, axis=0), parts[:, 0].repeat(3))
    points = model._fitted().background.points * X.std(axis=0) + X.mean(axis=0)
    assert np.linalg.norm(points[:, None] - X, axis=2).min() > 1e-3


def test_an_older_file_says_what_it_lacks():
    model = gpuelm.load(FOLDER / "format2_counts.elm")
    assert not hasattr(model, "baseline_")
    with pytest.raises(ValueError, match="older file"):
        model.contributions(np.zeros((1, 3)))
    with pytest.warns(UserWarning, match="older file"):
        assert model.predict(np.zeros((1, 3)), return_std=True)[1] > 0


@pytest.mark.parametrize("model", [ELMClassifier(30), gpuelm.AutoELMClassifier(60)], ids=str)
def test_on_a_gpu(cuda, model):
    X, parts = additive(300)
    X[::5, 0], X[:, 3] = np.nan, np.round(10 * X[:, 3])
    model = copy.copy(model).set_params(device="cpu", categorical_features=[3], random_state=0)
    expected = model.fit(X, parts.argmax(axis=1)).contributions(2 * X[:40])
    found = model.set_params(device="cuda").contributions(cuda.asarray(2 * X[:40]))
    assert_allclose(found.get(), expected, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("explainer", ["KernelExplainer", "PermutationExplainer"])
def test_shap_takes_our_methods_and_agrees(explainer):
    X, parts = additive(600)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = ELMClassifier(100, random_state=0).fit(frame, parts.sum(axis=1) > 1)
    explain = getattr(require_module("shap"), explainer)(model.decision_function, frame[:50])
    values = explain(frame[:10], silent=True).values
    assert np.corrcoef(values.ravel(), model.contributions(frame[:10]).ravel())[0, 1] > 0.9
    assert model.feature_names_in_.tolist() == list("abcd")


def test_the_plot_labels_each_bar_with_the_rows_value():
    require_module("matplotlib").use("Agg")
    frame, parts = shops(300)
    frame.loc[7, "kind"] = "$b$"
    model = ELMClassifier(40, random_state=0).fit(frame, np.where(parts.sum(1) > 2, "yes", "no"))
    ax = gpuelm.plot.contributions(model, frame, row=7)
    ax.figure.canvas.draw()
    bars = {
        text.get_text(): bar.get_width()
        for text, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)
    }
    assert_allclose([bars["size = missing"], bars["kind = $b$"]], model.contributions(frame)[7, :2])
    assert "logit of yes" in ax.get_xlabel()
    with pytest.raises(ValueError, match="row"):
        gpuelm.plot.contributions(model, frame, row=300)
