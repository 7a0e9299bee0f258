"""``python -m bench.answers``: intervals, Bayesian optimisation, contributions and quantiles."""

import argparse
import warnings
from functools import partial

import numpy as np
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern

from bench import cache, frames
from bench.contenders import prepare
from bench.data import REGRESSION
from bench.machine import describe_machine
from bench.peers import require
from bench.tables import table
from bench.tasks import friedman_rows, real
from bench.timing import in_turns
from gpuelm import AutoELMRegressor, ELMClassifier, ELMRegressor

_COVERAGE = 0.9
_MODELS = {"elm": ELMRegressor, "auto": AutoELMRegressor}


def _interval_scores(lower, upper, y):
    """The coverage, and the width plus a penalty for each miss (Gneiting and Raftery, 2007)."""
    misses = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    score = np.mean(upper - lower + 2 / (1 - _COVERAGE) * misses)
    return {"coverage": float(np.mean(misses == 0)), "score": float(score)}


def _conformal_lightgbm(task):
    """Conformalised quantile regression (Romano and others, 2019), calibrated on a quarter."""
    X, X_test, n = *prepare("lightgbm", task), 3 * len(task.y) // 4
    tail, ends = (1 - _COVERAGE) / 2, []
    for level in tail, 1 - tail:
        model = require("lightgbm").LGBMRegressor(objective="quantile", alpha=level, verbose=-1)
        model.fit(X[:n], task.y[:n])
        ends.append([model.predict(X[n:]), model.predict(X_test)])
    (low, lower), (high, upper) = ends
    errors = np.maximum(low - task.y[n:], task.y[n:] - high)
    margin = np.quantile(errors, min(1, _COVERAGE * (1 + 1 / len(errors))))
    return _interval_scores(lower - margin, upper + margin, task.y_test)


def intervals(options):
    lines, ratios = [], []
    for name in frames.names():
        if (raw := frames.load(name)).classify:
            continue
        ours, theirs = [], []
        for seed, task in frames.splits(raw, [options.seed]).items():
            model = _MODELS[options.model](random_state=seed).fit(task.X, task.y)
            ours.append(_interval_scores(*model.predict_interval(task.X_test), task.y_test))
            key = cache.peer_key("lightgbm", name, task, seed) | {"intervals": _COVERAGE}
            theirs.append(cache.load(key) or _conformal_lightgbm(task))
            cache.save(key, theirs[-1])
        ratios.append(sum(each["score"] for each in ours) / sum(each["score"] for each in theirs))
        coverages = (f"{np.mean([e['coverage'] for e in fits]):.3f}" for fits in (ours, theirs))
        lines.append([name, len(task.y_test), *coverages, f"{ratios[-1]:.3f}"])
    print(table(["table", "test rows", "coverage", "LightGBM's", "score ÷ LightGBM's"], lines))
    print(f"Better on {np.less(ratios, 1).sum()} of {len(ratios)}; median {np.median(ratios):.3f}.")


def _branin(U):
    """Less its minimum, on the unit square."""
    a, b = 15 * U[:, 0] - 5, 15 * U[:, 1]
    valley = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10 - 0.397887


def _regret(model, seed):
    """After 40 runs: 8 random ones, and then the best expected improvement of 5,000 candidates."""
    rng = np.random.default_rng(seed)
    X = rng.random((8, 2))
    while len(X) < 40:
        y, candidates = _branin(X), rng.random((5000, 2))
        mean, std = model.fit(X, y).predict(candidates, return_std=True)
        z = (y.min() - mean) / np.maximum(std, 1e-12)
        X = np.vstack([X, candidates[np.argmax(std * (z * norm.cdf(z) + norm.pdf(z)))]])
    return _branin(X).min()


def branin(options):
    kernel = ConstantKernel() * Matern([0.3, 0.3], (0.03, 10), nu=2.5)
    options_of_process = {"alpha": 1e-8, "n_restarts_optimizer": 2, "random_state": 0}
    process = GaussianProcessRegressor(kernel, normalize_y=True, **options_of_process)
    lines, seeds = [], range(options.seed, options.seed + 20)
    models = {
        "ELMRegressor(alpha=1e-8)": ELMRegressor(alpha=1e-8, random_state=0),
        "ELMRegressor()": ELMRegressor(random_state=0),
        "AutoELMRegressor()": AutoELMRegressor(random_state=0),
        "Gaussian process, Matérn 5/2": process,
    }
    for name, model in models.items():
        regrets = np.array([_regret(model, seed) for seed in seeds])
        figures = np.median(regrets), regrets[:5].max()
        lines.append([name, *(f"{r:.4f}" for r in figures), f"{np.sum(regrets > 0.1)} of 20"])
    print(table(["surrogate", "median regret", "worst of the first five", "over 0.1"], lines))


def contributions(options):
    """Beside SHAP's PermutationExplainer, on 40 test rows against 100 training rows."""
    shap, lines = require("shap"), []
    for name in (*REGRESSION, "diabetes", "breast_cancer"):
        task = real(name, options.seed, 8000)
        estimator = ELMClassifier if task.classify else _MODELS[options.model]
        model = estimator(random_state=0).fit(task.X, task.y)
        answer = model.decision_function if task.classify else model.predict
        theirs = shap.PermutationExplainer(answer, task.X[:100], seed=0)(
            task.X_test[:40], silent=True
        )
        ours = model.contributions(task.X_test[:40])
        seconds = min(in_turns({0: partial(model.contributions, task.X_test)}, 3)[0])
        correlation = np.corrcoef(ours.ravel(), theirs.values.ravel())[0, 1]
        lines.append([name, f"{correlation:.3f}", f"{1000 * seconds / len(task.X_test):.2f}"])
    print(table(["table", "correlation with SHAP", "ms a row"], lines))


def quantiles(options):
    """Five levels in one fit beside the median alone, on Friedman #1."""
    lines, levels = [], [0.05, 0.25, 0.5, 0.75, 0.95]
    for n_rows in 2000, 20_000, 100_000:
        (X, y), (X_test, y_test) = friedman_rows(n_rows), friedman_rows(20_000, seed=1)
        models = [
            _MODELS[options.model](loss="quantile", quantile=q, random_state=0)
            for q in (0.5, levels)
        ]
        times = in_turns({i: partial(model.fit, X, y) for i, model in enumerate(models)}, 2)
        shares = np.mean(y_test[:, None] <= models[1].predict(X_test), axis=0).round(3)
        lines.append(
            [n_rows, f"{min(times[0]):.2f}", f"{min(times[1]) / min(times[0]):.2f}×", shares]
        )
    print(table(["rows", "seconds for one", "five over one", "test rows below each"], lines))


def main():
    jobs = {job.__name__: job for job in (intervals, branin, contributions, quantiles)}
    parser = argparse.ArgumentParser(prog="python -m bench.answers", description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=list(jobs))
    parser.add_argument("--model", choices=list(_MODELS), default="elm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(describe_machine())
    for name in options.jobs:
        jobs[name](options)


if __name__ == "__main__":
    main()
