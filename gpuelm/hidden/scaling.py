"""Input scaling, always in float64, before any downcast."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, Array
from gpuelm.backend.columns import ColumnMap
from gpuelm.data import Columns, Sample, Survey
from gpuelm.hidden.stages import Stage
from gpuelm.linalg.rounding import power_of_two

SCALINGS = ("robust", "shared", "standard", "minmax", None)
#: Robustly scaled values approach ±SOFT_LIMIT: ``z / sqrt(1 + (z / SOFT_LIMIT)²)``.
SOFT_LIMIT = 3.0
#: No scaled value is larger than this, so that its square stays finite in float32.
HARD_LIMIT = 1e15
_NORMAL_IQR = 1.349
_LEVELS = [0.01, 0.25, 0.5, 0.75, 0.99]
_COLUMNS_AT_A_TIME = 128
_MANY_COLUMNS = 32
_MUTED = 1e30  # the scale of an input that is ignored


@dataclass(frozen=True, eq=False)
class Scaler(Stage):
    """``z = (x - center) / scale``.

    With a `kind` of None, that only brings the inputs into float32's range: the nodes undo it, and
    direct links bypass it.
    """

    kind: str | None
    center: Array
    scale: Array

    @property
    def feeds_links(self) -> bool:
        return self.kind is not None

    @property
    def stages(self) -> tuple[Stage, ...]:
        """This stage, and the clipping that goes with its kind."""
        return self, Clip(soft=self.kind == "robust")

    @property
    def operation(self) -> ColumnMap:
        return ColumnMap(center=self.center, scale=self.scale)

    def slopes(self, X: Array, xp: Any) -> tuple[Array, Array]:
        return 1 / self.scale, xp.zeros_like(self.scale)

    def apply_to_entries(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return (values - self.center[columns]) / self.scale[columns]


@dataclass(frozen=True, eq=False)
class Hold(Stage):
    """Holds each scaled input between `low` and `high`, the ends of its training range."""

    low: Array
    high: Array

    feeds_links = True

    @property
    def operation(self) -> ColumnMap:
        return ColumnMap(low=self.low, high=self.high)

    def slopes(self, X: Array, xp: Any) -> tuple[Array, Array]:
        inside = xp.astype((self.low <= X) & (self.high >= X), X.dtype)
        return inside, 0 * inside

    def apply_to_entries(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return values.clip(self.low[columns], self.high[columns])


@dataclass(frozen=True, eq=False)
class Clip(Stage):
    """Bounds each value by ``HARD_LIMIT``, and if `soft` by ``SOFT_LIMIT``."""

    soft: bool

    @property
    def operation(self) -> ColumnMap:
        return ColumnMap(limit=HARD_LIMIT, soft_limit=SOFT_LIMIT if self.soft else None)

    def slopes(self, X: Array, xp: Any) -> tuple[Array, Array]:
        inside = xp.astype(xp.abs(X) < HARD_LIMIT, X.dtype)
        if not self.soft:
            return inside, 0 * inside
        z = xp.clip(X, -HARD_LIMIT, HARD_LIMIT)
        bend = 1 + (z / SOFT_LIMIT) ** 2
        first = inside / (bend * xp.sqrt(bend))
        return first, -3 / SOFT_LIMIT**2 * z * first / bend


@dataclass(frozen=True, eq=False)
class Taper(Stage):
    """Scales automatic direct links: ``weight * z * min(1, limit / |z|)⁴``, for z within ±`cap`.

    The weight divides the links' ridge penalty by ``weight²``. A value beyond its column's `limit`
    is treated as an outlier, and fades to 0.
    """

    weight: float
    limit: Array
    cap: float = HARD_LIMIT

    @property
    def operation(self) -> ColumnMap:
        return ColumnMap(limit=self.cap, reach=self.limit, weight=self.weight)

    def slopes(self, X: Array, xp: Any) -> tuple[Array, Array]:
        is_far = xp.abs(X) > self.limit
        z = xp.where(is_far, X, self.limit)
        faded = self.weight * xp.square(xp.square(self.limit / z))
        inside = xp.astype(xp.abs(X) < self.cap, X.dtype)
        first, second = (
            xp.where(is_far, -3 * faded, self.weight),
            xp.where(is_far, 12 * faded / z, 0.0),
        )
        return inside * first, inside * second

    def apply_to_entries(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return replace(self, limit=self.limit[columns]).apply(values, np)


def unscaled(center: np.ndarray, spread: float) -> Scaler:
    """For ``scaling=None``: it centres, and divides by a power of two. The nodes undo both."""
    return Scaler(None, center, np.full(len(center), power_of_two(spread)))


def _quantiles(X: np.ndarray, levels: list[float]) -> np.ndarray:
    """``numpy.quantile`` of each column, by a vectorised sort, which beats its partition."""
    ordered = np.sort(np.ascontiguousarray(X.T, np.float64), axis=1).T
    positions = np.multiply(levels, len(X) - 1)
    low, high = ordered[np.floor(positions).astype(int)], ordered[np.ceil(positions).astype(int)]
    return low + positions[:, None] % 1 * (high - low)


def column_quantiles(sample: Sample, levels: list[float]) -> np.ndarray:
    """(levels, n_features), for ascending levels with equal tails."""
    X = sample.X
    if np.isnan(X.data if scipy.sparse.issparse(X) else X).any():
        columns = (X.toarray() if scipy.sparse.issparse(X) else X).astype(np.float64).T
        present = (column[~np.isnan(column)] for column in columns)
        return np.stack([np.quantile(x if len(x) else 0.0, levels) for x in present], axis=1)
    if not scipy.sparse.issparse(X):
        parts = [X[:, j : j + _COLUMNS_AT_A_TIME] for j in range(0, X.shape[1], _COLUMNS_AT_A_TIME)]
        return np.hstack(CPU.map(lambda part: _quantiles(part, levels), parts))
    X, result = X.tocsc(), np.zeros((len(levels), X.shape[1]))
    used = np.flatnonzero(np.diff(X.indptr) >= max(1, levels[0] * (X.shape[0] - 1)))  # others: 0
    for chosen in np.array_split(used, 1 + len(used) // _COLUMNS_AT_A_TIME):
        result[:, chosen] = _quantiles(X[:, chosen].toarray(), levels)
    return result


def varying_columns(survey: Survey) -> np.ndarray:
    """Which columns vary by more than rounding."""
    span = survey.columns.maximum - survey.columns.minimum
    return span > 4 * np.finfo(np.float64).eps * survey.columns.size


def ignoring_constants(scaler: Scaler, survey: Survey) -> Scaler:
    """For radial nodes: a change in a constant input must not move a row from every centre."""
    if scaler.kind is None:
        return scaler
    muted = np.maximum(scaler.scale, _MUTED)
    return replace(scaler, scale=np.where(varying_columns(survey), scaler.scale, muted))


def may_share_a_unit(columns: Columns, is_numeric: np.ndarray) -> bool:
    """Whether many numeric columns have like ranges, but spreads that are not all alike."""
    varies = is_numeric & (columns.maximum > columns.minimum)
    spans, spreads = (columns.maximum - columns.minimum)[varies], columns.std[varies]
    if len(spans) < _MANY_COLUMNS:
        return False
    return bool(
        np.quantile(spans, 0.25) > spans.max() / 20
        and np.quantile(spreads, 0.1) < spreads.max() / 3
    )


def fit_scalers(kinds: list[Any], survey: Survey, is_numeric: Any = True) -> list[Scaler]:
    """One scaler of each kind. Only the numeric columns set a scale that all share."""
    quantiles = None
    if "robust" in kinds or "shared" in kinds:
        quantiles = column_quantiles(survey.sample, _LEVELS)
    return [_fit_scaler(kind, survey, is_numeric, quantiles) for kind in kinds]


def _fit_scaler(kind: str | None, survey: Survey, is_numeric: Any, quantiles: Any) -> Scaler:
    columns = survey.columns
    span = columns.maximum - columns.minimum
    if kind is None:
        return unscaled(columns.mean, float((columns.std * is_numeric).max()))
    if kind == "standard":
        center, scale = columns.mean, columns.std
    elif kind == "minmax":
        center, scale = columns.minimum + span / 2, span / 2
    else:
        low, first, center, third, high = quantiles
        # One wild value inflates the standard deviation, but not the range between the tails.
        spread = np.where(high > low, np.minimum(columns.std, high - low), columns.std)
        quartiles = (third - first) / _NORMAL_IQR
        scale = np.where(quartiles > 0, np.maximum(quartiles, spread / 10), spread)
        if kind == "shared":
            widest = float((spread * is_numeric * varying_columns(survey)).max())
            return Scaler(kind, center, np.full(len(center), widest or 1.0))
    usable = varying_columns(survey) & (scale > 0)
    return Scaler(kind, center, np.where(usable, scale, np.maximum(survey.columns.size, 1.0)))
