"""What each column of X is, settled at ``fit``, and a frame as one number for each entry."""

import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gpuelm.data.frames import Cells, Frame, as_text, is_gap
from gpuelm.data.text import is_identifier, refuse_ambiguous, separator_in, telling_entry

#: The code of text that is not among a column's levels.
UNKNOWN = -1
#: What each kind of column holds. A "category" has numbers as its levels.
KINDS = {
    "number": "numbers",
    "category": "numbers as categories",
    "text": "text",
    "time": "dates or times without a time zone",
    "zoned": "times with a time zone",
    "duration": "durations",
    "empty": "nothing",
    "unused": "identifiers",
}
_JUDGED_ROWS, _MOST_LEVELS = 20_000, 1024
# Rows that it takes to call text an identifier: in a fit, and in a batch, which more will follow.
_ROWS_TO_DROP, _BATCH_TO_DROP = 20, 5000
_EXACT = 2.0**53


@dataclass(frozen=True)
class Column:
    """`levels` gives the codes of a text column."""

    kind: str = "number"
    levels: dict[str, int] = field(default_factory=dict)

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "text")

    def with_levels(self, counts: Counter[str]) -> "Column":
        """With the commonest of these entries among its levels."""
        common = sorted(counts, key=lambda entry: (-counts[entry], entry))[:_MOST_LEVELS]
        if not (new := [entry for entry in common if entry not in self.levels]):
            return self
        first = max(self.levels.values(), default=UNKNOWN) + 1
        return replace(self, levels=self.levels | {e: first + i for i, e in enumerate(new)})

    def keeping(self, codes: Iterable[float]) -> "Column":
        kept = set(codes)
        return replace(self, levels={text: c for text, c in self.levels.items() if c in kept})


NUMBER = Column()
#: The columns that are not plain numbers, by position.
Types: TypeAlias = dict[int, Column]


def declared_columns(declared: Any, n_features: int, names: list[Any] | None) -> set[int]:
    """The positions that ``categorical_features`` names."""
    if declared is None or (isinstance(declared, str) and declared == "from_dtype"):
        return set()
    is_listing = isinstance(declared, Iterable) and not isinstance(declared, str | bytes)
    entries: list[Any] = (
        [np.asarray(entry).tolist() for entry in declared] if is_listing else [None]
    )
    if (kinds := set(map(type, entries))) == {bool}:
        if len(entries) == n_features:
            return set(np.flatnonzero(entries).tolist())
        fault = f"is a mask of {len(entries)} entries, but X has {n_features} columns"
    elif kinds <= {int}:
        if not (wrong := [j for j in entries if j not in range(n_features)]):
            return set(entries)
        fault = f"has the position {wrong[0]}, but those of X are 0 to {n_features - 1}"
    elif kinds == {str}:
        if not (wrong := [name for name in entries if name not in (names or ())]):
            return set(map((names or []).index, entries))
        fault = f"names {wrong[0]!r}, but X has no column of that name. Use its names, or positions"
    else:
        fault = f"must be 'from_dtype', None, positions, names or a mask, not {declared!r:.80}"
    raise ValueError(f"categorical_features {fault}.")


def judged_rows(n_rows: int) -> np.ndarray:
    """The rows that settle the types: the same ones in every library, and in every partitioning."""
    if n_rows <= _JUDGED_ROWS:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, _JUDGED_ROWS, replace=False))


def _counts(cells: Cells) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry, count in Counter(cells.entries()).items():
        if not is_gap(entry):
            counts[as_text(entry)] += count
    return counts


def _settle(cells: Cells, name: Any, is_declared: bool, share: float, least_rows: int) -> Column:
    if cells.numbers is not None:
        if not is_declared or cells.kind == "empty":
            return Column(cells.kind)
        if not (np.abs(cells.numbers.astype(np.float64)) >= _EXACT).any():
            return Column("category")
    counts = _counts(cells)
    if not is_declared:
        refuse_ambiguous(name, counts)
        if counts.total() >= least_rows and is_identifier(counts, share):
            return Column("unused")
    return Column("text").with_levels(counts)


