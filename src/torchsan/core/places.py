"""From a code object and an offset to a line of source, and whose code it is."""

import functools
import glob
import itertools
import linecache
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import CodeType, TracebackType

from torchsan import families
from torchsan.findings import Place, catalogue

_OWN = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_COMMANDS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r"[/\\](site-packages|dist-packages|torchinductor_[^/\\]*)[/\\]")
_GENERATED = re.compile(r"_(propagate|edge_updater)_\w{8}\.py$")
"""PyTorch Geometric writes each layer's message passing to a temporary file."""
_TYPED_IN = ("<stdin>", "<string>", "<ipython-input", "<python-input", "<console>")
_SILENCER = re.compile(r"#\s*torchsan:\s*ignore(?:\[([^\]]*)\])?")
_LAUNCHERS = ("<frozen runpy>", "<frozen importlib")


def is_own(file: str) -> bool:
    return file.startswith(_OWN)


@functools.lru_cache(maxsize=1 << 15)  # A census asks for each imported module.
def is_library(file: str) -> bool:
    if file.startswith("<"):
        return not file.startswith(_TYPED_IN)
    if _INSTALLED.search(file) or _GENERATED.search(file):
        return True
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    folders = [_OWN, _STANDARD_LIBRARY, _COMMANDS] + (
        [os.path.dirname(torch_file) + os.sep] if torch_file else []
    )
    folders += [entry + os.sep for entry in map(str, sys.path) if _has_installed_packages(entry)]
    return file.startswith(tuple(folders))


@functools.cache
def _has_installed_packages(folder: str) -> bool:
    """As after `pip install --target`. The program's own folder may have some beside its code."""
    is_own_folder = not os.path.isabs(folder) or Path(sys.path[0]).is_relative_to(folder)
    return not is_own_folder and bool(glob.glob("*.dist-info", root_dir=folder))


def is_in(package: str, file: str) -> bool:
    """Whether the file belongs to an imported package. Any other folder may have its name too."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return file.startswith(tuple(folder + os.sep for folder in folders))


def is_functional(file: str) -> bool:
    """Whether it holds functions of torch's, as `torch.nn.functional` does."""
    return os.path.basename(file) == "functional.py" and is_in("torch", file)


def _position(code: CodeType, offset: int) -> tuple[int, int, int | None, int | None]:
    first, last, start, end = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    first = first or code.co_firstlineno
    return first, last or first, start, end


def place_at(code: CodeType, offset: int) -> Place:
    file = code.co_filename
    line, last_line, start, end = _position(code, offset)
    source = linecache.getline(file, line).rstrip("\r\n")

    def characters(size: int | None) -> int | None:
        return None if size is None else len(source.encode()[:size].decode(errors="ignore"))

    return Place(
        file=file,
        line=line,
        function=code.co_name,
        source=source or None,
        column=characters(start) if source else None,
        end_column=characters(end) if source and last_line == line else None,
        library=is_library(file),
    )


def silenced_at(code: CodeType, offset: int) -> frozenset[str]:
    """The codes that a comment on the expression's lines silences; `*` stands for all."""
    first, last, _, _ = _position(code, offset)
    lines = "".join(linecache.getline(code.co_filename, n) for n in range(first, last + 1))
    named = {
        name.strip() for names in _SILENCER.findall(lines) for name in (names or "*").split(",")
    }
    return frozenset(named.union(*map(catalogue.named_by, named.intersection(families.names()))))


def is_launcher(code: CodeType) -> bool:
    return code.co_filename.startswith(_LAUNCHERS)


def without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback as it would be without torchsan."""
    kept = []
    while traceback is not None:
        if not is_own(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
