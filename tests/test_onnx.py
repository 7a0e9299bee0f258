"""Exported graphs, run by onnxruntime, against the estimators' own methods."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor, HiddenLayer
from gpuelm.backend import CPU
from tests.files.models import ALL_ACTIVATIONS, MODELS, NAMES, SMALL, as_input, data
from tests.files.variants import VARIANTS
from tests.frames import onnx_inputs, shop_table
from tests.harness.tools import require_module

X, y, LABELS = data(200)
NEW = 2 * data(50, seed=1)[0]
DTYPES = ["float32", "float64"]
SETTINGS = SMALL | {"n_hidden": 20}


def run(model, X):
    onnx, runtime = require_module("onnx"), require_module("onnxruntime")
    proto = gpuelm.to_onnx(model)
    onnx.checker.check_model(proto, full_check=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, X if isinstance(X, dict) else {"X": X}), strict=True))


def assert_matches(model, X):
    found, given = run(model, X), as_input(model, X)
    state = model._fitted().model
    H = state.layer.on(CPU).transform(X.astype(float))
    # A node is off by a few roundings of its argument, and an output by their weighted sum.
    bound = 16 * np.finfo(H.dtype).eps * max(1, np.abs(H).max())
    if isinstance(model, HiddenLayer):
        expected = {"hidden": np.array(model.transform(given))}
    else:
        bound *= (np.abs(state.coef).sum(axis=-1) + np.abs(state.intercept)).max()
        expected = {"prediction": model.predict(given)}
    if is_classifier(model):
        assert found.pop("label").tolist() == expected.pop("prediction").tolist()
        expected["probabilities"] = model.predict_proba(given)
        expected["logits"] = model.decision_function(given)
        bound *= 10  # the calibration's slope
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=bound, strict=True)


@pytest.mark.parametrize(
    "name", [name for name in MODELS if not name.startswith(("autoencoder", "series"))]
)
def test_every_kind_of_model_is_exported(name):
    assert_matches(MODELS[name](), NEW)


@pytest.mark.parametrize("name", ["links_first", "faint_class"])
@pytest.mark.parametrize("distance", [1, 4, 30])
def test_beyond_the_range_and_with_a_class_that_has_its_own_map(name, distance):
    assert_matches(VARIANTS[name](), distance * NEW)


def assert_table_matches(model, X, **inputs):
    """`inputs` are those that differ from the plain conversion of X's columns."""
    found = run(model, onnx_inputs(X.drop(columns=[name for name in inputs if name in X])) | inputs)
    method = "predict_proba" if is_classifier(model) else "predict"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of gaps and new levels
        expected = getattr(model, method)(X)
    found = found["probabilities" if is_classifier(model) else "prediction"]
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10, strict=True)


def linked(X, y, **settings):
    return ELMRegressor(**SETTINGS | {"direct_links": "auto"} | settings).fit(X, y)


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kathmandu", "Australia/Lord_Howe"])
def test_the_calendar_in_any_century_and_at_each_change_of_the_clocks(zone):
    def table(times):
        times = pd.Series(np.asarray(times, "M8[ms]"))
        return pd.DataFrame(
            {"t": times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times}
        )

    model = linked(table(shop_table(200)[0].when), y, direct_links=True)
    months = np.arange("1890-01", "2420-01", dtype="M8[M]").astype("M8[ms]")
    half_hours = np.arange("2021-04-03", "2021-04-05", np.timedelta64(30, "m"), dtype="M8[ms]")
    times = np.r_[months, half_hours, np.datetime64("NaT")]
    assert_table_matches(model, table(np.r_[times, times - np.timedelta64(500, "ms")]))


def test_parsed_columns_are_numbers_and_offsets_are_an_input():
    variant = VARIANTS["dated_table"]
    new, when = variant.rows(200, seed=1)[0], shop_table(200, seed=1)[0].when
    in_rome = when.dt.tz_localize("UTC").dt.tz_convert("Europe/Rome").dt.tz_localize(None)
    parsed = {"day": when.dt.floor("D"), "sent": when, "sent_utc_offset": in_rome - when}
    parsed["price"] = pd.to_numeric(new.price, errors="coerce")
    assert_table_matches(variant(), new, **onnx_inputs(parsed))


def test_far_values():
    variant = VARIANTS["far_values"]
    beyond = [[-1e9, 1e9, 0], [-500, 5e5, 0], [-50, -1e6, 1e6]]
    assert_matches(variant(), np.vstack([variant.rows(50, seed=1)[0], beyond]))


