"""The CPU backend's operations as shares of the machine's ceilings. The gpu suite has the GPU's."""

import pytest

from bench import operations
from bench.fixed import ours
from bench.operations import CEILINGS, OPERATIONS, RANK_K, share_of_ceiling, time_operation
from bench.tables import share, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, draw_nodes, friedman
from gpuelm.backend.cpu import CPU, variants

SIZES = operations.Sizes(n_rows=100_000, gram_rows=20_000)


@pytest.mark.parametrize("name", [*CEILINGS, *OPERATIONS, *operations.COMPILED])
def test_gpuelm_operation(name, timed, record, quick):
    if name in operations.COMPILED and not variants.current():
        pytest.skip("the compiled kernels are not in use")
    time_operation(name, CPU, operations.QUICK if quick else SIZES, timed, record)
    record(model="ceiling" if name in CEILINGS else "gpuelm")


def test_gpuelm_bandwidth_by_rows(timed, record, quick):
    """A second measure of that ceiling. The faster one counts."""
    function, work = operations.bandwidth_by_rows(CPU, operations.QUICK if quick else SIZES)
    timed(function)
    record(job=operations.BANDWIDTH, model="ceiling", ceiling=operations.BANDWIDTH, work=work)


def test_gpuelm_direct_fit(timed, record, quick):
    n_rows, n_hidden = (QUICK_ROWS, QUICK_NODES) if quick else (200_000, 2000)
    task = friedman(n_rows)
    ours(draw_nodes(task.X, 20), solver="direct").fit(task.X[:300], task.y[:300])
    model = ours(draw_nodes(task.X, n_hidden), solver="direct")
    timed(lambda: model.fit(task.X, task.y), budget=5)
    record(job="direct-fit", model="gpuelm", ceiling=RANK_K, work=n_rows * n_hidden**2)


def report(rows):
    yield "L = 2,000, in float32 but for the Greville step. The direct fit has 200,000 rows."
    yield operations.shares_table(rows)
    yield targets(
        share(claim, share_of_ceiling(rows, job, "gpuelm"), "≥", bound)
        for claim, job, bound in [
            ("the direct solver's whole fit, of the rank-k ceiling", "direct-fit", 0.8),
            ("a Lanczos step, of the bandwidth ceiling", "lanczos-step", 0.7),
        ]
    )
