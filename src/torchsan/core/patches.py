"""Changes to other people's objects, each made so that it can be undone."""

import contextlib
import functools
import importlib.util
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Installer = Callable[[ExitStack], None]
"""Makes process-wide patches, and puts their undoing on the stack."""

_lock = threading.RLock()
_users: Counter[Installer] = Counter()
_undo: dict[Installer, ExitStack] = {}


@contextlib.contextmanager
def shared(install: Installer) -> Iterator[None]:
    """Keep `install`'s patches in place for as long as any session needs them."""
    with _lock:
        if not _users[install]:
            with ExitStack() as undo:
                install(undo)
                _undo[install] = undo.pop_all()
        _users[install] += 1
    try:
        yield
    finally:
        with _lock:
            _users[install] -= 1
            if not _users[install]:
                _undo.pop(install).close()


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace the function `owner.name` by `wrap(original)`."""
    original = getattr(owner, name)
    own = vars(owner).get(name)
    replacement = functools.wraps(original)(wrap(original))
    # Where pickle looks it up. What it stores then loads without torchsan too.
    if isinstance(owner, type):
        replacement.__module__ = owner.__module__
        replacement.__qualname__ = f"{owner.__qualname__}.{name}"
    elif isinstance(owner, ModuleType):
        replacement.__module__, replacement.__qualname__ = owner.__name__, name
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        # If the program has patched it since, its patch stays.
        if vars(owner).get(name) is replacement:
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


class _ImportWatcher:
    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self) -> None:
        if self in sys.meta_path:
            self.stop()
            self._callback()

    def stop(self) -> None:
        # A new list: the import system may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _Loader:
    def __init__(self, loader: Any, done: Callable[[], None]) -> None:
        self._loader = loader
        self._done = done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        self._done()


def when_imported(name: str, callback: Callable[[], object]) -> AbstractContextManager[object]:
    """Call `callback` once the program has imported the module: now, if it already has."""
    undo = ExitStack()
    if sys.modules.get(name) is not None:
        callback()
    else:
        watcher = _ImportWatcher(name, callback)
        sys.meta_path.insert(0, watcher)
        undo.callback(watcher.stop)
    return undo
