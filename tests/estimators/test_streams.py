import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import Ridge

from gpuelm import ELMClassifier, ELMRegressor
from gpuelm.backend.cpu import CpuBackend
from gpuelm.backend.devices import to_numpy
from tests.helpers import curved, fixed_layer

LAYER, features = fixed_layer(4, 24)
FIXED = {**LAYER, "solver": "direct", "alpha": 0.1, "dtype": "float64", "random_state": 0}


def feed(model, edges, X, y, weight=None):
    for rows in np.split(np.arange(len(y)), edges):
        model.partial_fit(X[rows], y[rows], sample_weight=None if weight is None else weight[rows])
    return model


def random_edges(n_rows, seed):
    sizes = np.random.default_rng(seed).choice([1, 1, 7, 90, 499, 1500], 200)
    return np.cumsum(sizes)[np.cumsum(sizes) < n_rows]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("forgetting", [1.0, 0.999])
def test_any_split_matches_one_fit(seed, forgetting):
    n_rows = [40, 3000, 9000, 9000][seed]
    X, y = curved(n_rows, seed=seed)
    Y, weight = np.column_stack([y, X[:, 0]]), np.random.default_rng(seed).integers(0, 3, n_rows)
    weight[:2] = 1
    options = {**FIXED, "forgetting": forgetting, "fit_intercept": seed != 3}
    stream = feed(ELMRegressor(**options), [1, *random_edges(n_rows, seed)[1:]], X, Y, weight)
    whole = ELMRegressor(**options).fit(X, Y, weight)
    assert_allclose(stream.predict(X), whole.predict(X), atol=1e-8)
    assert_allclose(stream.predict_interval(X), whole.predict_interval(X), atol=1e-7)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_classes_may_arrive_late_and_in_any_order(resumed, announced, intercept):
    X, y = curved(2400)
    X, labels = X[np.argsort(y)], np.repeat(["m", "zz", "a", "bbb"], 600)
    options = {**FIXED, "fit_intercept": intercept, "class_weight": {"a": 3}}
    stream = ELMClassifier(resumable=resumed, **options)
    if resumed:
        stream.set_params(class_weight=None).fit(X[:100], labels[:100]).set_params(**options)
    else:
        stream.partial_fit(X[:100], labels[:100])
    assert set(stream.predict(X)) == {"m"}
    for start in range(100, 2400, 100):
        rows = slice(start, start + 100)
        stream.partial_fit(X[rows], labels[rows].tolist(), classes=labels if announced else None)
    whole = ELMClassifier(**options).fit(X, labels)
    assert_array_equal(stream.classes_, whole.classes_)
    assert_allclose(stream.coef_, whole.coef_, atol=1e-8)
    assert_allclose(stream.decision_function(X), whole.decision_function(X), atol=1e-8)


def test_sorted_iris_one_row_at_a_time():
    X, y = load_iris(return_X_y=True)
    assert feed(ELMClassifier(random_state=0), range(1, 150), X, y).score(X, y) > 0.9


def test_the_layer_waits_for_rows_that_can_stand_for_the_rest():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.sort(rng.uniform(0, 30, 12_000)), rng.random(12_000)])
    y = np.sin(X[:, 0])
    assert feed(ELMRegressor(100, random_state=0), range(500, 12_000, 500), X, y).score(X, y) > 0.9


def test_automatic_alpha_and_intervals_on_a_stream_in_bounded_memory():
    (X, y), (new, truth) = curved(40_000, noise=0.5), curved(4000, noise=0.5, seed=1)
    model = feed(ELMRegressor(80, random_state=0), range(250, 20_000, 250), X[:20_000], y[:20_000])
    size = len(pickle.dumps(model))
    feed(model, range(250, 20_000, 250), X[20_000:], y[20_000:])
    assert len(pickle.dumps(model)) < 1.2 * size
    lower, upper = model.predict_interval(new)
    assert model.alpha_ in model.selection_curve_["alpha"]
    assert (
        model.score(new, truth)
        > ELMRegressor(80, random_state=0).fit(X, y).score(new, truth) - 0.03
    )
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.9, abs=0.03)


def test_reading_and_pickling_never_change_later_results():
    X, y = curved(7000)
    read, unread = ELMClassifier(30, random_state=0), ELMClassifier(30, random_state=0)
    for rows in np.split(np.arange(7000), [1, 2, 30, 33, *range(300, 7000, 300)]):
        unread.partial_fit(X[rows], y[rows] > 0)
        read.partial_fit(X[rows], y[rows] > 0).predict_proba(X[:3])
        read = pickle.loads(pickle.dumps(read))
    assert_array_equal(read.predict_proba(X), unread.predict_proba(X))


def test_the_solve_waits_for_a_reader_and_runs_once(monkeypatch):
    calls, cholesky = [], CpuBackend.cholesky
    monkeypatch.setattr(
        CpuBackend, "cholesky", lambda *a, **k: calls.append(1) or cholesky(*a, **k)
    )
    X, y = curved(8000)
    model = feed(ELMRegressor(**FIXED), range(100, 8000, 100), X, y)
    assert not calls
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.predict, [X] * 8))
    assert len(calls) == 1


def test_a_batch_may_be_overwritten_once_it_was_given():
    X, y = curved(200)
    model, inputs, targets = ELMRegressor(**FIXED), np.empty((50, 4)), np.empty(50)
    for start in range(0, 200, 50):
        inputs[:], targets[:] = X[start : start + 50], y[start : start + 50]
        model.partial_fit(inputs, targets)
    assert_allclose(model.coef_, Ridge(0.1).fit(features(X), y).coef_, atol=1e-8)


