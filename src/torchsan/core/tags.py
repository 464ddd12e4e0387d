"""Tags: facts that live and die with a storage, and keep no tensor alive."""

import os
from typing import Any, Generic, TypeVar

from torch import Tensor, UntypedStorage

from torchsan._compat import dispatch

T = TypeVar("T")

LASTING = "_torchsan_"


class Tag(Generic[T]):
    """One kind of fact. It is kept as an attribute of the storage, so all views share it."""

    __slots__ = ("attribute", "is_inherited", "travels")

    def __init__(self, attribute: str, travels: bool) -> None:
        self.attribute = attribute
        self.travels = travels
        """Whether it goes with its storage from a DataLoader worker to the main process."""
        self.is_inherited = False
        """Whether some storages got it from another process, or from an earlier session."""

    def get(self, tensor: Tensor) -> T | None:
        # A storage that holds no numbers was given no fact, so that need not be asked.
        is_direct = type(tensor) in dispatch.PLAIN_CLASSES and dispatch.has_storage(tensor)
        values = tensor if is_direct else dispatch.stored_values(tensor)
        return None if values is None else getattr(values.untyped_storage(), self.attribute, None)

    def set(self, tensor: Tensor, fact: T) -> None:
        if (values := dispatch.stored_values(tensor)) is not None:
            setattr(values.untyped_storage(), self.attribute, fact)

    def drop(self, tensor: Tensor) -> None:
        if (values := dispatch.stored_values(tensor)) is not None:
            vars(values.untyped_storage()).pop(self.attribute, None)


class Tags:
    def __init__(self) -> None:
        # A name of its own, so that what an earlier session left on a storage is not believed.
        self.prefix = f"_torchsan_{os.urandom(4).hex()}_"
        self._declared: dict[str, Tag[Any]] = {}

    def declare(self, name: str, *, travels: bool = False, lasts: bool = False) -> Tag[Any]:
        """A tag that `lasts` tells what no later op can change, so every session believes it."""
        if name in self._declared:
            raise ValueError(f"there already is a tag called {name!r}")
        tag = self._declared[name] = Tag((LASTING if lasts else self.prefix) + name, travels)
        return tag

    def pack(self, storage: UntypedStorage) -> dict[str, Any]:
        """The facts that travel with `storage`."""
        own = vars(storage)
        tags = self._declared.items()
        return {name: own[t.attribute] for name, t in tags if t.travels and t.attribute in own}

    def unpack(self, storage: UntypedStorage, facts: dict[str, Any]) -> None:
        for name, fact in facts.items():
            if tag := self._declared.get(name):
                setattr(storage, tag.attribute, fact)
                tag.is_inherited = True

    def continue_from(self, prefix: str) -> None:
        """Believe the travelling tags of an earlier session, which saw every op until now."""
        self.prefix = prefix
        for name, tag in self._declared.items():
            if tag.travels and tag.attribute != LASTING + name:
                tag.attribute, tag.is_inherited = prefix + name, True
