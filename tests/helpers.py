"""Problems and independent reference answers that several test files share."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit

import gpuelm
from bench import data
from gpuelm.hidden.nodes import make_nodes
from tests.harness.tools import require_module

METHODS = ("direct", "svd", "lanczos", "sketch", "growth", "stream", "dask")
_ADDITIVE = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: np.maximum(z, 0), "sine": np.sin}
RADIAL = {
    "rbf": lambda r: np.exp(-(r**2)),
    "laplacian": lambda r: np.exp(-r),
    "cauchy": lambda r: 1 / (1 + r**2),
}


def node_arrays(activation, matrix, vector):
    """Nodes as a backend takes them."""
    return make_nodes(activation, matrix, vector).arrays


def layer(draw, activation, n_rows, n_features, n_nodes):
    """Inputs, nodes and their exact outputs."""
    Z, weights, bias = draw(n_rows, n_features), draw(n_features, n_nodes), draw(n_nodes)
    if activation in RADIAL:
        bias = (1 + np.abs(bias)) * np.sqrt(n_features)
        H = RADIAL[activation](cdist(Z, weights.T) / bias)
    else:
        weights /= np.sqrt(n_features)
        H = _ADDITIVE[activation](Z @ weights + bias)
    return Z, node_arrays(activation, weights, bias), H


def real_data(name):
    try:
        return data.load(name)
    except FileNotFoundError as error:
        pytest.skip(str(error))


def curved(n_rows, n_features=4, noise=0.1, seed=0):
    """Inputs, and a smooth target that no linear model fits."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] * X[:, -1] + noise * rng.standard_normal(n_rows)


def fixed_layer(n_features, n_nodes, seed=1):
    """Parameters that leave the hidden layer nothing to choose, and the function that gives H."""
    rng = np.random.default_rng(seed)
    weights, bias = rng.standard_normal((n_features, n_nodes)), rng.standard_normal(n_nodes)
    parameters = {
        "init": {"weights": weights, "bias": bias},
        "scaling": None,
        "direct_links": False,
    }
    return parameters, lambda X: expit(X @ weights + bias)


def conditioned(n_rows, n_columns, condition, seed=0):
    """A matrix of norm 1 whose singular values fall evenly, in logarithm, by `condition`."""
    rng, rank = np.random.default_rng(seed), min(n_rows, n_columns)
    U, V = (np.linalg.qr(rng.standard_normal((n, rank)))[0] for n in (n_rows, n_columns))
    return (U * np.geomspace(1, 1 / condition, rank)) @ V.T


def ridge(A, B, alpha):
    """The minimum-norm ridge solution, from LAPACK's least squares on the stacked system."""
    n = A.shape[1]
    stacked = np.concatenate([B, np.zeros((n, *B.shape[1:]))])
    return np.linalg.lstsq(np.vstack([A, np.sqrt(alpha) * np.eye(n)]), stacked, rcond=None)[0]


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def by_method(method, X, y, size=200, classify=False, sample_weight=None, groups=None, **options):
    """A model at its defaults, fitted by a solver or in another of `METHODS`."""
    name = "Growing" * (method == "growth") + ("ELMClassifier" if classify else "ELMRegressor")
    model = getattr(gpuelm, name)(size, random_state=0, **options)
    if method == "stream":
        for rows in np.array_split(np.arange(len(X)), 2 + len(X) // 4000):
            model.partial_fit(X[rows], y[rows])
        return model
    if method == "dask":
        X = require_module("dask.array").from_array(X, (len(X) // 3 + 1, -1))
    elif method != "growth":
        model.set_params(**{"resumable": True} if method == "resumable" else {"solver": method})
    return model.fit(X, y, sample_weight, groups=groups)


def coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower <= y) & (y <= upper))
