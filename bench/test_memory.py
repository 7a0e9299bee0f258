"""Peak resident memory beyond the inputs: 2,000,000 × 20 with 1,000 nodes."""

import pytest

from bench.footprint import Job, footprint
from bench.tables import speeds, target, targets

STAGES = ("fit", "predict")


@pytest.mark.parametrize("stage", STAGES)
def test_gpuelm_memory(stage, record, quick):
    fields = footprint(Job(2_000_000), quick, predict=stage == "predict")
    record(job=stage, model="gpuelm", **fields)


def report(rows):
    yield __doc__
    yield speeds(rows)
    yield targets(
        target(f"{stage}: peak", rows.most("peak", job=stage) / 1e6, "≤", 500, ".0f", " MB")
        for stage in STAGES
    )
