"""Pilots: small ridge models on the sample, which steer the drawing of the real nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuelm.backend import CPU, Backend
from gpuelm.hidden.nodes import Nodes, draw_nodes
from gpuelm.hidden.sampler import NodeSampler, Sensitivity
from gpuelm.linalg.direct.dual import solve_dual
from gpuelm.linalg.direct.spectrum import Path, Spectrum
from gpuelm.linalg.errors import Errors
from gpuelm.linalg.leverage import left_out
from gpuelm.linalg.problem import StoredProblem
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.budget import Budget
from gpuelm.planner.costs import pilot_backend
from gpuelm.planner.memory import square_bytes
from gpuelm.planner.shape import Options, Outputs, Shape
from gpuelm.training.inputs.prepare import Inputs, examples_of
from gpuelm.training.inputs.targets import fit_target_scaler, median_size
from gpuelm.training.job import Job

_PILOT_GAIN = 2.0
# Directions are drawn as Mᵖ z. At p = 1/2 they would trust the pilot's gradients fully.
_POWER = 0.4
#: If any row has the leverage 1, and so no leave-one-out error, all rows get this error.
_UNKNOWN_ERROR = 1e30
# A robust pilot is fitted `_CLIP_ROUNDS` times, with residuals clipped at `_CLIP` median sizes.
_CLIP, _CLIP_ROUNDS = 5.0, 3


class Pilot(NamedTuple):
    """``H @ coef.T + intercept``, with `coef` (K, n), and the tested rows' weighted squared
    leave-one-out errors. `alpha` is the least of the outputs' ridges."""

    coef: np.ndarray
    intercept: np.ndarray
    squares: np.ndarray
    alpha: float


class Line(NamedTuple):
    """A linear ridge model of m weighted rows, whose hat matrix is ``P = U diag(shrinkage) Uᵀ``.

    The `basis` U, (m, r), is orthonormal, and orthogonal to the intercept's column.
    """

    basis: np.ndarray
    shrinkage: np.ndarray
    #: P's diagonal, (m,).
    leverages: np.ndarray
    ridge: float
    error: float

    def eliminate(self, block: np.ndarray) -> np.ndarray:
        """Replace the block B by ``(I - P) B``. Return the rows that its Gram matrix then lacks.

        Nodes that are solved together with the line have the Gram matrix ``Bᵀ (I - P) B``.
        """
        U, p = (array.astype(block.dtype) for array in (self.basis, self.shrinkage[:, None]))
        along = U.T @ block
        block -= U @ (p * along)
        return np.sqrt(p * (1 - p)) * along


def node_outputs(backend: Backend, Z: np.ndarray, groups: Sequence[Nodes]) -> list[np.ndarray]:
    """Each group's outputs, in Z's dtype on the host. Only a large product goes to `backend`."""
    backend = pilot_backend(backend, 2.0 * Z.size * sum(group.size for group in groups))
    with backend.active():
        dtype, Z = Z.dtype.name, backend.upload(Z)
        return [backend.to_host(group.on(backend, dtype).outputs(Z)) for group in groups]


def _sigmoid_nodes(
    backend: Backend, sampler: NodeSampler, n_nodes: int, seed: list[int]
) -> tuple[Nodes, np.ndarray]:
    """Sigmoid nodes, and their outputs on the sampler's examples, (m, n_nodes)."""
    rng = np.random.default_rng(seed)
    nodes = draw_nodes(sampler, "sigmoid", n_nodes, rng).with_gain(_PILOT_GAIN)
    return nodes, node_outputs(backend, sampler.examples.Z, [nodes])[0]


