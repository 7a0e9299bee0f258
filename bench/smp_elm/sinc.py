"""The paper's two figures: test error and training time on SinC, against the node count."""

import time

import numpy as np

from bench.smp_elm import baselines
from bench.smp_elm.common import PAPER, print_table, rmse
from gpuelm import GrowingELMRegressor

SIZES = [*range(1, 17), 20, 25, 30, 40, 50, 70, 100, 140, 200]
_SHOWN = [5, 10, 20, 50, 200]
_BASELINES = {
    "recurrence as printed": baselines.as_printed,
    "EM-ELM": baselines.em_elm,
    "refitting": baselines.refit,
}


def data(seed):
    """Training and test sets of 1,000 rows each: ``sin(x) / x`` on [-10, 10]."""
    X = np.random.default_rng(seed).uniform(-10, 10, (2000, 1))
    y = np.sinc(X[:, 0] / np.pi)
    return X[:1000], y[:1000], X[1000:], y[1000:]


def trial(seed):
    """For each method, the test RMSE and the seconds to reach each size, all on the same nodes."""
    X, y, X_test, y_test = data(seed)
    results = {"gpuelm": []}
    for size in SIZES:
        began = time.perf_counter()
        model = GrowingELMRegressor(size, target_rmse=0, random_state=seed, **PAPER).fit(X, y)
        seconds = time.perf_counter() - began
        results["gpuelm"].append((rmse(model.predict(X_test), y_test), seconds))
    H, H_test = model.hidden_layer_.transform(X), model.hidden_layer_.transform(X_test)
    for name, method in _BASELINES.items():
        began = time.perf_counter()
        with np.errstate(all="ignore"):
            steps = [(w, time.perf_counter() - began) for w in method(H, y)]
            results[name] = [
                (rmse(H_test[:, :size] @ steps[size - 1][0], y_test), steps[size - 1][1])
                for size in SIZES
            ]
    return results


def _draw(curves, column, label, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, curve), style in zip(curves.items(), ["-", "--", "-.", ":"], strict=True):
        axes.loglog(SIZES, curve[:, column], style, label=name, linewidth=2)
    axes.set(xlabel="hidden nodes", ylabel=label, title="SinC, 1,000 rows, nodes added one by one")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100, 200], [1, 2, 5, 10, 20, 50, 100, 200])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def report(trials, folder):
    runs = [trial(seed) for seed in range(trials)]
    curves = {name: np.mean([run[name] for run in runs], axis=0) for name in runs[0]}
    rows = [
        [name, *(f"{curve[SIZES.index(n), 0]:.2g}" for n in _SHOWN), f"{1000 * curve[-1, 1]:.0f}"]
        for name, curve in curves.items()
    ]
    header = ["method", *(f"{n} nodes" for n in _SHOWN), f"ms to {SIZES[-1]}"]
    print_table("SinC: mean test RMSE", header, rows)
    folder.mkdir(parents=True, exist_ok=True)
    _draw(curves, 0, f"test RMSE, mean of {trials} trials", folder / "sinc-error.png")
    _draw(curves, 1, f"training seconds, mean of {trials} trials", folder / "sinc-time.png")
