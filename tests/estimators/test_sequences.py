"""The estimators on time series."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.utils import estimator_checks

import gpuelm
from gpuelm import SequenceELMClassifier, SequenceELMRegressor, SequenceLayer
from tests.harness.tools import require_module
from tests.series import waves


def classifier(n_hidden=300, **parameters):
    return SequenceELMClassifier(n_hidden, random_state=0, **parameters)


def two_channels(n_series=60, seed=0):
    """The second channel has the classes, and the first is noise."""
    X, y = waves(n_series, seed=seed)
    return np.stack([np.random.default_rng(seed).standard_normal(X.shape), X], axis=1), y


def ragged(X):
    return [series[..., : X.shape[-1] - i % 20] for i, series in enumerate(X)]


def test_the_default_learns_from_thirty_series():
    model = SequenceELMClassifier(random_state=0).fit(*waves(30))
    X, y = waves(300, seed=1)
    assert model.score(X, y) > 0.97
    assert model.predict_proba(X)[np.arange(300), y].mean() > 0.8
    assert (model.n_channels_, model.n_features_in_, model.coef_.shape) == (1, 48, (3, 10_050))


@pytest.mark.parametrize("n_series", [40, 400])
@pytest.mark.parametrize("solver", ["direct", "svd", "sketch"])
def test_the_readout_is_a_weighted_ridge_on_the_layer(n_series, solver):
    X, y = waves(n_series)
    weight, options = 1 + np.arange(n_series) % 4, {"rank": None} if solver == "svd" else {}
    model = SequenceELMRegressor(100, alpha=30.0, solver=solver, random_state=0, **options)
    H = model.fit(X, y, weight).hidden_layer_.transform(X)
    assert_allclose(model.predict(X), Ridge(30.0).fit(H, y, weight).predict(H), atol=1e-4)
    assert_allclose(model.predict(X), H @ model.coef_ + model.intercept_, atol=1e-9)


def test_channels_may_have_any_units():
    (X, y), (X_new, y_new) = two_channels(), two_channels(seed=1)
    units, offsets = np.array([[1e6], [1e-6]]), np.array([[3e7], [1.0]])
    plain, scaled = classifier().fit(X, y), classifier().fit(X * units + offsets, y)
    assert plain.score(X_new, y_new) > 0.95
    assert_allclose(
        scaled.predict_proba(X_new * units + offsets), plain.predict_proba(X_new), atol=0.01
    )


def test_a_series_gets_one_answer_however_it_is_padded_or_batched():
    X, y = two_channels()
    series, padded = ragged(X), np.full((60, 2, 70), np.nan)
    for row, one in zip(padded, series, strict=True):
        row[:, : one.shape[1]] = one
    model = classifier().fit(series, y)
    logits = model.decision_function(series)
    assert model.score(series, y) == 1
    assert_allclose(model.decision_function(padded), logits, atol=1e-9)
    assert_allclose(model.decision_function(series[7:8]), logits[7:8], atol=1e-9)
    assert_allclose(classifier().fit(padded, y).decision_function(series), logits, atol=1e-6)


@pytest.mark.parametrize("length", [30, 5000])
def test_new_series_may_be_shorter_or_longer(length):
    assert classifier(1000).fit(*waves(90)).score(*waves(30, length, seed=1)) > 0.9


def test_gaps_are_interpolated():
    X = two_channels()[0]
    layer = SequenceLayer(100, random_state=0).fit(X)
    X[::2, 0, :3] = X[:, 1, 10:14] = X[1::2, 1, -2:] = np.nan
    filled = pd.DataFrame(X.reshape(-1, 48).T).interpolate(limit_direction="both").to_numpy()
    assert_allclose(layer.transform(X), layer.transform(filled.T.reshape(X.shape)), atol=1e-9)


@pytest.mark.parametrize("value", [np.nan, 3.0])
def test_a_channel_that_told_nothing_at_fit_is_ignored(value):
    (X, y), (X_new, y_new) = two_channels(), two_channels(seed=1)
    X[:, 0] = value
    assert classifier().fit(X, y).score(X_new * [[1e5], [1]], y_new) > 0.95


def with_gap(X, mark):
    X = X.astype(object)
    X[3, 5] = mark
    return X


FORMS = {
    "three axes": lambda X: X[:, None, :],
    "list of arrays": list,
    "list of lists": np.ndarray.tolist,
    "Fortran order": np.asfortranarray,
    "frame": pd.DataFrame,
    "named frame": lambda X: pd.DataFrame(X).add_prefix("t"),
    "nullable frame": lambda X: pd.DataFrame(X).astype("Float64"),
    "column of arrays": lambda X: pd.Series(list(X)),
    "list of pandas series": lambda X: [pd.Series(row) for row in X],
    "polars frame": lambda X: require_module("polars").DataFrame(X),
    "polars lists": lambda X: require_module("polars").Series(X.tolist()),
    "arrays in cells": lambda X: pd.DataFrame({"dim_0": list(X)}),
    "matrix of arrays": lambda X: pd.DataFrame({"dim_0": list(X)}).to_numpy(),
    "arrow lists": lambda X: require_module("pyarrow").array(X[:, None].tolist()),
    "dict values": lambda X: dict(enumerate(X)).values(),
    "masked channels": lambda X: [[row] for row in np.ma.array(np.nan_to_num(X), mask=np.isnan(X))],
    "padding in front": lambda X: np.pad(X, [(0, 0), (60, 0)], constant_values=np.nan),
    "mask": lambda X: np.ma.array(np.nan_to_num(X), mask=np.isnan(X)),
    "None": lambda X: with_gap(X, None),
    "NA": lambda X: with_gap(X, pd.NA),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_model(form):
    X, y = waves(30)
    X[3, 5] = np.nan
    held = FORMS[form](X)
    expected = classifier(100).fit(X, y).predict_proba(X)
    assert_allclose(classifier(100).fit(held, y).predict_proba(held), expected, atol=1e-9)


@pytest.mark.parametrize("source", ["memmap", "h5py", "dask"])
def test_files_and_dask_arrays(source, tmp_path):
    X, y = two_channels(300)
    if source == "memmap":
        np.save(tmp_path / "x.npy", X)
        held = np.load(tmp_path / "x.npy", mmap_mode="r")
    elif source == "h5py":
        held = require_module("h5py").File(tmp_path / "x.h5", "w").create_dataset("X", data=X)
    else:
        held = require_module("dask.array").from_array(X, chunks=(70, 1, 30))
    found = classifier(100, alpha=5.0, memory_limit="30MB").fit(held, y).predict_proba(held)
    expected = classifier(100, alpha=5.0, memory_limit="30MB").fit(X, y).predict_proba(X)
    assert_allclose(np.asarray(found), expected, atol=1e-6)


@pytest.mark.parametrize("n_series", [60, 5600])
def test_a_stream_of_unequal_lengths_is_a_ridge_on_its_layer(n_series, tmp_path):
    X, y = waves(n_series, 30)
    model = SequenceELMRegressor(200, alpha=3.0, random_state=0)
    batches = [(X[i : i + n_series // 10, : 20 + i % 11], y[i : i + n_series // 10])
               for i in range(0, n_series, n_series // 10)]  # fmt: skip
    for batch in batches:
        model.partial_fit(*batch).save(tmp_path / "model.elm")
        model = gpuelm.load(tmp_path / "model.elm")
    series = [row for batch, _ in batches for row in batch]
    H = model.hidden_layer_.transform(series)
    assert_allclose(model.predict(series), Ridge(3.0).fit(H, y).predict(H), atol=1e-6)


def test_groups_keep_the_error_honest():
    """Each subject's series are near copies, and its class is arbitrary."""
    rng, subjects = np.random.default_rng(0), np.arange(200) // 5
    X = rng.standard_normal((40, 50))[subjects] + 0.01 * rng.standard_normal((200, 50))
    y = rng.integers(2, size=40)[subjects]
    new = rng.standard_normal((200, 50))
    assert classifier().fit(X, y, groups=subjects).predict_proba(new).max(axis=1).mean() < 0.7


