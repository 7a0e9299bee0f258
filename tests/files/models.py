"""One small fitted estimator for every kind of state, and everything that one can be asked."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse

import gpuelm
from gpuelm import ELMClassifier, ELMRegressor, HiddenLayer

ALL_ACTIVATIONS = ("sigmoid", "rbf", "tanh", "relu", "sine")
NAMES = ["height", "größe", "time"]
METHODS = (
    "predict",
    "predict_proba",
    "decision_function",
    "predict_interval",
    "transform",
    "score_samples",
)
ATTRIBUTES = (
    *("n_features_in_", "feature_names_in_", "classes_", "coef_", "intercept_", "alpha_", "rank_"),
    *("n_iter_", "init_", "gain_", "direct_links_", "solver_", "dtype_", "device_", "n_hidden_"),
    *("selection_curve_", "history_", "centers_", "gamma_", "feature_importances_"),
)
SMALL = {"n_hidden": 6, "init": "normal", "gain": 1.0, "direct_links": False, "random_state": 0}
GROWN = {name: value for name, value in SMALL.items() if name != "n_hidden"}


def data(n_rows=60, seed=0):
    """Inputs, a numeric target and three classes of text."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 3))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * rng.standard_normal(n_rows)
    return X, y, np.array(["007", "1.0", "nan"])[X.argmax(axis=1)]


def as_input(model, X):
    names = getattr(model, "feature_names_in_", None)
    return X if names is None else pd.DataFrame(X, columns=names)


def answers(model, X):
    """Every output and fitted attribute, as arrays by name."""
    found = {m: getattr(model, m)(as_input(model, X)) for m in METHODS if hasattr(model, m)}
    for name in ATTRIBUTES:
        value = getattr(model, name, None)
        if isinstance(value, dict):
            found |= {f"{name}{key}": item for key, item in value.items()}
        elif value is not None:
            found[name] = value
    return {name: np.asarray(value) for name, value in found.items()}


def assert_same_answers(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, strict=True, err_msg=name)


def assert_same_model(first, second):
    X = data(9, seed=9)[0]
    assert type(first) is type(second)
    assert_same_answers(answers(first, X), answers(second, X))


def feed(model, sizes, seed=1, sparse=False):
    for i, size in enumerate(sizes):
        X, y, labels = data(size, seed + i)
        X = scipy.sparse.csr_array(X * (X > 0)) if sparse else X
        model.partial_fit(X, labels if isinstance(model, ELMClassifier) else y)
    return model


def regressor():
    X, y, _ = data()
    model = ELMRegressor(**SMALL | {"activation": ALL_ACTIVATIONS, "direct_links": True})
    return model.fit(pd.DataFrame(X, columns=NAMES), y)


def two_outputs_by_lanczos():
    X, y, _ = data()
    model = ELMRegressor(**SMALL, solver="lanczos", dtype="float32", scaling="standard")
    model.set_params(random_state=np.random.RandomState(1))
    return model.fit(X, np.column_stack([y, 10 * X[:, 0]]))


def given_nodes_by_svd():
    X, y, _ = data()
    init = {"centers": X[:5], "widths": 2.0}
    model = ELMRegressor(activation="rbf", init=init, scaling=None, solver="svd", random_state=0)
    return model.set_params(fit_intercept=False).fit(X, y)


def text_classes():
    X, _, labels = data()
    model = ELMClassifier(**SMALL, class_weight={"007": 2.0}, scaling="minmax")
    return model.fit(X, labels.astype(object))


def two_classes_by_sketch():
    X, y, _ = data(200)
    model = ELMClassifier(**SMALL, solver="sketch", class_weight={-1: 1, np.int8(4): 0.5})
    model.set_params(random_state=np.random.default_rng(2))
    return model.fit(X, np.where(y > 0, 4, -1).astype(np.int8))


def multilabel():
    X = data()[0]
    return ELMClassifier(**SMALL, class_weight=[{1: 2.0}, {0: 0.5}]).fit(X, X[:, :2] > 0)


def hidden_layer():
    layer = HiddenLayer(**SMALL | {"direct_links": True}).set_output(transform="pandas")
    return layer.fit(pd.DataFrame(data()[0], columns=NAMES))


def open_stream():
    """Its layer is not fixed yet, and two batches have come since its checkpoint."""
    return feed(ELMClassifier(**SMALL), [60, 1, 2])


