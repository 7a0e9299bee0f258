"""Whole fits on tensor cores, against scikit-learn's ``Ridge`` in float64."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge

from bench import tasks
from gpuelm import ELMClassifier, ELMRegressor, load
from gpuelm.backend.cpu import CPU
from gpuelm.backend.cuda import devices
from gpuelm.data import Rows
from gpuelm.hidden.activations import CHOICES
from tests.harness.standin import runtime
from tests.harness.tools import require_module
from tests.helpers import curved, real_data

pytestmark = pytest.mark.usefixtures("one_thread")
FIXED = {"n_hidden": 131, "init": "normal", "gain": 1.0, "direct_links": False, "alpha": 1.0}


def model(**parameters):
    usual = {"device": "cuda", "tensor_cores": True, "solver": "direct", "random_state": 0}
    return ELMRegressor(**FIXED | usual | parameters)


def excess(fitted, X, y, weight=None):
    """How far the objective is above its minimum, relatively, for the worst output."""
    layer = fitted.hidden_layer_.set_params(device="cpu")
    H, Y = layer.transform(X).astype(float), y.reshape(len(y), -1)
    weight, intercept = np.ones(len(y)) if weight is None else weight, fitted.fit_intercept
    exact = Ridge(fitted.alpha_, fit_intercept=intercept, solver="svd").fit(H, Y, weight)

    def objective(found):
        coef = np.atleast_2d(found.coef_)
        residuals = Y - H @ coef.T - found.intercept_
        return weight @ residuals**2 + fitted.alpha_ * np.sum(coef**2, axis=1)

    return np.max(objective(fitted) / objective(exact)) - 1


@pytest.fixture
def modelled(monkeypatch):
    """The CPU with float16 storage, through the portable operations."""
    monkeypatch.setattr(CPU, "rates", replace(CPU.rates, half=1 / 12))
    monkeypatch.setattr(CPU, "has_tensor_cores", lambda: True)


@pytest.mark.parametrize("n_features", [5, 67])
@pytest.mark.parametrize("activation", [*CHOICES, ("relu", "rbf")], ids=str)
def test_noisy_data_is_read_at_most_three_times(cuda, monkeypatch, activation, n_features):
    (X, y), read, batches = curved(1303, n_features), [], Rows.batches

    def counted(rows, start, stop, size):
        read.append((stop - start) * (rows.n_rows == len(X)))
        return batches(rows, start, stop, size)

    monkeypatch.setattr(Rows, "batches", counted)
    fitted = model(activation=activation).fit(X, y)
    assert len(X) < sum(read) <= 3 * len(X)
    assert (fitted.tensor_cores_, fitted.dtype_) == (True, "float32")
    assert excess(fitted, X, y) < 0.002


def hard_cases(n_features):
    """Parameters, the data, and whether tensor cores must still make the answer."""
    X, y = curved(1009, n_features)
    weight, far = 10 ** np.random.default_rng(1).uniform(-6, 6, len(X)), X.copy()
    far[700, 0] = 3e6
    raw = {"scaling": None, "direct_links": True}
    return {
        "large relu": ({"activation": "relu", "scaling": None, "alpha": 1e12}, (1e6 * X, y), True),
        "large links": (raw | {"alpha": 1e3}, (X * 10 ** np.linspace(-6, 6, n_features), y), False),
        "a far row": (raw | {"activation": "relu"}, (far, y), False),
        "large targets": ({}, (X, 1e12 * y), True),
        "small targets": ({}, (X, 1e-12 * y), True),
        "both": ({}, (X, np.column_stack([1e12 * y, 1e-12 * X[:, 1] ** 2])), True),
        "weights": ({"alpha": 1e5}, (X, y, weight), True),
        "weights, small ridge": ({}, (X, y, weight), False),
        "no noise": ({"alpha": 1e-7, "gain": 0.3}, (X, np.sin(X[:, 0])), False),
        "one node": ({"n_hidden": 1}, (X[:3], y[:3]), True),
        "no intercept": ({"fit_intercept": False, "n_hidden": 63}, (X, y + 5), True),
        "chosen ridge": ({"alpha": "auto"}, (X, y), n_features > 3),
        "small memory": ({"memory_limit": "2MB"}, (X, y), True),
    }


@pytest.mark.parametrize("solver", ["direct", "sketch"])
@pytest.mark.parametrize("n_features", [3, 67])
@pytest.mark.parametrize("name", hard_cases(3))
@pytest.mark.long
def test_what_float16_cannot_hold_reaches_no_answer(cuda, name, n_features, solver):
    parameters, arrays, must_serve = hard_cases(n_features)[name]
    fitted = model(solver=solver, **parameters).fit(*arrays)
    assert excess(fitted, *arrays) < 0.002
    assert fitted.tensor_cores_ or not must_serve


def test_an_overflow_past_the_sample_is_redone_as_if_without(modelled):
    X, y = curved(40_000)
    X[:, 3] *= 1e-3
    X[31_000, 3] = 1e3
    options = {"device": "cpu", "scaling": None, "direct_links": True, "n_hidden": 20}
    tried, plain = (model(**options, tensor_cores=wish).fit(X, y) for wish in (True, False))
    assert not tried.tensor_cores_
    np.testing.assert_array_equal(tried.coef_, plain.coef_)


@pytest.mark.parametrize("seed", range(12))
def test_a_poor_gram_matrix_is_refined_or_discarded(modelled, monkeypatch, seed):
    """Its errors are far above float16's, up to where they leave no use for it."""
    (X, y), size, half_syrk = curved(3000, seed=seed), 10 ** (seed / 3 - 5), CPU.half_syrk

    def rough(A, out):
        noise = np.random.default_rng(seed).standard_normal(A.shape) * 10 * size
        half_syrk((A * (1 + noise)).astype(A.dtype), out)

    monkeypatch.setattr(CPU, "half_syrk", rough)
    fitted = model(device="cpu", alpha=0.1).fit(X, y)
    assert excess(fitted, X, y) < 0.002
    assert fitted.tensor_cores_ or seed > 6
    assert fitted.n_iter_ != 2 or seed < 7


