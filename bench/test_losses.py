"""Each loss beside the squared-error fit, and Poisson beside ``PoissonRegressor``, in turns."""

from functools import partial

import numpy as np
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance

from bench import fixed
from bench.tables import margin, show, table, target, targets
from bench.tasks import QUICK_NODES, QUICK_ROWS, draw_nodes, friedman_rows, hidden_matrix
from bench.timing import in_turns
from gpuelm import ELMRegressor

LOSSES = "huber", "quantile", "poisson"


def _job(quick):
    X, y = friedman_rows(QUICK_ROWS if quick else 100_000)
    counts = np.random.default_rng(0).poisson(np.exp(1 + y / 2)).astype(float)
    return X, y, counts, QUICK_NODES if quick else 1000


def test_gpuelm_defaults(record, quick):
    X, y, counts, n_hidden = _job(quick)
    fits = {
        loss: partial(
            ELMRegressor(
                n_hidden, loss=loss, quantile=0.9, device="cpu", verbose=False, random_state=0
            ).fit,
            X,
            counts if loss == "poisson" else y,
        )
        for loss in ("squared_error", *LOSSES)
    }
    times = in_turns(fits, 1 if quick else 5)
    record(job="defaults", **{loss: np.median(own) for loss, own in times.items()})


def test_poisson(record, quick):
    """The peer is handed H, and the loosest tolerance at which it reaches our objective."""
    X, _, counts, n_hidden = _job(quick)
    ours = fixed.ours(nodes := draw_nodes(X, n_hidden), loss="poisson").fit(X, counts)
    H = hidden_matrix(X, nodes)

    def objective(model):
        deviance = mean_poisson_deviance(counts, np.exp(H @ model.coef_ + model.intercept_))
        return deviance + fixed.ALPHA * model.coef_ @ model.coef_ / len(H)

    fits, gaps = {"gpuelm": partial(ours.fit, X, counts)}, {}
    for solver in "lbfgs", "newton-cholesky":
        peer = PoissonRegressor(
            alpha=fixed.ALPHA / len(H), solver=solver, max_iter=10**4, warm_start=True
        )
        for tol in 10.0 ** -np.arange(1, 7, 0.5):
            gaps[solver] = objective(peer.set_params(tol=tol).fit(H, counts)) / objective(ours) - 1
            if gaps[solver] < 1e-3:
                break
        fits[solver] = partial(peer.set_params(warm_start=False).fit, H, counts)
    times = in_turns(fits, 1 if quick else 2)
    record(job="poisson", gap=min(gaps.values()), **{name: min(own) for name, own in times.items()})


def report(rows):
    squared, ours = rows.least("squared_error"), rows.least("gpuelm")
    names = "squared_error", *LOSSES, "gpuelm", "lbfgs", "newton-cholesky"
    yield table(["fit", "seconds"], [[name, show(rows.least(name))] for name in names])
    yield targets(
        [
            *(
                target(f"{name} over squared error", rows.least(name) / squared, "≤", 4)
                for name in LOSSES
            ),
            *(target(f"speed over {name}", rows.least(name) / ours, "≥", 5) for name in names[-2:]),
            margin("their objective above ours", rows.least("gap"), "≥", -0.001),
        ]
    )
