"""A GPU that runs out of memory at any point leaves the model as it was, and names the cure."""

import copy
import pickle
import weakref
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import gpuelm
from gpuelm.backend import to_numpy

pytestmark = pytest.mark.usefixtures("one_thread")
FIXED = {"n_hidden": 8, "init": "normal", "gain": 1.0, "direct_links": False}
MODELS = {
    "regressor": partial(gpuelm.ELMRegressor, 8),
    "lanczos": partial(gpuelm.ELMRegressor, solver="lanczos", rank=4, **FIXED),
    "classifier": partial(gpuelm.ELMClassifier, class_weight="balanced", **FIXED),
    "growing": partial(gpuelm.GrowingELMRegressor, 4),
    "kernel": partial(gpuelm.KernelELMRegressor, n_centers=8),
    "auto": partial(gpuelm.AutoELMClassifier, 8),
    "stream": partial(gpuelm.ELMRegressor, resumable=True, **FIXED),
    "autoencoder": partial(gpuelm.ELMAutoencoder, 2),
}


class Pool:
    """Counts the stand-in's new arrays. Once it is full, all of them fail, as on a real card."""

    def __init__(self):
        self.count, self.room, self.error = 0, np.inf, MemoryError

    def allocate(self):
        self.count += 1
        if self.count > self.room:
            raise self.error("Out of memory allocating 512 bytes")

    @contextmanager
    def holding(self, room):
        self.count, self.room = 0, room
        try:
            yield
        finally:
            self.room = np.inf

    def spread(self, call, n_points):
        """Numbers of allocations that are too few for `call`. They are densest at the two ends."""
        self.count = 0
        call()
        assert self.count > 0
        steps = np.geomspace(1, self.count, n_points).astype(int)
        evenly = np.linspace(0, self.count - 1, n_points).astype(int)
        return sorted({*(steps - 1), *evenly, *(self.count - steps)})


@pytest.fixture
def pool(emulated, monkeypatch):
    pool, holding = Pool(), emulated.cupy.ndarray._holding

    def allocating(array, device):
        if array.flags.owndata:
            pool.allocate()
        return holding(array, device)

    monkeypatch.setattr(emulated.cupy.ndarray, "_holding", staticmethod(allocating))
    return pool


@pytest.fixture(params=["host", "gpu"])
def data(request, emulated):
    """``data(n_rows, seed)`` gives X, y and weights, on the host or on the GPU."""

    def draw(n_rows, seed):
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((n_rows, 3))
        arrays = X, np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5]), rng.uniform(0.5, 2, n_rows)
        return arrays if request.param == "host" else tuple(map(emulated.cupy.asarray, arrays))

    return draw


@pytest.fixture(params=[3, pytest.param(12, marks=pytest.mark.long)])
def n_points(request):
    return request.param


def new(name, **parameters):
    return MODELS[name](device="cuda", random_state=0, **parameters)


def outputs(model, X):
    return to_numpy(model.predict(X) if hasattr(model, "predict") else model.transform(X))


def assert_survives(pool, model, call, X, n_points):
    """`call(model)` fails at a spread of allocations, changes nothing, and then succeeds."""
    call(copy.deepcopy(model))  # kernels check themselves at first use
    before, unhurt = outputs(copy.deepcopy(model), X), copy.deepcopy(model)
    for room in pool.spread(partial(call, unhurt), n_points):
        hurt = copy.deepcopy(model)
        with pool.holding(room), pytest.raises(MemoryError, match="memory_limit") as caught:
            call(hurt)
        assert str(caught.value).count("512 bytes") == 1
        np.testing.assert_array_equal(outputs(hurt, X), before)
    call(hurt)
    np.testing.assert_array_equal(outputs(hurt, X), outputs(unhurt, X))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_a_fit(pool, data, name, n_points):
    first, second = data(60, 0), data(70, 1)
    model = new(name).fit(*first)
    assert_survives(pool, model, lambda model: model.fit(*second), first[0], n_points)


@pytest.mark.parametrize("name", MODELS)
def test_a_prediction(pool, data, name, n_points):
    X, y, _ = data(60, 0)
    assert_survives(pool, new(name).fit(X, y), partial(outputs, X=X), X, n_points)


def test_a_warm_start(pool, data, n_points):
    X, y, _ = data(60, 0)
    model = new("growing", warm_start=True).fit(X, y).set_params(max_hidden=8)
    assert_survives(pool, model, lambda model: model.fit(X, y), X, n_points)


@pytest.mark.parametrize("n_before", [60, 5000], ids=["fixes the layer", "adds to the totals"])
def test_a_batch_of_a_stream(pool, data, n_before, n_points):
    model, batch = new("stream").fit(*data(n_before, 0)), data(5000, 1)
    assert_survives(pool, model, lambda model: model.partial_fit(*batch), batch[0][:20], n_points)


def test_a_batch_that_is_only_buffered(pool, emulated, n_points):
    X = emulated.cupy.asarray(np.random.default_rng(0).standard_normal((65, 3)))
    model = new("stream").fit(X[:60], X[:60, 0])
    assert_survives(pool, model, lambda model: model.partial_fit(X[60:], X[60:, 0]), X, n_points)


def test_a_stream_that_is_solved_at_its_first_prediction(pool, data, n_points):
    X, y, _ = data(60, 0)
    assert_survives(pool, new("stream").partial_fit(X, y), partial(outputs, X=X), X, n_points)


def test_decoding(pool, emulated, n_points):
    X = emulated.cupy.asarray(np.random.default_rng(0).standard_normal((60, 3)))
    model = new("autoencoder").fit(X)
    codes = model.transform(X)
    assert_survives(pool, model, lambda model: model.inverse_transform(codes), X, n_points)


def test_a_first_fit_leaves_the_model_unfitted(pool, data):
    model, rows = new("regressor"), data(60, 0)
    state = pickle.dumps(model)
    with pool.holding(30), pytest.raises(MemoryError, match="memory_limit"):
        model.fit(*rows)
    assert pickle.dumps(model) == state


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("cudaErrorMemoryAllocation: out of memory", MemoryError),
        ("CUDA_ERROR_OUT_OF_MEMORY: out of memory", MemoryError),
        ("CUBLAS_STATUS_ALLOC_FAILED", MemoryError),
        ("CUBLAS_STATUS_EXECUTION_FAILED", RuntimeError),
    ],
)
def test_allocations_outside_the_pool(pool, data, status, expected):
    rows = data(60, 0)
    model = new("regressor").fit(*rows)
    pool.error = lambda _: RuntimeError(status)
    with pool.holding(30), pytest.raises(expected, match=status):
        model.fit(*rows)


def test_the_error_does_not_hold_the_failed_steps_arrays(emulated, monkeypatch):
    """A notebook keeps its last error, and the next attempt needs that memory."""
    arrays = []

    def failing(trans, block, **options):
        arrays.append(weakref.ref(block))
        raise MemoryError

    monkeypatch.setattr(emulated.cupy.cublas, "syrk", failing)
    X = np.random.default_rng(0).standard_normal((60, 3))
    with pytest.raises(MemoryError) as caught:
        new("regressor").fit(X, X[:, 0])
    assert caught.value.__cause__ is not None
    assert [array() for array in arrays] == [None]
