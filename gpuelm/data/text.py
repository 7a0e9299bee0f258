"""Telling categories from text that is none: numbers, dates, identifiers and unsplit lines."""

import re
from collections import Counter
from typing import Any

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m)? ?(?:z|utc|gmt|[+-]\d\d:?\d*)?"
_DAY = (
    r"\d{4}[-/.] ?\d\d?[-/.] ?\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?(?:\d\d){1,2}"
    rf"|\d\d?(?:st|nd|rd|th|\.)?[- ]?{_MONTH},?[- ]?\d{{2,4}}"
    rf"|{_MONTH} \d\d?(?:st|nd|rd|th)?,? \d{{2,4}}"
)
_DATE = re.compile(rf"(?i)(?:[a-z]+,? )?(?:{_DAY})(?:,?[ t]{_CLOCK})?|{_CLOCK}")
_MONEY = r"[$€£¥₹]?\s?"
_NUMBER = re.compile(
    rf"[-+−(]?{_MONEY}[-−]?[.,]?\d+(?:[.,'’\s]\d+)*\.?(?:[eE][-+]?\d+)?\s?[%$€£¥₹]?[-)]?"
)
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?")
# With so many distinct numbers or dates, it does not matter how common the other entries are.
_MANY = 10
# Text is an identifier if a row has fewer than this many others with its entry, on average.
_FEWEST_REPEATS = 0.2


def _mostly(pattern: re.Pattern[str], counts: Counter[str]) -> list[str]:
    """The entries that match, commonest first, if most do."""
    matches = [entry for entry, _ in counts.most_common() if pattern.fullmatch(entry.strip())]
    by_rows = 2 * sum(map(counts.__getitem__, matches)) > counts.total()
    return matches if by_rows or len(matches) >= max(_MANY, len(counts) / 2) else []


def telling_entry(counts: Counter[str]) -> str:
    """The entry that best shows why a column of numbers is text."""
    entries = [entry for entry, _ in counts.most_common()]
    return min(
        entries, key=lambda e: [bool(p.fullmatch(e.strip())) for p in (_NUMBER, _PLAIN_NUMBER)]
    )


def refuse_ambiguous(name: Any, counts: Counter[str]) -> None:
    cure = "or, if its entries are labels, declare it in categorical_features"
    if dates := _mostly(_DATE, counts):
        raise ValueError(
            f"Column {name!r} of X holds dates or times as text, such as {dates[0]!r}. Convert it, "
            f"for example with pandas.to_datetime, {cure}."
        )
    if _mostly(_NUMBER, counts):
        raise ValueError(
            f"Column {name!r} of X is text, though most of its entries read as numbers. One entry "
            f"is {telling_entry(counts)!r:.80}. Convert it, for example with pandas.to_numeric or "
            f"read_csv's na_values, decimal and thousands, {cure}."
        )


def is_identifier(counts: Counter[str], share: float) -> bool:
    """Whether almost every entry differs, judged by this `share` of the rows."""
    return 2 * (counts.total() - len(counts)) < _FEWEST_REPEATS * counts.total() * share


def separator_in(name: Any, counts: Counter[str]) -> str | None:
    """The separator that a column's name and most of its entries have equally often."""
    for separator in (mark for mark in ";,\t|" if mark in str(name)):
        alike = (
            n for entry, n in counts.items() if entry.count(separator) == name.count(separator)
        )
        if 2 * sum(alike) > counts.total():
            return separator
    return None
