"""The codes that `torchsan.ignore` has switched off for the running code."""

from contextvars import ContextVar

EVERY_CODE = "*"

ignored_codes: ContextVar[frozenset[str]] = ContextVar("ignored_codes", default=frozenset())
