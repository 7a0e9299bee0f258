"""What the experiments share."""

import numpy as np

#: The parameters that make a growing estimator the paper's algorithm.
PAPER = {
    "n_candidates": 1,
    "alpha": 0,
    "init": "uniform",
    "scaling": "minmax",
    "fit_intercept": False,
    "direct_links": False,
    "device": "cpu",
}


def rmse(outputs, targets):
    return float(np.sqrt(np.mean((outputs - targets) ** 2)))


def split(X, y, n_train, n_test, seed):
    order = np.random.default_rng(seed).permutation(len(X))
    train, test = order[:n_train], order[n_train : n_train + n_test]
    return X[train], y[train], X[test], y[test]


def print_table(title, header, rows):
    print(f"{title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
