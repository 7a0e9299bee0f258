"""Rows that a stream has checked and copied, but not yet added to its totals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend.cpu import CPU
from gpuelm.backend.devices import move
from gpuelm.data.dataset import Schema
from gpuelm.data.source import Rows, stack
from gpuelm.data.survey import check_finite
from gpuelm.data.targets import Coding
from gpuelm.training.streams.totals import Part, Totals

# Squares of larger values overflow, and a buffered row must never fail later.
_LARGEST = 1e150


@dataclass(frozen=True, eq=False)
class Chunk:
    """Rows on the host with their labels, final weights, and the factor that fades earlier ones."""

    X: Any
    y: np.ndarray
    weight: np.ndarray
    decay: float

    @property
    def n_rows(self) -> int:
        return len(self.y)

    @classmethod
    def copy_of(cls, schema: Schema, rows: Rows) -> "Chunk":
        batch, home = rows.read(0, rows.n_rows), rows.home
        with home.active():
            check_finite(batch.X, home, schema.names)
        X, y, weight = (move(array, home, CPU) for array in (batch.X, batch.y, batch.weight))
        y = schema.coding.labels[y] if schema.coding.kind == "classes" else np.array(y)
        weight = np.ones(len(y)) if weight is None else np.array(weight)
        numbers = {"X": X.data if scipy.sparse.issparse(X) else X, "sample_weight": weight}
        if schema.coding.kind == "regression":
            numbers["y"] = y
        for name, values in numbers.items():
            if float(np.abs(values).max(initial=0)) > _LARGEST:
                raise ValueError(f"{name} has values above {_LARGEST:g}. Divide it by a constant.")
        return cls(X.copy(), y, weight, 1.0)

    def part(self, coding: Coding, n_before: int) -> Part:
        weight = None if (self.weight == 1).all() else self.weight
        y = coding.codes(self.y) if coding.kind == "classes" else self.y
        return Part(Rows(self.X, y, weight, coding, n_before=n_before), self.decay)

    def is_steady(self, coding: Coding) -> bool:
        """Whether both halves look alike, so that these rows can stand for those to come."""
        half = self.n_rows // 2
        if coding.kind == "classes":
            early, late = (
                np.bincount(coding.codes(y), minlength=len(coding.labels)) / half
                for y in (self.y[:half], self.y[half:])
            )
            seen = (early + late > 0).all() and len(coding.labels) > 1
            if not seen or np.abs(early - late).sum() > 0.5:
                return False
        tables = [] if scipy.sparse.issparse(self.X) else [self.X]
        tables += [coding.encode(self.y)] if coding.kind != "classes" else []
        for table in tables:
            centred = table - table.mean(axis=0, dtype=np.float64)
            shift = np.abs(centred[:half].mean(axis=0) - centred[half:].mean(axis=0))
            if (shift > np.abs(centred).mean(axis=0)).any():
                return False
        return True


def dwarfs(chunk: Chunk, earlier: Chunk | Totals, coding: Coding) -> bool:
    """Whether some rows hold values so much larger than the earlier that float32 may overflow."""

    def sizes(rows: Chunk | Totals) -> np.ndarray:
        if isinstance(rows, Totals):
            survey = rows.survey
            X = np.array([survey.columns.minimum, survey.columns.maximum])
            return np.array([abs(X).max(), survey.target_size, survey.sample.weight.max()])
        target_size = abs(coding.encode(rows.y)).max() if coding.kind == "regression" else 1
        return np.array([abs(rows.X).max(), target_size, rows.weight.max()], float)

    return bool((sizes(chunk) > 1e6 * sizes(earlier)).any())


def join(*chunks: Chunk) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    weights, decay = [], 1.0
    for chunk in reversed(chunks):
        weights.append(chunk.weight * decay)
        decay *= chunk.decay
    X, y = (stack([getattr(chunk, name) for chunk in chunks]) for name in "Xy")
    return Chunk(X, y, np.concatenate(weights[::-1]), decay)
