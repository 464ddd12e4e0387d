"""What is known about a library's object, kept beside it so that its pickle stays the same."""

import functools
import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A weak mapping by identity. PyG's stores cannot be hashed."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[T, object]] = {}

    def __len__(self) -> int:
        return len(self._notes)

    def get(self, owner: object) -> T | None:
        found = self._notes.get(id(owner))
        return None if found is None else found[0]

    def put(self, owner: object, note: T) -> T:
        self.watch(owner, note)
        return note

    def watch(self, owner: object, note: T) -> weakref.ref[Any]:
        """As `put`, but it gives the weak reference to `owner`."""
        key = id(owner)
        # The reference is passed to `pop` as its default, and no Python code runs.
        reference = weakref.ref(owner, functools.partial(self._notes.pop, key))
        self._notes[key] = note, reference
        return reference

    def clear(self) -> None:
        self._notes.clear()
