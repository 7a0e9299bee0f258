"""Time series as the rows of a matrix, which every source of rows can then carry.

A row holds its series time after time, each time with all its channels. NaN pads it at the end, so
matrices of different widths are joined by adding more.
"""

import re
from collections.abc import Iterator, Sequence, ValuesView
from typing import Any

import narwhals as nw
import numpy as np
import scipy.sparse

from gpuelm._checks import warn_caller
from gpuelm.backend import is_foreign, locate, to_numpy
from gpuelm.backend.devices import unmasked, unwrapped
from gpuelm.data.frames import is_missing
from gpuelm.data.inputs import as_array, is_dask
from gpuelm.data.source import stack
from gpuelm.data.stored import is_on_disk, stored

_FORMS = "X must be (n_series, length), (n_series, channels, length), or a list of series"
LONGEST_SERIES = 2**24  # float32 counts exactly up to here


def _flat(batch: np.ndarray) -> np.ndarray:
    """(n, channels, T) as (n, T * channels)."""
    return np.ascontiguousarray(unmasked(batch).transpose(0, 2, 1)).reshape(len(batch), -1)


class SeriesRows:
    """A list of (channels, T) arrays, or an array (n, channels, T), that is read like a file.

    A slice is only as wide as its longest series.
    """

    attrs = None  # for ``is_on_disk``

    def __init__(self, series: Any, width: int, dtype: Any) -> None:
        self._series, self.dtype = series, np.dtype(dtype)
        self.shape = len(series) if isinstance(series, list) else series.shape[0], width
        self.chunks = getattr(series, "chunks", (1,))

    def __getitem__(self, rows: slice) -> np.ndarray:
        part = self._series[rows]
        if isinstance(part, list):
            return stack([_flat(one[None].astype(self.dtype, copy=False)) for one in part])
        return _flat(np.asanyarray(part))


def _holds_arrays(values: Any) -> bool:
    is_container = isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.object_
    return is_container and any(np.iterable(e) and not isinstance(e, str) for e in values[:1])


def _numbers(values: Any, name: str) -> np.ndarray:
    """A host array of real numbers, with NaN for each gap."""
    values = values if isinstance(values, list | tuple) else np.asanyarray(to_numpy(values))
    if np.iterable(values) and _holds_arrays(values):
        rows = [_numbers(row, name) for row in values]
        if len({row.shape for row in rows}) > 1:
            raise ValueError(f"The channels of {name} differ in length. Pad them with NaN.")
        return np.array(rows)
    array = np.asarray(unmasked(values))
    if array.dtype == object:
        entries = [np.nan if is_missing(entry) else entry for entry in array.flat]
        if not any(isinstance(entry, str | bytes) for entry in entries):
            array = np.array(entries, np.float64).reshape(array.shape)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but {name} is complex.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not text or times. For a table, use AutoELM.")
    return array


def _from_cells(cells: np.ndarray) -> tuple[Any, int]:
    """A matrix of numbers, or one with a series in each cell and a channel in each column."""
    if cells.ndim == 1 and cells.dtype == object:
        return _from_list(list(cells))
    if cells.ndim == 2 and cells.size and _holds_arrays(cells[0]):
        return _from_list(list(map(list, cells)))
    return _from_array(_numbers(cells, "X"))


def _from_frame(frame: Any) -> tuple[Any, int]:
    """A frame of numbers holds series only if its columns are numbered, as 0, 1, … or t1, t2, …"""
    if len(frame) and _holds_arrays(frame.row(0)):
        return _from_list(frame.rows())
    names = [re.fullmatch(r"(\D*?)(-?\d+(?:\.\d+)?)", str(name)) for name in frame.columns]
    prefixes = {name[1] if name else None for name in names}
    steps = np.diff([float(name[2]) for name in names if name])
    if len(prefixes) != 1 or None in prefixes or (steps <= 0).any():
        raise ValueError(
            f"X is a table, with the columns {list(frame.columns)[:3]}, but this estimator takes "
            "series. For a table use AutoELMClassifier or AutoELMRegressor. If each row is a "
            "series, from its earliest value to its latest, pass X.to_numpy()."
        )
    return _from_cells(frame.to_numpy())


