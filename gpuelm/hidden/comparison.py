"""Whether two layers are one feature map, however each was saved, loaded or copied."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from gpuelm.hidden.layer import Layer


def are_equal(first: Any, second: Any) -> bool:
    """By value, through dataclasses, tuples, dicts and arrays."""
    if first is second:
        return True
    if is_dataclass(first) and type(first) is type(second):
        names = [field.name for field in fields(first) if field.init]
        return all(are_equal(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(np.array_equal(first, second))


def are_one_map(first: Layer | None, second: Layer | None) -> bool:
    """Their precision may differ, and only one may have met gaps."""
    if first is None or second is None or first is second:
        return first is second
    return are_equal(*(replace(one.filling().fixed(), dtype="float64") for one in (first, second)))
