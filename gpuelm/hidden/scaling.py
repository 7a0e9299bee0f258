"""Input scaling, always in float64, before any downcast."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend.nodes import Nodes
from gpuelm.backend.portable import Array
from gpuelm.data.survey import Survey
from gpuelm.linalg.rounding import power_of_two

SCALINGS = ("robust", "standard", "minmax", None)
#: Robustly scaled values approach ±SOFT_LIMIT: ``z / sqrt(1 + (z / SOFT_LIMIT)²)``.
SOFT_LIMIT = 3.0
#: No scaled value is larger than this, so that its square stays finite in float32.
HARD_LIMIT = 1e15
_NORMAL_IQR = 1.349
_TAIL = 0.01


@dataclass(frozen=True, eq=False)
class Scaler:
    """``z = (x - center) / scale``, which "robust" then clips softly.

    With no scaling, that only brings the inputs into float32's range: the nodes undo it (see
    ``adopt``), and direct links bypass it. RBF nodes then need one scale for all columns.
    """

    kind: str | None
    center: np.ndarray
    scale: np.ndarray

    def clip(self, z: Array, xp: Any = np) -> Array:
        """What the nodes see of ``(x - center) / scale``."""
        z = xp.minimum(xp.maximum(z, -HARD_LIMIT), HARD_LIMIT)
        if self.kind == "robust":
            bend = z * z
            bend *= 1 / SOFT_LIMIT**2
            bend += 1
            z /= xp.sqrt(bend)
        return z

    def unclipped(self, X: Any) -> np.ndarray:
        """``(x - center) / scale`` for a few rows on the host."""
        X = X.toarray() if scipy.sparse.issparse(X) else X
        return (np.asarray(X, np.float64) - self.center) / self.scale

    def transform(self, X: Any) -> np.ndarray:
        """What the nodes see of a few rows on the host."""
        return self.clip(self.unclipped(X))

    def adopt(self, nodes: Nodes) -> Nodes:
        """Restate nodes that act on the scaled inputs as users know them, to act on z."""
        if self.kind is not None:
            return nodes
        if nodes.activation == "rbf":
            unit = self.scale[0]
            return Nodes("rbf", (nodes.weights - self.center[:, None]) / unit, nodes.bias / unit)
        bias = nodes.bias + self.center @ nodes.weights
        return Nodes(nodes.activation, nodes.weights * self.scale[:, None], bias)


def unscaled(center: np.ndarray, spread: float) -> Scaler:
    """The scaler that changes nothing, for inputs about `center` with this spread."""
    return Scaler(None, center, np.full(len(center), power_of_two(spread)))


def _quantiles(X: Any) -> np.ndarray:
    """Each column's low tail, quartiles and high tail: (5, n_features)."""
    n_rows, columns = X.shape[0], np.arange(X.shape[1])
    result = np.zeros((5, len(columns)))
    if scipy.sparse.issparse(X):  # in columns with fewer entries, all five are 0
        columns = columns[np.bincount(X.indices, minlength=len(columns)) >= _TAIL * (n_rows - 1)]
        X = X.tocsc()
    position = np.array([_TAIL, 0.25, 0.5, 0.75, 1 - _TAIL]) * (n_rows - 1)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    for start in range(0, len(columns), 128):
        chosen = columns[start : start + 128]
        part = X[:, chosen].toarray() if scipy.sparse.issparse(X) else X[:, chosen]
        ordered = np.array(part.T, np.float64, order="C")
        ordered.sort(axis=1)
        low, high = ordered[:, below], ordered[:, above]
        result[:, chosen] = (low + (position - below) * (high - low)).T
    return result


def _sizes(survey: Survey) -> np.ndarray:
    return np.maximum(np.abs(survey.columns.minimum), np.abs(survey.columns.maximum))


def varying_columns(survey: Survey) -> np.ndarray:
    """Which columns vary by more than rounding."""
    span = survey.columns.maximum - survey.columns.minimum
    return span > 4 * np.finfo(np.float64).eps * _sizes(survey)


def fit_scaler(kind: str | None, survey: Survey) -> Scaler:
    columns = survey.columns
    span = columns.maximum - columns.minimum
    if kind is None:
        return unscaled(columns.mean, float(columns.std.max()))
    if kind == "standard":
        center, scale = columns.mean, columns.std
    elif kind == "minmax":
        center, scale = columns.minimum + span / 2, span / 2
    else:
        low, first, center, third, high = _quantiles(survey.sample.X)
        # One wild value inflates the standard deviation, but not the range between the tails.
        spread = np.where(high > low, np.minimum(columns.std, high - low), columns.std)
        quartiles = (third - first) / _NORMAL_IQR
        scale = np.where(quartiles > 0, np.maximum(quartiles, spread / 10), spread)
    usable = varying_columns(survey) & (scale > 0)
    return Scaler(kind, center, np.where(usable, scale, np.maximum(_sizes(survey), 1.0)))
