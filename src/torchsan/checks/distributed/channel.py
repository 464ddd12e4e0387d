"""Messages between the ranks, through the store of the program's own process group."""

import contextlib
import json
import math
import os
import socket
import threading
import time
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

PATIENCE_SECONDS = 30
CUT_OFF = "the checks across ranks (torchsan lost its connection to the job's store)"


class ChannelError(Exception):
    """The store cannot be reached."""


class Channel:
    def __init__(self, store: Any, name: str, since: float) -> None:
        """Messages from before `since` are those of an earlier attempt, and are passed over."""
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        self._programs = store
        self._own = None if isinstance(store, dist.TCPStore) else store
        self._probe: socket.socket | None = None
        self._name = f"torchsan/{name}/"
        self._since = since
        self._lock = threading.Lock()
        self.address = [getattr(store, name, None) for name in ("host", "port", "path")]
        self.is_held_by_rank_0 = (
            self._own is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        )

    def post(self, key: str, value: Any) -> None:
        with self._store() as store:
            store.set(self._name + key, _encode(value))

    def post_quietly(self, key: str, value: Any) -> None:
        """One write on an open connection, which does not fail even if rank 0 is ending now."""
        with contextlib.suppress(RuntimeError, OSError):
            if (programs := self._programs) is not None and self._is_open():
                (self._own or programs).set(self._name + key, _encode(value))

    def read(self, key: str) -> Any:
        return next(iter(self.read_all([key])), None)

    def read_all(self, keys: Sequence[str]) -> list[Any]:
        """The values of those keys that are set."""
        with self._store() as store:
            found = _present(store, [self._name + key for key in keys])
            messages = map(_decode, store.multi_get(found) if found else ())
            return [value for sent, value in messages if sent >= self._since]

    def offer(self, key: str, value: Any, lasts: float = math.inf) -> Any:
        """Set the key, unless a rank has in the last `lasts` seconds. Gives the value that holds."""
        with self._store() as store:
            key = self._name + key
            held = store.get(key) if store.check([key]) else b""
            if not held or _decode(held)[0] < max(self._since, time.time() - lasts):
                held = store.compare_set(key, held, _encode(value))
            return _decode(held)[1]

    def close(self) -> None:
        """Let go of the store, whose port or file the program may want again."""
        self._programs = self._own = None
        if self._probe is not None:
            self._probe.close()

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        try:
            yield self._connected()
        except (RuntimeError, OSError, zlib.error) as error:
            raise ChannelError(str(error)) from None

    def _connected(self) -> Any:
        """The program's connection is locked while it waits for a key, so there is a second."""
        with self._lock:
            if (programs := self._programs) is None or not self._is_open():
                raise ChannelError("the store has closed")
            if self._own is None:
                address = programs.host, programs.port
                patience = timedelta(seconds=PATIENCE_SECONDS)
                self._own = dist.TCPStore(*address, timeout=patience, wait_for_workers=False)
            return self._own

    def _is_open(self) -> bool:
        """A TCPStore would log a stack trace on finding it closed. An idle socket tells quietly."""
        if not isinstance(programs := self._programs, dist.TCPStore):
            return True
        try:
            if self._probe is None:
                probe = socket.create_connection((programs.host, programs.port), PATIENCE_SECONDS)
                probe.setblocking(False)
                self._probe = probe
            return bool(self._probe.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return True
        except OSError:
            return False


def _present(store: Any, keys: list[str]) -> list[str]:
    """A store blocks on a key that is not set, and tells only whether all of a list are."""
    if not keys or store.check(keys):
        return keys
    half = len(keys) // 2
    return _present(store, keys[:half]) + _present(store, keys[half:]) if half else []


def _encode(value: Any) -> bytes:
    return zlib.compress(json.dumps([time.time(), value]).encode())


def _decode(message: bytes) -> Any:
    return json.loads(zlib.decompress(message))
