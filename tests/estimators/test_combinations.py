"""Seeded random combinations of parameters and awkward data keep the basic promises."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from gpuelm import ELMClassifier, ELMRegressor

CHOICES = {
    "n_hidden": [1, 7, 40, 90],
    "activation": ["sigmoid", "rbf", "tanh", "relu", "sine", ("rbf", "relu", "sigmoid")],
    "init": ["auto", "normal", "uniform", "pairs", "adaptive"],
    "gain": ["auto", 0.01, 30],
    "scaling": ["robust", "standard", "minmax", None],
    "direct_links": ["auto", True, False],
    "fit_intercept": [True, False],
    "solver": ["auto", "direct", "svd", "lanczos", "sketch"],
    "alpha": ["auto", 1e-3, 1e9],
    "dtype": ["auto", "float32"],
    "forgetting": [1.0, 1.0, 0.9],
    "memory_limit": ["auto", "3MB"],
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", [*range(120), 434, 1492, 1556, 1931])
def test_any_combination(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    parameters = {name: pick(*options) for name, options in CHOICES.items()}
    if parameters["solver"] in ("svd", "lanczos"):
        parameters["rank"] = pick("auto", "gcv", None, 3)
    n_rows, n_features = pick(2, 5, 23, 90, 700), pick(1, 3, 12)
    X = pick(rng.standard_cauchy, rng.standard_normal, rng.random)((n_rows, n_features))
    X = pick(X, X.round(), X * (rng.random(X.shape) < 0.1), X * 1e4 + 1e6)
    weight = pick(None, rng.random(n_rows) ** 12, 1 + np.arange(n_rows) % 2 * 1e6)
    classify, signal = pick(True, False), np.tanh(X[:, 0] - np.median(X[:, 0]))
    y = pick(signal, signal + rng.standard_normal(n_rows), np.column_stack([signal, -signal]))
    y = (y > 0 if y.ndim == 2 else np.digitize(y, [-0.2, 0.3])) if classify else y
    model = (ELMClassifier if classify else ELMRegressor)(random_state=seed, **parameters)
    inputs = pick(X, scipy.sparse.csr_array(X))
    streams = parameters["solver"] == "direct" and pick(True, False)
    (model.partial_fit if streams else model.fit)(inputs, y, sample_weight=weight)

    H = model.hidden_layer_.transform(inputs)
    assert np.isfinite(model.coef_).all()
    if classify:
        probabilities = model.predict_proba(inputs)
        assert ((probabilities >= 0) & (probabilities <= 1)).all()
        if y.ndim == 1:
            assert_array_equal(model.classes_[probabilities.argmax(axis=1)], model.predict(inputs))
        return
    predicted, (lower, upper) = model.predict(inputs), model.predict_interval(inputs)
    size = ((1 + np.abs(H)) @ np.abs(model.coef_.T)).max() + np.abs(model.intercept_).max()
    rounding = 1000 * np.finfo(model.dtype_).eps * size
    assert_allclose(predicted, H @ model.coef_.T + model.intercept_, atol=rounding)
    assert ((lower <= predicted) & (predicted <= upper) & np.isfinite(upper)).all()
    if parameters.get("rank", 0) is None:  # the classic ELM, whose weights know no bound
        return
    # Weights of zero are always on offer, so no fit may be worse than they are.
    weight = (1 if weight is None else weight) * model.forgetting ** np.arange(n_rows)[::-1]
    assert np.sum(weight @ (predicted - y) ** 2) <= 1.01 * np.sum(weight @ y**2) + 1e-9
