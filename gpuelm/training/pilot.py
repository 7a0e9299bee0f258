"""Small ridge models on the sample, which steer the drawing of the real nodes."""

import numpy as np

from gpuelm.backend import Array
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.sampler import Examples, NodeSampler, Sensitivity
from gpuelm.hidden.scaling import Scaler
from gpuelm.linalg.batch import solve_batch
from gpuelm.planner.shape import Options

_PILOT_GAIN = 2.0
# Directions are drawn as Mᵖ z. At p = 1/2 they would trust the pilot's gradients fully.
_POWER = 0.4


def pilot_blocks(examples: Examples, layers: list[list[Nodes]], links: Array | None) -> Array:
    """For ``solve_batch``: each layer's outputs, then the links, and room for the targets."""
    backend, Z, dtype = examples.backend, examples.Z, examples.backend.dtype_of(examples.Z)
    assert examples.Y is not None
    n_nodes = sum(group.size for group in layers[0])
    n = n_nodes + (0 if links is None else links.shape[1])
    blocks = backend.empty((len(layers), len(examples), n + 1 + examples.Y.shape[1]), dtype)
    for i, groups in enumerate(layers):
        start = 0
        for group in groups:
            out = blocks[i, :, start : (start := start + group.size)]
            backend.features(Z, backend.load_nodes(group.arrays, dtype), out)
    if links is not None:
        blocks[..., n_nodes:n] = backend.cast(links, dtype)
    return blocks


def find_sensitivity(
    examples: Examples, scaler: Scaler, n_nodes: int, options: Options
) -> Sensitivity:
    """Average the outer product M of a pilot model's input gradients, and take a root of it.

    The gradient at row i is ``W (slopesᵢ * coef)``, so ``M = W C Wᵀ`` with a C of the nodes' size.
    """
    backend, xp, rng = (
        examples.backend,
        examples.backend.xp,
        np.random.default_rng([options.seed, 2]),
    )
    sampler, positive = NodeSampler("normal", scaler, examples), backend.nonzero_or_one
    nodes = draw_nodes(sampler, "sigmoid", n_nodes, rng).with_gain(_PILOT_GAIN)
    blocks = pilot_blocks(examples, [[nodes]], None)
    slopes = blocks[0, :, :n_nodes] * (1 - blocks[0, :, :n_nodes])
    slopes *= xp.astype(xp.sqrt(examples.weight)[:, None], slopes.dtype)
    first, options = examples.half if examples.splits else 0, Options(outputs=options.outputs)
    coef, squares = solve_batch(backend, blocks, examples.Y, examples.pilot_weight, first, options)
    if first:  # only some rows have an error, so all count as equally difficult
        squares = examples.weight[None, :]
    coef = coef[0, :, :-1] / positive(xp.max(xp.abs(coef[0, :, :-1])))
    Q, R = xp.linalg.qr(nodes.arrays.matrix)
    C = backend.zeros((n_nodes, n_nodes), backend.dtype_of(slopes))
    backend.syrk(slopes, C)
    C = backend.cast(backend.symmetric(C), "float64") * (coef.T @ coef)
    values, vectors = backend.eigh(R @ C @ R.T, check=False)
    values = xp.where(values[-1] > 0, xp.maximum(values / positive(values[-1]), 0.0), 1.0)
    # The symmetric root, unlike the eigenvectors, is unique: rounding cannot change the nodes.
    root = (vectors * values**_POWER) @ vectors.T
    importance = xp.sqrt(((Q @ vectors) ** 2 @ values) * examples.variance)
    if (together := examples.together) is not None:  # a column's inputs add up to its importance
        importance *= xp.sqrt(together @ importance**2) / positive(together @ importance)
    errors = xp.where(xp.any(xp.isnan(squares)), 1.0, xp.sqrt(squares[0, :] / examples.weight))
    importance = xp.where(xp.any(importance > 0), importance, 1.0)
    root = Q @ root / xp.sqrt(xp.sum(root**2))
    return Sensitivity(root, importance, errors + positive(xp.mean(errors)))
