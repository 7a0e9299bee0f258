"""``python -m bench.sums``: forgetting beside refitting, and new classes from ten examples."""

import copy
from functools import partial

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

from bench.machine import describe_machine
from bench.tables import table
from bench.tasks import friedman_rows, real
from bench.timing import in_turns
from gpuelm import ELMClassifier, ELMRegressor, HiddenLayer


def forgetting():
    """100 of 1,000,000 rows, and then a prediction. The refit keeps no sums."""
    X, y = friedman_rows(1_000_000)
    layer = HiddenLayer(random_state=0).fit(X[:5000], y[:5000])
    model = ELMRegressor(init=layer, resumable=True).fit(X, y)

    def forget():
        copy.copy(model).forget(X[:100], y[:100]).predict(X[:100])

    def refit():
        ELMRegressor(init=layer).fit(X[100:], y[100:]).predict(X[:100])

    ours, theirs = map(min, in_turns({"forget": forget, "refit": refit}, 3).values())
    print(
        f"Forgetting takes {ours:.3f} s, and refitting {theirs:.1f} s: {theirs / ours:.0f} times."
    )


def _few_examples(n_new, seed):
    """The accuracy on the new classes and on the others, for each model."""
    task = real("mnist5k", seed)
    classes = np.random.default_rng(seed).permutation(10)[:n_new]
    is_old, is_new = ~np.isin(task.y, classes), np.isin(task.y_test, classes)
    few = np.concatenate([np.flatnonzero(task.y == k)[:10] for k in classes])
    rows, X, y = np.r_[np.flatnonzero(is_old), few], task.X[is_old], task.y[is_old]
    stream = partial(ELMClassifier, init=HiddenLayer(random_state=seed).fit(X, y), random_state=0)
    models = [
        stream(class_weight=weight).partial_fit(X, y).partial_fit(task.X[few], task.y[few])
        for weight in ("balanced", None)
    ]
    models.append(KNeighborsClassifier(1).fit(task.X[rows], task.y[rows]))
    are_right = np.array([model.predict(task.X_test) == task.y_test for model in models])
    return are_right[:, is_new].mean(axis=1), are_right[:, ~is_new].mean(axis=1)


def new_classes():
    lines = []
    for n_new in 1, 2, 5:
        results = np.array([_few_examples(n_new, seed) for seed in range(5)])
        cells = (f"{new:.2f} ({old:.2f})" for new, old in results.mean(axis=0).T)
        lines.append([n_new, *cells, f"{np.sum(results[:, 0, 0] >= results[:, 0, 2])} of 5"])
    print(
        table(
            ["new classes", "balanced", "unweighted", "nearest neighbour", "at least level"], lines
        )
    )


if __name__ == "__main__":
    print(describe_machine())
    forgetting()
    new_classes()
