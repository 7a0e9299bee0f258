"""What the defaults, one candidate and pruning give, beside a layer of fixed size."""

import numpy as np

from bench.data import CLASSIFICATION, load
from bench.smp_elm.common import print_table, split
from gpuelm import ELMClassifier, ELMRegressor, GrowingELMClassifier, GrowingELMRegressor

SETS = ["machine_cpu", "boston", "abalone", "protein", "diabetes", "segment", "satimage"]
_VARIANTS = {
    "defaults": {},
    "`n_candidates=1`": {"n_candidates": 1},
    "`prune=True`": {"prune": True},
}
# Larger sets vary less between splits, and get fewer of them.
_ROWS_PER_TRIAL = 400


def _row(name, trials):
    X, y = load(name)
    fixed, growing = (
        (ELMClassifier, GrowingELMClassifier)
        if name in CLASSIFICATION
        else (ELMRegressor, GrowingELMRegressor)
    )
    trials, results = max(1, min(trials, trials * _ROWS_PER_TRIAL // len(X))), []
    for seed in range(trials):
        X_train, y_train, *test = split(X, y, len(X) * 4 // 5, len(X), seed)
        models = [fixed(), *(growing(**changes) for changes in _VARIANTS.values())]
        models = [m.set_params(random_state=seed).fit(X_train, y_train) for m in models]
        results.append([(m.score(*test), m.hidden_layer_.n_hidden) for m in models])
    return [name, trials, *(f"{score:.3f} ({n:.0f})" for score, n in np.mean(results, axis=0))]


def report(trials):
    header = ["set", "splits", "fixed size", *_VARIANTS]
    print_table("Mean test R² or accuracy (nodes)", header, [_row(name, trials) for name in SETS])
