"""Every model at its defaults on every data set, and gpuelm's probabilities and intervals.

A peer's result does not depend on gpuelm, so one that is saved is used again.
"""

import math

import numpy as np
import pytest

from bench import data, defaults
from bench.defaults import PEERS
from bench.fixed import PACKAGES
from bench.peers import guarded
from bench.tables import margin, share, show, table, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, real
from bench.uncertainty import calibration, coverage
from gpuelm import ELMClassifier, ELMRegressor

LARGE = ("california", "protein", "letter", "shuttle")  # over 10,000 rows
CALIBRATED, COVERED = ("satimage", "letter", "mnist5k"), ("abalone", "california", "protein")
COSTED, FEW_ROWS = ("protein", "shuttle"), "500 rows of boston"
QUICK_SETS = ("abalone", "protein", "satimage")
CHOICES = ("init", "gain", "direct_links", "alpha", "solver", "dtype")


def _shared_splits(name):
    return tuple(range(1 if name in LARGE else 5))


def _our_splits(name):
    if name in data.REGRESSION and name not in LARGE:
        return range(20)
    return range(5) if name in CALIBRATED + COVERED else _shared_splits(name)


def _task(name, split, quick):
    if quick and (split or name not in QUICK_SETS):
        pytest.skip("a quick run has one split of a few sets")
    return real(name, split, QUICK_ROWS if quick else None)


def _default(task, seed, quick, **fixed):
    estimator = ELMClassifier if task.classify else ELMRegressor
    n_hidden = QUICK_NODES if quick else 1000
    return estimator(n_hidden, device="cpu", verbose=False, random_state=seed, **fixed)


def _chosen(model):
    return {name: getattr(model, f"{name}_") for name in CHOICES}


@pytest.fixture(scope="module", autouse=True)
def _warm_up():
    task = real("iris")
    ELMClassifier(20, device="cpu").fit(task.X, task.y)


@pytest.mark.parametrize(("name", "split"), [(n, s) for n in data.NAMES for s in _our_splits(n)])
def test_gpuelm(name, split, timed, record, quick):
    task = _task(name, split, quick)
    model = timed(lambda: _default(task, split, quick).fit(task.X, task.y), budget=0)
    predicted = model.predict(task.X_test)
    record(job=name, split=split, model="gpuelm", score=task.score(predicted), **_chosen(model))
    if name in CALIBRATED:
        record(**calibration(model.predict_proba(task.X_test), task.y_test))
    if name in COVERED:
        record(**coverage(*model.predict_interval(task.X_test, 0.9), predicted, task.y_test))


@pytest.mark.parametrize(("name", "split"), [(n, s) for n in data.NAMES for s in _shared_splits(n)])
@pytest.mark.parametrize("peer", PEERS)
def test_peer(peer, name, split, timed, record, quick, pytestconfig):
    wanted = pytestconfig.getoption("peers").split(",")
    if unknown := set(wanted) - {"", "none", *PEERS}:
        pytest.exit(f"--peers takes 'none' or some of {','.join(PEERS)}, not {unknown}.", 4)
    if wanted != [""] and peer not in wanted:
        pytest.skip("left out by --peers")
    if "score" in (record.saved or {}) and not pytestconfig.getoption("refresh"):
        pytest.skip("its result is saved")
    task = _task(name, split, quick).standardised()
    record(job=name, split=split, model=peer)
    with guarded(peer, pytestconfig.getoption("time_limit")):
        model = defaults.build(peer, task, QUICK_NODES if quick else 1000, split)
        timed(lambda: model.fit(task.X, task.y), budget=0)
        record(score=task.score(model.predict(task.X_test)))


@pytest.mark.parametrize("model", ["gpuelm", "gpuelm-fixed"])
@pytest.mark.parametrize("name", COSTED)
def test_cost_of_choosing(name, model, timed, record, quick):
    task = _task(name, 0, quick)
    estimator = _default(task, 0, quick)
    if model == "gpuelm-fixed":
        estimator = _default(task, 0, quick, **_chosen(estimator.fit(task.X, task.y)))
    timed(lambda: estimator.fit(task.X, task.y))
    record(cost=name, model=model)


@pytest.mark.parametrize("model", ["gpuelm", "mlp"])
def test_cost_on_few_rows(model, timed, record, quick):
    X, y = (array[:500] for array in data.load("boston"))
    task = real("boston")
    if model == "gpuelm":
        estimator = _default(task, 0, quick)
    else:
        estimator = defaults.build(model, task, QUICK_NODES if quick else 1000, 0)
        X, y = ((array - array.mean(axis=0)) / array.std(axis=0) for array in (X, y))
    timed(lambda: estimator.fit(X, y))
    record(cost=FEW_ROWS, model=model)


