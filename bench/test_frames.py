"""A large table with text: gpuelm as it is, and behind one-hot encoding and imputation."""

import numpy as np
import pytest

from bench import frames
from bench.peers import require
from bench.tables import speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, Task, friedman_rows
from bench.timing import in_fresh_process, measure
from gpuelm import ELMRegressor

LEVELS = 2, 3, 5, 8, 12, 20, 30, 50, 100, 100_000


def _rows(n_rows, seed):
    """Friedman #1 with gaps in a spare column, and an effect for each level of ten text columns."""
    (X, y), rng = friedman_rows(n_rows, 10, seed=seed), np.random.default_rng(seed + 1)
    X[::10, -1] = np.nan
    frame = require("pandas").DataFrame(X).add_prefix("number")
    for count in LEVELS:
        codes = (count * rng.random(n_rows) ** 2).astype(int)
        frame[f"text{count}"] = np.array([f"level {i}" for i in range(count)], object)[codes]
        y += 0.15 * np.random.default_rng(count).standard_normal(count)[codes]
    return frame, y


def _fit(model, n_rows, quick):
    task = Task(*_rows(n_rows, 0), *_rows(5000, 9))
    estimator = ELMRegressor(
        QUICK_NODES if quick else 1000, device="cpu", verbose=False, random_state=0
    )
    estimator.set_params(categorical_features=["text100000"])  # in few rows it is an identifier
    if model == "encoded":
        estimator = frames.encoded(estimator.set_params(categorical_features="from_dtype"), task.X)
    found = measure(lambda: estimator.fit(task.X, task.y), budget=0)
    return {
        "seconds": found.times[0],
        "peak": found.peak,
        "score": task.score(estimator.predict(task.X_test)),
    }


@pytest.mark.parametrize(
    ("model", "n_rows"), [("gpuelm", 10**5), ("gpuelm", 10**6), ("encoded", 10**6)]
)
def test_fit(model, n_rows, record, quick):
    record(job=f"{n_rows:,} rows", model=model, rows=n_rows)
    record(**in_fresh_process(_fit, model, QUICK_ROWS if quick else n_rows, quick))


def report(rows):
    large, small = (rows.where(rows=n_rows) for n_rows in (10**6, 10**5))
    growth = large.least("seconds", model="gpuelm") / small.least("seconds")
    yield speeds(rows)
    yield targets(
        [
            target("peak", large.most("peak", model="gpuelm") / 1e6, "<", 1000, ",.0f", " MB"),
            target("speed over the pipeline", large.speedup("gpuelm", "encoded"), "≥", 2),
            target("time for 10× the rows", growth, "≤", 11),
        ]
    )
