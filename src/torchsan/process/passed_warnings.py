"""A warning that would name one of torchsan's wrappers gets the line that it would have without."""

import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torchsan.core import places
from torchsan.core.patches import patched

_SHOW = "_showwarnmsg"
"""Every warning that passes the filters goes through it, under `catch_warnings` too."""


def follow(undo: ExitStack) -> None:
    if hasattr(warnings, _SHOW):
        undo.enter_context(patched(warnings, _SHOW, _relocated))


def _relocated(show: Callable[[Any], None]) -> Callable[[Any], None]:
    def at_callers_line(warning: Any) -> None:
        is_past_wrapper = False
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            file, names = frame.f_code.co_filename, frame.f_globals
            if not places.is_own(file):
                if is_past_wrapper:
                    registry = names.setdefault("__warningregistry__", {})
                    module = names.get("__name__", "<string>")
                    warnings.warn_explicit(
                        warning.message, warning.category, file, line, module, registry
                    )
                    return
            elif file == warning.filename:
                is_past_wrapper = True
                names.pop("__warningregistry__", None)  # Once for each of the program's lines.
        show(warning)

    return at_callers_line
