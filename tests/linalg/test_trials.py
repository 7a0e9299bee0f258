"""Choosing alpha by a few Cholesky factors, against scikit-learn's exact leave-one-out errors."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge, RidgeCV

from gpuelm import ELMClassifier, ELMRegressor
from gpuelm.backend.cpu import CPU
from gpuelm.linalg.direct import dual, solver
from gpuelm.linalg.trials import Trials
from tests.helpers import curved, fixed_layer


@pytest.fixture(autouse=True)
def _by_factors(monkeypatch, without_spread):
    for module in solver, dual:
        monkeypatch.setattr(module, "prefers_factors", lambda *_: True)
    monkeypatch.setattr(CPU, "eigh", None)


@pytest.mark.parametrize("noise", [0.03, 0.3, 1.0])
@pytest.mark.parametrize(("n_rows", "n_nodes"), [(900, 150), (200, 330)])
@pytest.mark.long
def test_a_few_factors_find_the_least_error(n_rows, n_nodes, noise, dtype):
    (X, y), (layer, features) = curved(n_rows, noise=noise), fixed_layer(4, n_nodes)
    model = ELMRegressor(solver="direct", dtype=dtype, device="cpu", **layer).fit(X, y)
    alphas = [model.alpha_, *np.logspace(-7, 4, 45)]
    errors = RidgeCV(alphas, store_cv_results=True).fit(features(X), y).cv_results_.mean(axis=0)
    assert errors[0] < 1.02 * errors.min()
    assert model.selection_curve_["error"].min() == pytest.approx(errors[0], rel=0.02)
    assert len(model.selection_curve_["alpha"]) <= 16
    exact = Ridge(model.alpha_).fit(features(X), y).predict(features(X))
    np.testing.assert_allclose(model.predict(X), exact, atol=0.05 if dtype == "float32" else 1e-6)


@pytest.mark.parametrize(("n_rows", "n_nodes"), [(900, 150), (200, 330)])
def test_noise_gets_the_mean(n_rows, n_nodes):
    X, y = curved(n_rows, noise=100)
    model = ELMRegressor(solver="direct", device="cpu", **fixed_layer(4, n_nodes)[0]).fit(X, y)
    assert np.abs(model.predict(X) - y.mean()).max() < 1e-3 * y.std()


@pytest.mark.parametrize(("n_rows", "n_nodes"), [(900, 150), (200, 330)])
def test_only_the_best_trial_and_the_last_keep_their_arrays(n_rows, n_nodes, monkeypatch):
    counts, add = [], Trials.add

    def counted(self, *arguments, **keywords):
        add(self, *arguments, **keywords)
        counts.append(sum(trial.answer is not None for trial in self.tried))

    monkeypatch.setattr(Trials, "add", counted)
    X, y = curved(n_rows)
    model = ELMClassifier(solver="direct", device="cpu", **fixed_layer(4, n_nodes)[0])
    model.fit(X, np.argsort(np.argsort(y)) * 20 // n_rows)
    assert len(counts) > 2
    assert max(counts) == 2
