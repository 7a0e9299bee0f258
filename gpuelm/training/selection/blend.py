"""Several models as one, weighted by their out-of-sample outputs."""

from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from gpuelm.linalg.convex.losses import Loss, inverse_log
from gpuelm.prediction.state import Model
from gpuelm.training.readout.result import HeldOut

# A model with less of the weight than this is not worth its time at prediction.
_LEAST_SHARE = 0.07
# The weights are pulled towards equal ones as if by so many rows.
_PRIOR_ROWS = 10.0


def _weights(errors: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The convex combination, (M,), of least squared error for M models' `errors`, (M, m, K)."""
    count = len(errors)
    if not len(weight):
        return np.full(count, 1 / count)
    errors = errors * (np.sqrt(weight / weight.max())[:, None] / (np.abs(errors).max() or 1))
    gram = np.tensordot(errors, errors, ([1, 2], [1, 2]))
    gram /= np.trace(gram) or 1
    gram += (_PRIOR_ROWS / len(weight) * gram.diagonal().min() + 1e-12) * np.eye(count)
    # With G = T Tᵀ, the w ≥ 0 that minimises ‖Tᵀ w - T⁻¹ 1‖ is a multiple of the one that minimises
    # wᵀ G w under Σw = 1.
    T = np.linalg.cholesky(gram)
    w = nnls(T.T, np.linalg.solve(T, np.ones(count)))[0]
    w[w < _LEAST_SHARE * w.sum()] = 0
    return w / w.sum()


def _weights_for_loss(outputs: np.ndarray, rows: HeldOut, loss: Loss) -> np.ndarray:
    """For M models' `outputs`, (M, m, K), before any exponential. The weight is dealt out in equal
    parts, each to the model with which the loss so far is least (Caruana and others, 2004)."""
    counts = np.zeros(len(outputs))
    loss = loss.for_residuals(float(np.median(np.abs(rows.targets - outputs[0]))) or 1.0)
    for n_parts in range(1, int(1 / _LEAST_SHARE) + 1):
        blends = (np.tensordot(counts, outputs, 1) + outputs) / n_parts
        errors = loss.exact(np, rows.targets, blends).sum(axis=2) @ rows.weight
        counts[np.argmin(errors)] += 1
    return counts / counts.sum()


def weigh(
    members: list[HeldOut], by_output: bool, loss: Loss | None = None
) -> tuple[np.ndarray, HeldOut]:
    """M models' weights, (M, K) or (M, 1), and the out-of-sample outputs of their blend."""
    n_rows = min(len(held_out.weight) for held_out in members)
    common = members[0].at(slice(n_rows))
    outputs = np.stack([held_out.on_link_scale(loss).outputs[:n_rows] for held_out in members])
    is_known = np.isfinite(outputs).all(axis=(0, 2))
    rows, weights = common.at(is_known), []
    for columns in np.split(np.arange(outputs.shape[2]), outputs.shape[2] if by_output else 1):
        own, targets = outputs[:, is_known][..., columns], rows.targets[:, columns]
        if loss and len(targets):
            weights.append(_weights_for_loss(own, rows._replace(targets=targets), loss))
        else:
            weights.append(_weights(own - targets, rows.weight))
    blended = np.sum(outputs * np.transpose(weights)[:, None, :], axis=0)
    blended = inverse_log(np, blended) if loss and loss.link == "log" else blended
    return np.transpose(weights), common._replace(outputs=blended)


def weighted_sum(models: list[Model], weights: np.ndarray) -> Model:
    """One model for M that share their first stages and any links, with weights (M, K or 1)."""
    kept = [(model, w) for model, w in zip(models, weights, strict=True) if w.any()]
    linked = [model.layer for model in models if model.layer.direct_links]
    layers = [model.layer for model, _ in kept]
    layer = replace(
        (linked + layers)[0],  # extrapolation needs links, even of weight 0
        groups=tuple(group for layer in layers for group in layer.groups),
        dtype=max(model.layer.dtype for model in models),
    )
    coef, start = np.zeros((len(models[0].coef), layer.n_columns)), 0
    for model, w in kept:
        on_nodes, on_links = np.hsplit(w[:, None] * model.coef, [model.layer.n_nodes])
        coef[:, start : start + model.layer.n_nodes] = on_nodes
        coef[:, layer.n_nodes : layer.n_nodes + on_links.shape[1]] += on_links
        start += model.layer.n_nodes
    intercept = np.sum([w * model.intercept for model, w in kept], axis=0)
    return replace(kept[0][0], layer=layer, coef=coef, intercept=intercept)


def blend(
    members: list[tuple[Model, HeldOut]], by_output: bool, loss: Loss | None
) -> tuple[Model, HeldOut]:
    """Each output may have its own weights."""
    weights, blended = weigh([held_out for _, held_out in members], by_output, loss)
    return weighted_sum([model for model, _ in members], weights), blended