def _from_list(items: Sequence[Any]) -> tuple[SeriesRows, int]:
    series = [_numbers(item, f"Series {i} of X") for i, item in enumerate(items)]
    for i, one in enumerate(series or [np.zeros(())]):
        if one.ndim not in (1, 2):
            raise ValueError(f"{_FORMS}, but its item {i} is no series. Reshape your data.")
    series = [np.atleast_2d(one) for one in series]
    n_channels = len(series[0])
    for i, one in enumerate(series):
        if not one.size:
            raise ValueError(f"Series {i} of X is empty. Leave it out.")
        if len(one) != n_channels:
            raise ValueError(
                f"Series {i} of X has {len(one)} channels, but series 0 has {n_channels}. Each "
                "must be (channels, length); transpose it if it is (length, channels)."
            )
    dtype = np.float32 if all(one.dtype == np.float32 for one in series) else np.float64
    return SeriesRows(series, max(one.size for one in series), dtype), n_channels


def _from_array(X: Any) -> tuple[Any, int]:
    shape = tuple(X.shape)
    if len(shape) not in (2, 3):
        raise ValueError(f"{_FORMS}, but its shape is {shape}. Reshape your data.")
    if shape[0] == 0:
        raise ValueError(f"X has 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    if 0 in shape:
        raise ValueError(
            f"X has {shape[-1]} feature(s) (shape={shape}) while a minimum of 1 is required: it "
            "needs a series, and no series may be empty."
        )
    if len(shape) == 2:
        return X, 1
    n_rows, n_channels, length = shape
    if is_dask(X):
        X = X.rechunk({1: -1, 2: -1})
        chunks = X.chunks[0], (length * n_channels,)
        meta = np.empty((0, 0), X.dtype)
        return X.map_blocks(_flat, drop_axis=2, chunks=chunks, meta=meta), n_channels
    if is_foreign(X):
        X, home = locate(X)
        xp = home.backend.xp
        with home.backend.active():
            flat = xp.reshape(xp.permute_dims(X, (0, 2, 1)), (n_rows, -1))
        return home.deliver(flat, home.backend), n_channels
    return SeriesRows(X, length * n_channels, X.dtype), n_channels


def _read(X: Any) -> tuple[Any, int]:
    if scipy.sparse.issparse(X):
        raise TypeError("Sparse matrices hold no series. Pass X.toarray(), or use ELMClassifier.")
    if is_dask(X):
        if hasattr(X, "columns"):
            raise ValueError("X is a Dask table. If each row is a series, use to_dask_array().")
        return _from_array(X)
    if isinstance(X, list | tuple | Iterator | ValuesView) or getattr(X, "is_nested", False):
        return _from_list(list(X))
    if is_on_disk(X):
        return _from_list(list(X)) if X.dtype == object else _from_array(stored(X))
    X = unwrapped(X)
    if is_foreign(X):
        return _from_array(X)
    wrapped = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.Series):  # a column that holds a series in each row
        return _from_list(wrapped.to_list())
    if isinstance(wrapped, nw.DataFrame):
        return _from_frame(wrapped)
    return _from_cells(np.asarray(as_array(X)))


def read_series(X: Any, expected: int = 0) -> tuple[Any, int]:
    """X as a matrix of any source of rows, and its channels, which a fit may have set."""
    rows, n_channels = _read(X)
    length = rows.shape[1] // n_channels
    if expected and n_channels != expected:
        raise ValueError(
            f"X has {n_channels} channel(s), but the model was fitted on {expected}. The order of "
            "the axes is (n_series, channels, length)."
        )
    if length > LONGEST_SERIES:
        raise ValueError(f"A series may have {LONGEST_SERIES:,} times, not {length:,}. Cut it up.")
    if not expected and n_channels > length:
        warn_caller(
            f"X is read as (n_series, channels, length), with {n_channels} channels of length "
            f"{length}. If it is (n_series, length, channels), pass X.transpose(0, 2, 1)."
        )
    return rows, n_channels
