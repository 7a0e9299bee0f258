"""How much each column moves a model's outputs: its mean absolute gradient, times its spread.

The gradients are taken between pairs of sampled rows. On the rows themselves they would miss a
step, such as that between a flag's two values.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import Backend
from gpuelm.data import Survey
from gpuelm.hidden.derivatives import Derivatives
from gpuelm.hidden.stages import Chain
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import gradient_rows
from gpuelm.training.state import Model


def find_importances(model: Model, survey: Survey, backend: Backend, budget: Budget) -> np.ndarray:
    """One share for each column. A model that ignores them all gives equal shares."""
    layer, xp, rng, coder = model.layer, backend.xp, np.random.default_rng(0), model.layer.coder
    sample = survey.sample.head(gradient_rows(layer.n_inputs, layer.n_nodes, budget)).on(backend)
    coding = layer.stages[:1] if coder else ()
    if not coder and survey.columns.missing.any():
        coding = layer.filling().stages[:1]
    X, n_rows = Chain(coding, backend)(sample.X)[0], sample.n_rows
    others = backend.take(X, backend.upload(rng.permutation(n_rows)))
    between = X + backend.upload(rng.random((n_rows, 1))) * (others - X)
    # Each row takes a random mix of the outputs, in units of their spreads.
    coef = model.coef
    if sample.coding.kind == "regression" and model.link == "identity" and len(coef) > 1:
        coef = coef * survey.sample.targets[1][:, None]
    weights = backend.upload(coef / (np.abs(coef).max() or 1))
    if len(coef) > 1:
        weights = backend.upload(rng.choice([-1.0, 1.0], (n_rows, len(coef)))) @ weights
    bare, shares = replace(layer, stages=layer.stages[bool(coder) :]), sample.represented_weight
    shares, scale = shares / xp.sum(shares), layer.scaler.scale
    with np.errstate(all="ignore"):
        (G,) = Derivatives(bare, backend, "float32").gradients(between, [weights])
        Z = xp.clip(Chain((layer.scaler,), backend)(X)[0], -1e100, 1e100)
        Z = (
            xp.clip(Z - xp.mean(xp.clip(Z, -5.0, 5.0), axis=0), -5.0, 5.0)
            if layer.scaler.kind == "robust"
            else Z
        )
        slopes, spreads = backend.fetch(shares @ xp.abs(G), xp.std(Z, axis=0))
        if not coder:  # so few rows may miss a rare word altogether
            spreads = np.maximum(spreads, np.minimum(survey.columns.std / scale, 1 / n_rows**0.5))
        effects = np.nan_to_num(slopes * scale * spreads, posinf=0)
    effects /= effects.max() or 1
    if coder:
        effects = np.sqrt(np.bincount(coder.sources, effects**2, len(coder.complete)))
    return effects / effects.sum() if effects.any() else np.full(len(effects), 1 / len(effects))
