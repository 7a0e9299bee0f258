"""``python -m bench.release COMMIT``: default fits and one-row predictions, here and at a commit.

Each tree has a process of its own, and they take turns with ``HistGradientBoosting``, one fit at a
time. Each split is fitted twice, in one order and then the reverse, since whoever comes second
finds memory that is already in use. A time is the median, over the splits, of the better fit.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from bench import data
from bench.tables import table
from bench.tasks import real
from bench.versus import ROOT, export


def _use(tree):
    sys.path.insert(0, str(tree))


def _fit(task, seed, is_peer):
    """Seconds to fit, the test score, and seconds to predict one row."""
    from sklearn import ensemble

    import gpuelm

    module, name = (ensemble, "HistGradientBoosting") if is_peer else (gpuelm, "ELM")
    model = getattr(module, name + ("Classifier" if task.classify else "Regressor"))(
        random_state=seed
    )
    model = model if is_peer else model.set_params(device="cpu", verbose=False)
    time.sleep(0.15)  # the last process's threads stop spinning
    seconds = timeit.timeit(lambda: model.fit(task.X, task.y), number=1)
    row = task.X_test[:1]
    one = min(timeit.repeat(lambda: model.predict(row), number=1 if is_peer else 20, repeat=5))
    return seconds, task.score(model.predict(task.X_test)), one / 20


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.release", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--sets", nargs="+", default=data.NAMES)
    parser.add_argument("--boosting", type=int, default=1, help="the splits that boosting runs")
    options, lines, figures = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as path:
        trees, context = (
            (ROOT, export(options.commit, Path(path, "old"))),
            multiprocessing.get_context("spawn"),
        )
        new, old = (ProcessPoolExecutor(1, context, _use, (tree,)) for tree in trees)
        runs = (new, False), (old, False), (new, True)
        for pool, is_peer in runs:
            pool.submit(_fit, real("iris"), 0, is_peer).result()
        for name in options.sets:
            found = [[], [], []]
            for seed in range(options.splits):
                task, best = real(name, seed), {}
                turns = [*range(2 + (seed < options.boosting))]
                for turn in turns + turns[::-1]:
                    pool, is_peer = runs[turn]
                    result = pool.submit(_fit, task, seed, is_peer).result()
                    best[turn] = min(result, best.get(turn, result))
                for turn, result in best.items():
                    found[turn].append(result)
            (now, _, row), (then, _, old_row), (peer, *_) = (
                np.median(own or [[np.nan] * 3], axis=0) for own in found
            )
            score, before = (np.mean(own, axis=0)[1] for own in found[:2])
            figures.append([then / now, peer / now, old_row / row, score - before])
            lines.append(
                [
                    name,
                    f"{score:.3f}",
                    f"{score - before:+.4f}",
                    f"{now:.3f}",
                    f"{then / now:.2f}×",
                    f"{peer / now:.2f}×",
                ]
            )
        for pool in new, old:
            pool.shutdown()
    print(
        table(
            ["set", "score", "gained", "seconds", f"speed over {options.commit}", "over boosting"],
            lines,
        )
    )
    ratios, gains = np.hsplit(np.array(figures), [3])
    print(
        "\nGeometric means of those speeds, and of one row's prediction:",
        np.exp(np.log(ratios).mean(axis=0)).round(2),
    )
    print(f"Mean score gained: {gains.mean():+.4f}")


if __name__ == "__main__":
    main()
