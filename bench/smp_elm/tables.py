"""The paper's tables 2 and 3."""

import time
from dataclasses import dataclass

import numpy as np

from bench.data import CLASSIFICATION, load
from bench.smp_elm import baselines
from bench.smp_elm.common import PAPER, print_table, rmse, split
from gpuelm import GrowingELMClassifier, GrowingELMRegressor

CANDIDATES = 32


@dataclass(frozen=True)
class Case:
    """A row of table 2, with the paper's test figure, its deviation, and its node count."""

    name: str
    n_train: int
    n_test: int
    stop: float
    max_hidden: int
    test: float
    deviation: float
    nodes: float

    @property
    def classify(self):
        return self.name in CLASSIFICATION

    def splits(self, trials):
        """Diabetes varies most between splits, so it gets five times the trials."""
        X, y = load(self.name)
        y = y.astype(int) if self.classify else (y - y.min()) / np.ptp(y)
        for seed in range(trials * (5 if self.name == "diabetes" else 1)):
            yield seed, split(X, y, self.n_train, self.n_test, seed)

    def estimator(self, seed, **changes):
        parameters = PAPER | {"max_hidden": self.max_hidden, "random_state": seed} | changes
        if self.classify:
            return GrowingELMClassifier(target_accuracy=self.stop, **parameters)
        return GrowingELMRegressor(target_rmse=self.stop, **parameters)


# The paper prints a stop of 0.9 for segment, but its accuracy and node count are those of 0.8.
CASES = {
    case.name: case
    for case in [
        Case("machine_cpu", 100, 109, 0.06, 20, 0.0687, 0.0213, 13.1),
        Case("boston", 250, 256, 0.13, 200, 0.1266, 0.031, 11.9),
        Case("abalone", 2000, 2177, 0.1, 200, 0.0989, 0.0062, 8.3),
        Case("diabetes", 576, 192, 0.8, 25, 0.7828, 0.0272, 19.6),
        Case("segment", 1100, 1110, 0.8, 50, 0.8141, 0.0107, 9.7),
        Case("satimage", 3217, 3218, 0.8, 50, 0.8035, 0.0037, 16.6),
    ]
}
#: The paper's table 3: for each step, its test accuracy and node count.
GROUPS = {
    "diabetes": {1: (0.76, 15.1), 3: (0.7656, 16), 5: (0.7573, 17.75)},
    "segment": {1: (0.8152, 10.4), 3: (0.8286, 11.3), 5: (0.8425, 12)},
    "satimage": {1: (0.7946, 17.2), 3: (0.7979, 17), 5: (0.8068, 17.5)},
}


def run_estimator(case, trials, **changes):
    """The test figure, nodes and seconds of each trial."""
    results = []
    for seed, (X, y, X_test, y_test) in case.splits(trials):
        began = time.perf_counter()
        model = case.estimator(seed, **changes).fit(X, y)
        seconds, predicted = time.perf_counter() - began, model.predict(X_test)
        test = np.mean(predicted == y_test) if case.classify else rmse(predicted, y_test)
        results.append((test, model.n_hidden_, seconds))
    return np.array(results)


def run_baseline(case, trials, method):
    """The same for a baseline, on the estimator's nodes. Its time leaves out making H."""

    def figure(outputs, y):
        return np.mean(outputs.argmax(axis=1) == y) if case.classify else rmse(outputs, y)

    results = []
    for seed, (X, y, X_test, y_test) in case.splits(trials):
        layer = case.estimator(seed, initial_hidden=case.max_hidden).fit(X, y).hidden_layer_
        H, T = layer.transform(X), 2 * np.eye(y.max() + 1)[y] - 1 if case.classify else y
        began = time.perf_counter()
        for weights in method(H, T):
            train = figure(H[:, : len(weights)] @ weights, y)
            if train >= case.stop if case.classify else train <= case.stop:
                break
        seconds = time.perf_counter() - began
        test = figure(layer.transform(X_test)[:, : len(weights)] @ weights, y_test)
        results.append((test, len(weights), seconds))
    return np.array(results)


def agrees(case, results):
    """Whether the mean is better than the paper's, or within either standard deviation of it."""
    shortfall = (results[:, 0].mean() - case.test) * (-1 if case.classify else 1)
    return shortfall <= max(case.deviation, results[:, 0].std())


def _cells(results):
    (test, nodes, seconds), deviation = results.mean(axis=0), results[:, 0].std()
    return [f"{test:.4f} ± {deviation:.4f}", f"{nodes:.1f}", f"{1000 * seconds:.1f}"]


def report(trials):
    rows, savings = [], []
    for case in CASES.values():
        label = f"{case.name}, {'accuracy' if case.classify else 'RMSE'} {case.stop}"
        rows.append([label, "paper", f"{case.test:.4f} ± {case.deviation:.4f}", case.nodes, ""])
        ours, chosen = (run_estimator(case, trials, n_candidates=n) for n in (1, CANDIDATES))
        rows.append(["", "gpuelm" if agrees(case, ours) else "gpuelm (differs)", *_cells(ours)])
        rows.append(["", f"gpuelm, {CANDIDATES} candidates", *_cells(chosen)])
        for name, method in ("EM-ELM", baselines.em_elm), ("refitting", baselines.refit):
            rows.append(["", name, *_cells(run_baseline(case, trials, method))])
        savings.append(1 - chosen[:, 1].mean() / case.nodes)
    print_table("Table 2", ["set, stop", "method", "test", "nodes", "ms"], rows)
    print(f"With candidates: {np.mean(savings):.1%} fewer nodes than the paper, on average.\n")
    rows = [
        [
            name,
            step,
            *paper,
            *_cells(run_estimator(CASES[name], trials, step=step, initial_hidden=step)),
        ]
        for name, steps in GROUPS.items()
        for step, paper in steps.items()
    ]
    header = ["set", "step", "paper: accuracy", "nodes", "gpuelm: accuracy", "nodes", "ms"]
    print_table("Table 3", header, rows)
