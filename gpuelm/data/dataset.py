"""From the arguments of ``fit`` to a row source with its classes and weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuelm._checks import check_number, warn_caller
from gpuelm.backend.errors import memory_advice
from gpuelm.data.column_types import Types
from gpuelm.data.inputs import (
    are_columns_of_a_table,
    check_rows,
    feature_names,
    group_numbers,
    is_dask,
)
from gpuelm.data.levels import GAP_WORDS
from gpuelm.data.sample import class_boost
from gpuelm.data.source import Source
from gpuelm.data.survey import Measure, measure, measure_series
from gpuelm.data.tally import Tally, tally_rows
from gpuelm.data.targets import Coding
from gpuelm.planner.rows import SAMPLE_ROWS, read_bytes


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns of X and the coding of y. Without `types`, X must be numeric with no NaN.

    If X holds series, `n_features` is their number of channels, or with one channel their length.
    """

    n_features: int
    names: np.ndarray | None
    coding: Coding
    types: Types | None = None
    #: 0 for a table.
    n_channels: int = 0

    def under(self, columns: "Schema") -> "Schema":
        """The schema of a matrix, with what is already known of its `columns`: all of them if they
        have a number, and otherwise only whether its rows are series."""
        if columns.n_features:
            return replace(columns, coding=self.coding)
        n_features = columns.n_channels if columns.n_channels > 1 else self.n_features
        return replace(self, n_features=n_features, n_channels=columns.n_channels)

    @property
    def measure(self) -> Measure:
        if self.n_channels:
            return partial(measure_series, n_channels=self.n_channels)
        return partial(measure, names=self.names, takes_gaps=self.types is not None)

    @property
    def kinds(self) -> dict[int, str]:
        return {j: column.kind for j, column in (self.types or {}).items()}

    def keeping_levels(self, codes_of: Callable[[int], Iterable[float]]) -> "Schema":
        """Keep only those levels of each column j whose codes are in ``codes_of(j)``."""
        types = dict(self.types or {})
        for j, column in types.items():
            kept = set(codes_of(j)) if column.levels else set()
            if not column.is_format_2:  # or these words would turn into gaps
                kept.update(column.levels[word] for word in GAP_WORDS if word in column.levels)
            types[j] = replace(column, levels={t: c for t, c in column.levels.items() if c in kept})
        return replace(self, types=types) if types else self


@dataclass(frozen=True, eq=False)
class Dataset:
    """Checked targets and weights, with X's values still to be checked by the survey."""

    source: Source
    schema: Schema
    tally: Tally

    def weighted(self, class_weight: Any, forgetting: float = 1.0, n_before: int = 0) -> Source:
        """The rows of nonzero weight, weighted by sample, class and forgetting factor."""
        coding = self.schema.coding
        class_weights = _class_weights(class_weight, self.tally, coding)
        boost, totals = None, self.tally.totals
        if totals is not None and self.source.n_rows > SAMPLE_ROWS:
            if self.tally.labels is not None:  # a stream may know of more classes
                totals = np.bincount(coding.codes(self.tally.labels), totals, len(coding.labels))
            boost = class_boost(totals if class_weights is None else totals * class_weights)
        with memory_advice():
            return self.source.configured(
                coding=coding,
                class_weights=class_weights,
                class_boost=boost,
                forgetting=forgetting,
                n_before=n_before,
                n_blank=self.tally.n_blank,
            )

    def for_fit(self, class_weight: Any = None, forgetting: float = 1.0) -> Source:
        """As ``weighted``, with the checks that a whole data set must pass but a batch need not."""
        coding = self.schema.coding
        if isinstance(class_weight, dict) and coding.kind == "classes":
            known = set(coding.labels.tolist())
            if set(class_weight) - known and known - set(class_weight):
                raise ValueError(
                    f"class_weight names {sorted(set(class_weight) - known, key=str)}, which y "
                    f"does not hold, and leaves out {sorted(known - set(class_weight))}."
                )
        source = self.weighted(class_weight, forgetting)
        if source.n_rows == 0:
            raise ValueError("All weights are zero. At least one row needs a weight above zero.")
        return source


def read_dataset(
    X: Any,
    y: Any,
    weight: Any,
    classify: bool,
    types: Types | None,
    memory_limit: int | None,
    groups: Any = None,
    *,
    needs_targets: bool = True,
) -> Dataset:
    if y is None and needs_targets:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    skips_blanks = not classify and are_columns_of_a_table(X, y)
    source: Source
    if is_dask(X):
        from gpuelm.data.distributed import DaskRows, example_row

        names = feature_names(example_row(X))
        source = DaskRows.of(X, y, weight, classify, groups, types, skips_blanks)
    else:
        if is_dask(y) or is_dask(weight):
            raise ValueError("y or sample_weight is a Dask collection, but X is not. Compute it.")
        names = feature_names(X)
        rows = check_rows(X, y, weight, classify, types, skips_blanks)
        groups = None if groups is None else group_numbers(groups, rows.n_rows)
        source = replace(rows, read_bytes=read_bytes(memory_limit), groups=groups)
    with memory_advice():
        tally = source.fold(tally_rows, Tally.merge)
    if tally.n_blank == source.n_rows:
        raise ValueError("y contains NaN, None or a blank in every row, so there is no target.")
    if tally.n_blank:
        warn_caller(f"y has no value in {tally.n_blank:,} of the rows, so those are left out.")
    coding = source.coding
    if classify:
        classes = tally.labels if coding.kind == "classes" else np.arange(coding.n_outputs)
        coding = replace(coding, classes=classes)
    return Dataset(source, Schema(source.n_features, names, coding, types), tally)


def _class_weights(class_weight: Any, tally: Tally, coding: Coding) -> np.ndarray | None:
    """One weight for each class, or for each label's absence and presence, (2, K)."""
    if class_weight is None:
        return None
    totals, multilabel = tally.totals, coding.kind == "multilabel"
    if isinstance(class_weight, str) and class_weight == "balanced":
        assert totals is not None
        present = totals > 0  # total weight / (number of classes * the class's weight), or 0
        return tally.weight / (present.sum(axis=0).clip(1) * np.where(present, totals, np.inf))
    tables = class_weight if isinstance(class_weight, list) and multilabel else [class_weight]
    if len(tables) not in (1, coding.n_outputs) or not all(isinstance(t, dict) for t in tables):
        raise ValueError(
            "class_weight must be None, 'balanced', a dict from label to weight, or for "
            f"multilabel targets a list with one such dict for each label, not {class_weight!r}."
        )
    if multilabel and (wrong := [key for table in tables for key in table if key not in (0, 1)]):
        raise ValueError(
            f"For multilabel targets the keys of class_weight are 0 and 1, not {wrong[0]!r}. To "
            "weigh each label differently, give a list with one dict for each."
        )
    labels = [0, 1] if multilabel else coding.labels.tolist()
    weights = np.array(
        [[check_number(f"class_weight[{c!r}]", t.get(c, 1), low=0) for t in tables] for c in labels]
    )
    return np.broadcast_to(weights, (2, coding.n_outputs)) if multilabel else weights[:, 0]
