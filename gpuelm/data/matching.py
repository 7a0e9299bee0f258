"""Finding given rows among those that a model holds, by a 64-bit hash of their values."""

from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.data.sample import mixed


def _terms(values: Any, columns: np.ndarray) -> np.ndarray:
    """A zero adds nothing, so a sparse row has the hash of the dense one."""
    values = np.asarray(values, np.float64)
    bits = np.where(np.isnan(values), np.nan, values).view(np.uint64)
    return mixed(bits + mixed(columns + 1)) * (values != 0)


def row_keys(X: Any, y: np.ndarray, are_series: bool) -> np.ndarray:
    """For host rows. The padding of series does not count."""
    y = y.reshape(len(y), -1)
    keys, first = _terms(y, np.arange(y.shape[1])).sum(axis=1), y.shape[1]
    if scipy.sparse.issparse(X):
        X = scipy.sparse.coo_array(X)
        X.sum_duplicates()
        np.add.at(keys, X.row, _terms(X.data, first + X.col))
        return keys
    terms = _terms(X, first + np.arange(X.shape[1]))
    return keys + (terms * ~np.isnan(X) if are_series else terms).sum(axis=1)


def with_weights(keys: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Keys that tell weights apart, to float32's precision."""
    return keys + mixed(weight.astype(np.float32).view(np.uint32))


def matched(held: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Which held keys are given. Each given one accounts for one of its copies."""
    given, order = np.sort(given), np.argsort(held, kind="stable")
    ordered, is_matched = held[order], np.empty(len(held), bool)
    n_earlier = np.arange(len(held)) - np.searchsorted(ordered, ordered)
    n_given = np.searchsorted(given, ordered, "right") - np.searchsorted(given, ordered)
    is_matched[order] = n_earlier < n_given
    return is_matched