def test_dense_and_sparse_batches_mix():
    X, y = curved(200)
    model = ELMRegressor(**FIXED).partial_fit(X[:90], y[:90])
    model.partial_fit(scipy.sparse.csr_array(X[90:]), y[90:])
    assert_allclose(model.coef_, Ridge(0.1).fit(features(X), y).coef_, atol=1e-8)


def test_on_each_backend(backend):
    X, y = curved(900)
    model = ELMRegressor(resumable=True, **FIXED).fit(backend.upload(X[:200]), y[:200])
    model.partial_fit(backend.upload(X[200:250]), y[200:250])
    model.partial_fit(backend.upload(X[250:]), backend.upload(y[250:]))
    expected = Ridge(0.1).fit(features(X), y).predict(features(X))
    assert_allclose(to_numpy(model.predict(backend.upload(X))), expected, atol=1e-8)


def test_forgetting_is_a_sample_weight_over_a_million_rows():
    X, y = curved(1_000_000)
    y[-30_000:] *= -1
    model = feed(ELMRegressor(forgetting=0.999, **FIXED), range(20_000, 10**6, 20_000), X, y)
    X, y, weight = X[-60_000:], y[-60_000:], 0.999 ** np.arange(60_000)[::-1]
    assert_allclose(model.coef_, Ridge(0.1).fit(features(X), y, weight).coef_, atol=1e-8)
    lower, upper = model.predict_interval(X[-9000:])
    assert np.mean((lower <= y[-9000:]) & (y[-9000:] <= upper)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("forgetting", [0.5, 0.99])
def test_strong_forgetting_with_defaults_follows_the_latest_rows(forgetting):
    X, _ = curved(9000)
    y = np.repeat([5.0, -5.0, 2.0], 3000)
    model = feed(
        ELMRegressor(30, forgetting=forgetting, random_state=0), range(450, 9000, 450), X, y
    )
    assert_allclose(model.predict(X), 2, atol=0.01)


def test_partial_fit_is_unavailable_where_data_would_be_lost():
    model = ELMRegressor(10).fit(*curved(30))
    assert not hasattr(model, "partial_fit")
    with pytest.raises(AttributeError, match="resumable=True"):
        model.partial_fit(*curved(30))
    with pytest.raises(ValueError, match="solver='direct'"):
        ELMRegressor(solver="lanczos").partial_fit(*curved(30))
    with pytest.raises(ValueError, match="balanced"):
        ELMClassifier(class_weight="balanced").partial_fit([[0], [1]], np.eye(2))


@pytest.mark.parametrize("n_seen", [50, 6000])
@pytest.mark.parametrize("n_rows", [5, 800])
def test_a_bad_batch_leaves_the_stream_exactly_as_it_was(n_seen, n_rows):
    (X, y), (batch, target) = curved(n_seen), curved(n_rows, seed=1)
    model, labels = ELMClassifier(20, random_state=0).partial_fit(X, (y > 0) + 0), (target > 0) + 7
    state = pickle.dumps(model)
    for arguments, message in (
        ((np.where(batch == batch[-1, 1], np.inf, batch), labels), "infinity in column 1"),
        ((batch[:, :3], labels), "3 features"),
        ((batch, np.ones((n_rows, 2))), "same outputs"),
        ((batch, labels.astype(str)), "text and numbers"),
        ((batch, labels, [0, 1]), "not in classes"),
    ):
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    assert pickle.dumps(model) == state
    with pytest.raises(ValueError, match="n_hidden cannot change"):
        model.set_params(n_hidden=21).partial_fit(batch, labels)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_interruption_leaves_the_model_exactly_as_it_was(monkeypatch, error, method):
    X, y = curved(30_000)
    model = ELMRegressor(
        100, init="normal", gain=1, direct_links=False, resumable=True, memory_limit="9MB"
    )
    state, calls, syrk = pickle.dumps(model.fit(X[:500], y[:500])), [], CpuBackend.syrk

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise error
        syrk(*arguments)

    monkeypatch.setattr(CpuBackend, "syrk", staticmethod(failing))
    with pytest.raises(error):
        getattr(model, method)(X, y)
    assert pickle.dumps(model) == state


def test_a_resumable_fit_on_one_row_leaves_the_layer_open():
    X, y = curved(2000)
    model = ELMRegressor(100, resumable=True, random_state=0).fit(X[:1], y[:1])
    assert model.partial_fit(X, y).score(X, y) > 0.9


def test_a_row_that_would_overflow_float32_later_is_refused_now():
    X, y = curved(6000)
    model = ELMRegressor(50, dtype="float32", random_state=0).partial_fit(X, y)
    with pytest.raises(ValueError, match="overflow"):
        model.partial_fit(X[:1], [1e30])
    assert model.partial_fit(X[:600], y[:600]).score(X, y) > 0.8


def test_a_class_that_arrives_during_a_prediction_does_not_mix_up_its_labels(monkeypatch):
    X, _ = curved(300)
    labels = np.where(X[:, 0] > 0, "x", "y")
    model = ELMClassifier(**FIXED).partial_fit(X, labels)
    expected, check = model.predict(X), ELMClassifier._check_columns

    def interrupted(*arguments):
        monkeypatch.undo()
        model.partial_fit(X[:1], ["a"])
        return check(*arguments)

    monkeypatch.setattr(ELMClassifier, "_check_columns", interrupted)
    assert_array_equal(model.predict(X), expected)
