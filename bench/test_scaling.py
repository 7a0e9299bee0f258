"""How a fit's time and memory grow from 50,000 rows, 20 inputs, one output and 1,000 nodes."""

import pytest

from bench.footprint import Job, footprint
from bench.tables import megabytes, show, table, target, targets

JOBS = {
    "base": Job(50_000),
    "10x-rows": Job(500_000),
    "10x-inputs": Job(50_000, n_features=200),
    "10x-outputs": Job(50_000, n_outputs=10),
    "4x-nodes": Job(50_000, n_hidden=4000),
    "base-in-50MB": Job(50_000, memory_limit="50MB"),
    "10x-rows-in-50MB": Job(500_000, memory_limit="50MB"),
}


@pytest.mark.parametrize("job", JOBS)
def test_gpuelm_scaling(job, record, quick):
    record(job=job, model="gpuelm", **footprint(JOBS[job], quick))


def report(rows):
    def growth(field, job):
        base = "base" if JOBS[job].memory_limit == "auto" else "base-in-50MB"
        return rows.most(field, job=job) / max(rows.most(field, job=base), 1e-9)

    yield __doc__
    yield table(
        ["job", "seconds", "÷ base", "peak MB", "÷ base", "test R²", "note"],
        (
            [
                row["job"],
                show(row["seconds"]),
                show(growth("seconds", row["job"]), ".2f", "×"),
                megabytes(row["peak"]),
                show(growth("peak", row["job"]), ".2f", "×"),
                show(row["score"], ".4f"),
                row["note"],
            ]
            for row in rows
        ),
    )
    limited = "10x-rows-in-50MB"
    yield targets(
        [
            target("10× rows: time", growth("seconds", "10x-rows"), "≤", 11),
            target("10× rows in 50 MB: time", growth("seconds", limited), "≤", 11),
            target(
                "10× rows in 50 MB: memory, with 5% for noise", growth("peak", limited), "≤", 1.05
            ),
            target(
                "10× rows in 50 MB: peak",
                rows.most("peak", job=limited) / 1e6,
                "≤",
                50,
                ".0f",
                " MB",
            ),
        ]
    )
