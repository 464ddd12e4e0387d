"""Puts a reproducer into the user's folder, over nothing but an untouched one of torchsan's own."""

import hashlib
import itertools
import os
from pathlib import Path

from torchsan import files

SCRIPT = "repro.py"
ANSWER = "answer.json"
_SEAL = "# Written by torchsan, which replaces it only if it is unchanged. Checksum: "


def tensors_of(script: Path) -> Path:
    return script.with_suffix(".safetensors")


def deliver(folder: Path, source: str, tensors: bytes) -> tuple[Path, str]:
    """Gives the script's path, `repro-2.py` and so on where a name is taken, and its text."""
    folder.mkdir(parents=True, exist_ok=True)
    names = itertools.chain([SCRIPT], (f"repro-{number}.py" for number in itertools.count(2)))
    script = next(folder / name for name in names if _may_write(folder / name))
    sealed = f"{_SEAL}{_checksum(source.encode(), tensors)}\n{source}"
    if tensors:
        with files.atomically(tensors_of(script)) as file:
            file.write(tensors)
    else:
        tensors_of(script).unlink(missing_ok=True)
    files.write_text(script, sealed)
    return script, sealed


def _may_write(script: Path) -> bool:
    there = [path for path in (script, tensors_of(script)) if os.path.lexists(path)]
    if not there:
        return True
    if script not in there or any(path.is_symlink() or not path.is_file() for path in there):
        return False
    seal, _, source = script.read_bytes().partition(b"\n")
    tensors = b"".join(path.read_bytes() for path in there[1:])
    return seal == f"{_SEAL}{_checksum(source, tensors)}".encode()


def _checksum(source: bytes, tensors: bytes) -> str:
    return hashlib.sha256(source + tensors).hexdigest()[:16]
