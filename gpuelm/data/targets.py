"""Targets and labels as the matrix that least squares fits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuelm.backend import CPU, Array, Backend

Kind = Literal["regression", "classes", "multilabel"]


@dataclass(frozen=True, eq=False)
class Coding:
    """How y becomes the float64 target matrix Y.

    Classes are coded one-vs-rest as ±1 columns. Two classes get one column, +1 for the second.
    `shape` is that of one row of y: () or (K,).
    """

    kind: Kind
    shape: tuple[int, ...] = ()
    classes: np.ndarray | None = None

    @property
    def n_outputs(self) -> int:
        if self.kind == "classes":
            return 1 if len(self.labels) == 2 else len(self.labels)
        return self.shape[0] if self.shape else 1

    @property
    def labels(self) -> np.ndarray:
        assert self.classes is not None
        return self.classes

    def codes(self, y: Array, backend: Backend = CPU) -> Array:
        """Each label's position among the classes, in the smallest integer type."""
        labels = self.labels
        if backend is not CPU:  # on a device the labels are numbers; + 0 turns booleans to integers
            labels = backend.upload(np.array(labels.tolist()) + 0)
            y = backend.xp.astype(y, labels.dtype)
        codes = backend.xp.searchsorted(labels, y)
        return backend.cast(codes, np.min_scalar_type(-len(self.labels)).name)

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return Y, (n, n_outputs). Classes must be given as their ``codes``."""
        if self.kind == "classes":
            is_positive = y[:, None] == np.arange(len(self.labels))[-self.n_outputs :]
            return 2.0 * is_positive - 1
        Y = y.astype(np.float64, copy=False).reshape(len(y), self.n_outputs)
        return Y if self.kind == "regression" else 2 * Y - 1

    def recode(self, y: Array, other: "Coding") -> np.ndarray:
        """Renumber class codes for a coding that has all their classes. Other targets stay."""
        return y if self.kind != "classes" or other is self else other.codes(self.labels)[y]

    def indicators(self) -> np.ndarray:
        """The matrix T such that ``[1, Y] @ T`` is 1 in a row's class, and 0 in the others."""
        signs = [[-1, 1]] if len(self.labels) == 2 else np.eye(len(self.labels))
        return np.vstack([np.ones(len(self.labels)), signs]) / 2

    def recoding(self, other: "Coding") -> np.ndarray:
        """The matrix T such that ``[1, Y] @ T`` is the Y of the same rows under `other`."""
        T = 2 * self.indicators() @ (self.labels[:, None] == other.labels)
        T[0] -= 1
        return T[:, -other.n_outputs :]


NO_TARGETS = Coding("regression", (0,))
