"""Convolutional nodes on series, and their portable version.

A row of Z holds a series time after time, each time with all its channels. ``kernels/filters.cu``
and ``kernels/cpu/filters.c`` compute the same, without storing any filter's outputs.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from gpuelm.backend.columns import HoldsArrays
from gpuelm.backend.nodes import Array

#: The filters of a bank, a filter's taps and thresholds, and the channels of a signal.
BANK, TAPS, THRESHOLDS, MIXED = 16, 9, 2, 3
POOLINGS = 3
BANK_NODES = POOLINGS * THRESHOLDS * BANK
_TILE = 2048  # times


def banks_for(n_nodes: int) -> int:
    """The last one may be cut short."""
    return -(-n_nodes // BANK_NODES)


@dataclass(frozen=True, eq=False)
class Filters(HoldsArrays):
    """B banks of filters, in float32 and int64. A bank's filters share a signal and a dilation.

    The signal u is the sum of some `channels`, each times its `mix`, or that sum's differences.
    It is 0 outside the series. A filter's output at the time t is ``Σₖ tapₖ u[t + (k - 4) d]``.
    An unpadded bank uses only the n times at which all taps lie inside, if there are any.

    For each threshold, let p be the share of those times at which the output is above it. Three
    nodes give ``sqrt(p) - sqrt(1 - p)``, ``n_runs / n`` and ``sqrt(longest_run / n)``, where a run
    is a stretch of such times. The nodes are ordered by bank, pooling, threshold and filter.
    `scale` multiplies them, and its length cuts the last bank.
    """

    n_channels: int
    taps: Array  # (B, TAPS, BANK)
    thresholds: Array  # (B, THRESHOLDS, BANK)
    channels: Array  # (B, MIXED)
    mix: Array  # (B, MIXED)
    dilations: Array  # (B,)
    differences: Array  # (B,), 0 or 1
    are_padded: Array  # (B,), 0 or 1
    scale: Array  # (size,)

    @property
    def size(self) -> int:
        return int(self.scale.shape[0])

    def head(self, size: int) -> "Filters":
        """The first nodes."""
        n_banks, names = banks_for(size), {f.name for f in fields(self)}
        arrays = {name: getattr(self, name)[:n_banks] for name in names - {"n_channels", "scale"}}
        return replace(self, scale=self.scale[:size], **arrays)


def _signal(xp: Any, series: Array, lengths: Array, times: Array, is_differenced: bool) -> Array:
    """The series, (n, T), or their differences, at `times`, (n, m), which may lie outside."""
    last = lengths - 1
    inside = xp.minimum(xp.maximum(times, 0), last)
    values = xp.take_along_axis(series, inside, axis=1)
    if is_differenced:  # the difference at the last time is 0
        values = xp.take_along_axis(series, xp.minimum(inside + 1, last), axis=1) - values
    return xp.where(times == inside, values, 0.0)


def _running_maximum(xp: Any, values: Array) -> Array:
    """Along the last axis, by doubling."""
    step = 1
    while step < values.shape[-1]:
        later = xp.maximum(values[..., step:], values[..., :-step])
        values, step = xp.concat([values[..., :step], later], axis=-1), 2 * step
    return values


def _bank_nodes(backend: Any, Z: Array, lengths: Array, filters: Filters, bank: int) -> Array:
    """(n, BANK_NODES), for `lengths` (n, 1) and filters on the host."""
    xp, n_rows, dilation = backend.xp, Z.shape[0], int(filters.dilations[bank])
    is_differenced, margin = bool(filters.differences[bank]), TAPS // 2 * dilation
    pairs = zip(filters.channels[bank].tolist(), filters.mix[bank].tolist(), strict=True)
    series = sum(weight * Z[:, channel :: filters.n_channels] for channel, weight in pairs)
    length = xp.maximum(lengths - int(is_differenced), 1)
    skipped = backend.cast(length > 2 * margin, "int64") * (
        0 if filters.are_padded[bank] else margin
    )
    n_times = length - 2 * skipped
    taps, limits = backend.upload(filters.taps[bank].T), backend.upload(filters.thresholds[bank])

    shape, width = (n_rows, THRESHOLDS, BANK, 1), Z.shape[1] // filters.n_channels
    above, n_runs, run, longest = (backend.zeros(shape) for _ in range(4))
    for start in range(0, width, _TILE):
        steps = backend.arange(start, min(start + _TILE, width))
        times = (steps + skipped + (k * dilation - margin) for k in range(TAPS))
        windows = xp.stack([_signal(xp, series, lengths, t, is_differenced) for t in times], axis=1)
        is_above = (taps @ windows)[:, None, :, :] > limits[:, :, None]
        is_above = backend.cast(is_above & (steps < n_times)[:, None, None, :], "float32")
        # A run's length is the time since the last one below.
        clock = backend.cast(run + backend.cast(steps - start + 1, "float64"), "float32")
        runs = clock - _running_maximum(xp, clock * (1 - is_above))
        above += xp.sum(is_above, axis=-1, keepdims=True)
        n_runs += xp.sum(backend.cast(runs == 1, "float32"), axis=-1, keepdims=True)
        run = backend.cast(runs[..., -1:], "float64")
        longest = xp.maximum(longest, backend.cast(xp.max(runs, axis=-1, keepdims=True), "float64"))
    n = backend.cast(n_times, "float64")[:, :, None, None]
    pooled = [xp.sqrt(above / n) - xp.sqrt(1 - above / n), n_runs / n, xp.sqrt(longest / n)]
    return backend.cast(xp.reshape(xp.concat(pooled, axis=1), (n_rows, BANK_NODES)), "float32")


def convolve(
    backend: Any, Z: Array, lengths: Array, filters: Filters, out: Array, shift: Array | None
) -> None:
    """``Backend.convolve``, for filters on the host."""
    tile_bytes = 4 * THRESHOLDS * BANK * min(Z.shape[1] // filters.n_channels, _TILE)
    step, scale = max(1, backend.block_bytes // 8 // tile_bytes), backend.upload(filters.scale)
    for start in range(0, Z.shape[0], step):
        rows = slice(start, min(start + step, Z.shape[0]))
        for bank, first in enumerate(range(0, filters.size, BANK_NODES)):
            columns = slice(first, min(first + BANK_NODES, filters.size))
            nodes = _bank_nodes(backend, Z[rows, :], lengths[rows][:, None], filters, bank)
            nodes = nodes[:, : columns.stop - first] * scale[columns]
            out[rows, columns] = nodes if shift is None else nodes - shift[columns]


def filters_to_check() -> tuple[np.ndarray, np.ndarray, Filters, np.ndarray]:
    """Ragged arguments of ``convolve``. In small integers, no output nears a threshold."""
    rng = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return rng.integers(-3, 4, shape).astype(np.float32)

    filters = Filters(
        n_channels=2,
        taps=draw(3, TAPS, BANK),
        thresholds=draw(3, THRESHOLDS, BANK) + 0.5,
        channels=rng.integers(2, size=(3, MIXED)),
        mix=draw(3, MIXED),
        dilations=np.array([1, 3, 2]),
        differences=np.array([0, 1, 1]),
        are_padded=np.array([0, 0, 1]),
        scale=draw(2 * BANK_NODES + 85),
    )
    return draw(19, 2 * 37), np.arange(1, 38, 2), filters, draw(filters.size)