def test_sparse_rows(cuda):
    X, y = curved(901, 70)
    X = scipy.sparse.csr_array(X * (np.abs(X) > 1))
    fitted = model().fit(X, y)
    assert fitted.tensor_cores_
    assert excess(fitted, X, y) < 0.002


def test_dask_parts_are_read_again_for_the_check(emulated):
    dask, da = require_module("dask"), require_module("dask.array")
    X, y = curved(1500)
    with dask.config.set(scheduler="synchronous"):
        fitted = model().fit(da.from_array(X, chunks=(700, 4)), da.from_array(y, chunks=700))
    assert (fitted.tensor_cores_, emulated.gemm_calls["float16"]) == (True, 3)
    assert excess(fitted, X, y) < 0.002


def test_a_classifier_uses_them_and_a_file_remembers(emulated, tmp_path):
    X, y = curved(700)
    fitted = ELMClassifier(40, alpha=0.1, device="cuda", tensor_cores=True, random_state=0).fit(
        X, y > 0
    )
    plain = ELMClassifier(40, alpha=0.1, device="cpu", random_state=0).fit(X, y > 0)
    assert emulated.gemm_calls["float16"] == 1
    assert (fitted.init_, fitted.gain_) == (plain.init_, plain.gain_)
    np.testing.assert_allclose(fitted.predict_proba(X), plain.predict_proba(X), atol=0.02)
    fitted.save(tmp_path / "model.elm")
    assert load(tmp_path / "model.elm").tensor_cores_ is True


@pytest.mark.parametrize(
    "parameters",
    [
        {"tensor_cores": False},
        {"tensor_cores": "auto"},
        {"device": "cpu"},
        {"alpha": 0.0},
        {"solver": "lanczos", "rank": 5},
        {"resumable": True},
        {"n_hidden": 400},
    ],
    ids=str,
)
def test_fits_that_do_not_use_them(emulated, parameters):
    assert model(**parameters).fit(*curved(300)).tensor_cores_ is False
    assert not emulated.gemm_calls


@pytest.mark.parametrize("card", [{"major": 6, "minor": 1}, {"name": b"GeForce GTX 1660"}], ids=str)
def test_a_card_without_them_ignores_the_parameter(use_cupy, monkeypatch, card):
    for name, value in card.items():
        monkeypatch.setitem(runtime.CARD, name, value)
    monkeypatch.setattr(devices, "_backends", {})
    use_cupy("emulated")
    tried, plain = (model(tensor_cores=wish).fit(*curved(300)) for wish in (True, False))
    assert (tried.tensor_cores_, tried.device_) == (False, "cuda:0")
    np.testing.assert_array_equal(tried.coef_, plain.coef_)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"dtype": "float64"}, "Use dtype='auto'"), ({"tensor_cores": "yes"}, "tensor_cores must be")],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        model(device="cpu", **parameters).fit(*curved(30))


@pytest.mark.parametrize("name", ["abalone", "california", "satimage", "digits"])
@pytest.mark.long
def test_float16_storage_leaves_the_test_score(modelled, name):
    real_data(name)
    task = tasks.real(name)
    estimator = ELMClassifier if task.classify else ELMRegressor
    half, plain = (
        estimator(solver="direct", tensor_cores=wish, random_state=0).fit(task.X, task.y)
        for wish in (True, False)
    )
    assert half.tensor_cores_
    assert task.score(half.predict(task.X_test)) == pytest.approx(
        task.score(plain.predict(task.X_test)), abs=0.001
    )
