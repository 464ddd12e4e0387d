"""The codes that `torchsan.ignore` has switched off for the running code."""

import contextlib
from collections.abc import Container, Iterator
from contextvars import ContextVar

EVERY_CODE = "*"

ignored_codes: ContextVar[frozenset[str]] = ContextVar("ignored_codes", default=frozenset())


def covers(ignored: Container[str], code: str) -> bool:
    return code in ignored or EVERY_CODE in ignored


@contextlib.contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    token = ignored_codes.set(ignored_codes.get().union(codes))
    try:
        yield
    finally:
        ignored_codes.reset(token)
