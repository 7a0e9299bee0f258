"""Parameters and labels as tagged JSON, from a closed list of types."""

import datetime
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

import numpy as np

from gpuelm.backend.devices import is_foreign, to_numpy
from gpuelm.files.container import ModelFileError, is_storable
from gpuelm.files.generators import read_generator, read_random_state, write_generator


def _read_fraction(text: str) -> Fraction:
    numerator, denominator = text.split("/")  # Fraction(text) would expand any exponent
    return Fraction(int(numerator), int(denominator))


def _read_timedelta(text: str) -> datetime.timedelta:
    return datetime.timedelta(microseconds=int(text))


_MICROSECOND = datetime.timedelta(microseconds=1)
# The types that are stored as text: each one's tag, class, writer and reader.
_AS_TEXT: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, lambda value: f"{value.numerator}/{value.denominator}", _read_fraction),
    "uuid": (UUID, str, UUID),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (datetime.timedelta, lambda value: str(value // _MICROSECOND), _read_timedelta),
}
_TAGS = {kind: tag for tag, (kind, _, _) in _AS_TEXT.items()}


def write_value(value: Any, what: str) -> Any:
    """Return a value as a part of a document. Subclasses are refused, as they would be lost."""

    def each(values: Any) -> list[Any]:
        return [write_value(item, what) for item in values]

    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    # ISO 8601 keeps an offset, but not the name of a zone.
    if kind in _TAGS and isinstance(getattr(value, "tzinfo", None), datetime.timezone | None):
        return {_TAGS[kind]: _AS_TEXT[_TAGS[kind]][1](value)}
    if kind is list:
        return each(value)
    if kind is tuple:
        return {"tuple": each(value)}
    if isinstance(value, Mapping):
        return {"dict": [each(pair) for pair in value.items()]}
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return write_generator(value)
    if isinstance(value, np.generic):
        if is_storable(array := np.asarray(value)):
            return {"scalar": array}
    elif isinstance(value, np.ndarray) or is_foreign(value) or hasattr(value, "iloc"):
        array = np.asarray(to_numpy(value))
        if is_storable(array):
            return array
        if array.ndim == 1 and array.dtype.kind in "OT":
            return {"objects" if array.dtype == object else "strings": each(array)}
    name = value.dtype if isinstance(value, np.ndarray) else kind.__name__
    raise ModelFileError(
        f"{what} holds a value of type {name}, which a model file cannot store. Use numbers or text"
    )


def read_value(stored: Any, path: str) -> Any:
    try:
        return _read(stored)
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        raise ModelFileError(f"{path} is not a valid value ({error!s:.200})") from None


def _read(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_read(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if len(stored) != 1:
        raise ValueError("it needs exactly one tag")
    ((tag, content),) = stored.items()
    match tag, content:
        case _, str() if tag in _AS_TEXT:
            return _AS_TEXT[tag][2](content)
        case "tuple", list():
            return tuple(_read(content))
        case "dict", list() if all(isinstance(pair, list) for pair in content):
            return dict(_read(content))
        case "scalar", np.ndarray(ndim=0):
            return content[()]
        case "objects", list():
            return np.fromiter(_read(content), object, len(content))
        case "strings", list() if all(isinstance(item, str) for item in content):
            return np.array(content, np.dtypes.StringDType())
        case "generator", _:
            return read_generator(content)
        case "random_state", _:
            return read_random_state(content)
    raise ValueError(f"the tag {tag!r} is unknown, or has the wrong content")
