"""What is known about a library's object, kept beside it so that its pickle stays the same."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Notes(Generic[T]):
    """A weak mapping by identity. PyG's stores cannot be hashed."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[T, object]] = {}

    def get(self, owner: object) -> T | None:
        found = self._notes.get(id(owner))
        return None if found is None else found[0]

    def put(self, owner: object, note: T) -> T:
        key, notes = id(owner), self._notes
        notes[key] = note, weakref.ref(owner, lambda _: notes.pop(key, None))
        return note

    def clear(self) -> None:
        self._notes.clear()