def pilot_problem(
    columns: Sequence[np.ndarray], Y: np.ndarray, weight: np.ndarray, first_tested: int
) -> tuple[StoredProblem, np.ndarray]:
    """The problem of these columns, centred and in the first one's dtype, and their means."""
    dtype, n = columns[0].dtype.name, sum(part.shape[1] for part in columns)
    block = np.concatenate([*columns, np.ones((len(Y), 1)), Y], axis=1, dtype=dtype)
    means = block[:, :n].mean(axis=0)
    block[:, :n] -= means
    block *= np.sqrt(weight, dtype=dtype)[:, None]
    shape = Shape(len(Y), n, Y.shape[1], True, dtype)
    budget = Budget(8 * (block.nbytes + square_bytes(shape)))
    return StoredProblem(CPU, block, shape, budget, weight, first_tested), means


def fit_pilot(
    columns: Sequence[np.ndarray],
    Y: np.ndarray,
    weight: np.ndarray,
    first_tested: int = 0,
    outputs: Outputs = Outputs.EACH,
    *,
    line: Line | None = None,
    alphas: np.ndarray | None = None,
) -> Pilot:
    """Ridge regression at the alpha of least leave-one-out error on the rows from `first_tested`.

    Unless the outputs are pooled, each has its own alpha. One that is best left constant gets 0s.
    A `line` is solved together with the columns, but is no part of the returned weights. `alphas`
    are falling ridges to choose among.
    """
    is_wide = len(Y) <= sum(part.shape[1] for part in columns)
    if is_wide and line:  # the N×N form cannot take a line, and leverages near 1 need float64
        columns = [part.astype(np.float64) for part in columns]
    problem, means = pilot_problem(columns, Y, weight, first_tested)
    shape, rows = problem.shape, problem.validation_rows(len(Y))
    outputs = Outputs.POOLED if outputs is Outputs.POOLED else Outputs.EACH
    if is_wide and line is None and alphas is None:
        solution = solve_dual(problem, Options(outputs=outputs))
        assert solution.coef is not None and solution.curve is not None
        coef, ridges, largest = solution.coef, solution.ridges, solution.curve["alpha"][-1]
        squares = rows.weight[: len(solution.residuals)] * np.mean(solution.residuals**2, axis=1)
    else:
        gram, leverage = np.zeros((shape.width,) * 2, shape.dtype), np.zeros(1)
        if line:
            CPU.syrk(line.eliminate(problem.matrix), gram)
            leverage = line.leverages[first_tested:, None]
        CPU.syrk(problem.matrix, gram)
        spectrum = Spectrum.of(CPU, gram, shape)
        largest, *grid = spectrum.alphas()
        every_other = grid[::-2][::-1]
        tried = np.r_[largest, every_other if alphas is None else np.maximum(alphas, grid[-1])]
        filters = spectrum.filters(tried)
        path = Path(spectrum, problem.matrix[first_tested:], filters)
        squares = path.squares(slice(0, shape.n_targets), outputs)
        squares *= left_out(1.0, path.leverages() + leverage, shape.dtype) ** 2
        best = Errors.of(rows, squares).best()
        coef, ridges = spectrum.coef(filters[best]), tried[best]
        squares = squares[np.arange(len(best)), :, best].mean(axis=0)
    weights = coef[:, :-1] * (ridges < largest)[:, None]
    squares = np.full(len(squares), _UNKNOWN_ERROR) if np.isnan(squares).any() else squares
    return Pilot(weights, coef[:, -1] - weights @ means, squares, float(ridges.min()))


def clear_winner(squares: Sequence[np.ndarray], std_errors: float) -> int:
    """The candidate of least error among those that beat the first by so many standard errors, in a
    paired test on the rows' `squares`. If none does, 0."""
    gains = squares[0] - np.array(squares)
    mean, std_error = gains.mean(axis=1), gains.std(axis=1) / gains.shape[1] ** 0.5
    return int(np.argmax(np.where(mean > std_errors * std_error, mean, 0.0)))


