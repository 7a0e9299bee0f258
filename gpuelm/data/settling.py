"""Settling the types of X's columns, whatever holds them."""

from typing import Any

import numpy as np

from gpuelm.data.column_types import (
    KINDS,
    Column,
    Types,
    declared_columns,
    judged_rows,
    settle_types,
)
from gpuelm.data.frames import Frame
from gpuelm.data.inputs import as_array, as_table, check_table, is_dask


def n_columns_of(X: Any) -> int:
    if not isinstance(X := as_array(X), np.ndarray) and is_dask(X):
        from gpuelm.data.distributed import example_row

        X = example_row(X)
    has_shape = len(getattr(X, "shape", ())) == 2 and X.shape[1]
    return int((X if has_shape else check_table(X, {}).X).shape[1])


def _judged(X: Any, looks_closer: bool) -> tuple[Frame | None, int]:
    """X's ``judged_rows``, unless it is plain numbers, and how many rows it has."""
    if is_dask(X):
        from gpuelm.data.distributed import judged_frame

        return judged_frame(X)
    table = as_table(X)
    # Among pandas' numbers may be a column of gaps that a later batch fills, or very long codes.
    if looks_closer and table is X and hasattr(X, "iloc") and X.ndim == 2 and X.columns.is_unique:
        table = Frame(X)
    if not isinstance(table, Frame):
        return None, 0
    return table.at(judged_rows(table.shape[0])), table.shape[0]


def column_types(X: Any, declared: Any, *, is_batch: bool = False) -> Types:
    """The types of X's columns, given ``categorical_features``."""
    names = list(getattr(X, "column_names", getattr(X, "columns", ())))
    is_listed = declared is not None and not (
        isinstance(declared, str) and declared == "from_dtype"
    )
    named = declared_columns(declared, n_columns_of(X), names) if is_listed else set()
    rows, n_rows = _judged(X, is_batch or bool(named))
    if rows is not None:
        return settle_types(rows, n_rows, declared, is_batch=is_batch)
    return dict.fromkeys(sorted(named), Column("category"))


def later_types(X: Any, declared: Any, earlier: Types) -> Types:
    """The types of a stream after one more batch."""
    if not any(column.kind in ("text", "empty") for column in earlier.values()):
        return earlier
    rows, n_rows = _judged(X, True)
    if rows is None:
        return {j: column for j, column in earlier.items() if column.kind != "empty"}
    return settle_types(rows, n_rows, declared, earlier, is_batch=True)


def require_numbers(X: Any, declared: Any) -> None:
    """For the user's own nodes."""
    for j, column in column_types(X, declared).items():
        if column.kind != "empty":
            name = getattr(as_table(X), "names", getattr(X, "columns", range(j + 1)))[j]
            raise ValueError(
                f"Column {name!r} of X holds {KINDS[column.kind]}, but nodes that are given as "
                "init need plain numbers. Convert it, or let the nodes be drawn."
            )
