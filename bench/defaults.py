"""gpuelm's peers at their defaults, but for the number of nodes.

hpelm has no default activation and gets sigmoid nodes. gfdl's default is the identity.
"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVC, SVR

from bench.peers import ByLargestOutput, Hpelm, NotRun, OnFeatures, require

PEERS = ("hpelm", "scikit-elm", "gfdl", "ridgecv", "mlp", "svm", "boosting")
_MOST_SVM_ROWS = 20_000


def _tanh_ridge(n_features, n_hidden, seed):
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((n_features, n_hidden)) / np.sqrt(n_features)
    bias = rng.standard_normal(n_hidden)
    return OnFeatures(lambda X: np.tanh(X @ weights + bias), RidgeCV(np.logspace(-3, 3, 7)))


def build(peer, task, n_hidden, seed):
    """An unfitted peer for a task."""
    kind = "Classifier" if task.classify else "Regressor"
    if peer == "scikit-elm":
        return getattr(require("skelm"), f"ELM{kind}")(n_neurons=n_hidden, random_state=seed)
    if peer == "gfdl":
        return getattr(require("gfdl.model"), f"GFDL{kind}")((n_hidden,), seed=seed)
    if peer == "mlp":
        network = MLPClassifier if task.classify else MLPRegressor
        return network(hidden_layer_sizes=(n_hidden,), random_state=seed)
    if peer == "boosting":
        trees = HistGradientBoostingClassifier if task.classify else HistGradientBoostingRegressor
        return trees(random_state=seed)
    if peer == "svm":
        if len(task.X) > _MOST_SVM_ROWS:
            raise NotRun(f"not run: over {_MOST_SVM_ROWS:,} rows")
        return SVC() if task.classify else SVR()
    if peer == "hpelm":
        require("hpelm")
        np.random.seed(seed)  # noqa: NPY002  (it draws its nodes from the global generator)
        regressor = Hpelm(n_hidden)
    else:
        regressor = _tanh_ridge(task.X.shape[1], n_hidden, seed)
    return ByLargestOutput(regressor) if task.classify else regressor
