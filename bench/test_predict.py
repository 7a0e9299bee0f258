"""Prediction on 1,000,000 rows and on one, with 20 inputs and 1,000 nodes."""

import pytest
from sklearn.neural_network import MLPRegressor

from bench.fixed import PEERS, build, in_blocks
from bench.peers import guarded
from bench.tables import speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, draw_nodes, friedman, friedman_rows
from bench.timing import measure

MANY, ONE = "1,000,000 rows", "one row, 1,000 calls"


def _fit(model, quick):
    task, n_hidden = (friedman(QUICK_ROWS), QUICK_NODES) if quick else (friedman(20_000), 1000)
    if model == "mlp":
        estimator = MLPRegressor(hidden_layer_sizes=(n_hidden,), max_iter=3, random_state=0)
    else:
        estimator = build(model, draw_nodes(task.X, n_hidden))
    estimator.fit(task.X, task.y)
    return estimator, task.score(estimator.predict(task.X_test))


def _best_block(fitted, X):
    """A peer holds all of H, so it is fed the rows in blocks of the size that suits it best."""

    def seconds(size):
        return measure(lambda: in_blocks(fitted, X[:16_384], size), budget=0).times[0]

    return min((128, 512, 2048, 8192), key=seconds)


@pytest.mark.parametrize("model", ["gpuelm", *PEERS])
def test_many_rows(model, timed, record, quick, pytestconfig):
    X, _ = friedman_rows(QUICK_ROWS if quick else 1_000_000, seed=1)
    record(job=MANY, model=model, rows=len(X))
    with guarded(model, pytestconfig.getoption("time_limit")):
        fitted, score = _fit(model, quick)
        if model == "gpuelm":
            timed(lambda: fitted.predict(X))
            record(score=score, note=fitted.dtype_)
        else:
            size = _best_block(fitted, X)
            timed(lambda: in_blocks(fitted, X, size))
            record(score=score, note=f"in blocks of {size:,} rows")


@pytest.mark.parametrize("model", ["gpuelm", "mlp", *PEERS])
def test_one_row(model, timed, record, quick, pytestconfig):
    X, _ = friedman_rows(10 if quick else 1000, seed=1)
    record(job=ONE, model=model, rows=len(X))
    with guarded(model, pytestconfig.getoption("time_limit")):
        fitted, score = _fit(model, quick)
        timed(lambda: [fitted.predict(row) for row in X[:, None, :]], budget=0.6)
    record(score=score, note="trained for 3 epochs" * (model == "mlp"))


def report(rows):
    yield speeds(rows)
    many, one = (
        rows.where(job=MANY).speedup("gpuelm", PEERS),
        rows.where(job=ONE).speedup("gpuelm", "mlp"),
    )
    yield targets(
        [
            target(f"{MANY}: speed over every peer", many, "≥", 3),
            target("one row: speed over MLPRegressor", one, "≥", 1),
        ]
    )
