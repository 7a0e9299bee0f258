"""Fits on real data with every parameter fixed, beside the other ELM packages."""

from functools import partial

import pytest

from bench.fixed import LEADS, PEERS, race
from bench.tables import margin, speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, real

CASES = [(*job, model) for job in LEADS for model in ("gpuelm", *PEERS, "ridge-float64")]
CASES += [("protein", 1000, model) for model in ("gpuelm", "gpuelm-auto-alpha", "ridgecv")]


def job_name(name, n_hidden):
    return f"{name}, L = {n_hidden:,}"


@pytest.mark.parametrize(("name", "n_hidden", "model"), CASES)
def test_fit(name, n_hidden, model, timed, record, quick, pytestconfig):
    record(job=job_name(name, n_hidden), model=model)
    task = real(name, most_rows=QUICK_ROWS if quick else None).standardised()
    n_hidden = QUICK_NODES if quick else n_hidden
    timed = partial(timed, budget=5)  # these races are close, so every model gets more rounds
    race(model, task, n_hidden, timed, record, pytestconfig.getoption("time_limit"))


def report(rows):
    yield "80% of the rows train. The score is R² on protein and otherwise accuracy."
    yield speeds(rows)
    lines = []
    for (name, n_hidden), lead in LEADS.items():
        job = job_name(name, n_hidden)
        found = rows.where(job=job)
        lines.append(
            target(f"{job}: speed over every peer", found.speedup("gpuelm", PEERS), "≥", lead)
        )
        lost = found.most("score", model="ridge-float64") - found.most("score", model="gpuelm")
        lines.append(margin(f"{job}: score below float64 Ridge", lost, "≤", 0.003))
    job = job_name("protein", 1000)
    speedup = rows.where(job=job).speedup("gpuelm-auto-alpha", "ridgecv")
    yield targets([*lines, target(f'{job}: alpha="auto" over RidgeCV', speedup, "≥", 10)])
