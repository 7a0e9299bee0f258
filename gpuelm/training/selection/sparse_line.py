"""The linear part for wide sparse inputs, which must stay out of the dense Gram matrix.

It is fitted on its own on the host, and blended with the nodes by their out-of-sample outputs.
"""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU
from gpuelm.data import Rows, Sample, is_on_disk
from gpuelm.hidden.layer import SparseChain
from gpuelm.hidden.scaling import Taper
from gpuelm.linalg.krylov.sparse import cgls
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.lanczos import FOLDS
from gpuelm.planner.memory import sparse_line_bytes
from gpuelm.planner.rows import calibration_rows
from gpuelm.prediction.state import Model
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Job
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.blend import weigh
from gpuelm.training.selection.links import loose_limits, takes_sparse_line
from gpuelm.training.selection.validation import Validation

# The iteration ends once so many steps have not lowered the error by a thousandth.
_PATIENCE = 5


def _rows_to_fit(job: Job, sample: Sample, n_vectors: int) -> tuple[Rows, np.ndarray] | None:
    """All the rows if they are at hand and fit, or else the sample, and its positions in them."""
    per_row = scipy.sparse.csr_array(sample.X).nnz / sample.n_rows
    for rows, positions in (job.source, sample.numbers), (sample.rows, np.arange(sample.n_rows)):
        size = sparse_line_bytes(rows.n_rows, rows.n_features, per_row, n_vectors)
        is_at_hand = isinstance(rows, Rows) and rows.home is CPU and not is_on_disk(rows.X)
        if is_at_hand and job.budget.holds(size):
            return cast(Rows, rows), positions
    return None


def _cross_validated(
    A: Any, Y: np.ndarray, weight: np.ndarray, tested: list[np.ndarray], intercept: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The fit to all rows, at the step of least error on the rows that the other fits leave out.

    `weight`, (N, 1 + folds), is each fit's, and `tested` lists the folds' rows. Returns the
    weights, (d, K), the outputs of the first row, (K,), and those of the tested rows, (m, K).
    """
    K, rows = Y.shape[1], np.concatenate(tested)
    fit = np.repeat(np.arange(1, weight.shape[1]), [len(fold) for fold in tested])
    entries = rows[:, None], K * fit[:, None] + np.arange(K)
    steps = cgls(A, np.tile(Y, weight.shape[1]), np.repeat(weight, K, axis=1), intercept)
    least, last_gain = np.inf, 0
    for step, (x, outputs) in enumerate(steps):
        error = np.sum(weight[rows, 0] @ (Y[rows] - outputs[entries]) ** 2)
        if error < 0.999 * least:
            least, last_gain = error, step
            best = x[:, :K].copy(), outputs[0, :K].copy(), outputs[entries]
        if step >= last_gain + _PATIENCE:
            break
    return best


def with_sparse_line(
    job: Job, inputs: Inputs, validation: Validation, model: Model, held_out: HeldOut
) -> tuple[Model, HeldOut]:
    """The model with direct links, if its inputs are wide and sparse and the links gain."""
    layer, sample, columns = model.layer, inputs.survey.sample, inputs.survey.columns
    is_open = job.settings.layer.direct_links is None and layer.init != "given"
    if not (is_open and layer.scaler.kind and takes_sparse_line(job, inputs)) or layer.direct_links:
        return model, held_out
    is_known = held_out.is_known
    fold = validation.folds(len(is_known), FOLDS)
    n_folds = math.ceil(FOLDS * calibration_rows(0) / max(1, is_known.sum()))
    members = [np.flatnonzero(is_known & (fold == f)) for f in np.unique(fold[is_known])[:n_folds]]
    chosen = _rows_to_fit(job, sample, (1 + len(members)) * len(model.coef))
    if chosen is None or len(members) < min(n_folds, 2):
        return model, held_out
    rows, positions = chosen

    batch, taper = rows.read(0, rows.n_rows), Taper(1.0, loose_limits(layer.scaler, columns))
    linking = SparseChain((layer.scaler, taper), layer.n_inputs)
    zero, A = linking.zero, linking.change(scipy.sparse.csr_array(batch.X))
    # In units of its range, a rare word is penalised as a common one is.
    unit = nonzero_or_one((columns.maximum - columns.minimum) / layer.scaler.scale)
    A.data /= unit[A.indices]
    weight = np.ones((rows.n_rows, 1 + len(members)))
    if batch.weight is not None:
        weight *= (batch.weight / batch.weight.max())[:, None]
    tested = [positions[some] for some in members]
    for number, left_out in enumerate(tested, 1):
        if validation.are_given and rows.groups is not None:
            left_out = np.isin(rows.groups, rows.groups[left_out])
        weight[left_out, number] = 0
    intercept = job.settings.intercept
    targets = inputs.targets if intercept else inputs.targets._replace(center=0.0)
    if not intercept and zero.any():  # sparse columns cannot cancel this offset
        return model, held_out
    Y = targets.apply(rows.coding.encode(np.asarray(batch.y)))
    x, first, outputs = _cross_validated(A, Y, weight, tested, intercept)

    coef = (x / unit[:, None] * targets.unit).T
    offset = (first - (A[:1] @ x)[0]) * targets.unit + targets.center - coef @ zero
    line = held_out._replace(outputs=np.full_like(held_out.outputs, np.nan))
    line.outputs[np.concatenate(members)] = outputs * targets.unit + targets.center
    (on_nodes, on_line), blended = weigh(
        [held_out, line], by_output=rows.coding.kind == "regression"
    )
    if not on_line.any():
        return model, held_out
    blend = replace(
        model,
        layer=replace(layer, direct_links=True, taper=taper),
        coef=np.hstack([on_nodes[:, None] * model.coef, on_line[:, None] * coef]),
        intercept=on_nodes * model.intercept + on_line * offset * intercept,
    )
    return blend, blended
