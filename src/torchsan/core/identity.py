"""Facts about the program's objects, kept beside them so that their pickles stay the same."""

import functools
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """A weak mapping, in the order of entry, for objects that may define `__eq__` or have no hash."""

    def __init__(self) -> None:
        self._rows: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def get(self, owner: object) -> T | None:
        row = self._rows.get(id(owner))
        return None if row is None else row[0]

    def set(self, owner: object, value: T) -> T:
        self.watch(owner, value)
        return value

    def watch(self, owner: object, value: T) -> weakref.ref[Any]:
        """As `set`, but it gives the weak reference to `owner`."""
        key = id(owner)
        # The reference is passed to `pop` as its default, and no Python code runs.
        reference = weakref.ref(owner, functools.partial(self._rows.pop, key))
        self._rows[key] = value, reference
        return reference

    def drop(self, owner: object) -> None:
        self._rows.pop(id(owner), None)

    def items(self) -> list[tuple[Any, T]]:
        rows = list(self._rows.values())
        return [(owner, value) for value, reference in rows if (owner := reference()) is not None]

    def clear(self) -> None:
        self._rows.clear()
