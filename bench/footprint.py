"""gpuelm's time and working memory on Friedman #1, each measured in a fresh process."""

from dataclasses import dataclass, replace

from bench.fixed import choices, ours
from bench.tasks import draw_nodes, friedman
from bench.timing import in_fresh_process, measure


@dataclass(frozen=True)
class Job:
    n_rows: int
    n_features: int = 20
    n_outputs: int = 1
    n_hidden: int = 1000
    memory_limit: str = "auto"


def footprint(job, quick, *, predict=False):
    """Return the result fields of the job's fit, or of predicting its training rows."""
    if quick:
        job = replace(job, n_rows=job.n_rows // 500, n_hidden=job.n_hidden // 25)
    return in_fresh_process(_footprint, job, predict, 0 if quick else 2.0)


def _footprint(job, predict, budget):
    task = friedman(job.n_rows, job.n_features, job.n_outputs)
    ours(draw_nodes(task.X, 20)).fit(task.X[:300], task.y[:300]).predict(task.X[:300])
    model = ours(draw_nodes(task.X, job.n_hidden), memory_limit=job.memory_limit)
    if predict:
        model.fit(task.X[:20_000], task.y[:20_000])
        found = measure(lambda: model.predict(task.X), budget=0)
    else:
        found = measure(lambda: model.fit(task.X, task.y), budget=budget)
    return {
        "rows": job.n_rows,
        "seconds": min(found.times),
        "peak": found.peak,
        "score": task.score(model.predict(task.X_test)),
        "note": model.dtype_ if predict else choices(model),
    }
