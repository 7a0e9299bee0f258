"""cuDF's frames and series, and arrays that offer only the CUDA array interface."""

import sys

import numpy as np
import pytest

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor
from gpuelm.backend import cuda as backend
from gpuelm.backend import to_numpy
from tests.harness.producers import (
    CUDF,
    AcceleratedSeries,
    DataFrame,
    Index,
    Interface,
    NumbaArray,
    Series,
    pd,
)

pytestmark = pytest.mark.usefixtures("one_thread")
N_ROWS = 90
FIXED = {"init": "normal", "gain": 1.0, "direct_links": False, "random_state": 0}
ESTIMATORS = [name for name in gpuelm.__all__ if name.endswith(("Regressor", "Classifier"))]
# The producers are mocks, so a real GPU has more to show only where CuPy reads an interface.
REAL = pytest.param("real", marks=pytest.mark.gpu)
on_a_real_gpu_too = pytest.mark.parametrize("cuda", ["emulated", REAL], indirect=True)


@pytest.fixture
def cuda(request, use_cupy):
    return use_cupy(getattr(request, "param", "emulated"))


@pytest.fixture(autouse=True)
def cudf(monkeypatch, cuda):
    monkeypatch.setitem(sys.modules, "cudf", CUDF)


def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, 3))
    return X, np.sin(X[:, 0]) + X[:, 1], rng.uniform(0.5, 2, N_ROWS), np.arange(N_ROWS) // 6


def small(estimator=ELMRegressor, device="auto", **parameters):
    """With 8 nodes, and no search that the estimator lets us skip."""
    known = estimator().get_params()
    sizes = dict.fromkeys(("n_hidden", "max_hidden", "n_centers", "n_components"), 8)
    chosen = {name: value for name, value in (sizes | FIXED).items() if name in known}
    if "gain" not in known:  # then init, if there is one, takes no such name
        chosen.pop("init", None)
    return estimator(device=device, **chosen, **parameters)


def from_numba(values):
    return NumbaArray(values)


def from_cudf(values):
    return Series(values) if values.ndim == 1 else DataFrame(values)


def assert_close(actual, expected, tolerance=1e-7):
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_predictor_gives_what_it_does_for_numpy(name, device, convert):
    X, y, weight, groups = data()
    y = np.digitize(y, [-0.5, 0.5]) if name.endswith("Classifier") else y
    expected, model = (small(getattr(gpuelm, name), device) for _ in range(2))
    expected.fit(X, y, weight, groups=groups)
    model.fit(convert(X), convert(y), convert(weight), groups=convert(groups))
    assert_close(model.predict(convert(X)), expected.predict(X))
    assert_close(model.score(*map(convert, (X, y, weight))), expected.score(X, y, weight))


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
@pytest.mark.parametrize("device", ["auto", "cpu", "cuda"])
def test_fits_and_streams_on_every_device(device, convert):
    X, y, weight, groups = data()
    expected = small(device="cpu").fit(X, y, weight, groups=groups)
    model = small(device=device).fit(*map(convert, (X, y, weight)), groups=convert(groups))
    assert_close(model.predict(convert(X)), expected.predict(X))

    labels, classes = np.digitize(y, [-0.5, 0.5]), np.arange(4)
    expected, model = small(ELMClassifier, "cpu"), small(ELMClassifier, device)
    for rows in slice(50), slice(50, None):
        batch = X[rows], labels[rows], classes, weight[rows]
        expected.partial_fit(*batch)
        model.partial_fit(*map(convert, batch))
    assert_close(model.decision_function(convert(X)), expected.decision_function(X), 1e-5)


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
@pytest.mark.parametrize("device", ["auto", "cpu", "cuda"])
def test_the_transformers(device, convert):
    X, y, weight, _ = data()
    expected, layer = (gpuelm.HiddenLayer(8, device=d, random_state=0) for d in ("cpu", device))
    assert_close(layer.fit_transform(convert(X), convert(y)), expected.fit_transform(X, y))

    expected, encoder = (small(gpuelm.ELMAutoencoder, d) for d in ("cpu", device))
    codes = expected.fit(X, sample_weight=weight).transform(X)
    encoder.fit(convert(X), sample_weight=convert(weight))
    assert_close(encoder.transform(convert(X)), codes)
    assert_close(encoder.inverse_transform(convert(codes)), expected.inverse_transform(codes))


@on_a_real_gpu_too
def test_an_interface_array_stays_on_the_gpu(cuda):
    X, y, _, _ = data()
    rows = NumbaArray(X)
    assert backend.adopt(rows)[1].data.ptr == rows.__cuda_array_interface__["data"][0]
    model = small().fit(rows, NumbaArray(y))
    assert model.device_ == "cuda:0"
    assert isinstance(model.predict(rows), cuda.ndarray)


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
@pytest.mark.parametrize("rows_on_gpu", [False, True])
def test_the_arguments_may_come_from_different_libraries(cuda, rows_on_gpu, convert):
    X, y, weight, _ = data()
    expected, rows = small().fit(X, y, weight).predict(X), cuda.asarray(X) if rows_on_gpu else X
    assert_close(small().fit(rows, convert(y), weight).predict(X), expected)
    assert_close(small().fit(rows, y, convert(weight)).predict(X), expected)


