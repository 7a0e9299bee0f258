"""PL-ELM against the pseudoinverse and truncated SVD, and the sketch solver against the direct."""

import numpy as np
import pytest

from bench import data
from bench.fixed import choices, ours
from bench.paths import krylov_path, svd_path
from bench.peers import require_memory
from bench.tables import margin, share, show, speeds, table, target, targets
from bench.tasks import (
    QUICK_NODES,
    QUICK_ROWS,
    draw_nodes,
    hidden_matrix,
    plus_minus_one,
    real,
    sinc,
)
from gpuelm import ELMRegressor, HiddenLayer

TRIALS, MOST_ROWS, MOST_STEPS = 20, 5000, 250
NODES = dict.fromkeys(data.REGRESSION, 400) | {
    "machine_cpu": 100,
    "sinc": 200,
    "sinc, unscaled": 200,
}
ALPHA = 0.01
TALL = ("abalone", "mnist5k", "satimage", "letter", "california", "protein", "shuttle")
METHODS = {"pinv": "pseudoinverse", "lanczos": "PL-ELM", "svd": "best truncated SVD"}
PAPER = {"init": "uniform", "gain": 1.0, "direct_links": False, "device": "cpu"}


def _trials(name, scaling, quick):
    """Yield each trial's task, PL-ELM's fit, and the arguments of a path on the same nodes."""
    n_rows, n_hidden = (QUICK_ROWS, QUICK_NODES) if quick else (MOST_ROWS, NODES[name])
    scaling = None if "unscaled" in name else scaling
    for seed in range(2 if quick else TRIALS):
        task = sinc(min(n_rows, 1000), seed) if "sinc" in name else real(name, seed, n_rows)
        model = ELMRegressor(
            n_hidden, solver="lanczos", scaling=scaling, random_state=seed, **PAPER
        )
        layer = model.fit(task.X, task.y).hidden_layer_
        yield task, model, (layer.transform(task.X), task.y, layer.transform(task.X_test))


def _squared_errors(task, predictions):
    """Mean squared test errors as shares of the test target's variance: 1 - R²."""
    return np.mean((predictions.T - task.y_test) ** 2, axis=-1) / task.y_test.var()


@pytest.mark.parametrize("name", NODES)
def test_gpuelm_paper(name, record, quick):
    record(part="paper", job=name, model="gpuelm")
    errors = []
    for task, model, arguments in _trials(name, "minmax", quick):
        by_rank = _squared_errors(task, svd_path(*arguments))
        lanczos = _squared_errors(task, model.predict(task.X_test))
        errors.append([by_rank[-1], lanczos, by_rank.min()])
    record(errors=dict(zip(METHODS, np.sqrt(errors).T.tolist(), strict=True)))


@pytest.mark.parametrize("name", NODES)
def test_gpuelm_best_k(name, record, quick):
    record(part="best k", job=name, model="gpuelm")
    trials = []
    for task, model, arguments in _trials(name, "robust", quick):
        by_k = 1 - _squared_errors(task, krylov_path(*arguments, MOST_STEPS))
        chosen = task.score(model.predict(task.X_test))
        trials.append([chosen, model.rank_, by_k.max(), by_k.argmax() + 1])
    record(**dict(zip(("score", "k", "best", "best_k"), np.median(trials, axis=0), strict=True)))
    record(n_rows=len(task.X) + len(task.X_test))


@pytest.mark.parametrize("model", ["gpuelm", "pinv"])
def test_speed(model, timed, record, quick):
    """PL-ELM's whole fit, the choice of k included, against the pseudoinverse of a ready H."""
    record(part="speed", job="protein, L = 2,000", model=model)
    task = real("protein", most_rows=QUICK_ROWS if quick else None)
    n_hidden, settings = QUICK_NODES if quick else 2000, {"scaling": "minmax", "random_state": 0}
    record(rows=len(task.X))
    if model == "gpuelm":
        estimator = ELMRegressor(n_hidden, solver="lanczos", verbose=False, **settings, **PAPER)
        timed(lambda: estimator.fit(task.X, task.y))
        note = f"{choices(estimator)}, k = {estimator.rank_}"
        record(score=task.score(estimator.predict(task.X_test)), note=note)
    else:
        require_memory(48 * len(task.X) * n_hidden)
        layer = HiddenLayer(n_hidden, **settings, **PAPER).fit(task.X)
        H = layer.transform(task.X)
        coef = timed(lambda: np.linalg.pinv(H) @ task.y)
        record(score=task.score(layer.transform(task.X_test) @ coef))


