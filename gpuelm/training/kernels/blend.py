"""Several models as one, weighted by their out-of-sample outputs."""

from dataclasses import replace
from functools import reduce

import numpy as np
from scipy.optimize import nnls

from gpuelm.linalg.problem import HeldOut
from gpuelm.training.state import Model

# A model with less of the weight than this is not worth its time at prediction.
_LEAST_SHARE = 0.03
# The weights are pulled towards equal ones as if by so many rows.
_PRIOR_ROWS = 1.0


def _on_common_rows(found: list[HeldOut]) -> list[HeldOut]:
    backend = found[0].backend
    positions = backend.fetch(*(outputs.positions for outputs in found))
    if all(np.array_equal(own, positions[0]) for own in positions):
        return found
    common, aligned = reduce(np.intersect1d, positions), []
    for outputs, own in zip(found, positions, strict=True):
        index = backend.upload(np.intersect1d(own, common, return_indices=True)[1])
        parts = outputs.targets, outputs.outputs, outputs.weight, outputs.positions
        aligned.append(HeldOut(backend, *(backend.take(part, index) for part in parts)))
    return aligned


def _weights(found: list[HeldOut], is_apart: bool) -> np.ndarray:
    """Each model's weight in each output, (M, K): at least 0, and adding up to 1."""
    first, backend, count = found[0], found[0].backend, len(found)
    xp, n_outputs = backend.xp, first.targets.shape[1]
    if not len(first):
        return np.full((count, n_outputs), 1 / count)
    errors = xp.stack([(outputs.outputs - outputs.targets).T for outputs in found], axis=1)
    size = xp.max(xp.abs(errors), axis=(1, 2) if is_apart else None, keepdims=True)
    errors *= xp.sqrt(first.weight / xp.max(first.weight)) / backend.nonzero_or_one(size)
    grams, weights = backend.to_host(errors @ errors.mT), []
    for gram in grams if is_apart else [grams.sum(axis=0)]:
        gram = gram / (np.trace(gram) or 1)
        gram += (_PRIOR_ROWS / len(first) * gram.diagonal().min() + 1e-12) * np.eye(count)
        # The least wᵀ G w with Σw = 1 is along the least of ‖Tᵀ w - T⁻¹ 1‖, for G = T Tᵀ.
        T = np.linalg.cholesky(gram)
        w = nnls(T.T, np.linalg.solve(T, np.ones(count)))[0]
        w[w < _LEAST_SHARE * w.sum()] = 0
        weights.append(w / w.sum())
    return np.broadcast_to(np.transpose(weights), (count, n_outputs))


def blend(members: list[tuple[Model, HeldOut]], is_apart: bool) -> tuple[Model, HeldOut]:
    """The members share their first stages, and any links. Outputs that are judged `is_apart`
    each have their own weights."""
    found = _on_common_rows([outputs for _, outputs in members])
    weights, backend = _weights(found, is_apart), found[0].backend
    outputs = sum(each.outputs * backend.upload(w) for each, w in zip(found, weights, strict=True))
    kept = [(model, w) for (model, _), w in zip(members, weights, strict=True) if w.any()]
    layers = [model.layer for model, _ in kept]
    layer = replace(
        max(layers, key=lambda layer: layer.direct_links),
        groups=sum((layer.groups for layer in layers), ()),
        branches=sum((layer.branches or ((),) * len(layer.groups) for layer in layers), ()),
        dtype=max(layer.dtype for layer in layers),
    )
    coef, start = np.zeros((weights.shape[1], layer.n_columns)), 0
    for model, w in kept:
        n, own = model.layer.n_nodes, w[:, None] * model.coef
        coef[:, start : (start := start + n)] = own[:, :n]
        coef[:, layer.n_nodes : layer.n_nodes + own.shape[1] - n] += own[:, n:]
    intercept = np.sum([w * model.intercept for model, w in kept], axis=0)
    layer = layer if any(layer.branches) else replace(layer, branches=())
    return replace(kept[0][0], layer=layer, coef=coef, intercept=intercept), replace(
        found[0], outputs=outputs
    )
