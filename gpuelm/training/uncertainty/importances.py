"""How much each column moves a model's outputs: its mean absolute gradient, times its spread.

The gradients are taken between pairs of sampled rows. On the rows themselves they would miss a
step, such as that between a flag's two values.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Survey
from gpuelm.hidden.derivatives import Derivatives
from gpuelm.hidden.stages import Chain, dense
from gpuelm.planner.budget import Budget
from gpuelm.planner.rows import gradient_rows
from gpuelm.prediction.state import Model
from gpuelm.training.inputs.targets import TargetScaler


def find_importances(
    model: Model, survey: Survey, targets: TargetScaler, budget: Budget
) -> np.ndarray | None:
    """One share for each column of a table. A model that ignores them all gives equal shares."""
    if model.layer.n_channels:
        return None
    layer, coder, rng = model.layer, model.layer.coder, np.random.default_rng(0)
    sample = survey.sample.head(gradient_rows(layer.n_inputs, layer.n_nodes, budget))
    coding = layer.filling().stages[:1] if coder or survey.columns.missing.any() else ()
    X, n_rows = Chain(coding)(sample.X), sample.n_rows
    others = X[rng.permutation(n_rows)]
    between = X + rng.random((n_rows, 1)) * (others - X)
    # Each row takes a random signed sum of the scaled outputs.
    weights = model.coef / np.reshape(targets.unit, (-1, 1))
    size = np.abs(weights).max() or 1
    weights /= size
    if len(weights) > 1:
        weights = rng.choice([-1.0, 1.0], (n_rows, len(weights))) @ weights
    after_coding = replace(layer, stages=layer.stages[1:] if coder else layer.stages)
    with np.errstate(all="ignore"):
        (G,) = Derivatives(after_coding, CPU, "float32").gradients(between, [weights])
        slopes = np.average(np.abs(G), axis=0, weights=sample.represented_weight)
        Z, scale = layer.scaler.apply(X, np).clip(-1e100, 1e100), layer.scaler.scale
        if layer.scaler.kind == "robust":
            Z = np.clip(Z - Z.clip(-5.0, 5.0).mean(axis=0), -5.0, 5.0)
        # So few rows may miss a rare flag or word altogether, but the survey has not.
        spreads, known = Z.std(axis=0), layer.real_values(survey).columns.std
        known = known[coder.quantities if coder else ...]
        n = len(known)
        spreads[:n] = np.maximum(spreads[:n], np.minimum(known / scale[:n], 1.0))
        effects = np.nan_to_num(slopes * scale * spreads, posinf=0)
    sources = [layer.sources]
    for table in layer.effects:
        by_row = table.apply(dense(sample.X, CPU), np) / targets.unit
        effects = np.append(effects, np.linalg.norm(by_row.std(axis=0)) / size)
        sources.append(np.array([table.column]))
    effects /= effects.max() or 1
    if coder:
        effects = np.sqrt(np.bincount(np.concatenate(sources), effects**2, len(coder.complete)))
    return effects / effects.sum() if effects.any() else np.full(len(effects), 1 / len(effects))
