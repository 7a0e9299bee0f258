"""Series to learn from, and convolutional nodes by their definition."""

from itertools import groupby

import numpy as np

from gpuelm.backend.filters import BANK, BANK_NODES, MIXED, TAPS, THRESHOLDS, Filters


def waves(n_series=60, length=48, seed=0, noise=0.3):
    """Sines of three periods at any phase, which no linear model tells apart, and their classes."""
    rng = np.random.default_rng(seed)
    y = np.arange(n_series) % 3
    angles = np.arange(length) / (1 + y[:, None]) + rng.uniform(0, 7, (n_series, 1))
    return np.sin(angles) + noise * rng.standard_normal(angles.shape), y


def integer_problem(lengths, n_channels, dilations, size, seed=0):
    """Arguments of ``convolve`` in small integers, whose outputs are exact and off the thresholds.

    Every other series is level for long stretches, which makes long runs.
    """
    rng, n_banks = np.random.default_rng(seed), -(-size // BANK_NODES)

    def draw(*shape):
        return rng.integers(-3, 4, shape).astype(np.float32)

    filters = Filters(
        n_channels=n_channels,
        taps=draw(n_banks, TAPS, BANK),
        thresholds=draw(n_banks, THRESHOLDS, BANK) + 0.5,
        channels=rng.integers(n_channels, size=(n_banks, MIXED)),
        mix=draw(n_banks, MIXED),
        dilations=np.resize(dilations, n_banks),
        differences=np.arange(n_banks) % 2,
        are_padded=np.arange(n_banks) // 2 % 2,
        scale=draw(size),
    )
    Z = np.full((len(lengths), max(lengths), n_channels), np.nan, np.float32)
    for i, length in enumerate(lengths):
        Z[i, :length] = draw(length, n_channels).repeat(1 + 700 * (i % 2), axis=0)[:length]
    return Z.reshape(len(Z), -1), np.array(lengths), filters


def _pooled(is_above):
    runs = [len(list(run)) for value, run in groupby(is_above) if value]
    share, n = is_above.mean(), len(is_above)
    return np.sqrt(share) - np.sqrt(1 - share), len(runs) / n, np.sqrt(max(runs, default=0) / n)


def _bank(series, filters, bank):
    signal = series[:, filters.channels[bank]] @ filters.mix[bank]
    if filters.differences[bank]:
        signal = np.diff(signal) if len(signal) > 1 else np.zeros(1)
    dilated = np.zeros((BANK, (TAPS - 1) * filters.dilations[bank] + 1))
    dilated[:, :: filters.dilations[bank]] = filters.taps[bank].T
    if filters.are_padded[bank] or len(signal) < dilated.shape[1]:
        signal = np.pad(signal, dilated.shape[1] // 2)
    outputs = np.array([np.correlate(signal, taps, "valid") for taps in dilated])
    above = outputs > filters.thresholds[bank][..., None]
    return np.array([[_pooled(one) for one in row] for row in above]).transpose(2, 0, 1).ravel()


def nodes_by_definition(Z, lengths, filters):
    rows = []
    for row, length in zip(Z, lengths, strict=True):
        series = row.reshape(-1, filters.n_channels)[:length]
        rows.append(np.concatenate([_bank(series, filters, i) for i in range(len(filters.taps))]))
    return np.array(rows)[:, : filters.size] * filters.scale


#: Lengths, channels, dilations and nodes: single values, ragged banks, and runs across tiles.
SHAPES = [
    ([1, 2, 9, 10, 17], 1, [1, 2, 50], 400),
    ([*range(5, 40, 2)], 4, [1, 3], 101),
    ([300, 2500], 2, [1, 7, 1, 40], 384),
]