@pytest.mark.parametrize(
    "name", ["effects", "effects_on_classes", "effects_on_counts", "level_stream"]
)
def test_effects_of_known_new_and_missing_levels(name):
    model, new = VARIANTS[name](), VARIANTS[name].rows(200, seed=1)[0].astype({"till": float})
    new.loc[:5, "till"] = [np.nan, -1, 1e300, 0.15, float(np.float32(0.3)), 1e-300]
    new.loc[6:8, "shop"] = [None, "new", "nan"]
    assert model._fitted().model.layer.effects
    assert_table_matches(model, new)


@pytest.mark.long
def test_100_000_levels_make_a_small_graph():
    shop = np.arange(300_000) % 100_000
    table = pd.DataFrame({"shop": [f"s{i}" for i in shop]})
    model = linked(table, np.sin(shop) + 0.1 * np.sin(np.arange(300_000) ** 2.0))
    assert len(model._fitted().model.layer.effects[0].levels) == 100_000
    assert gpuelm.to_onnx(model).ByteSize() < 5e6
    assert_table_matches(model, table[::37])


@pytest.mark.parametrize("levels", [["None", "nan", "<NA>"], ["None", None, "a"], ["b", None, "a"]])
def test_words_for_a_gap_are_levels_if_they_were_at_fit(levels):
    table = pd.DataFrame({"x": X[:, 0], "word": np.array(levels, object)[X.argmax(axis=1)]})
    new = pd.DataFrame({"x": 0.0, "word": ["None", "nan", "<NA>", None, "", "a", "c"]})
    assert_table_matches(linked(table, X.argmax(axis=1)), new)


@pytest.mark.parametrize("gap_at_fit", [False, True])
def test_intervals_are_text_in_either_spelling(gap_at_fit):
    whole = pd.DataFrame({"band": pd.cut(X[:, 0], [-9, -1, 0, 1, 9])})
    gappy = whole.mask(X[:, 1:2] > 1)
    model = linked(gappy if gap_at_fit else whole, X[:, 0])
    for new in whole, gappy:
        assert_table_matches(model, new)


def test_an_unused_column_says_if_it_is_present_and_an_empty_one_nothing():
    def table(X, note):
        names = pd.Series([f"r{x}" for x in X[:, 2]]).where(X[:, 1] > 0)
        return pd.DataFrame({"x": X[:, 0], "name": names, "note": note})

    with pytest.warns(UserWarning, match="left out"):
        model = linked(table(X, None), X[:, 1] > 0)
    new = table(NEW, np.resize([1, np.nan, np.inf], len(NEW)))
    new.loc[:1, "name"] = ["None", ""]
    assert_table_matches(model, new)