def test_forecasts_from_windows_follow_the_level_and_cover():
    rng, t = np.random.default_rng(0), np.arange(3000)
    values = 0.2 * rng.standard_normal(3000).cumsum() + 2 * np.sin(t * np.pi / 6)
    windows = np.lib.stride_tricks.sliding_window_view(values, 37)
    X, y = windows[:, :-1], windows[:, -1]
    model = SequenceELMRegressor(500, random_state=0).fit(X[:1500], y[:1500])
    assert np.std(model.predict(X[1500:]) - y[1500:]) < 0.24  # the noise is 0.2
    low, high = model.predict_interval(X[1500:])
    assert 0.85 < np.mean((low < y[1500:]) & (y[1500:] < high)) < 0.94


@pytest.mark.parametrize("length", [1, 2, 8, 30])
def test_constant_and_short_series(length):
    X, y = np.arange(20.0)[:, None].repeat(length, axis=1), np.arange(20) >= 10
    assert classifier().fit(X, y).score(X, y) >= 0.9
    assert_allclose(classifier().fit(0 * X, y).predict_proba(X[:1]), 0.5, atol=0.05)


def spoiled(value, where):
    X = waves(6)[0]
    X[where] = value
    return X


BAD = {
    "is empty": [[1.0, 2.0], [], [3.0], [1.0], [2.0], [3.0]],
    "may be empty": np.zeros((6, 0)),
    "empty series": spoiled(np.nan, 2),
    "infinity": spoiled(np.inf, (2, 7)),
    "is a table": pd.DataFrame({"age": range(6), "height": range(6)}),
    "earliest value": pd.DataFrame(np.eye(6), columns=[f"lag{k}" for k in range(6, 0, -1)]),
    "differ in length": [[[1, 2], [3]]] * 6,
    "must hold numbers": [["a", "b"]] * 6,
    "but series 0 has 1": [np.zeros((1 + i % 2, 9)) for i in range(6)],
    "Reshape": np.zeros((6, 2, 3, 4)),
    "Sparse": scipy.sparse.eye_array(6),
}


