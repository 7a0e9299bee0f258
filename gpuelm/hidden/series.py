"""A layer on time series: scaled channels, convolutional nodes, and a summary of plain values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuelm.backend import CPU, Array, Backend
from gpuelm.backend.columns import ColumnMap
from gpuelm.backend.filters import Filters
from gpuelm.data import Survey
from gpuelm.hidden.groups import GroupMap, NodeGroup
from gpuelm.hidden.scaling import HARD_LIMIT, Scaler, fit_scalers, ignoring_constants

_VALUES_FOR_SCALING = 20_000
# So many rows of H are stored at a time, for a prediction.
_PREDICTED_ROWS = 256


def _fill_gaps(series: np.ndarray) -> np.ndarray:
    """Interpolate each channel of (n, T, channels), between the first and the last time at which
    any is known. Each series then begins at that first time.

    Before its first value and after its last a channel is level, and with no value it is 0.
    """
    is_known, end = ~np.isnan(series), series.shape[1]
    times = np.arange(end)[:, None]
    before = np.maximum.accumulate(np.where(is_known, times, -1), axis=1)
    after = np.minimum.accumulate(np.where(is_known, times, end)[:, ::-1], axis=1)[:, ::-1]
    first, last = after[:, :1].min(axis=2, keepdims=True), before[:, -1:].max(axis=2, keepdims=True)
    before, after = np.where(before < 0, after, before), np.where(after == end, before, after)
    left, right = (np.take_along_axis(series, t.clip(0, end - 1), 1) for t in (before, after))
    filled = left + (right - left) * ((times - before) / np.maximum(after - before, 1))
    moved = np.take_along_axis(np.nan_to_num(filled), np.minimum(times + first, end - 1), axis=1)
    return np.where(times + first > last, np.nan, moved)


def _have_gaps(Z: Array, n_channels: int, backend: Backend) -> np.ndarray:
    """Which series hold a NaN that is not padding at their end."""
    ends = n_channels * lengths_of(Z, n_channels, backend)[:, None]
    is_misplaced = backend.xp.isnan(Z) != (backend.arange(0, Z.shape[1]) >= ends)
    return backend.to_host(backend.xp.sum(backend.cast(is_misplaced, "float32"), axis=1)) > 0


@dataclass(frozen=True, eq=False)
class ChannelScaler(Scaler):
    """Scales each channel of the series in a row, and fills their gaps. Padding stays NaN."""

    @property
    def operation(self) -> Any:
        return None

    def apply_on(self, X: Array, backend: Backend) -> Array:
        n_channels = self.center.shape[0]
        repeats = (X.shape[1] // n_channels,)
        center, scale = (backend.xp.tile(array, repeats) for array in (self.center, self.scale))
        Z = backend.map_columns(X, ColumnMap(center=center, scale=scale, limit=HARD_LIMIT))
        if backend.all_finite(Z) or not (have_gaps := _have_gaps(Z, n_channels, backend)).any():
            return Z
        series = np.array(backend.to_host(Z)).reshape(X.shape[0], -1, n_channels)
        series[have_gaps] = _fill_gaps(series[have_gaps])
        return backend.upload(series.reshape(X.shape))


def fit_channel_scaler(survey: Survey) -> ChannelScaler:
    """Robustly, from values all over the sampled series. A channel that never varies is muted."""
    n_channels, rng = len(survey.columns.mean), np.random.default_rng(0)
    values = survey.sample.X.reshape(-1, n_channels)
    (times,) = np.nonzero(~np.isnan(values).all(axis=1))
    times = rng.choice(times, _VALUES_FOR_SCALING) if len(times) > _VALUES_FOR_SCALING else times
    survey = replace(survey, sample=replace(survey.sample, X=values[times]))
    scaler = ignoring_constants(fit_scalers(["robust"], survey)[0], survey)
    return ChannelScaler("robust", scaler.center, scaler.scale)


def lengths_of(Z: Array, n_channels: int, backend: Backend = CPU) -> Array:
    """The number of times in each scaled series, in int64."""
    is_padding = backend.cast(backend.xp.isnan(Z[:, ::n_channels]), "float64")
    return backend.cast(is_padding.shape[1] - backend.xp.sum(is_padding, axis=1), "int64")


@dataclass(frozen=True, eq=False)
class FilterNodes(NodeGroup):
    filters: Filters
    #: The median length of the sampled series, and whether they all had it, with no gap.
    length: int
    is_fixed_length: bool

    @property
    def size(self) -> int:
        return self.filters.size

    @property
    def depth(self) -> int:
        return 2 * self.length

    def on(self, backend: Backend, dtype: str) -> GroupMap:
        return _FilterMap(self, backend, dtype)


class _FilterMap(GroupMap):
    """The nodes are computed in float32, whatever the layer's dtype."""

    def __init__(self, nodes: FilterNodes, backend: Backend, dtype: str) -> None:
        super().__init__(nodes, backend, dtype)
        self._n_channels = nodes.filters.n_channels
        self._filters = backend.load_filters(nodes.filters)

    def fill(self, Z: Array, out: Array, shift: Array | None = None) -> None:
        backend = self.backend
        arguments = (
            backend.cast(Z, "float32"),
            lengths_of(Z, self._n_channels, backend),
            self._filters,
        )
        if self.dtype == "float32":
            backend.convolve(*arguments, out, shift)
            return
        H = backend.empty(out.shape, "float32")
        backend.convolve(*arguments, H)
        backend.map_columns(H, ColumnMap(center=shift), out)

    def outputs(self, Z: Array) -> Array:
        H = self.backend.empty((Z.shape[0], self.size), self.dtype)
        self.fill(Z, H)
        return H

    def predict(self, Z: Array, coef: Array) -> Array:
        step = _PREDICTED_ROWS if self.backend is CPU else Z.shape[0]
        stops = (min(start + step, Z.shape[0]) for start in range(0, Z.shape[0], step))
        parts = [self.outputs(Z[i * step : stop, :]) @ coef.T for i, stop in enumerate(stops)]
        return self.backend.xp.concat(parts)


