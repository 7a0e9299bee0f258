"""The kernel ELM beside Nystroem and Ridge, and AutoELM on many rows."""

import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from bench.tables import margin, speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, friedman, real
from bench.timing import in_fresh_process, measure
from gpuelm import AutoELMRegressor, KernelELMRegressor

PROTEIN, OURS = "protein, 3,000 centres", {"device": "cpu", "verbose": False, "random_state": 0}


@pytest.mark.parametrize("model", ["gpuelm", "gpuelm-defaults", "nystroem"])
def test_protein(model, timed, record, quick):
    task, size = (
        real("protein", 0, QUICK_ROWS if quick else None).standardised(),
        QUICK_NODES if quick else 3000,
    )
    estimator = {
        "gpuelm": KernelELMRegressor(gamma=1.0, alpha=0.1, n_centers=size, scaling=None, **OURS),
        "gpuelm-defaults": KernelELMRegressor(n_centers=size, **OURS),
        "nystroem": make_pipeline(
            Nystroem(gamma=1.0, n_components=size, random_state=0), Ridge(0.1)
        ),
    }[model]
    timed(lambda: estimator.fit(task.X, task.y), budget=0)
    record(
        job=PROTEIN, model=model, rows=len(task.X), score=task.score(estimator.predict(task.X_test))
    )


def _fit(n_rows):
    task = friedman(n_rows)
    found = measure(lambda: AutoELMRegressor(**OURS).fit(task.X, task.y), budget=0)
    return {
        "seconds": found.times[0],
        "peak": found.peak,
        "score": task.score(found.result.predict(task.X_test)),
    }


@pytest.mark.parametrize("n_rows", [10**5, 10**6])
def test_gpuelm_auto(n_rows, record, quick):
    record(job=f"AutoELM, {n_rows:,} × 20", model="gpuelm", rows=n_rows)
    record(**in_fresh_process(_fit, QUICK_ROWS if quick else n_rows))


def report(rows):
    protein, large = rows.where(job=PROTEIN), rows.where(rows=10**6)
    gain = protein.most("score", model="gpuelm") - protein.most("score", model="nystroem")
    yield speeds(rows)
    yield targets(
        [
            target("speed over Nystroem and Ridge", protein.speedup("gpuelm", "nystroem"), "≥", 3),
            margin("R² beside theirs", gain, "≥", -0.01),
            target("AutoELM: peak", large.most("peak") / 1e6, "<", 2000, ",.0f", " MB"),
            target(
                "AutoELM: 10× the rows",
                large.least("seconds") / rows.least("seconds", rows=10**5),
                "≤",
                11,
            ),
        ]
    )
