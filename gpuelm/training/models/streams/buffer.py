"""Rows that a stream has checked and copied, but not yet added to its totals."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from gpuelm.backend import CPU, move
from gpuelm.backend.errors import memory_advice
from gpuelm.data import Coding, Rows, Schema, check_finite, stack
from gpuelm.data.sample import class_boost, class_totals
from gpuelm.planner.rows import SAMPLE_ROWS

# Squares of larger values overflow. A buffered row must be refused now, as later is too late.
_LARGEST = 1e150
# The layer stays open until each rare class has this many rows to place nodes by.
_FEWEST_RARE = 100
_MOST_CHUNKS = 64


def _largest(values: Any) -> float:
    values = values.data if scipy.sparse.issparse(values) else values
    return float(np.fmax.reduce(np.abs(values), axis=None, initial=0))


@dataclass(frozen=True, eq=False)
class Chunk(Rows):
    """A copy of some rows on the host. Adding them multiplies all earlier weights by `decay`."""

    decay: float = 1.0

    @classmethod
    def copy_of(cls, schema: Schema, rows: Rows) -> "Chunk":
        home = rows.home
        with memory_advice(), home.active():
            batch = rows.read(0, rows.n_rows)
            if schema.n_channels:
                schema.measure(batch.X, home)
            else:
                check_finite(batch.X, home, schema.names, schema.types is not None)
        X, y, weight = (move(array, home, CPU) for array in (batch.X, batch.y, batch.weight))
        weight = np.ones(len(y)) if weight is None else np.array(weight)
        numbers = {"X": X, "sample_weight": weight}
        if schema.coding.kind == "regression":
            numbers["y"] = y
        for name, values in numbers.items():
            if _largest(values) > _LARGEST:
                raise ValueError(f"{name} has values above {_LARGEST:g}. Divide it by a constant.")
        return cls(X.copy(), np.array(y), weight, schema.coding)

    def after(self, n_before: int) -> "Chunk":
        """These rows as a source, numbered from `n_before` in the stream."""
        weight = None if (self.weight == 1).all() else self.weight
        boost = self._boost() if self.n_rows > SAMPLE_ROWS else None
        return replace(self, weight=weight, n_before=n_before, class_boost=boost)

    def coded_as(self, coding: Coding) -> "Chunk":
        """With the class codes of a coding that has more classes."""
        return replace(self, y=self.coding.recode(self.y, coding), coding=coding)

    def _boost(self) -> np.ndarray | None:
        if self.coding.kind == "regression":
            return None
        return class_boost(class_totals(self.coding, self.y, self.weight))

    def is_steady(self) -> bool:
        """Whether both halves look alike, so that these rows can stand for those to come."""
        half, coding = self.n_rows // 2, self.coding
        if (boost := self._boost()) is not None:
            counts = class_totals(coding, self.y, np.ones(self.n_rows))
            if counts[boost > 1].min() < _FEWEST_RARE:
                return False
        if coding.kind == "classes":
            halves, n_classes = np.split(self.y, [half]), len(coding.labels)
            early, late = (np.bincount(y, minlength=n_classes) / half for y in halves)
            seen = (early + late > 0).all() and n_classes > 1
            if not seen or np.abs(early - late).sum() > 0.5:
                return False
        tables = [] if scipy.sparse.issparse(self.X) else [self.X]
        tables += [coding.encode(self.y)] if coding.kind != "classes" else []
        for table in tables:
            is_gap = np.isnan(table)
            if is_gap.any():
                means = np.nansum(table, axis=0) / np.maximum(1, (~is_gap).sum(axis=0))
                table = np.where(is_gap, means, table)
            is_unchanged = table == table[0]
            if (is_unchanged[:half].mean(axis=0) - is_unchanged[half:].mean(axis=0)).max() > 0.25:
                return False
            centred = table - table.mean(axis=0, dtype=np.float64)
            shift = np.abs(centred[:half].mean(axis=0) - centred[half:].mean(axis=0))
            if (shift > np.abs(centred).mean(axis=0)).any():
                return False
        return True

    def covers(self, later: "Chunk") -> bool:
        """Whether in each column, most of the later rows lie within these rows' range.

        That covers the levels of text too, as a new one gets a higher code.
        """
        if scipy.sparse.issparse(self.X) or scipy.sparse.issparse(later.X):
            return True
        if self.X.shape[1] != later.X.shape[1]:  # series of other lengths
            return True
        low, high = np.fmin.reduce(self.X), np.fmax.reduce(self.X)
        return bool(np.mean((low > later.X) | (high < later.X), axis=0).max() < 0.5)

    @property
    def sizes(self) -> np.ndarray:
        """The largest input, target and weight."""
        targets = abs(self.coding.encode(self.y)).max() if self.coding.kind == "regression" else 1
        return np.array([_largest(self.X), targets, self.weight.max()], float)


def join(*chunks: Chunk) -> Chunk:
    """Concatenate chunks, oldest first. Apply their decays, and use the last one's class codes."""
    if len(chunks) == 1:
        return chunks[0]
    weights, decay, coding = [], 1.0, chunks[-1].coding
    for chunk in reversed(chunks):
        weights.append(chunk.weight * decay)
        decay *= chunk.decay
    X, y = stack([c.X for c in chunks]), stack([c.coding.recode(c.y, coding) for c in chunks])
    return Chunk(X, y, np.concatenate(weights[::-1]), coding, decay=decay)


def appended(chunks: tuple[Chunk, ...], chunk: Chunk) -> tuple[Chunk, ...]:
    return (*chunks, chunk) if len(chunks) < _MOST_CHUNKS else (join(*chunks, chunk),)
