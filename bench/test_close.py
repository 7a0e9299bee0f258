"""The races that are closer than the machine's drift, with the contestants taking turns."""

from functools import partial
from statistics import median

import pytest

from bench import operations
from bench.fixed import LEADS, build, in_blocks
from bench.peers import guarded
from bench.tables import show, table, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, draw_nodes, friedman, friedman_rows, real
from bench.timing import in_turns
from gpuelm.backend.cpu import CPU


@pytest.fixture
def contest(record, quick, pytestconfig):
    """Race `ours` against `rivals`, and record the rival of least median time."""

    def run(job, bound, ours, rivals, rounds):
        with guarded("rivals", pytestconfig.getoption("time_limit")):
            times = in_turns({"gpuelm": ours, **rivals}, 1 if quick else rounds)
        own = times.pop("gpuelm")
        rival = min(times, key=lambda name: median(times[name]))
        ratios = [theirs / mine for theirs, mine in zip(times[rival], own, strict=True)]
        record(job=job, model="gpuelm", rival=rival, ratios=ratios, bound=bound)

    return run


@pytest.mark.parametrize(("name", "n_hidden"), LEADS)
def test_fit(name, n_hidden, contest, quick):
    task = real(name, most_rows=QUICK_ROWS if quick else None).standardised()
    nodes = draw_nodes(task.X, QUICK_NODES if quick else n_hidden)

    def fit(model):
        build(model, nodes, task.classify).fit(task.X, task.y)

    rivals = {model: partial(fit, model) for model in ("hpelm-float32", "by-hand-float32")}
    contest(
        f"fit {name}, L = {n_hidden:,}", LEADS[name, n_hidden], partial(fit, "gpuelm"), rivals, 15
    )


def test_predict(contest, quick, pytestconfig):
    task = friedman(QUICK_ROWS if quick else 20_000)
    nodes = draw_nodes(task.X, QUICK_NODES if quick else 1000)
    X, _ = friedman_rows(QUICK_ROWS if quick else 1_000_000, seed=1)
    ours = build("gpuelm", nodes).fit(task.X, task.y)
    with guarded("hpelm-float32", pytestconfig.getoption("time_limit")):
        peer = build("hpelm-float32", nodes).fit(task.X, task.y)
    rivals = {
        f"hpelm-float32, blocks of {size}": partial(in_blocks, peer, X, size)
        for size in (128, 512, 2048)
    }
    contest("predict 1,000,000 rows", 3, partial(ours.predict, X), rivals, 7)


def test_gpuelm_lanczos_step(contest, quick):
    sizes = operations.QUICK if quick else operations.Sizes(100_000, 0)
    step = operations.lanczos_step(CPU, sizes)[0]

    def ours():
        with CPU.exclusive():
            step()

    rivals = {
        "one read, by gemv": operations.bandwidth_ceiling(CPU, sizes)[0],
        "one read, by rows": operations.bandwidth_by_rows(CPU, sizes)[0],
    }
    contest("a Lanczos step", 0.7, ours, rivals, 31)


def report(rows):
    yield "The fastest rival's time over gpuelm's, in each round."
    raced = [row for row in rows if "ratios" in row]
    yield table(
        ["job", "rival", "least", "median", "most"],
        (
            [row["job"], row["rival"], *(show(f(row["ratios"]), ".2f") for f in (min, median, max))]
            for row in raced
        ),
    )
    yield targets(target(row["job"], median(row["ratios"]), "≥", row["bound"]) for row in raced)
