"""Intervals and standard deviations that follow the inputs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpuelm
from gpuelm import AutoELMRegressor, ELMRegressor, GrowingELMRegressor, KernelELMRegressor

REGRESSORS = {
    "plain": lambda: ELMRegressor(200, random_state=0),
    "lanczos": lambda: ELMRegressor(200, solver="lanczos", random_state=0),
    "huber": lambda: ELMRegressor(100, loss="huber", random_state=0),
    "stream": lambda: ELMRegressor(200, resumable=True, random_state=0),
    "growing": lambda: GrowingELMRegressor(40, random_state=0),
    "kernel": lambda: KernelELMRegressor(n_centers=200, random_state=0),
    "auto": lambda: AutoELMRegressor(500, random_state=0),
}
EVERY = pytest.mark.parametrize("kind", REGRESSORS)


def covered(model, X, y):
    lower, upper = model.predict_interval(X)
    return (lower <= y) & (y <= upper)


@EVERY
def test_widths_follow_a_column_that_only_sets_the_noise(kind):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (12_000, 6))
    sigma = np.where(X[:, 4] > 0.3, 1, 0.1)
    y = np.sin(3 * X[:, 0]) + sigma * rng.standard_normal(12_000)
    model = REGRESSORS[kind]().fit(X[:3000], y[:3000])
    inside, (mean, std) = (
        covered(model, X[3000:], y[3000:]),
        model.predict(X[3000:], return_std=True),
    )
    assert_allclose(mean, model.predict(X[3000:]))
    for level in 1, 0.1:
        rows = sigma[3000:] == level
        assert 0.84 < inside[rows].mean() < 0.96
        assert_allclose(np.median(std[rows]), np.std((y[3000:] - mean)[rows]), rtol=0.3)


@EVERY
@pytest.mark.parametrize("n_rows", [100, 2000])
def test_widths_grow_in_a_hole_and_beyond_the_rows(kind, n_rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, n_rows) + 7 * (np.arange(n_rows) % 2)
    model = REGRESSORS[kind]().fit(x[:, None], np.sin(2 * x) + rng.normal(0, 0.05, n_rows))
    near, hole, beyond = model.predict([[1.5], [5.0], [14.0]], return_std=True)[1]
    assert 0.03 < near < 0.1 and 2 * near < min(hole, beyond) and max(hole, beyond) < 10


def test_even_noise_keeps_one_width():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (2000, 5))
    model = ELMRegressor(100, random_state=0).fit(X, X[:, 0] + rng.standard_normal(2000))
    assert_allclose(model.predict(0.9 * X, return_std=True)[1], 1, rtol=0.2)


def test_each_output_has_its_own_noise_in_its_own_unit():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (3000, 2))
    sigmas = np.exp(X) * [1e-6, 1e9]
    model = ELMRegressor(50, random_state=0).fit(X, sigmas * rng.standard_normal((3000, 2)))
    assert np.mean(abs(model.predict(X, return_std=True)[1] / sigmas - 1) < 0.3) > 0.95


def test_the_dearest_items_are_covered():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((22_000, 3))
    y, dear = np.exp(10 + X[:, 0] + rng.normal(0, 0.3, 22_000)), X[:, 0] > 2
    dear[:2000] = False
    model = ELMRegressor(300, random_state=0).fit(X[:2000], y[:2000])
    assert covered(model, X[dear], y[dear]).mean() > 0.8


def test_new_groups_are_covered():
    rng, groups = np.random.default_rng(0), np.arange(9000) // 10
    X = rng.standard_normal((900, 4))[groups] + 0.01 * rng.standard_normal((9000, 4))
    y = X[:, 0] + rng.standard_normal(900)[groups]
    model = ELMRegressor(300, random_state=0).fit(X[:3000], y[:3000], groups=groups[:3000])
    assert 0.86 < covered(model, X[3000:], y[3000:]).mean() < 0.94


def test_the_volatility_of_a_series_sets_its_width():
    rng = np.random.default_rng(0)
    sigma = np.exp(rng.uniform(-2, 0, 2000))
    values = sigma[:, None] * rng.standard_normal((2000, 41))
    model = gpuelm.SequenceELMRegressor(300, random_state=0).fit(values[:, :-1], values[:, -1])
    assert np.corrcoef(model.predict(values[:, :-1], return_std=True)[1], sigma)[0, 1] > 0.85


def test_a_coverage_that_the_rows_cannot_support(recwarn):
    X = np.random.default_rng(0).standard_normal((20, 3))
    model = ELMRegressor(50, random_state=0).fit(X[:, :2], X.sum(axis=1))
    model.predict_interval(X[:, :2], 0.9)
    assert not recwarn
    with pytest.warns(UserWarning, match="coverage of 0.99 needs about 99"):
        model.predict_interval(X[:, :2], 0.99)


@pytest.mark.long
@pytest.mark.parametrize("seed", [2, 3])
def test_nodes_on_the_training_rows_do_not_hide_the_noise(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(650, 5000))
    y = X[:, 0] - X[:, 1] + 0.5 * rng.normal(size=650)
    model = AutoELMRegressor(random_state=0).fit(X[:150], y[:150])
    assert covered(model, X[150:], y[150:]).mean() > 0.8
    assert np.median(model.predict(X[:150], return_std=True)[1]) > 0.3


def test_a_file_grows_with_the_nodes_and_not_their_square(tmp_path):
    X = np.random.default_rng(0).standard_normal((300, 3))
    ELMRegressor(2000, random_state=0).fit(X, X[:, 0] ** 2).save(tmp_path / "model.elm")
    assert (tmp_path / "model.elm").stat().st_size < 2000 * 8 * 45


def test_on_a_gpu(cuda):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 2))
    model = ELMRegressor(40, device="cpu").fit(X, X[:, 0] + np.exp(X[:, 1]) * rng.normal(size=400))
    expected = model.predict(2 * X, return_std=True)[1]
    found = model.set_params(device="cuda").predict(cuda.asarray(2 * X), return_std=True)[1]
    assert_allclose(found.get(), expected, rtol=1e-3)