def fixed_stream():
    """It has a checkpoint, later statistics and a pending batch."""
    model = ELMRegressor(**SMALL, resumable=True, forgetting=0.9999)
    X, y, _ = data(5500)
    weight = np.where(np.arange(5500) % 100, 1e-30, 1.0)  # the light rows stay out of the sample
    model.fit(X[:5000].astype(np.float32), y[:5000], weight[:5000])
    return feed(model.partial_fit(X[5000:], y[5000:], weight[5000:]), [4])


def sparse_stream():
    X, y, _ = data()
    model = ELMRegressor(**SMALL, resumable=True, alpha=0.1, fit_intercept=False)
    return feed(model.fit(scipy.sparse.csr_array(X * (X > 0)), y), [3], sparse=True)


def grouped_stream():
    """It has groups, a ridge for each output, and automatic links."""
    X, y, _ = data(200)
    model = ELMRegressor(**SMALL | {"direct_links": "auto"}, resumable=True, alpha="each")
    return model.fit(X, X @ [3, 2, 1] + 0.1 * y, groups=np.arange(200) // 2)


def reopened_stream():
    """Its latest rows lie far from the first ones, so it has a past on other nodes."""
    (X, y, _), model = data(5600), ELMRegressor(**SMALL, resumable=True)
    model.fit(X[:5000], y[:5000], np.where(np.arange(5000) % 100, 1e-30, 1.0))
    return model.partial_fit(X[5000:] + 9, y[5000:])


def coded_stream():
    """It has gaps, and a column of codes."""
    X, y, _ = data()
    X[::5, 0], X[:, 2] = np.nan, np.sign(X[:, 2])
    return ELMRegressor(**SMALL, categorical_features=[2], resumable=True).fit(X, y)


def grown_regressor():
    X, y, _ = data()
    model = gpuelm.GrowingELMRegressor(6, **GROWN, activation=("rbf", "tanh"), warm_start=True)
    return model.fit(X, y)


def grown_classifier():
    X, _, labels = data()
    return gpuelm.GrowingELMClassifier(8, **GROWN, prune=True, warm_start=True).fit(X, labels)


def kernel_regressor():
    X, y, _ = data()
    return gpuelm.KernelELMRegressor("laplacian", n_centers=6, random_state=0).fit(X, y)


def auto_classifier():
    X, _, labels = data()
    return gpuelm.AutoELMClassifier(15, random_state=0).fit(X, labels)


def counts():
    X, y, _ = data()
    return ELMRegressor(**SMALL, loss="poisson").fit(X, np.round(np.exp(y / 2)))


def autoencoder():
    return gpuelm.ELMAutoencoder(2, random_state=0).fit(data()[0])


def series_classifier():
    X, _, labels = data()
    return gpuelm.SequenceELMClassifier(20, random_state=0).fit(X, labels)


def series_stream():
    return feed(gpuelm.SequenceELMRegressor(20, random_state=0), [30, 2])


def series_layer():
    return gpuelm.SequenceLayer(100, random_state=0).fit(data()[0])


def merged_stream():
    """It has a given layer and balanced classes, and has forgotten some rows."""
    (X, _, labels), layer = data(), HiddenLayer(**SMALL).fit(data()[0])
    sites = (
        feed(ELMClassifier(init=layer, class_weight="balanced"), [60], seed) for seed in (0, 5)
    )
    return gpuelm.merge(sites).forget(X[:4], labels[:4])


MODELS = {
    build.__name__: build
    for build in (
        regressor,
        two_outputs_by_lanczos,
        given_nodes_by_svd,
        text_classes,
        two_classes_by_sketch,
        multilabel,
        hidden_layer,
        open_stream,
        fixed_stream,
        sparse_stream,
        grouped_stream,
        coded_stream,
        reopened_stream,
        grown_regressor,
        grown_classifier,
        kernel_regressor,
        auto_classifier,
        counts,
        autoencoder,
        series_classifier,
        series_stream,
        series_layer,
        merged_stream,
    )
}


def of_one_activation(estimator, activation):
    X, y, labels = data()
    model = getattr(gpuelm, estimator)(5, **GROWN, activation=activation)
    return model.fit(X, labels if "Classifier" in estimator else y)


ESTIMATORS = [name for name in gpuelm.__all__ if hasattr(getattr(gpuelm, name), "gain_")]
#: Every estimator with every kind of node.
NODE_MODELS = {
    f"{estimator}_{activation}": partial(of_one_activation, estimator, activation)
    for estimator in ESTIMATORS
    for activation in ALL_ACTIVATIONS
}
