"""Targets and labels as the matrix that least squares fits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpuelm.backend import CPU, Array, Backend

Kind = Literal["regression", "classes", "multilabel"]


@dataclass(frozen=True, eq=False)
class Coding:
    """How y becomes a float64 matrix, and back.

    Classes become ±1 columns, one for each class, except that two classes share the second's.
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
        if backend is not CPU:  # the labels there are numbers, or booleans
            labels = backend.upload(np.array(labels.tolist()) + 0)
            y = backend.xp.astype(y, labels.dtype)
        codes = backend.xp.searchsorted(labels, y)
        return backend.cast(codes, np.min_scalar_type(-len(self.labels)).name)

    def encode(self, y: Array, backend: Backend = CPU) -> Array:
        """The matrix for these targets, or for classes these codes."""
        if self.kind == "classes":
            n_classes = len(self.labels)
            is_positive = y[:, None] == backend.arange(n_classes - self.n_outputs, n_classes)
            return 2 * backend.cast(is_positive, "float64") - 1
        Y = backend.xp.reshape(backend.cast(y, "float64"), (y.shape[0], self.n_outputs))
        return Y if self.kind == "regression" else 2 * Y - 1

    def recode(self, y: Array, wider: "Coding") -> np.ndarray:
        """The same targets, or for classes their codes among `wider`'s."""
        return y if self.kind != "classes" or wider is self else wider.codes(self.labels)[y]

    def recoding(self, wider: "Coding") -> np.ndarray:
        """The matrix T that gives ``[1, Y] @ T`` for the same labels among `wider`'s classes."""
        T = np.zeros((1 + self.n_outputs, len(wider.labels)))
        T[0] = -1
        known = wider.codes(self.labels)
        T[0, known] = 0
        T[1:, known] = [[-1, 1]] if len(known) == 2 else np.eye(len(known))
        return T[:, -wider.n_outputs :]


NO_TARGETS = Coding("regression", (0,))
