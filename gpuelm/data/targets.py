"""Targets and labels as the matrix that least squares fits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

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

    def codes(self, y: np.ndarray) -> np.ndarray:
        """Each label's position among the classes."""
        return np.searchsorted(self.labels, y)

    def encode(self, y: np.ndarray) -> np.ndarray:
        if self.kind == "regression":
            return np.asarray(y, np.float64).reshape(len(y), self.n_outputs)
        if self.kind == "multilabel":
            return np.where(y > 0, 1.0, -1.0)
        columns = np.arange(len(self.labels) - self.n_outputs, len(self.labels))
        return np.where(self.codes(y)[:, None] == columns, 1.0, -1.0)

    def emphasis(self, y: np.ndarray) -> np.ndarray:
        """Powers of two that bring each output to about the widest one's spread, unless it is near.

        Errors are pooled over the outputs to choose one alpha or rank. Without these, an output in
        large units would choose for all.
        """
        if self.kind != "regression":
            return np.ones(self.n_outputs)
        Y = self.encode(y)
        spreads = np.abs(Y - np.median(Y, axis=0)).mean(axis=0)
        varies = spreads > 1e-12 * np.abs(Y).max(axis=0)
        if not varies.any():
            return np.ones(self.n_outputs)
        doublings = np.round(
            np.log2(spreads.max()) - np.log2(np.where(varies, spreads, spreads.max()))
        )
        return 2.0 ** np.where(doublings > 1, doublings.clip(max=1000), 0)

    def recoding(self, wider: "Coding") -> np.ndarray:
        """The matrix T with ``wider.encode(y) == [1, self.encode(y)] @ T``, for more classes."""
        T = np.zeros((1 + self.n_outputs, len(wider.labels)))
        T[0] = -1
        known = wider.codes(self.labels)
        T[0, known] = 0
        T[1:, known] = [[-1, 1]] if len(known) == 2 else np.eye(len(known))
        return T[:, -wider.n_outputs :]


NO_TARGETS = Coding("regression", (0,))
