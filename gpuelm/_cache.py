"""Values that are computed at most once, whichever thread asks first."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    """Results by key, computed under a lock. A pickled or copied cache is empty."""

    def __init__(self, values: dict[Hashable, Any] | None = None) -> None:
        self._lock = threading.RLock()
        self._values: dict[Hashable, Any] = dict(values or {})

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._values:
            with self._lock:
                if key not in self._values:
                    self._values[key] = compute()
        return self._values[key]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Cache, ()


class Memo(Cache):
    """A cache whose results are pickled with it, as another machine might round them otherwise."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Memo, (dict(self._values),)
