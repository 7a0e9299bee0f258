"""The linear part of a model: direct links, under the ridge that suits a linear model alone.

The solvers know one ridge, alpha. Links of the weight w have the ridge ``alpha / w²``.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import CPU
from gpuelm.data import Columns, Survey
from gpuelm.hidden.layer import is_mostly_zero
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import SOFT_LIMIT, Scaler, Taper
from gpuelm.linalg.leverage import left_out
from gpuelm.linalg.solvers import SOLVERS
from gpuelm.planner.costs import can_afford_links
from gpuelm.planner.memory import gram_solver_bytes, stream_bytes
from gpuelm.planner.rows import MOST_LEVELS
from gpuelm.training.inputs.prepare import Inputs
from gpuelm.training.job import Job
from gpuelm.training.selection.pilots import Line

#: A linear effect is followed for this many times an input's range, and then fades.
TRUSTED_RANGES = 8.0
#: A line's ridges, for rows of total weight 1. Below them, nearly collinear inputs would get large
#: weights that cancel only within the range.
LINE_RIDGES = np.logspace(4, -4, 25)
# A larger weight or value of a link would cost the nodes their precision.
_MOST_WEIGHT, _LARGEST_LIMIT = 128.0, 1e6
# An input's tails begin at this scaled value.
_TAIL = 2 * SOFT_LIMIT
# Its outliers lie far beyond this quantile of its magnitudes.
_USUAL_SHARE = 0.99


def takes_sparse_line(job: Job, inputs: Inputs) -> bool:
    """Whether the linear part is left to ``sparse_line.py``.

    That is for squared error with no given alpha, and not for a stream, whose rows are gone.
    """
    settings = job.settings
    if settings.loss or settings.options.alpha is not None or settings.resumable or inputs.coder:
        return False
    return inputs.n_inputs > MOST_LEVELS and is_mostly_zero(inputs.survey.sample.X)


def can_link(job: Job, inputs: Inputs) -> bool:
    """Whether links may enter the solver's problem. A choice of ours must not cause a refusal."""
    if takes_sparse_line(job, inputs):
        return False
    settings, n_rows, X = job.settings, inputs.survey.columns.count, inputs.coded.sample.X
    n_columns = settings.layer.n_hidden + inputs.n_inputs
    shape = replace(job.shape("float64"), n_rows=n_rows, n_columns=n_columns)
    solver = SOLVERS[settings.solver.replace("auto", "direct")]
    size = solver.least_bytes(shape, settings.options, job.backend)
    if settings.resumable:
        size += stream_bytes(n_columns) + gram_solver_bytes(shape, settings.options, job.backend)
    is_sparse = not isinstance(X, np.ndarray)
    return can_afford_links(shape, inputs.n_inputs, is_sparse, job.budget.holds(size))


def _principal_components(A: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A's left singular vectors, (m, r), and its squared singular values, (r,), ascending."""
    is_tall = len(A) >= A.shape[1]
    gram = np.zeros((min(A.shape),) * 2)
    CPU.syrk(A, gram, outer=not is_tall)
    values, vectors = CPU.eigh(gram)
    is_visible = values > 1e-14 * max(values[-1], 1e-100)
    values, vectors = values[is_visible], vectors[:, is_visible]
    return (CPU.matmul(A, vectors / np.sqrt(values)) if is_tall else vectors), values


def _fit_line(links: np.ndarray, examples: Examples) -> Line:
    """Ridge regression on `links`, (m, d), at the ridge of least leave-one-out error."""
    weight = examples.pilot_weight
    share, root = weight / weight.sum(), np.sqrt(weight)[:, None]
    basis, values = _principal_components(root * (links - share @ links))
    Y = root * (examples.Y - share @ examples.Y)
    ridges = LINE_RIDGES * weight.sum()
    shrinkage = values[:, None] / (values[:, None] + ridges)
    squares = np.zeros((len(Y), len(ridges)))
    for y in Y.T:
        squares += (y[:, None] - basis @ (shrinkage * (y @ basis)[:, None])) ** 2
    leverages = basis**2 @ shrinkage
    squares *= left_out(1.0, leverages + share[:, None], "float64") ** 2
    tested = slice(examples.first_tested, None)
    errors = np.nan_to_num((examples.weight / weight)[tested] @ squares[tested], nan=np.inf)
    best = errors.argmin()
    ridge, error = float(ridges[best]), float(errors[best])
    return Line(basis, shrinkage[:, best], leverages[:, best], ridge, error)


def _reach(scaler: Scaler, columns: Columns) -> np.ndarray:
    """Each input's largest scaled magnitude."""
    return (
        np.maximum(columns.maximum - scaler.center, scaler.center - columns.minimum) / scaler.scale
    )


def loose_limits(scaler: Scaler, columns: Columns) -> np.ndarray:
    """Where each link tapers off if no training value is an outlier, (d,)."""
    reach = np.maximum(_reach(scaler, columns), SOFT_LIMIT)
    return np.minimum(TRUSTED_RANGES * reach, _LARGEST_LIMIT)


def _tapers(Z: np.ndarray, scaler: Scaler, columns: Columns) -> list[Taper]:
    """Links that level off in the tails, that follow all but the outliers, and that follow all.

    One is left out if it would be the same as the next.
    """
    reach, loose = _reach(scaler, columns), loose_limits(scaler, columns)
    factor = TRUSTED_RANGES * np.sqrt(columns.count / len(Z))  # all rows reach further than these
    far, strict = np.flatnonzero(reach > factor * SOFT_LIMIT), loose.copy()
    usual = np.quantile(np.abs(Z[:, far]), _USUAL_SHARE, axis=0, method="lower")
    strict[far] = np.minimum(factor * np.maximum(usual, SOFT_LIMIT), loose[far])
    tapers = [Taper(1.0, loose, cap=_TAIL)] if reach.max() > _TAIL else []
    tapers += [Taper(1.0, strict)] if (strict < reach).any() else []
    return [*tapers, Taper(1.0, loose)]


def fit_line(
    examples: Examples, Z: np.ndarray, scaler: Scaler, survey: Survey
) -> tuple[Line, Taper]:
    """The linear pilot and its taper. Z, (m, d), is the examples' inputs, unclipped.

    Far values can do great harm, so links follow them only if that lowers the error by a tenth.
    """
    tapers = _tapers(Z, scaler, survey.columns)
    if survey.sample.coding.kind != "regression":  # a target of ±1 cannot follow a tail
        tapers = tapers[:1]
    lines = CPU.map(lambda taper: _fit_line(taper.apply(Z, np), examples), tapers)
    errors = np.array([line.error for line in lines])
    chosen = int(np.argmax(0.9 * errors <= errors.min()))
    return lines[chosen], tapers[chosen]


def link_weight(alpha: float, line: Line) -> float:
    """The weight, a power of two, that gives links the line's ridge beside nodes at `alpha`."""
    weight = np.clip(np.sqrt(alpha / line.ridge), 1 / _MOST_WEIGHT, _MOST_WEIGHT)
    return float(2.0 ** np.round(np.log2(weight)))