def settle_types(
    rows: Frame, n_rows: int, declared: Any, earlier: Types | None = None, *, is_batch: bool = False
) -> Types:
    """The types of a table of `n_rows`, from its ``judged_rows``.

    With `earlier` types, only levels and columns that were empty are added.
    """
    named, types = declared_columns(declared, rows.shape[1], rows.names), {}
    evidence = rows.shape[0] / max(n_rows, 1), _BATCH_TO_DROP if is_batch else _ROWS_TO_DROP
    for j, name in enumerate(rows.names):
        types[j] = Column("empty") if earlier is None else earlier.get(j, NUMBER)
        if types[j].kind == "empty":
            cells = rows.cells(j)
            is_declared = j in named or (cells.is_categorical and declared is not None)
            types[j] = _settle(cells, name, is_declared, *evidence)
        elif types[j].kind == "text" and (cells := rows.cells(j)).kind == "text":
            types[j] = types[j].with_levels(_counts(cells))
    if earlier is None:
        _check_usable(rows, types, is_batch)
    return {j: column for j, column in types.items() if column != NUMBER}


def _check_usable(rows: Frame, types: Types, is_batch: bool) -> None:
    unused = [rows.names[j] for j, column in types.items() if column.kind == "unused"]
    kinds, fault = {column.kind for column in types.values()}, None
    if len(types) == 1 and (mark := separator_in(rows.names[0], _counts(rows.cells(0)))):
        fault = f"its one column, {rows.names[0]!r:.80}, holds lines with the separator {mark!r}"
    elif not types:
        fault = "it has none at all"
    elif kinds <= ({"unused"} if is_batch else {"unused", "empty"}):
        fault = "each is empty, or text in which almost every entry differs"
    if fault:
        raise ValueError(
            f"X has no usable column: {fault}. If it was read from a file, check the separator."
        )
    if unused:
        warnings.warn(
            f"X has text in which almost every entry differs, so it is left out: {unused!r:.200}. "
            "Drop it, or declare it in categorical_features.",
            stacklevel=5,
        )


def refuse_change(name: Any, column: Column, now: str) -> None:
    raise ValueError(
        f"Column {name!r} of X held {KINDS[column.kind]} at fit, but now holds {now}. Give it the "
        "type that it had."
        + " If its levels are not all numbers, read it as text from the start."
        * (column.kind == "category")
    )


def _numbers(cells: Cells, name: Any, column: Column) -> Any:
    if cells.numbers is not None and (
        cells.kind == "empty" or column.kind in (cells.kind, "category")
    ):
        return cells.numbers
    if column.kind != "text":
        example = f", such as {telling_entry(_counts(cells))!r:.80}" if cells.kind == "text" else ""
        refuse_change(name, column, KINDS[cells.kind] + example)
    entries, codes = cells.entries(), {}
    for entry in set(entries):
        codes[entry] = np.nan if is_gap(entry) else column.levels.get(as_text(entry), UNKNOWN)
        # A few rows of levels such as "1" and "3+" are read as numbers, but "02134" is not 2134.
        if cells.kind != "text" and codes[entry] == UNKNOWN and not _is_long(entry):
            refuse_change(name, column, f"{KINDS[cells.kind]}, such as {entry!r}")
    return np.fromiter(map(codes.__getitem__, entries), np.float64, len(entries))


def _is_long(entry: Any) -> bool:
    return isinstance(entry, int) and abs(entry) >= _EXACT


def encode_frame(frame: Frame, types: Types) -> np.ndarray:
    """Numbers as they are, times in seconds and text as codes, with NaN for each gap."""
    table, is_single = np.empty(frame.shape, order="F"), not types
    for j, name in enumerate(frame.names):
        if (column := types.get(j, NUMBER)).kind in ("unused", "empty"):
            table[:, j] = np.nan
            continue
        table[:, j] = numbers = _numbers(frame.cells(j), name, column)
        is_single &= numbers.dtype == np.float32
    return table.astype(np.float32) if is_single else table