def find_sensitivity(
    backend: Backend, sampler: NodeSampler, n_nodes: int, options: Options
) -> Sensitivity:
    """Average the outer product M of a pilot's input gradients, and take a root of it.

    The pilot's nodes come from `sampler`. Its gradient at row i is ``W (slopesᵢ * coef)``, so
    ``M = W C Wᵀ`` for a small C, (L, L).
    """
    examples = sampler.examples
    nodes, H = _sigmoid_nodes(backend, sampler, n_nodes, seed=[options.seed, 2])
    first_tested = examples.first_tested
    pilot = fit_pilot([H], examples.Y, examples.pilot_weight, first_tested, options.outputs)
    coef = pilot.coef / (np.abs(pilot.coef).max() or 1)
    slopes = 1 - H
    slopes *= H
    slopes *= np.sqrt(examples.weight, dtype=H.dtype)[:, None]
    C = np.zeros((n_nodes, n_nodes), H.dtype)
    CPU.syrk(slopes, C)
    C = CPU.symmetric(C) * (coef.T @ coef)
    Q, R = np.linalg.qr(nodes.arrays.matrix)
    values, vectors = np.linalg.eigh(R @ C @ R.T)
    values = np.maximum(values / values[-1], 0.0) if values[-1] > 0 else np.ones_like(values)
    # The symmetric root, unlike the eigenvectors, is unique: rounding cannot change the nodes.
    root = (vectors * values**_POWER) @ vectors.T
    importance = np.sqrt(((Q @ vectors) ** 2 @ values) * examples.variance)
    if examples.together is not None:  # a category's inputs add up to its own importance
        total = nonzero_or_one(examples.together @ importance)
        importance *= np.sqrt(examples.together @ importance**2) / total
    # With groups only some rows have an error, so all count as equally difficult.
    errors = np.ones(len(H)) if first_tested else np.sqrt(pilot.squares / examples.weight)
    return Sensitivity(
        root=Q @ root / np.linalg.norm(root),
        importance=importance if importance.any() else np.ones_like(importance),
        difficulty=errors + (errors.mean() or 1),
    )


def clipped(residuals: np.ndarray) -> np.ndarray:
    limit = _CLIP * median_size(residuals)
    return np.clip(residuals, -limit, limit)


def with_surrogate_targets(job: Job, inputs: Inputs, n_rows: int, n_nodes: int) -> Inputs:
    """The inputs with their first sampled rows, and targets whose mean is near the loss's optimum.

    Under a log link they are logarithms. For a robust loss, the residuals of a pilot are clipped,
    and for a quantile also weighted to its side. Several quantiles have a column each.
    """
    loss, sample = job.settings.loss, inputs.coded.sample.head(n_rows)
    assert loss is not None
    Y = inputs.coded.sample.coding.encode(inputs.coded.sample.y)
    center = np.quantile(Y, 0.5, axis=0)
    spread, Y = median_size(Y - center), Y[: sample.n_rows]
    if loss.link == "log":
        Y = np.log(Y.clip(0) + (center.clip(0) + spread) / 2)
    else:
        Y, scaler = (Y - center) / spread, inputs.scalers[-1]
        examples = examples_of(inputs, scaler, sample, job.seed)[0].in_float32()
        n_nodes = min(n_nodes // 2, sample.n_rows // 4)
        sampler = NodeSampler("normal", scaler, examples)
        _, H = _sigmoid_nodes(job.backend, sampler, n_nodes, seed=[job.seed, 5])
        fitted = np.zeros_like(Y)
        for _ in range(_CLIP_ROUNDS):
            pilot = fit_pilot([H], fitted + clipped(Y - fitted), examples.weight)
            fitted = H @ pilot.coef.T + pilot.intercept
        residuals, level = clipped(Y - fitted), np.array(loss.levels)
        Y = fitted + residuals * (1 + (2 * level - 1) * np.sign(residuals))
    sample = replace(sample, y=Y, coding=replace(sample.coding, shape=Y.shape[1:]))
    coded = replace(inputs.coded, sample=sample, target_size=float(np.abs(Y).max()))
    return replace(inputs, coded=coded, targets=fit_target_scaler(coded))
