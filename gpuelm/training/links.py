"""Whether to add direct links, and in what form. It turns on what a linear model alone can do."""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.data import Columns
from gpuelm.hidden.sampler import Examples
from gpuelm.hidden.scaling import Scaler, Taper
from gpuelm.linalg.batch import solve_batch
from gpuelm.linalg.direct import solve_direct
from gpuelm.linalg.problem import ArrayProblem
from gpuelm.planner.rows import PILOT_NODES
from gpuelm.planner.shape import Options, Shape

#: Pilots take no more links than this beside their nodes.
NARROW = PILOT_NODES // 2
# A link is trusted to this many times the reach of its column's training values.
_REACH, _LARGEST = 8.0, 1e6
# A column's usual values reach at least this far, and up to its third largest in a sample.
_USUAL, _MOST_OUTLIERS = 3.0, 2
# The links' weight is the first of these over the share that a linear model leaves unexplained.
_WEIGHTS = 4.0, 128.0
# An input with this correlation to the rows' order is likely to leave its range.
_TRENDING = 0.7
# Inputs within these reaches have light and moderate tails, which links cannot be far wrong on.
_LIGHT_TAILS, _MODERATE_TAILS = 5.0, 20.0
# With this many rows for each input, fitting the links first hardly biases later errors.
_ROWS_TO_LEAD = 20


@dataclass(frozen=True, eq=False)
class LinearPilot:
    """The total errors, on the second half of the examples, of a constant and of a linear model.

    Among the training rows, nodes imitate a linear target well, and so the gain of links is seldom
    significant. But only links follow it further. `reach` is that of the farthest scaled input.
    """

    taper: Taper
    constant: float
    error: float
    has_trend: bool
    reach: float

    def should_lead(self, n_rows: int) -> bool:
        """Whether to fit links before the nodes, given so many independent rows of a quantity.

        Fitted together, links and flat nodes can trade any slope, which shows only further out.
        """
        if n_rows < _ROWS_TO_LEAD * len(self.taper.limit):
            return False
        if self.has_trend and self.reach < _MODERATE_TAILS:
            return self.error < 0.9 * self.constant
        return self.reach < _LIGHT_TAILS and self.error < 0.2 * self.constant

    def calls_for_links(self, without: float, beside: float | None) -> bool:
        """Whether to add links, given the errors of nodes `without` them and, where there are few
        enough inputs to try that, `beside` them."""
        if beside is None:
            return self.error < min(without, 0.98 * self.constant)
        if beside < without / 2:  # a few far rows may hold all of the gain
            return True
        is_clear = self.error < (0.9 if self.has_trend else 0.4) * self.constant
        return max(self.error, beside) < (1.03 if is_clear else 0.99) * without


def _linear_error(examples: Examples, links: Array, options: Options) -> Array:
    """A linear ridge model's total error on the second half, each row left out in turn."""
    backend, xp, Y = examples.backend, examples.backend.xp, examples.Y
    assert Y is not None
    (n_rows, n), weight, half = links.shape, examples.pilot_weight, examples.half
    if n <= NARROW:
        block, options = (
            backend.empty((1, n_rows, n + 1 + Y.shape[1])),
            replace(options, tensor_cores=False),
        )
        block[0, :, :n] = links
        return xp.sum(solve_batch(backend, block, Y, weight, half, options)[1])
    # One firm ridge costs far less than choosing it. Rescaling the outputs makes up for much.
    links, shape = links - xp.mean(links, axis=0), Shape(n_rows, n, Y.shape[1], True, "float32")
    alpha = float(0.1 * xp.sum(weight @ links**2) / min(n_rows, n)) + 1e-30
    problem = ArrayProblem(backend, links, Y, shape, weight, half)
    found, mean = solve_direct(problem, Options(alpha)).held_out, weight @ Y / xp.sum(weight)
    targets, outputs, own = found.targets - mean, found.outputs - mean, found.weight
    slope = xp.maximum(own @ (targets * outputs) / backend.nonzero_or_one(own @ outputs**2), 0.0)
    return (
        _total(examples, targets - slope * outputs, own)
        / _total(examples, targets, own)
        * _constant_error(examples)
    )