@pytest.mark.parametrize("name", TALL)
def test_gpuelm_sketch(name, record, quick):
    record(part="sketch", job=name, model="gpuelm")
    task = real(name, most_rows=QUICK_ROWS if quick else None).standardised()
    nodes = draw_nodes(task.X, QUICK_NODES if quick else 1000)
    Y = plus_minus_one(task.y) if task.classify else task.y
    H = hidden_matrix(task.X, nodes)

    def objective(model):
        residuals = H @ model.coef_.T + model.intercept_ - Y
        return np.sum(residuals**2) + ALPHA * np.sum(model.coef_**2)

    sketch = ours(nodes, solver="sketch", alpha=ALPHA).fit(task.X, Y)
    direct = ours(nodes, solver="direct", alpha=ALPHA, dtype="float64").fit(task.X, Y)
    record(excess=objective(sketch) / objective(direct) - 1, passes=sketch.n_iter_)
    record(dtype=sketch.dtype_, fell_back=sketch.solver_ != "sketch")


def _paper(rows, verdicts):
    lines = []
    for row in rows:
        name, errors = row["job"], row.get("errors")
        if not errors:
            lines.append([name, NODES[name], row.get("note", "failed"), "", ""])
            continue
        mean, spread = ({key: f(errors[key]) for key in METHODS} for f in (np.mean, np.std))
        lines.append([name, NODES[name], *(f"{mean[k]:.3g} ± {spread[k]:.2g}" for k in METHODS)])
        gap = np.median(errors["lanczos"]) ** 2 - np.median(errors["svd"]) ** 2
        verdicts += [
            target(
                f"{name}: error over the pseudoinverse's",
                mean["lanczos"] / mean["pinv"],
                "<",
                1,
                ".3g",
            ),
            target(
                f"{name}: spread over the pseudoinverse's",
                spread["lanczos"] / spread["pinv"],
                "<",
                1,
                ".3g",
            ),
            margin(f"{name}: median R² below the best truncated SVD's", gap, "≤", 0.03),
        ]
    yield (
        f"Test RMSE over the test target's spread, mean ± standard deviation of {TRIALS} trials. "
        f"Inputs on [-1, 1], uniform nodes, at most {MOST_ROWS:,} rows of a set with 80% to train "
        "on, and 1,000 training rows of SinC. The SVD's best rank is chosen on the test rows."
    )
    yield table(["set", "L", *METHODS.values()], lines)


def _best_k(rows, verdicts):
    yield f'Medians with robust scaling: rank="auto", and the best k up to {MOST_STEPS}.'
    fields = {"score": ".4f", "k": "g", "best": ".4f", "best_k": "g"}
    lines = ([row["job"], *(show(row.get(key), fields[key]) for key in fields)] for row in rows)
    yield table(["set", "R², auto", "k", "R², best k", "k"], lines)
    verdicts += [
        margin(f"{row['job']}: median R² below the best k's", row["best"] - row["score"], "≤", 0.03)
        for row in rows
        if row.get("n_rows", 0) > 500
    ]


def _speed(rows, verdicts):
    yield speeds(rows)
    verdicts.append(target("speed over numpy.linalg.pinv", rows.speedup("gpuelm", "pinv"), "≥", 4))


def _sketch(rows, verdicts):
    yield f"The sketch solver at L = 1,000 and alpha = {ALPHA}."
    lines = (
        [
            row["job"],
            show(row.get("excess"), ".4%"),
            *(row.get(k, "–") for k in ("passes", "dtype")),
        ]
        for row in rows
    )
    yield table(["set", "objective above float64 direct", "passes", "dtype"], lines)
    verdicts += [
        target("sketch: worst objective above direct", rows.most("excess"), "≤", 1e-3, ".4%", ""),
        target("sketch: most passes", rows.most("passes"), "≤", 25, ".0f", ""),
        share("sketch: fits that fell back", rows.mean("fell_back"), "≤", 0),
    ]


def report(rows):
    verdicts = []
    for part, show_part in {
        "paper": _paper,
        "best k": _best_k,
        "speed": _speed,
        "sketch": _sketch,
    }.items():
        if found := rows.where(part=part):
            yield from show_part(found, verdicts)
    yield targets(verdicts)