@pytest.mark.parametrize("layout", ["strided", "reversed", "transposed"])
@on_a_real_gpu_too
def test_read_only_views_with_no_attribute_but_the_interface(cuda, layout):
    X, y, weight, _ = data()
    views = {
        "strided": lambda values: cuda.asarray(np.repeat(values, 2, axis=-1))[..., ::2],
        "reversed": lambda values: cuda.asarray(values[::-1].copy())[::-1],
        "transposed": lambda values: cuda.asarray(values.T.copy()).T,
    }
    given = [Interface(views[layout](values), read_only=True) for values in (X, y, weight)]
    assert_close(small().fit(*given).predict(given[0]), small().fit(X, y, weight).predict(X))


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float32"])
def test_dtypes(dtype, convert):
    X, y, weight, _ = data()
    X, y, weight = (np.abs(2 * values).round().astype(dtype) for values in (X, y, weight))
    for estimator in ELMRegressor, ELMClassifier:
        expected = small(estimator, dtype="float64").fit(X, y, weight).predict(X)
        model = small(estimator, dtype="float64").fit(*map(convert, (X, y, weight)))
        predicted = to_numpy(model.predict(convert(X)))
        assert predicted.dtype == expected.dtype
        assert_close(predicted.astype(float), expected, 1e-5)


def test_the_producers_stream_is_waited_for(cuda, emulated):
    X, y, _, _ = data()
    model = small().fit(X, y)

    def syncs(stream):
        rows = Interface(cuda.asarray(X), stream=stream)
        emulated.reset()
        model.predict(rows)
        return emulated.syncs

    assert syncs(stream=2) == syncs(stream=None) + 1


@on_a_real_gpu_too
def test_a_masked_interface_is_refused(cuda):
    X, y, _, _ = data()
    masked = Interface(cuda.asarray(y), mask=Interface(cuda.asarray(y > 0)))
    with pytest.raises(ValueError, match="mask"):
        small().fit(X, masked)


def mixed_table():
    X, y, _, _ = data()
    columns = {
        "size": np.where(X[:, 2] > 1, np.nan, X[:, 0]),
        "colour": np.where(X[:, 1] > 1, None, np.where(X[:, 1] > 0, "red", "blue")),
        "grade": pd.Categorical(np.arange(N_ROWS) % 3),
        "day": np.datetime64("2020-01-01", "s") + np.arange(N_ROWS) * 86_400,
        "sold": np.where(X[:, 0] > 1, None, X[:, 2] > 0),
    }
    return pd.DataFrame(columns), y


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_frame_with_text_categories_times_and_nulls(device):
    table, y = mixed_table()
    model = small(device=device).fit(DataFrame(table), Series(y))
    assert model.feature_names_in_.tolist() == list(table)
    assert_close(model.predict(DataFrame(table)), small().fit(table, y).predict(table))
    with pytest.raises(ValueError, match="feature names"):
        model.predict(DataFrame(table.iloc[:, ::-1]))


def test_a_model_of_named_columns_takes_a_bare_interface(cuda):
    X, y, _, _ = data()
    frame = DataFrame(X, columns=["a", "b", "c"])
    model = small().fit(frame, y)
    with pytest.warns(UserWarning, match="valid feature names"):
        assert_close(model.predict(Interface(cuda.asarray(X))), model.predict(frame))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("ELMRegressor", "fit"),
        ("ELMRegressor", "partial_fit"),
        ("GrowingELMRegressor", "fit"),
        ("ELMAutoencoder", "fit"),
        ("HiddenLayer", "fit"),
    ],
)
def test_a_frame_is_downloaded_once(name, method):
    table, y = mixed_table()
    frame = DataFrame(table)
    getattr(small(getattr(gpuelm, name), categorical_features=["grade"]), method)(frame, y)
    assert frame.downloads == 1


@pytest.mark.parametrize("dtype", [object, "category"])
def test_labels_and_groups_of_text(dtype):
    X, y, _, groups = data()
    labels, groups = np.where(y > 0, "high", "low"), groups.astype(str)
    expected = small(ELMClassifier).fit(X, labels, groups=groups)
    model = small(ELMClassifier).fit(NumbaArray(X), Series(labels, dtype), groups=Index(groups))
    assert model.predict(NumbaArray(X)).tolist() == expected.predict(X).tolist()
    assert model.score(NumbaArray(X), Series(labels, dtype)) == expected.score(X, labels)


def test_groups_may_be_dates():
    X, y, _, groups = data()
    model = small().fit(X, y, groups=Series(groups.astype("M8[s]")))
    assert_close(model.predict(X), small().fit(X, y, groups=groups).predict(X))


@pytest.mark.parametrize("kind", [Series, AcceleratedSeries])
@pytest.mark.parametrize("argument", ["y", "sample_weight", "groups"])
def test_nulls_are_refused_as_nan_is(argument, kind):
    X, y, weight, _ = data()
    with_null = np.where(y > 1, np.nan, weight)
    with pytest.raises(ValueError) as for_numpy:
        small().fit(X, **{"y": y, argument: with_null})
    with pytest.raises(ValueError) as for_cudf:
        small().fit(NumbaArray(X), **{"y": y, argument: kind(with_null)})
    assert str(for_cudf.value) == str(for_numpy.value)


@pytest.mark.parametrize("convert", [from_numba, from_cudf])
def test_one_dimension_is_too_few_for_x(convert):
    _, y, _, _ = data()
    with pytest.raises(ValueError, match=r"2D array|2-dimensional"):
        small().fit(convert(y), y)
