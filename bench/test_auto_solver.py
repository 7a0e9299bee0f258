"""The direct and the sketch solver over a grid of sizes, and the one that "auto" picks."""

import warnings

import pytest
from sklearn.exceptions import ConvergenceWarning

from bench.fixed import ALPHA, ours
from bench.tables import show, table, target, targets
from bench.tasks import draw_nodes, friedman
from bench.timing import measure

SIZES = [
    (20_000, 500),
    (120_000, 500),
    (10_000, 1000),
    (80_000, 1000),
    (10_000, 2000),
    (50_000, 2000),
]


def _time(task, nodes, alpha, solver, budget):
    """The solver that began the fit, and the fit's result fields."""
    model = ours(nodes, alpha=alpha, solver=solver)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = measure(lambda: model.fit(task.X, task.y), budget=budget)
    fell_back = any(issubclass(warning.category, ConvergenceWarning) for warning in caught)
    return "sketch" if fell_back else model.solver_, {
        "seconds": min(found.times),
        "times": found.times,
        "passes": model.n_iter_,
        "alpha": model.alpha_,
        "dtype": model.dtype_,
        "fell_back": fell_back,
    }


@pytest.mark.parametrize("alpha", [ALPHA, "auto"])
@pytest.mark.parametrize("n_outputs", [1, 10])
@pytest.mark.parametrize(("n_rows", "n_hidden"), SIZES)
def test_gpuelm_auto_solver(n_rows, n_hidden, n_outputs, alpha, record, quick):
    if quick:
        n_rows, n_hidden = n_rows // 50, n_hidden // 50
    task, budget = friedman(n_rows, n_outputs=n_outputs), 0 if quick else 2
    nodes = draw_nodes(task.X, n_hidden)
    for solver in "direct", "sketch":
        ours(draw_nodes(task.X, 20), alpha=alpha, solver=solver).fit(task.X[:300], task.y[:300])
    # The fit with "auto" is also the timing of the solver that it picks.
    picked, fields = _time(task, nodes, alpha, "auto", budget)
    other = "direct" if picked == "sketch" else "sketch"
    fits = {picked: fields, other: _time(task, nodes, alpha, other, budget)[1]}
    regret = fields["seconds"] / min(fit["seconds"] for fit in fits.values())
    record(model="gpuelm", n_rows=n_rows, n_features=task.X.shape[1], n_hidden=n_hidden)
    record(n_outputs=n_outputs, alpha=alpha, picked=picked, regret=regret, **fits)


def report(rows):
    yield table(
        ["N", "L", "outputs", "alpha", "direct s", "sketch s", "passes", "auto", "÷ faster"],
        (
            [
                *(f"{row[size]:,}" for size in ("n_rows", "n_hidden", "n_outputs")),
                row["alpha"],
                *(show(row[solver]["seconds"]) for solver in ("direct", "sketch")),
                "fell back" if row["sketch"]["fell_back"] else row["sketch"]["passes"],
                row["picked"],
                show(row["regret"], ".2f", "×"),
            ]
            for row in rows
        ),
    )
    yield targets(
        [target('"auto" over the faster solver, at worst', rows.most("regret"), "≤", 1.25)]
    )
