"""The large fit: Friedman #1, 200,000 × 20, with 4,000 nodes."""

import pytest

from bench.fixed import PACKAGES, PEERS, race
from bench.tables import margin, speeds, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, friedman


@pytest.mark.parametrize("model", ["gpuelm", "gpuelm-auto-alpha", *PEERS])
def test_large(model, timed, record, quick, pytestconfig):
    record(job="Friedman #1, L = 4,000", model=model)
    n_rows, n_hidden = (QUICK_ROWS, QUICK_NODES) if quick else (200_000, 4000)
    race(model, friedman(n_rows), n_hidden, timed, record, pytestconfig.getoption("time_limit"))


def report(rows):
    yield speeds(rows)
    same_nodes = ("hpelm", "hpelm-float32", "by-hand-float32")
    lost = rows.most("score", model=same_nodes) - rows.most("score", model="gpuelm")
    slowdown = rows.speedup("gpuelm", "gpuelm-auto-alpha")
    yield targets(
        [
            target("speed over every peer", rows.speedup("gpuelm", PEERS), "≥", 8),
            target(
                "speed over the ELM packages' defaults", rows.speedup("gpuelm", PACKAGES), "≥", 10
            ),
            margin("R² below the best peer on the same nodes", lost, "≤", 0.002),
            target('time with alpha="auto" over fixed', slowdown, "≤", 2),
        ]
    )
