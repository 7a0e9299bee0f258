"""The whole ``device="cuda"`` path, through the public API only."""

import numpy as np
import pytest

from gpuelm import ELMClassifier, ELMRegressor, GrowingELMRegressor, SequenceELMClassifier
from gpuelm.backend.cuda import sources
from gpuelm.hidden.activations import CHOICES
from tests.series import waves

DTYPES = ["float32", "float64"]
SOLVERS = {
    "direct": {"alpha": 1.0},
    "svd": {"alpha": 1.0, "rank": None},
    "lanczos": {"rank": 6},
    "sketch": {"alpha": 1.0},
}


def data(n_features=5, n_rows=703):
    """Ragged shapes that span several blocks of every kernel."""
    X = np.random.default_rng(0).standard_normal((n_rows, n_features))
    return X, np.column_stack([np.sin(X[:, 0]) + X[:, 1] * X[:, 2], np.abs(X[:, 3])])


def model(device, dtype, solver="direct", estimator=ELMRegressor, **parameters):
    fixed = {"n_hidden": 131, "init": "normal", "gain": 1.0, "direct_links": False}
    parameters = fixed | SOLVERS[solver] | parameters
    return estimator(solver=solver, dtype=dtype, device=device, random_state=0, **parameters)


def assert_matches_the_cpu(X, y, dtype, **parameters):
    on_gpu, on_cpu = (model(device, dtype, **parameters).fit(X, y) for device in ("cuda", "cpu"))
    assert (on_gpu.device_, on_cpu.device_) == ("cuda:0", "cpu")
    assert isinstance(on_gpu.coef_, np.ndarray)
    # Rounding error, times the condition number of these regularised problems.
    bound = 2e4 * np.finfo(dtype).eps * np.abs(y).max()
    np.testing.assert_allclose(on_gpu.predict(X), on_cpu.predict(X), rtol=0, atol=bound)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("solver", SOLVERS)
def test_each_solver_matches_the_cpu(cuda, solver, dtype):
    assert_matches_the_cpu(*data(), dtype, solver=solver)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n_features", [5, 67])
@pytest.mark.parametrize("activation", [*CHOICES, ("sigmoid", "rbf")], ids=str)
@pytest.mark.long
def test_each_activation_matches_the_cpu(cuda, activation, n_features, dtype):
    assert_matches_the_cpu(*data(n_features), dtype, activation=activation, direct_links=True)


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_cupy_in_gives_cupy_out(cuda, device):
    X, y = data()
    fitted = model(device, "float64").fit(cuda.asarray(X), cuda.asarray(y))
    predicted = fitted.predict(cuda.asarray(X))
    assert fitted.device_ == "cuda:0"
    assert isinstance(predicted, cuda.ndarray)
    assert isinstance(fitted.predict(X), np.ndarray)
    expected = model("cpu", "float64").fit(X, y).predict(X)
    np.testing.assert_allclose(predicted.get(), expected, atol=1e-9)


def test_a_classifier_on_cupy_arrays(cuda):
    X, y = data()
    labels = np.digitize(y[:, 0], [-0.5, 0.5])
    on_cpu = model("cpu", "float64", estimator=ELMClassifier).fit(X, labels)
    on_gpu = model("cuda", "float64", estimator=ELMClassifier)
    on_gpu.fit(cuda.asarray(X), cuda.asarray(labels))
    np.testing.assert_array_equal(on_gpu.predict(cuda.asarray(X)).get(), on_cpu.predict(X))
    probabilities = on_gpu.predict_proba(cuda.asarray(X)).get()
    np.testing.assert_allclose(probabilities, on_cpu.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_series_on_cupy_arrays(cuda, dtype):
    X, y = waves(90, 20)
    X, y = X.reshape(45, 2, 20), y[:45]
    X[::4, :, 15:], X[1, 0, 3:6] = np.nan, np.nan
    options = {"n_hidden": 150, "alpha": 10.0, "dtype": dtype, "random_state": 0}
    on_cpu = SequenceELMClassifier(device="cpu", **options).fit(X, y)
    on_gpu = SequenceELMClassifier(**options).fit(cuda.asarray(X), cuda.asarray(y))
    assert on_gpu.device_ == "cuda:0"
    found = on_gpu.predict_proba(cuda.asarray(X)).get()
    np.testing.assert_allclose(found, on_cpu.predict_proba(X), atol=0.01)  # an output may flip
    found = on_gpu.hidden_layer_.transform(cuda.asarray(X)).get()
    assert np.isclose(found, on_cpu.hidden_layer_.transform(X), atol=1e-4).mean() > 0.999


@pytest.mark.parametrize(("n_rows", "is_fused"), [(703, False), (2603, True)])
@pytest.mark.usefixtures("one_thread")
@pytest.mark.long
def test_eight_lanczos_steps_cost_at_most_one_sync(emulated, n_rows, is_fused):
    """Few rows mean many folds, and so more recurrences than the fused sweep takes."""

    def cost(rank):
        emulated.reset()
        fitted = model("cuda", "float64", "lanczos", rank=rank).fit(*data(n_rows=n_rows))
        assert fitted.rank_ == rank
        assert (emulated.launches["sweep<double, 8>"] >= rank) == is_fused
        return emulated.syncs, emulated.launches["next_direction"]

    (syncs, steps), (more_syncs, more_steps) = cost(8), cost(24)
    assert more_steps - steps == 16
    assert more_syncs - syncs <= 16 // 8


def narrow_inputs(dtype):
    X, y = data()
    model("cuda", dtype).fit(X, y).predict(X)


def wide_inputs(dtype):
    model("cuda", dtype).fit(*data(67))


def gaps(dtype):
    X, y = data()
    X[::5, 0] = np.nan
    model("cuda", dtype).fit(X.astype(dtype), y)


def lanczos(dtype):
    model("cuda", dtype, "lanczos").fit(*data(n_rows=2603))


def sketch(dtype):
    model("cuda", dtype, "sketch").fit(*data())


def growth(dtype):
    options = {"n_candidates": 3, "dtype": dtype, "device": "cuda", "random_state": 0}
    GrowingELMRegressor(7, **options).fit(*data())


def tensor_cores(_):
    for n_features in 5, 67:
        every = tuple(CHOICES)
        model("cuda", "float32", activation=every, tensor_cores=True).fit(*data(n_features))


def series(dtype):
    SequenceELMClassifier(96, dtype=dtype, device="cuda").fit(*waves(20, 12))


WORKLOADS = [narrow_inputs, wide_inputs, gaps, lanczos, sketch, growth, tensor_cores, series]


@pytest.mark.long
def test_every_kernel_is_launched_in_both_precisions(emulated):
    def by_precision(instances):
        return {name.split(",")[0] + ">" * ("," in name) for name in instances}

    for workload in WORKLOADS:
        for dtype in DTYPES:
            workload(dtype)
    assert by_precision(sources.INSTANCES) - by_precision(emulated.launches) == set()
