"""Training and test rows, real or synthetic, and the hidden nodes that all models share."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import StandardScaler

from bench import data

QUICK_ROWS, QUICK_NODES = 400, 40
_cached_load = cache(data.load)


@dataclass(frozen=True, eq=False)
class Task:
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    classify: bool = False

    def score(self, predicted):
        """Accuracy or R² on the test rows."""
        return float((accuracy_score if self.classify else r2_score)(self.y_test, predicted))

    def head(self, n_rows):
        return replace(self, X=self.X[:n_rows], y=self.y[:n_rows])

    def standardised(self):
        """The task with standardised inputs and, for regression, a standardised target."""
        scale = StandardScaler().fit(self.X).transform
        task = replace(self, X=scale(self.X), X_test=scale(self.X_test))
        if self.classify:
            return task
        mean, spread = self.y.mean(), self.y.std()
        return replace(task, y=(self.y - mean) / spread, y_test=(self.y_test - mean) / spread)


def real(name, seed=0, most_rows=None):
    """A random 80% of a data set's rows to train on, and the rest to test on."""
    X, y = _cached_load(name)
    order = np.random.default_rng(seed).permutation(len(X))[:most_rows]
    train, test = np.split(order, [len(order) * 4 // 5])
    classify = name in data.CLASSIFICATION
    y = y.astype(np.int64) if classify else y
    return Task(X[train], y[train], X[test], y[test], classify)


def friedman_rows(n_rows, n_features=20, n_outputs=1, seed=0):
    """Friedman #1 with noise of spread 1, then standardised. Output j starts at input j."""
    rng = np.random.default_rng(seed)
    X, Y = rng.random((n_rows, n_features)), rng.standard_normal((n_rows, n_outputs))
    for j in range(n_outputs):
        a, b, c, d, e = (X[:, (j + i) % n_features] for i in range(5))
        Y[:, j] += 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    X -= 0.5
    X *= np.sqrt(12)
    Y = (Y - 14.41) / 4.98
    return X, Y[:, 0] if n_outputs == 1 else Y


def friedman(n_rows, n_features=20, n_outputs=1):
    test = friedman_rows(min(n_rows, 10_000), n_features, n_outputs, seed=2**31)
    return Task(*friedman_rows(n_rows, n_features, n_outputs), *test)


def sinc(n_rows, seed):
    """sin(x)/x on [-10, 10], with noise uniform on [-0.2, 0.2] in the training targets only."""
    rng = np.random.default_rng(seed)
    X, X_test = rng.uniform(-10, 10, (2, n_rows, 1))
    y = np.sinc(X[:, 0] / np.pi) + rng.uniform(-0.2, 0.2, n_rows)
    return Task(X, y, X_test, np.sinc(X_test[:, 0] / np.pi))


def draw_nodes(X, n_hidden):
    """Gaussian directions for standardised inputs, each node centred on a row of X."""
    rng, n_features = np.random.default_rng(0), X.shape[1]
    weights = rng.standard_normal((n_features, n_hidden)) * (2 / np.sqrt(n_features))
    anchors = X[rng.integers(len(X), size=n_hidden)]
    return {"weights": weights, "bias": -np.sum(weights * anchors.T, axis=0)}


def hidden_matrix(X, nodes, dtype="float64"):
    H = X.astype(dtype, copy=False) @ nodes["weights"].astype(dtype, copy=False)
    H += nodes["bias"].astype(dtype, copy=False)
    return expit(H, out=H)


def plus_minus_one(labels):
    return np.where(labels[:, None] == np.arange(labels.max() + 1), 1.0, -1.0)
