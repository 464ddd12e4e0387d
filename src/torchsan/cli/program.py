"""Runs a script or a module in this process, as `python` would."""

import atexit
import builtins
import functools
import importlib.machinery
import importlib.util
import os
import runpy
import shutil
import sys
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from pathlib import Path

from torchsan.cli import command
from torchsan.process.whole_program import WholeProgram, require_torch
from torchsan.settings import Settings


def prepare(program: str, args: Sequence[str], *, is_module: bool) -> Callable[[Settings], None]:
    """Find the program, and give the function that runs it. Raises ValueError if it cannot run."""
    path = Path(program)
    if is_module:
        body = _module(program)
    elif path.is_dir() and (path / "__main__.py").is_file():
        body = _script(path / "__main__.py")
    elif path.suffix != ".py" and shutil.which(program):
        return functools.partial(command.run, [program, *args])
    elif not path.is_file():
        kind = "script" if path.suffix == ".py" else "script or command"
        raise ValueError(f"there is no {kind} {program}")
    elif path.suffix in (".sh", ".bash"):
        raise ValueError(f"{program} is a shell script: run it as `torchsan run bash {program}`")
    else:
        body = _script(path)
    require_torch()
    return functools.partial(_run, body, [program, *args])


def _first_on_path(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _new_main() -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _script(path: Path) -> Callable[[], None]:
    file = str(path.absolute())
    try:
        code = compile(path.read_bytes(), file, "exec", dont_inherit=True)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        words = "".join(traceback.format_exception_only(error)).rstrip()
        raise ValueError(f"{path} is not valid Python in UTF-8:\n{words}") from None

    def run_script() -> None:
        _first_on_path(str(path.resolve().parent))
        main = _new_main()
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(code, vars(main))

    return run_script


def _module(name: str) -> Callable[[], None]:
    _first_on_path(os.getcwd())
    # Only the top name: finding the rest would import the package before the checks are on.
    top = name.partition(".")[0]
    if not top or importlib.util.find_spec(top) is None:
        raise ValueError(f"there is no module named {name}")

    def run_module() -> None:
        _new_main()
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]

    return run_module


def _run(body: Callable[[], None], argv: list[str], settings: Settings) -> None:
    sys.argv = argv
    whole = WholeProgram(settings)
    try:
        body()
    except BaseException as ending:
        whole.ended_with(ending, sys.excepthook)
    # What Python does next, done early so that it is checked and can still decide the status.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    if (status := whole.close()) is not None:
        sys.exit(status)
    if isinstance(whole.ending, SystemExit | KeyboardInterrupt):
        sys.excepthook = lambda *shown_already: None
        raise whole.ending
    sys.exit(whole.ending is not None)
