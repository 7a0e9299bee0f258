"""gpuelm and its peers with every parameter fixed: the same inputs, nodes and alpha.

scikit-elm and gfdl accept no weights and draw their own, so their scores are not comparable.
"""

from functools import partial

import numpy as np
from sklearn.linear_model import Ridge, RidgeCV

from bench.peers import (
    ByLargestOutput,
    Hpelm,
    InFloat32,
    OnFeatures,
    guarded,
    require,
    require_memory,
    svd_note,
)
from bench.tasks import draw_nodes, hidden_matrix
from gpuelm import ELMClassifier, ELMRegressor

# At 0.01 the float32 peers fall back to a slow SVD. At 1 none does.
ALPHA = 1.0
PACKAGES = ("hpelm", "scikit-elm", "gfdl")  # at their default precision
PEERS = (*PACKAGES, "hpelm-float32", "scikit-elm-float32", "by-hand-float32")
#: The real sets and node counts, and the speed over the fastest peer that we aim for on each.
LEADS = {("protein", 500): 4, ("protein", 2000): 4, ("letter", 2000): 2, ("mnist5k", 4000): 1.2}


def ours(nodes, classify=False, **changes):
    settings = {"alpha": ALPHA, "device": "cpu", "verbose": False, "random_state": 0, **changes}
    estimator = ELMClassifier if classify else ELMRegressor
    return estimator(init=nodes, gain=1.0, scaling=None, direct_links=False, **settings)


def _scikit_elm(nodes):
    size = len(nodes["bias"])
    return require("skelm").ELMRegressor(n_neurons=size, ufunc="sigm", alpha=ALPHA, random_state=0)


def _gfdl(nodes):
    return require("gfdl.model").GFDLRegressor(
        hidden_layer_sizes=(len(nodes["bias"]),),
        activation="sigmoid",
        weight_scheme="lecun_normal",
        direct_links=False,
        reg_alpha=ALPHA,
        seed=0,
    )


def _by_hand(nodes, dtype, linear):
    nodes = {name: array.astype(dtype) for name, array in nodes.items()}
    return OnFeatures(partial(hidden_matrix, nodes=nodes, dtype=dtype), linear)


# Each peer's regressor, and the bytes that it holds at once for each entry of H.
_PEERS = {
    "hpelm": (partial(Hpelm, norm=ALPHA, batch=4000), 0),
    "hpelm-float32": (lambda n: InFloat32(Hpelm(n, norm=ALPHA, batch=4000, precision="single")), 0),
    "scikit-elm": (_scikit_elm, 0),
    "scikit-elm-float32": (lambda n: InFloat32(_scikit_elm(n)), 0),
    "gfdl": (_gfdl, 32),
    "by-hand-float32": (lambda n: InFloat32(_by_hand(n, "float32", Ridge(ALPHA, copy_X=False))), 8),
    "ridge-float64": (lambda n: _by_hand(n, "float64", Ridge(ALPHA, copy_X=False)), 16),
    "ridgecv": (lambda n: InFloat32(_by_hand(n, "float32", RidgeCV(np.logspace(-3, 3, 7)))), 40),
}


def build(model, nodes, classify=False):
    if model.startswith("gpuelm"):
        return ours(nodes, classify, alpha="auto" if model == "gpuelm-auto-alpha" else ALPHA)
    regressor = _PEERS[model][0](nodes)
    return ByLargestOutput(regressor) if classify else regressor


def in_blocks(fitted, X, size):
    return np.concatenate([fitted.predict(X[i : i + size]) for i in range(0, len(X), size)])


def choices(model):
    """What a gpuelm fit's "auto" parameters became."""
    precision = "tensor cores" if getattr(model, "tensor_cores_", False) else model.dtype_
    return f"{model.solver_}, {precision}" + f", {model.n_iter_} passes" * (model.n_iter_ > 1)


def race(model, task, n_hidden, timed, record, time_limit):
    """Time one model's fit on a standardised task, after a tiny fit that loads its code."""
    record(rows=len(task.X))
    if model in _PEERS:
        require_memory(_PEERS[model][1] * len(task.X) * n_hidden)
    nodes, tiny = draw_nodes(task.X, n_hidden), task.head(300)
    with guarded(model, time_limit):
        build(model, draw_nodes(tiny.X, 20), task.classify).fit(tiny.X, tiny.y)
    with guarded(model, time_limit) as printed:
        fitted = timed(lambda: build(model, nodes, task.classify).fit(task.X, task.y))
        record(score=task.score(fitted.predict(task.X_test)))
    record(note=svd_note(printed) if model in _PEERS else choices(fitted))
