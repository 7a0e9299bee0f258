"""Fits whose Gram matrix is summed in integers reach the objective of those in float64."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from gpuelm import ELMRegressor
from gpuelm.backend.cpu import CPU, CpuBackend, variants
from gpuelm.planner import costs
from gpuelm.planner.budget import Budget
from gpuelm.planner.shape import Options, Shape
from tests.harness.tools import require_module
from tests.helpers import curved, fixed_layer, peak_bytes

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(params=[8, 16])
def summed(request, use_cpu_kernels, monkeypatch):
    """Makes sums of that many bits seem worthwhile, and lists those that are made."""
    use_cpu_kernels((variants.runnable() or ["baseline"])[0])
    monkeypatch.setattr(costs, "WORTH_FLOAT32", 0)
    monkeypatch.setattr(costs, "WORTH_FLOAT32_TO_CHOOSE", 0)
    monkeypatch.setattr(costs, "choose_solver", lambda *_: "direct")
    rates = {"int16": 0.01} if request.param == 16 else {"int16": np.inf, "int8": -1e4}
    monkeypatch.setitem(vars(CPU), "rates", replace(CPU.rates, **{"int8": np.inf, **rates}))
    bits, syrk = [], CpuBackend.integer_syrk

    def spy(self, A, out, n_bits):
        bits.append(n_bits)
        return syrk(self, A, out, n_bits)

    monkeypatch.setattr(CpuBackend, "integer_syrk", spy)
    return bits


def hard_case(kind):
    (X, y), options, weight = curved(3000, noise=0 if kind == "noise-free" else 0.1), {}, None
    rng = np.random.default_rng(1)
    if kind == "relu":
        X, options = X * np.exp(rng.normal(size=(3000, 1))), {"activation": "relu"}
    elif kind == "links":
        X[:, 1] = rng.standard_t(1.5, 3000)
        y, options = y + 50 * X[:, 1], {"direct_links": True}
    elif kind == "wide weights":
        weight = 10.0 ** rng.uniform(-8, 3, 3000)
    elif kind == "steep nodes":
        options = {"gain": 300.0}
    elif kind == "constant columns":
        X[:, 2], options = 7.0, {"direct_links": True}
    elif kind == "few distinct rows":
        X, y = X[np.arange(3000) % 40], y[np.arange(3000) % 40]
    return X, y, weight, {"direct_links": False, "gain": 2.0, "init": "normal", **options}


KINDS = ["relu", "links", "wide weights", "steep nodes", "constant columns", "noise-free"]


@pytest.mark.parametrize("alpha", [1e-5, 1e-2, 1.0, 100.0])
@pytest.mark.parametrize("kind", [*KINDS, "few distinct rows"])
@pytest.mark.long
def test_a_given_ridge(summed, kind, alpha):
    X, y, weight, options = hard_case(kind)
    model = ELMRegressor(150, alpha=alpha, random_state=0, **options).fit(X, y, weight)
    assert summed
    exact = ELMRegressor(150, alpha=alpha, random_state=0, dtype="float64", **options)
    H = exact.fit(X, y, weight).hidden_layer_.transform(X)
    ours, least = (
        np.average((y - H @ m.coef_ - m.intercept_) ** 2, weights=weight) * weight_of(weight)
        + alpha * m.coef_ @ m.coef_
        for m in (model, Ridge(alpha, solver="svd").fit(H, y, weight))
    )
    assert ours < 1.01 * least
    assert not model.tensor_cores_


def weight_of(weight):
    return 3000 if weight is None else weight.sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_chosen_ridge(summed, kind):
    X, y, weight, options = hard_case(kind)
    weight, errors = None if weight is None else weight[:2000], []
    for dtype in "auto", "float64":
        model = ELMRegressor(150, dtype=dtype, random_state=0, **options)
        model.fit(X[:2000], y[:2000], weight)
        errors.append(np.median((model.predict(X[2000:]) - y[2000:]) ** 2))
    assert summed
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("on_dask", [False, True])
@pytest.mark.usefixtures("without_spread")
def test_an_ordinary_fit_needs_no_other_gram_matrix(summed, monkeypatch, on_dask):
    (X, y), (layer, features) = curved(3000), fixed_layer(4, 150)
    monkeypatch.setattr(CpuBackend, "syrk", None)
    rows = require_module("dask.array").from_array(X, (1100, -1)) if on_dask else X
    model = ELMRegressor(alpha=1.0, **layer).fit(rows, y)
    exact = Ridge(1.0).fit(features(X), y).predict(features(X))
    assert np.std(model.predict(X) - exact) < 0.02 * np.std(y - exact)


@pytest.mark.parametrize("given", [{"solver": "direct"}, {"dtype": "float32"}, {"resumable": True}])
def test_a_named_solver_or_dtype_or_a_stream_gets_no_integers(summed, given):
    ELMRegressor(alpha=1.0, **fixed_layer(4, 150)[0], **given).fit(*curved(1000))
    assert not summed


@pytest.mark.parametrize("variant", variants.VARIANTS)
def test_the_planner_uses_integers_only_where_they_are_quicker(variant, monkeypatch):
    int16, int8 = variants.VARIANTS[variant]
    monkeypatch.setitem(vars(CPU), "rates", replace(CPU.rates, int16=int16, int8=int8))
    options = Options(alpha=1.0, allows_integers=True)
    assert costs.sums_in_int16(1000, "float32", options, CPU.rates) == np.isfinite(int16)
    assert not costs.sums_in_int16(130, "float32", options, CPU.rates)
    job = Shape(20_000, 6000, 30, True, "float32"), options, CPU, Budget(10**10), 100
    planned = costs.plan_proposal("int8", "auto", *job, insists=False)
    assert planned == ("direct" if np.isfinite(int8) else None)


def test_a_large_h_is_kept_only_if_making_it_again_is_dear():
    shape, budget = Shape(200_000, 4000, 1, True, "float32"), Budget(10**10, 4 * 10**9)
    for n_inputs, is_kept in (20, False), (500, True):
        entry = 45 + 2 * n_inputs
        assert (
            bool(
                costs.cache_budget(
                    shape, Options(alpha=1.0, allows_integers=True), CPU, budget, entry
                ).cache
            )
            == is_kept
        )


def test_fused_passes_store_no_block_of_h(use_cpu_kernels, monkeypatch):
    use_cpu_kernels((variants.runnable() or ["baseline"])[0])
    monkeypatch.setattr(costs, "_SAVING_PER_BYTE", 1.0)
    (X, y), (layer, features) = curved(40_000), fixed_layer(4, 200)
    model = ELMRegressor(alpha=1.0, solver="sketch", dtype="float32", random_state=0, **layer)
    assert peak_bytes(lambda: model.fit(X, y)) < 0.25 * 4 * 40_000 * 200
    exact = Ridge(1.0).fit(features(X), y).predict(features(X))
    assert np.std(model.predict(X) - exact) < 0.05 * np.std(y - exact)
