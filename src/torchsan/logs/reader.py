"""From a stream of bytes to a report: a log, a notebook's outputs, or a saved report."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from torchsan.findings import Report
from torchsan.logs import saved, text
from torchsan.logs.diagnosis import diagnose
from torchsan.logs.evidence import Evidence

MOST_NOTEBOOK = 4_000_000
"""A larger notebook is read as a plain log, so that memory stays bounded."""

_NOTEBOOK = re.compile(r'\s*\{.*?"cells"\s*:\s*\[', re.DOTALL)


def read(stream: BinaryIO) -> Report:
    """Raises UnreadableError for a binary file or a damaged report."""
    blocks = text.decode(stream)
    head = next(blocks, "")
    text.refuse_binary(head)
    blocks = itertools.chain([head], blocks)
    if saved.is_report(head):
        return saved.load(_take(blocks, saved.MOST_CHARACTERS))
    if _NOTEBOOK.match(head):
        start = _take(blocks, MOST_NOTEBOOK)
        blocks = itertools.chain(_pieces(_outputs(start)), blocks)
    evidence = Evidence()
    for window in text.windows(blocks):
        evidence.read(window)
    return diagnose(evidence)


def _take(blocks: Iterator[str], most: int) -> str:
    """All the text, or a little more than `most` characters of it."""
    taken = ""
    while len(taken) <= most and (block := next(blocks, None)) is not None:
        taken += block
    return taken


def _pieces(whole: str) -> Iterator[str]:
    return (whole[start : start + text.BLOCK] for start in range(0, len(whole), text.BLOCK))


def _outputs(notebook: str) -> str:
    """What the cells printed, without their source, which may talk of errors that never came."""
    try:
        outputs = [out for cell in json.loads(notebook)["cells"] for out in cell.get("outputs", ())]
        return "\n".join(
            "\n".join(out["traceback"] or [f"{out['ename']}: {out['evalue']}"])
            if "traceback" in out
            else "".join(out.get("text") or out.get("data", {}).get("text/plain", ""))
            for out in outputs
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return notebook  # Cut short or damaged: its text still holds the errors.