@dataclass(frozen=True, eq=False)
class Summary(NodeGroup):
    """The linear part: each channel's last `n_lags` values, the latest first, and then its mean
    and its standard deviation, all times `weight`. Filters see little of these."""

    n_channels: int
    n_lags: int
    weight: float

    @property
    def size(self) -> int:
        return (self.n_lags + 2) * self.n_channels

    @property
    def depth(self) -> int:
        return 1

    def on(self, backend: Backend, dtype: str) -> GroupMap:
        return _SummaryMap(self, backend, dtype)


class _SummaryMap(GroupMap):
    def __init__(self, summary: Summary, backend: Backend, dtype: str) -> None:
        super().__init__(summary, backend, dtype)
        self._summary, n_channels = summary, summary.n_channels
        lags, channels = np.divmod(np.arange(summary.n_lags * n_channels), n_channels)
        self._lags, self._channels = backend.upload(lags), backend.upload(channels)

    def fill(self, Z: Array, out: Array, shift: Array | None = None) -> None:
        backend, xp, n_channels = self.backend, self.backend.xp, self._summary.n_channels
        lengths = lengths_of(Z, n_channels, backend)[:, None]
        times = xp.maximum(lengths - 1 - self._lags, 0)  # a short series repeats its first value
        latest = xp.take_along_axis(Z, times * n_channels + self._channels, axis=1)
        series = xp.reshape(Z, (Z.shape[0], -1, n_channels))
        counts = backend.cast(lengths, "float64")

        def mean(values: Array) -> Array:
            return xp.sum(xp.where(xp.isnan(values), 0.0, values), axis=1) / counts

        means = mean(series)
        deviations = series - means[:, None, :]
        values = xp.concat([latest, means, xp.sqrt(mean(deviations * deviations))], axis=1)
        values *= self._summary.weight
        center = None if shift is None else backend.cast(shift, "float64")
        backend.map_columns(values, ColumnMap(center=center), out)
