"""Drawing convolutional nodes, with thresholds among the filters' own outputs.

Random dilated filters with a pooling over time are ROCKET's (Dempster, Petitjean and Webb, 2020).
MiniRocket (2021) took thresholds from the outputs, and MultiRocket (Tan and others, 2022) added
differences and the longest run.
"""

from dataclasses import replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.backend.filters import BANK, MIXED, TAPS, THRESHOLDS, Filters, banks_for
from gpuelm.hidden.series import FilterNodes, lengths_of

# A filter's outputs are measured at so many places. The first ones become its thresholds.
_PLACES = 8
# A threshold lies above its output by this share of the usual one, and by float32's rounding at
# least. Then a value that recurs, as on a flat stretch, is on one side of it on every device.
_OFFSET, _LEAST_OFFSET = 1e-3, 4e-6


def _taps(n_banks: int, rng: np.random.Generator) -> np.ndarray:
    """Half are white noise, and half a random walk, which is smoother. Each filter sums to 0."""
    noise = rng.standard_normal((n_banks, TAPS, BANK))
    taps = np.where(rng.random((n_banks, 1, BANK)) < 0.5, noise, noise.cumsum(axis=1))
    return (taps - taps.mean(axis=1, keepdims=True)).astype(np.float32)


def _mixtures(n_banks: int, n_channels: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each bank's channels and their weights. All channels take turns to be its first."""
    first = np.resize(np.repeat(rng.permutation(n_channels), 2), n_banks)
    channels = np.c_[first, rng.integers(n_channels, size=(n_banks, MIXED - 1))]
    is_used = np.arange(MIXED) < rng.integers(1, min(n_channels, MIXED) + 1, (n_banks, 1))
    mix = np.where(channels == first[:, None], 0.0, rng.standard_normal(channels.shape) * is_used)
    mix[:, 0] = 1
    return channels, mix.astype(np.float32)


def _outputs(Z: np.ndarray, filters: Filters, rng: np.random.Generator) -> np.ndarray:
    """Each filter's outputs at random times of random series: (B, ``_PLACES``, BANK)."""
    shape, lengths = (len(filters.taps), _PLACES, BANK), lengths_of(Z, filters.n_channels)
    rows = rng.integers(len(Z), size=shape)
    dilation, is_differenced, is_padded = (
        array[:, None, None]
        for array in (filters.dilations, filters.differences, filters.are_padded)
    )
    last, margin = lengths[rows] - 1, TAPS // 2 * dilation
    length = np.maximum(last + 1 - is_differenced, 1)
    skipped = np.where((is_padded == 0) & (length > 2 * margin), margin, 0)
    centers = skipped + (rng.random(shape) * (length - 2 * skipped)).astype(np.int64)
    times = centers + dilation * (np.arange(TAPS) - TAPS // 2).reshape(-1, 1, 1, 1)
    inside = times.clip(0, last)

    def mixed(times: np.ndarray) -> Array:
        places = rows * Z.shape[1] + times * filters.n_channels
        pairs = zip(
            filters.channels.T[..., None, None], filters.mix.T[..., None, None], strict=True
        )
        return sum(weight * Z.take(places + channel) for channel, weight in pairs if weight.any())

    signal = mixed(inside)
    signal = np.where(is_differenced, mixed(np.minimum(inside + 1, last)) - signal, signal)
    return np.einsum("kbpf,bkf->bpf", signal * (times == inside), filters.taps)


def draw_filters(
    Z: np.ndarray, n_channels: int, size: int, rng: np.random.Generator
) -> FilterNodes:
    """Unscaled nodes for the scaled series Z. Dilations go up to where a filter spans a series."""
    n_banks, lengths = banks_for(size), lengths_of(Z, n_channels)
    length = int(np.median(lengths))
    widest = max(1.0, (length - 1) / (TAPS - 1))
    # Each bank has a stratum of the exponents to itself, so that few banks cover them evenly.
    exponents = (rng.permutation(n_banks) + rng.random(n_banks)) / n_banks
    channels, mix = _mixtures(n_banks, n_channels, rng)
    filters = Filters(
        n_channels=n_channels,
        taps=_taps(n_banks, rng),
        thresholds=None,
        channels=channels,
        mix=mix,
        dilations=(widest**exponents).astype(np.int64),
        differences=np.arange(n_banks) % 2,
        are_padded=rng.integers(2, size=n_banks),
        scale=np.ones(size, np.float32),
    )
    outputs = _outputs(Z, filters, rng)
    offsets = _OFFSET * np.abs(outputs).mean(axis=1, keepdims=True) + _LEAST_OFFSET
    filters = replace(filters, thresholds=(outputs[:, :THRESHOLDS] + offsets).astype(np.float32))
    return FilterNodes(filters, length, bool((lengths == length).all()))