def test_a_table_model_of_format_2():
    model = gpuelm.load(Path(__file__).parent / "files/fixtures/format2_table_regressor.elm")
    assert_table_matches(model, VARIANTS["table_regressor"].rows(50, seed=1)[0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ALL_ACTIVATIONS)
def test_each_activation_matches_to_rounding(activation, dtype):
    settings = SETTINGS | {"activation": activation, "dtype": dtype}
    assert_matches(HiddenLayer(**settings).fit(X), NEW)
    assert_matches(ELMClassifier(**settings).fit(X, LABELS), NEW)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_features", [1, 3])
@pytest.mark.parametrize("scaling", ["robust", "standard", "minmax", None])
def test_each_scaling_matches_with_direct_links(scaling, n_features, dtype):
    model = ELMRegressor(**SETTINGS | {"direct_links": True}, scaling=scaling, dtype=dtype)
    assert_matches(model.fit(7 * X[:, :n_features] + 3, y), 7 * NEW[:, :n_features] + 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_nodes_compute_in_the_models_dtype(dtype):
    H = run(HiddenLayer(**SETTINGS, dtype=dtype).fit(X), NEW)["hidden"]
    assert (H.astype(np.float32) == H).all() == (dtype == "float32")


@pytest.mark.parametrize("scaling", ["robust", None])
def test_a_unix_time_column_survives_in_a_float32_model(scaling):
    seconds = np.linspace(0, 60, 200)[:, None]
    times, wave = 1.7e9 + seconds, np.sin(seconds[:, 0] / 20)
    assert len(np.unique(times.astype(np.float32))) == 1
    model = ELMRegressor(**SETTINGS, scaling=scaling, dtype="float32").fit(times, wave)
    assert np.abs(run(model, times)["prediction"] - wave).max() < 0.05
    assert_matches(model, times)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_targets_beyond_the_range_of_float32(scale):
    assert_matches(ELMRegressor(**SETTINGS, dtype="float32").fit(X, scale * y), NEW)


@pytest.mark.parametrize("scale", [1e-60, 1 + 2e-8])
def test_scaling_that_float32_would_take_for_none(scale):
    column = scale * (1 + (X[:, :1] - X[:, 0].mean()) / X[:, 0].std())
    assert_matches(HiddenLayer(**SETTINGS, scaling="standard").fit(column), column)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scaling", ["robust", "standard"])
def test_wild_inputs_are_clipped_alike(scaling, dtype):
    model = ELMRegressor(**SETTINGS, activation=("sigmoid", "rbf"), scaling=scaling, dtype=dtype)
    assert_matches(model.fit(X, y), np.array([[1e200, 0, 0], [0, -1e30, 1]]))


@pytest.mark.parametrize("name", ["regressor", "text_classes", "multilabel", "hidden_layer"])
def test_a_row_with_nan_or_infinity_gives_nan(name):
    found = run(MODELS[name](), np.array([[np.nan, 0, 0], [0, 0, 0], [0, -np.inf, 0]]))
    found.pop("label", None)
    for values in found.values():
        assert np.isnan(values[[0, 2]]).all() and np.isfinite(values[1]).all()


@pytest.mark.parametrize("n_rows", [0, 1])
@pytest.mark.parametrize("name", ["regressor", "text_classes", "two_classes_by_sketch"])
def test_any_number_of_rows(name, n_rows):
    assert {len(values) for values in run(MODELS[name](), NEW[:n_rows]).values()} == {n_rows}


def test_a_column_of_targets_stays_a_column():
    assert_matches(ELMRegressor(**SETTINGS).fit(X, y[:, None]), NEW)


def test_a_stream_that_has_seen_one_class():
    assert_matches(ELMClassifier(**SETTINGS).partial_fit(X, np.full(len(X), 7)), NEW)


def test_small_probabilities_keep_their_digits():
    model = ELMClassifier(**SETTINGS | {"direct_links": True}).fit(X, X[:, 0] > 0)
    expected = model.predict_proba(3 * NEW)
    assert expected.min() < 1e-20
    np.testing.assert_allclose(run(model, 3 * NEW)["probabilities"], expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([False, True]), np.array([False, True])),
        (np.array([3, 2**64 - 1], np.uint64), np.array([3, 2**64 - 1], np.uint64)),
        (np.array([-1, 2], np.float32), np.array([-1, 2], np.float32)),
        (np.array([5, 6], object), np.array([5, 6], np.int64)),
        (np.array(["1", "größe"]), np.array(["1", "größe"], object)),
        (np.array([b"a", b"b"]), np.array(["a", "b"], object)),
        (np.array(["2020", "2021"], "M8[Y]"), np.array(["2020", "2021"], object)),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_labels_are_numbers_or_text(labels, expected):
    model = ELMClassifier(**SETTINGS).fit(X, labels[(y > 0) * 1])
    chosen = (model.decision_function(NEW) > 0) * 1
    np.testing.assert_array_equal(run(model, NEW)["label"], expected[chosen], strict=True)


def test_names_and_classes_are_in_the_metadata():
    require_module("onnx")
    for name, expected in [
        ("regressor", {"feature_names": NAMES}),
        ("text_classes", {"classes": ["007", "1.0", "nan"]}),
    ]:
        entries = gpuelm.to_onnx(MODELS[name]()).metadata_props
        assert {entry.key: json.loads(entry.value) for entry in entries} == expected


def test_what_cannot_be_exported_is_refused(monkeypatch):
    require_module("onnx")
    model = MODELS["regressor"]()
    with pytest.raises(NotFittedError):
        gpuelm.to_onnx(ELMRegressor())
    with pytest.raises(TypeError, match="not Pipeline"):
        gpuelm.to_onnx(make_pipeline(model))
    monkeypatch.setattr("gpuelm.files.onnx.graph._MOST_BYTES", 100)
    with pytest.raises(ValueError, match="limit of 2 GB"):
        gpuelm.to_onnx(model)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install onnx"):
        gpuelm.to_onnx(model)
