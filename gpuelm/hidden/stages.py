"""The stages that rows pass through, in float64, before they reach the nodes."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend import Array, Backend


class Stage(ABC):
    """A map of rows that holds its own arrays: NumPy's in a layer, and a backend's after ``to``."""

    @property
    def feeds_links(self) -> bool:
        """Direct links take the output of the last stage that says so, or else the raw inputs."""
        return False

    def to(self, backend: Backend) -> "Stage":
        return self

    @abstractmethod
    def apply(self, X: Array, xp: Any) -> Array:
        """Map dense rows, which stay as they are."""

    def apply_to_entries(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Map the stored entries of sparse rows, on the host."""
        return self.apply(values, np)


class Chain:
    """Stages on one backend."""

    def __init__(self, stages: tuple[Stage, ...], backend: Backend) -> None:
        self._backend, self._stages = backend, [stage.to(backend) for stage in stages]

    def __call__(self, X: Any) -> tuple[Array, Array]:
        """What the nodes see of rows that are on the backend or CSR, and what direct links do."""
        backend = self._backend
        X = backend.upload(X.toarray()) if scipy.sparse.issparse(X) else X
        X = links = backend.cast(X, "float64")
        for stage in self._stages:
            X = stage.apply(X, backend.xp)
            links = X if stage.feeds_links else links
        return X, links
