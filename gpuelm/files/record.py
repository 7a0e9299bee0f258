"""Reading the fields of a document, each checked, with errors that say where the fault is."""

import sys
from typing import Any, NoReturn

import numpy as np

from gpuelm.files.container import ModelFileError


class Record:
    """A JSON object that has exactly the fields in the space-separated `names`."""

    def __init__(self, fields: Any, path: str, names: str) -> None:
        self._fields = fields
        self._prefix = f"{path}." if path else ""
        where = path or "the header"
        if not isinstance(fields, dict):
            raise ModelFileError(f"{where} must be an object")
        if missing := sorted(set(names.split()) - set(fields)):
            raise ModelFileError(f"{where} lacks the field {missing[0]!r}")
        if unknown := sorted(set(fields) - set(names.split())):
            raise ModelFileError(
                f"{where} has the unknown field {unknown[0]!r:.60}. "
                "If it is a newer one, upgrade gpuelm"
            )

    def __getitem__(self, name: str) -> Any:
        """A field, unchecked."""
        return self._fields[name]

    def has(self, name: str) -> bool:
        return self[name] is not None

    def path(self, name: str) -> str:
        return self._prefix + name

    def refuse(self, name: str, fault: str) -> NoReturn:
        raise ModelFileError(f"{self.path(name)} {fault}")

    def absent(self, *names: str) -> None:
        for name in filter(self.has, names):
            self.refuse(name, "must be null in this kind of model")

    def child(self, name: str, names: str) -> "Record":
        return Record(self[name], self.path(name), names)

    def children(self, name: str, names: str) -> list["Record"]:
        if not isinstance(self[name], list):
            self.refuse(name, "must be a list")
        return [Record(item, f"{self.path(name)}[{i}]", names) for i, item in enumerate(self[name])]

    def choice(self, name: str, options: tuple[Any, ...]) -> Any:
        value = self[name]
        if not any(type(value) is type(option) and value == option for option in options):
            self.refuse(name, f"is {value!r:.60}, which is none of {options}")
        return value

    def text(self, name: str) -> str:
        if not isinstance(self[name], str):
            self.refuse(name, "must be text")
        return self[name]

    def texts(self, name: str) -> list[str]:
        if not isinstance(self[name], list) or set(map(type, self[name])) - {str}:
            self.refuse(name, "must be a list of text")
        return self[name]

    def integer(self, name: str, low: int = 0) -> int:
        value = self[name]
        if type(value) is not int or not low <= value < 2**63:
            self.refuse(name, f"must be a 64-bit integer of at least {low}, not {value!r:.60}")
        return value

    def number(self, name: str, *, positive: bool = False) -> float:
        """A finite number that is not negative."""
        value = self[name]
        valid = type(value) in (int, float) and 0 <= value <= sys.float_info.max
        if not valid or (positive and value == 0):
            least = "above" if positive else "of at least"
            self.refuse(name, f"must be a finite number {least} 0, not {value!r:.60}")
        return float(value)

    def array(
        self,
        name: str,
        *shape: int | None,
        kinds: str | None = None,
        finite: bool = True,
        above: float | None = None,
        at_least: float | None = None,
    ) -> np.ndarray:
        """An array of float64, or of the given dtype kinds. None in `shape` is any length."""
        array = self[name]
        if not isinstance(array, np.ndarray):
            self.refuse(name, "must be an array")
        if array.dtype != np.float64 if kinds is None else array.dtype.kind not in kinds:
            self.refuse(name, f"cannot have the dtype {array.dtype}")
        if array.ndim != len(shape) or any(
            wanted not in (None, n) for wanted, n in zip(shape, array.shape, strict=True)
        ):
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            self.refuse(name, f"has the shape {array.shape}, but the rest needs ({wanted})")
        if finite and not np.isfinite(array).all():
            self.refuse(name, "holds NaN or infinity")
        if above is not None and not (array > above).all():
            self.refuse(name, f"must be above {above} throughout")
        if at_least is not None and not (array >= at_least).all():
            self.refuse(name, f"must be at least {at_least} throughout")
        return array

    def ascending(self, name: str, *shape: int | None) -> np.ndarray:
        array = self.array(name, *shape)
        if not array.size or (array[..., 1:] < array[..., :-1]).any():
            self.refuse(name, "must hold at least one value, in ascending order")
        return array