def _scores(rows, verdicts):
    def mean(field, name, model):
        """The mean over the splits that all models share, or NaN while it has none."""
        return rows.mean(field, job=name, model=model, split=_shared_splits(name))

    names = [name for name in data.NAMES if rows.where(job=name)]
    models = [model for model in ("gpuelm", *PEERS) if rows.where(model=model, job=data.NAMES)]
    yield (
        "Mean test R² or accuracy (seconds to fit) over 5 splits, or one above 10,000 rows. gpuelm "
        "gets raw data. Peers get standardised inputs and regression targets, and 1,000 nodes."
    )
    cells = (
        [
            name,
            *(
                show(mean("score", name, m), ".3f") + f" ({show(mean('seconds', name, m), '.2f')})"
                for m in models
            ),
        ]
        for name in names
    )
    yield table(["set", *models], cells)
    if notes := {
        f"{row['model']} ({row['note']})" for row in rows if "note" in row and "model" in row
    }:
        yield f"Missing: {', '.join(sorted(notes))}."

    def lead(name, peer):
        """The mean gap on the splits that the peer has run, which may not yet be all."""
        theirs = rows.where(job=name, model=peer)
        splits = tuple(row["split"] for row in theirs if "score" in row)
        return rows.mean("score", job=name, model="gpuelm", split=splits) - theirs.mean("score")

    def leads(peers):
        """gpuelm's lead over the best of the peers, on each set where both have a score."""
        found = {}
        for name in names:
            gaps = [lead(name, peer) for peer in peers]
            if gaps := [gap for gap in gaps if not math.isnan(gap)]:
                found[name] = min(gaps)
        return found

    regressions = rows.where(model="gpuelm", job=data.REGRESSION)
    claim = f"lowest R² of {len(regressions)} regression fits"
    verdicts.append(margin(claim, regressions.least("score"), "≥", 0))
    gaps = leads(PACKAGES)
    worst = min(gaps, key=gaps.get, default="none")
    claim = f"least lead over the best ELM package on {len(gaps)} sets ({worst})"
    verdicts.append(margin(claim, gaps.get(worst, math.nan), "≥", -0.01))
    for peer, relation, bound in ("ridgecv", ">", 0), ("boosting", "≥", -0.01):
        gaps = list(leads([peer]).values())
        claim = f"mean lead over {peer} on {len(gaps)} sets"
        verdicts.append(margin(claim, np.mean(gaps) if gaps else math.nan, relation, bound))


def _uncertainty(rows, verdicts):
    for name in CALIBRATED:
        found = rows.where(job=name, model="gpuelm")
        constant = found.mean("constant_log_loss")
        verdicts += [
            margin(f"{name}: calibration error", found.mean("calibration_error"), "<", 0.03),
            margin(
                f"{name}: log loss, against a constant's", found.mean("log_loss"), "<", constant
            ),
        ]
    lines = []
    for name in COVERED:
        found = rows.where(job=name, model="gpuelm", split=tuple(range(5)))
        overall, fifths = (
            found.mean("coverage"),
            np.mean(found.values("fifths") or [[math.nan] * 5], axis=0),
        )
        lines.append([name, *(show(part, ".1%") for part in (overall, *fifths))])
        verdicts += [
            share(f"{name}: coverage's distance from 90%", abs(overall - 0.9), "≤", 0.03),
            share(f"{name}: coverage of the worst fifth", fifths.min(), "≥", 0.83),
        ]
    yield "Coverage of 90% intervals over 5 splits, by fifths of the predictions."
    yield table(["set", "all", "lowest", "2nd", "3rd", "4th", "highest"], lines)


def _costs(rows, verdicts):
    lines = []
    cases = [(name, "gpuelm-fixed", "≤", 4) for name in COSTED] + [(FEW_ROWS, "mlp", "<", 1 / 3)]
    for name, other, relation, bound in cases:
        default, against = (rows.least("seconds", cost=name, model=m) for m in ("gpuelm", other))
        lines.append([name, show(default), other, show(against)])
        verdicts.append(target(f"{name}: time over {other}", default / against, relation, bound))
    yield table(["set", "default fit, seconds", "against", "seconds"], lines)


def report(rows):
    verdicts = []
    for part in _scores, _uncertainty, _costs:
        yield from part(rows, verdicts)
    yield targets(verdicts)