@pytest.mark.parametrize("method", ["fit", "partial_fit", "predict"])
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_changes_nothing(message, method):
    X, y = waves(6)
    model = classifier(50).partial_fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(model, method)(*[BAD[message], y][: 1 if method == "predict" else 2])
    assert_array_equal(model.predict_proba(X), before)


def test_the_axes_are_checked():
    X, y = two_channels()
    with pytest.raises(ValueError, match=r"1 channel.*fitted on 2"):
        classifier(50).fit(X, y).predict(X[:, 0])
    with pytest.warns(UserWarning, match=r"transpose\(0, 2, 1\)"):
        classifier(50).fit(X.transpose(0, 2, 1), y)
    for other in gpuelm.ELMClassifier(), gpuelm.AutoELMRegressor(), gpuelm.HiddenLayer():
        with pytest.raises(ValueError, match="SequenceELMClassifier"):
            other.fit(X, y)


def test_too_little_memory_is_refused_at_once():
    with pytest.raises(MemoryError, match="memory_limit"):
        SequenceELMClassifier(memory_limit="20MB").fit(*waves(3000))
    X, y = waves()
    with pytest.raises(MemoryError, match="longest"):
        classifier(memory_limit="100MB").fit([np.zeros(10**6), *X[1:]], y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("data", [waves, two_channels])
def test_the_kernels_a_file_and_onnx_agree(data, dtype, tmp_path, use_cpu_kernels):
    X, y = data()
    model = classifier(500, dtype=dtype).fit(X, y)
    model.save(tmp_path / "model.elm")
    expected, H = model.predict_proba(X), model.hidden_layer_.transform(X)
    assert_array_equal(gpuelm.load(tmp_path / "model.elm").predict_proba(X), expected)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), expected)

    def run(estimator, name):
        graph = gpuelm.to_onnx(estimator).SerializeToString()
        return require_module("onnxruntime").InferenceSession(graph).run([name], {"X": X})[0]

    assert_allclose(run(model, "probabilities"), expected, atol=0.01)
    use_cpu_kernels("none")
    for other in run(model.hidden_layer_, "hidden"), model.hidden_layer_.transform(X):
        assert np.isclose(other, H, atol=1e-4).mean() > 0.999  # an output may be on a threshold


def test_onnx_refuses_unequal_lengths():
    X, y = waves()
    with pytest.raises(ValueError, match="one length"):
        gpuelm.to_onnx(classifier(50).fit(ragged(X), y))


NOT_FOR_SERIES = {
    "check_sample_weight_equivalence_on_dense_data": "repeating rows changes the drawn nodes",
    "check_classifiers_train": "new series may have any length",
    "check_transformer_general": "new series may have any length",
    "check_n_features_in_after_fitting": "new series may have any length",
    "check_estimators_partial_fit_n_features": "new series may have any length",
}


@estimator_checks.parametrize_with_checks(
    [SequenceELMRegressor(30), SequenceELMClassifier(30), SequenceLayer(30)],
    expected_failed_checks=lambda estimator: NOT_FOR_SERIES,
)
def test_estimator_checks(estimator, check):
    check(estimator)
