"""Small ridge models on the host, which steer the drawing of the real nodes."""

from dataclasses import dataclass

import numpy as np

from gpuelm.backend.cpu import CPU
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.sampler import Examples, NodeSampler, Sensitivity
from gpuelm.hidden.scaling import Scaler
from gpuelm.linalg.arrays import ArrayProblem
from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.problem import Solution
from gpuelm.planner.shape import Options, Shape

PILOT_NODES = 256
_PILOT_GAIN = 2.0
# Directions are drawn as Mᵖ z. At p = 1/2 they would trust the first model's gradients fully.
_POWER = 0.4


@dataclass(frozen=True, eq=False)
class Pilot:
    H: np.ndarray
    solution: Solution


def fit_pilot(
    examples: Examples, groups: list[Nodes], links: np.ndarray | None = None, first_judge: int = 0
) -> Pilot:
    """Ridge regression with the alpha of least leave-one-out error from row `first_judge` on."""
    Z, Y = examples.Z, examples.Y
    assert Y is not None
    n_nodes = sum(group.size for group in groups)
    H = np.empty((len(Z), n_nodes + (0 if links is None else links.shape[1])), Z.dtype)
    start = 0
    for group in groups:
        CPU.features(
            Z, CPU.load_nodes(group.arrays, Z.dtype.name), H[:, start : start + group.size]
        )
        start += group.size
    if links is not None:
        H[:, n_nodes:] = links
    shape = Shape(len(Z), H.shape[1], Y.shape[1], True, Z.dtype.name)
    problem = ArrayProblem(CPU, H - H.mean(axis=0), Y, shape, examples.weight, first_judge)
    return Pilot(H, solve_direct(problem, Options()))


def find_sensitivity(examples: Examples, scaler: Scaler, n_nodes: int, seed: int) -> Sensitivity:
    """Average the outer product M of a pilot model's input gradients, and take a root of it.

    The gradient at row i is ``W (slopesᵢ * coef)``, so ``M = W C Wᵀ`` with a C of the nodes' size.
    """
    nodes = draw_nodes(
        NodeSampler("normal", scaler, examples),
        "sigmoid",
        n_nodes,
        np.random.default_rng([seed, 2]),
    ).with_gain(_PILOT_GAIN)
    pilot = fit_pilot(examples, [nodes])
    coef, outputs = pilot.solution.coef[:, :-1], pilot.solution.held_out
    coef = coef / (np.abs(coef).max() or 1.0)
    slopes = pilot.H * (1 - pilot.H) * np.sqrt(examples.weight, dtype=pilot.H.dtype)[:, None]
    Q, R = np.linalg.qr(nodes.arrays.matrix)
    values, vectors = np.linalg.eigh(R @ ((slopes.T @ slopes) * (coef.T @ coef)) @ R.T)
    values = np.maximum(values / values[-1], 0) if values[-1] > 0 else np.ones_like(values)
    # The symmetric root, unlike the eigenvectors, is unique: rounding cannot change the nodes.
    root = (vectors * values**_POWER) @ vectors.T
    importance = np.sqrt(((Q @ vectors) ** 2 @ values) * examples.variance)
    errors = np.ones(len(examples))
    if len(outputs) == len(examples):
        errors = np.linalg.norm(outputs.targets - outputs.outputs, axis=1)
    return Sensitivity(
        Q @ root / np.linalg.norm(root),
        importance if importance.any() else np.ones(len(importance)),
        errors + (errors.mean() or 1.0),
    )
