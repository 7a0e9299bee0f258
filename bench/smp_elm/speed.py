"""Growth on protein, against the recurrence as printed and against one pseudoinverse."""

import time
from collections import deque

import numpy as np

from bench.data import load
from bench.smp_elm.baselines import as_printed
from bench.smp_elm.common import PAPER, print_table, split
from gpuelm import GrowingELMRegressor


def _best_time(job, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return min(times)


def _compare(X, y, size, baseline, repeats):
    """Seconds for a whole fit, and for a baseline that is handed the fit's H."""
    model = GrowingELMRegressor(size, target_rmse=0, random_state=0, **PAPER)
    ours = _best_time(lambda: model.fit(X, y), repeats)
    H = model.hidden_layer_.transform(X)
    theirs = _best_time(lambda: baseline(H), repeats)
    return [f"{theirs:.2f}", f"{ours:.2f}", f"{theirs / ours:.1f}×"]


def report(repeats):
    X, y, _, _ = split(*load("protein"), 36_584, 0, seed=0)
    jobs = [
        (500, "the recurrence as printed", lambda H: deque(as_printed(H, y), maxlen=1)),
        (1000, "one `numpy.linalg.pinv` fit", lambda H: np.linalg.pinv(H) @ y),
    ]
    rows = [[size, name, *_compare(X, y, size, job, repeats)] for size, name, job in jobs]
    header = ["nodes", "baseline", "its seconds", "gpuelm, one by one", "speed-up"]
    print_table(f"Protein, {len(X):,} rows, best of {repeats}", header, rows)
