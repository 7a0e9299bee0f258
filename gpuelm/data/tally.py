"""One pass over y and the weights that checks them and finds the classes."""

from dataclasses import dataclass
from functools import reduce
from numbers import Real

import numpy as np

from gpuelm.data.source import Rows

_MISSING = "y contains NaN, None or infinity. Drop the rows that have no target."


@dataclass(frozen=True, eq=False)
class Tally:
    """The total weight, the sorted labels, and each label's weight.

    For multilabel targets, `totals` is the weight of each label's absence and presence, (2, K).
    """

    weight: float
    labels: np.ndarray | None = None
    totals: np.ndarray | None = None

    def merge(self, other: "Tally") -> "Tally":
        weight = self.weight + other.weight
        if self.totals is None or other.totals is None:
            return Tally(weight)
        if self.labels is None or other.labels is None:
            return Tally(weight, None, self.totals + other.totals)
        labels = union(self.labels, other.labels)
        totals = np.zeros(len(labels))
        totals[np.searchsorted(labels, self.labels)] += self.totals
        totals[np.searchsorted(labels, other.labels)] += other.totals
        return Tally(weight, labels, totals)


def _is_text(labels: np.ndarray) -> bool:
    return isinstance(labels.flat[0], str | bytes)


def union(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sorted labels of both, which must be of one kind: NumPy would turn numbers into text."""
    if _is_text(first) != _is_text(second):
        raise ValueError(
            f"The labels mix text and numbers, such as {first[0]!r} and {second[0]!r}. "
            "Give them all one type."
        )
    return np.union1d(first, second)


def distinct_labels(y: np.ndarray) -> np.ndarray:
    """The sorted classes in y, which must be discrete, present and comparable."""
    if y.dtype != object:
        labels = np.unique(y)
    else:
        found = set(y.tolist())
        if any(
            label is None or (label == label) is not True
            for label in found
            if not isinstance(label, np.generic)
        ):
            raise ValueError(_MISSING)
        try:
            labels = np.fromiter(sorted(found), object, len(found))
        except TypeError as error:
            raise ValueError(
                f"The labels in y cannot be sorted ({error}). Give them one type."
            ) from None
    if y.dtype.kind == "f" or (y.dtype == object and all(isinstance(v, Real) for v in labels)):
        values = labels.astype(np.float64)
        if not np.isfinite(values).all():
            raise ValueError(_MISSING)
        if (values != np.round(values)).any():
            raise ValueError(
                "Unknown label type: continuous. A classifier needs discrete labels; for a "
                "numeric target use a regressor, or turn the labels into text."
            )
    return labels


def _tally(y: np.ndarray, weight: np.ndarray | None, kind: str) -> Tally:
    weight = np.ones(len(y)) if weight is None else np.asarray(weight, np.float64)
    if not np.isfinite(weight).all():
        raise ValueError("sample_weight contains NaN or infinity. Every weight must be finite.")
    if (weight < 0).any():
        raise ValueError(
            f"sample_weight has negative values, such as {weight.min():g}. None may be below 0."
        )
    if kind == "classes":
        labels = distinct_labels(y)
        return Tally(weight.sum(), labels, np.bincount(np.searchsorted(labels, y), weight))
    if not np.isfinite(y).all():
        raise ValueError(_MISSING)
    if kind == "regression":
        return Tally(weight.sum())
    if not ((y == 0) | (y == 1)).all():
        raise ValueError(
            "A y with several columns must be a multilabel indicator matrix of 0 and 1. For "
            "several multiclass outputs, use sklearn.multioutput.MultiOutputClassifier."
        )
    return Tally(weight.sum(), None, np.stack([weight @ (y == 0), weight @ (y == 1)]))


def tally_rows(rows: Rows) -> Tally:
    step = max(1, rows.read_bytes // (32 * (rows.coding.shape or (1,))[0]))

    def part(rows_in: slice) -> Tally:
        weight = None if rows.weight is None else rows.weight[rows_in]
        return _tally(np.asarray(rows.y[rows_in]), weight, rows.coding.kind)

    return reduce(Tally.merge, (part(slice(i, i + step)) for i in range(0, rows.n_rows, step)))