def _total(examples: Examples, residuals: Array, weight: Array) -> Array:
    xp = examples.backend.xp
    return xp.sum(weight @ residuals**2) / residuals.shape[1]


def _constant_error(examples: Examples) -> Array:
    assert examples.Y is not None
    weight, Y = examples.pilot_weight[examples.half :], examples.Y[examples.half :, :]
    return _total(examples, Y - weight @ Y / examples.backend.xp.sum(weight), weight)


def _limits(examples: Examples, Z: Array, reach: np.ndarray, n_rows: int) -> list[np.ndarray]:
    """Limits that cut off values far beyond the others and, if there are any, ones that do not."""
    backend, xp = examples.backend, examples.backend.xp
    loose = np.clip(_REACH * reach, _REACH * _USUAL / 2, _LARGEST)
    wary, growth = loose.copy(), np.sqrt(n_rows / len(examples))
    if len(far := np.flatnonzero(reach > _REACH * _USUAL * growth)):
        sizes = xp.sort(xp.abs(xp.take(Z, backend.upload(far), axis=1)), axis=0)
        usual = _REACH * growth * np.maximum(backend.to_host(sizes[-1 - _MOST_OUTLIERS, :]), _USUAL)
        wary[far] = np.where(reach[far] > usual, np.minimum(usual, _LARGEST), loose[far])
    return [loose] if (wary == loose).all() else [wary, loose]


def fit_linear_pilot(
    examples: Examples, Z: Array, numbers: Array, scaler: Scaler, columns: Columns, options: Options
) -> LinearPilot:
    """Z holds the examples' scaled inputs, unclipped, and `numbers` their places among all rows."""
    backend, xp = examples.backend, examples.backend.xp
    reach = (
        np.maximum(columns.maximum - scaler.center, scaler.center - columns.minimum) / scaler.scale
    )
    limits = _limits(examples, Z, reach, columns.count)
    tapers = (Taper(1.0, limit).to(backend) for limit in limits)
    errors = xp.stack([_linear_error(examples, taper.apply(Z, xp), options) for taper in tapers])
    time = backend.cast(numbers, "float64")
    time, spreads = time - xp.mean(time), xp.sqrt(backend.nonzero_or_one(examples.variance))
    trend = xp.max(xp.abs(time @ examples.Z) / spreads) / (xp.std(time) * len(examples))
    errors, constant, trend = backend.fetch(errors, _constant_error(examples), trend)
    errors = np.nan_to_num(errors, nan=np.inf)
    chosen = int(errors[-1] < 0.9 * errors[0])  # far values count only if the target follows them
    left = max(min(errors[chosen], constant) / (constant + 1e-300), 1e-9)
    weight = min(_WEIGHTS[0] * 2.0 ** -round(np.log2(left)), _WEIGHTS[1])
    if Z.shape[1] <= NARROW and (left > 0.7 or options.outputs == "pooled"):
        weight = 1.0  # there is little to free, and a large one costs the nodes precision
    taper = Taper(weight, limits[chosen])
    return LinearPilot(
        taper,
        float(constant),
        errors[chosen],
        bool(trend > _TRENDING),
        float(reach.max() - np.log10(columns.count / len(examples))),
    )


def less_linear_part(examples: Examples, links: Array) -> Examples:
    """The examples with what a linear model leaves of their targets."""
    backend, xp, Y, n = examples.backend, examples.backend.xp, examples.Y, links.shape[1]
    assert Y is not None
    block = backend.empty((1, len(examples), n + 1 + Y.shape[1]))
    block[0, :, :n] = links
    coef = solve_batch(backend, block, Y, examples.weight, 0, Options(outputs="each"))[0][0, ...]
    left = Y - (links - xp.mean(links, axis=0)) @ coef[:, :n].T - coef[:, n]
    return replace(examples, Y=left / backend.nonzero_or_one(xp.max(xp.abs(left))))
