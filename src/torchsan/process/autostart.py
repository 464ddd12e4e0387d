"""Switches torchsan on in a process that `torchsan run` did not start itself.

`torchsan.pth` imports this as Python starts, if `TORCHSAN` is set or a checked program is among the
process's ancestors. Until the program asks for torch, nothing more is loaded.
"""

import atexit
import sys

_at_exit: list["Callable[[], None]"] = []

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec


class _TorchImportHook:
    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name != "torch":
            return None
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        import importlib.util

        from torchsan.core.patches import when_imported

        # The program may only be asking whether torch is installed.
        when_imported(name, _start)
        return importlib.util.find_spec(name)


def _start() -> None:
    from torchsan.process import from_environment

    if finish := from_environment.start():
        _at_exit.append(finish)


@atexit.register  # Before any handler of the program's, so that it runs after them all.
def _finish() -> None:
    for finish in _at_exit:
        finish()


sys.meta_path.insert(0, _TorchImportHook())
