"""Kernel pilots on the sample, and the choice of a kernel's width by them."""

from functools import cache

import numpy as np

from gpuelm.backend import CPU
from gpuelm.hidden.nodes import RadialNodes
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import Scaler
from gpuelm.linalg.norm import factor_of
from gpuelm.planner.kernels import kernel_pilot_size
from gpuelm.training.inputs.prepare import Inputs, can_compare_pilots, examples_of
from gpuelm.training.job import Job
from gpuelm.training.selection.pilots import Pilot, clear_winner, fit_pilot, node_outputs
from gpuelm.training.selection.validation import Validation

GAUSSIAN = "rbf"
#: Where a search for alpha starts, for a kernel of size 1 and rows of weight 1.
USUAL_RIDGE = 0.2
# The search for a width goes at most this many steps of √2, and each must gain a standard error.
_MOST_STEPS, _EVIDENCE = 12, 1.0


def distinct_rows(Z: np.ndarray) -> np.ndarray:
    """The ascending positions of the rows that equal no earlier one."""
    direction = np.random.default_rng(0).standard_normal((Z.shape[1], 1))
    keys = np.sum(np.ascontiguousarray(Z.T) * direction, axis=0)  # adds in one order for all rows
    return np.sort(np.unique(keys, return_index=True)[1])


def nodes_at(kernel: str, centers: np.ndarray, width: float) -> RadialNodes:
    centers = np.asfortranarray(centers, np.float64)
    return RadialNodes(kernel, centers, np.full(len(centers), width))


def fit_kernel_pilot(
    job: Job, examples: Examples, Z: np.ndarray, nodes: RadialNodes
) -> tuple[Pilot, np.ndarray]:
    """A pilot under the kernel norm, and its H. Z, in float32, replaces the examples' own."""
    (H,) = node_outputs(job.backend, Z, [nodes])
    T = factor_of(CPU, nodes.kernel_matrix(CPU), "float32")
    first_tested, outputs = examples.first_tested, job.settings.options.outputs
    whitened = CPU.solve_triangular(T, H)
    pilot = fit_pilot([whitened], examples.Y, examples.pilot_weight, first_tested, outputs)
    coef = CPU.solve_triangular(T, pilot.coef.astype(np.float32), transposed=True)
    return pilot._replace(coef=coef), H


def choose_width(job: Job, inputs: Inputs, validation: Validation, scaler: Scaler) -> float:
    """From the rows' usual distance, step by 2 and then √2 while a pilot's error clearly falls."""
    spec = job.settings.layer
    n_rows, n_centers = kernel_pilot_size(inputs.n_inputs, job.source.coding.n_outputs, job.budget)
    sample, splits = validation.in_halves(inputs.coded.sample.head(n_rows))
    examples = examples_of(inputs, scaler, sample, job.seed, splits)[0]
    usual = float(2 * examples.variance.sum() or 1) ** 0.5
    if not can_compare_pilots(inputs, n_rows):
        return usual / 2
    Z = examples.Z.astype(np.float32)
    centers = Z[distinct_rows(examples.Z)[:n_centers]]

    @cache
    def squares(step: int) -> np.ndarray:
        nodes = nodes_at(spec.activations[0], centers, usual * 2 ** (step / 2))
        return fit_kernel_pilot(job, examples, Z, nodes)[0].squares

    def best_of(*steps: int) -> int:
        return steps[clear_winner(CPU.map(squares, steps), _EVIDENCE)]

    # Nodes that are far too wide all predict the mean, and show no way down.
    best = best_of(0, -2, 2, -5)
    for stride in 2, 1:
        before = None
        while best != before and abs(best) < _MOST_STEPS:
            before, best = best, best_of(best, best - stride, best + stride)
    # More rows and centres than the pilots have resolve finer detail.
    larger = min(spec.n_hidden / n_centers, inputs.survey.columns.count / len(examples))
    return usual * 2 ** (best / 2) / max(1.0, larger) ** 0.25
