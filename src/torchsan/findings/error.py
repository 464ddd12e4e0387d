"""The exception that carries a finding into the program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchsan.findings.finding import Finding


class SanitizerError(Exception):
    """An error finding, raised in the program.

    It is also an instance of the class that PyTorch raises on the CPU, under that name and with
    that text, so the program's own `except` clauses behave as they do without torchsan.
    """

    finding: Finding
    _plain_class: type[Exception] = Exception
    _on_release: Callable[[SanitizerError], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        notes = {"__notes__": getattr(self, "__notes__", [])}
        return error_for, (self.finding, self._plain_class(*self.args)), notes

    def __del__(self) -> None:
        # Only now is it known who caught the error; holding on to it would keep tensors alive.
        if self._on_release is not None:
            self._on_release(self)


@functools.cache
def _error_class(plain: type[Exception]) -> type[SanitizerError]:
    members = {"_plain_class": plain, "__module__": plain.__module__}
    return type(plain.__name__, (SanitizerError, plain), members)


def error_for(finding: Finding, plain: Exception | None = None) -> SanitizerError:
    """The exception for `finding`, in the guise of PyTorch's own exception if there is one."""
    plain = plain or RuntimeError(finding.message)
    plain_class: Any = type(plain)
    kind = _error_class(plain_class)
    # Not `kind(...)`: the class may be the program's, with any constructor.
    error = kind.__new__(kind)
    error.args = plain.args
    vars(error).update({k: v for k, v in vars(plain).items() if k != "__notes__"})
    error.finding = finding
    return error
