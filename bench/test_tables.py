"""Raw tables: gpuelm beside boosted trees at their defaults, and beside itself behind an encoder.

A peer's result does not depend on gpuelm, so one that is saved is used again.
"""

import time

import numpy as np
import pytest
from sklearn import ensemble

import gpuelm
from bench import frames
from bench.peers import guarded, require
from bench.tables import margin, show, table, target, targets
from bench.tasks import QUICK_ROWS

NAMES, SPLITS = (*frames.FILES, *frames.listed()), range(3)
OURS, PEERS = ("auto", "elm", "encoded"), ("boosting", "catboost")
#: CatBoost takes many minutes on these, and is left out unless it is named in --peers.
SLOW = {("catboost", "mnist5k")}


def _contender(model, task, seed):
    """An estimator, and what turns a frame into its input."""
    kind, text = "Classifier" if task.classify else "Regressor", frames.categorical(task.X)
    if model == "boosting":
        levels = {name: task.X[name].value_counts().index[:250].sort_values() for name in text}
        as_levels = require("pandas").Categorical

        def prepare(X):
            return X.assign(
                **{
                    n: as_levels(X[n].astype(object).where(X[n].isin(c)), [*c])
                    for n, c in levels.items()
                }
            )

        return getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=seed), prepare
    if model == "catboost":
        options = {"cat_features": text, "random_seed": seed, "allow_writing_files": False}
        peer = getattr(require("catboost"), f"CatBoost{kind}")(verbose=0, **options)
        return peer, lambda X: X.assign(**{name: X[name].astype(object).map(str) for name in text})
    name = "Auto" * (model == "auto") + f"ELM{kind}"
    ours = getattr(gpuelm, name)(device="cpu", verbose=False, random_state=seed)
    return frames.encoded(
        ours, task.X, sparse_output=False
    ) if model == "encoded" else ours, lambda X: X


@pytest.mark.parametrize("model", OURS + PEERS, ids=lambda m: f"gpuelm-{m}" if m in OURS else m)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("split", SPLITS)
def test_default(name, split, model, record, quick, pytestconfig):
    if model in PEERS and record.saved and not pytestconfig.getoption("refresh"):
        return record(**record.saved)
    if (quick and (split or name != "abalone")) or (
        model == "encoded" and name in frames.FILES and name != "abalone"
    ):
        pytest.skip("not part of this run")
    if (model, name) in SLOW and model not in pytestconfig.getoption("peers"):
        pytest.skip("too slow")
    task = frames.split(name, split, QUICK_ROWS if quick else None)
    estimator, prepare = _contender(model, task, split)
    X, X_test = prepare(task.X), prepare(task.X_test)
    with guarded("gpuelm" if model in OURS else model, pytestconfig.getoption("time_limit")):
        start = time.perf_counter()
        estimator.fit(X, task.y)
        seconds = time.perf_counter() - start
    score = task.score(np.ravel(estimator.predict(X_test)))
    record(job=name, split=split, model=model, seconds=seconds, score=score)
    if model == "auto" and not task.classify and len(task.y) + len(task.y_test) > 4000:
        lower, upper = estimator.predict_interval(X_test)
        record(coverage=float(np.mean((lower <= task.y_test) & (task.y_test <= upper))))


def report(rows):
    names = rows.distinct("job")
    score, seconds = (
        {m: np.array([rows.mean(field, job=name, model=m) for name in names]) for m in OURS + PEERS}
        for field in ("score", "seconds")
    )
    lines = [
        [name, *(f"{show(score[m][i], '.3f')} ({show(seconds[m][i], '.2f')})" for m in score)]
        for i, name in enumerate(names)
    ]
    yield "Mean test R² or accuracy (seconds to fit)."
    yield table(["table", *score], lines)
    lines, wins = [], {}
    for ours, peer in [(m, peer) for m in OURS[:2] for peer in PEERS] + [("elm", "encoded")]:
        gains, ratios = score[ours] - score[peer], seconds[ours] / seconds[peer]
        gains, ratios = gains[~np.isnan(gains)], ratios[~np.isnan(ratios)]
        wins[ours, peer] = (gains > 0).sum() if len(gains) else np.nan
        if len(gains):
            figures = (f"{f(gains):+.4f}" for f in (np.median, np.mean, np.min))
            times = np.median(ratios), np.exp(np.log(ratios).mean()), ratios.max()
            times = (f"{ratio:.2f}×" for ratio in times)
            lines.append([ours, peer, f"{wins[ours, peer]} of {len(gains)}", *figures, *times])
    header = "model, against, wins, median, mean, worst, median time, geometric mean, longest"
    yield table(header.split(", "), lines)
    covered = [rows.mean("coverage", job=name, model="auto") for name in names]
    behind = np.fmin.reduce(score["auto"] - np.maximum(score["boosting"], score["elm"]))
    yield targets(
        [
            target("wins over boosting", wins["auto", "boosting"], "≥", 22, ".0f", ""),
            target("wins over CatBoost", wins["auto", "catboost"], "≥", 15, ".0f", ""),
            margin("worst beside the better of boosting and the plain ELM", behind, "≥", -0.03),
            margin("least coverage of 90% intervals", np.fmin.reduce(covered), "≥", 0.88),
            margin("greatest coverage", np.fmax.reduce(covered), "≤", 0.92),
        ]
    )
