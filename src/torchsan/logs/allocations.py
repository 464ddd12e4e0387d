"""The figures in an allocator's "out of memory" message, and the cause that they point to."""

import re
from dataclasses import dataclass

from torchsan.findings.words import size

MOST_TEXT = 1500
CONTEXT = 1 << 30
"""About what a process takes on a GPU beside PyTorch's own memory."""

_UNITS = {"b": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_SIZE = r"(?<![\d.])(\d{1,20}(?:\.\d{1,4})?) ?(bytes|[KMGT]i?B)"
_FIGURES = {
    "request": (r"[Tt]ried to allocate (?:more than )?SIZE",),
    "capacity": (r"total capaci?ty of SIZE", "SIZE total capacity", "max allowed: SIZE"),
    "free": ("SIZE is free", "SIZE free"),
    "process": ("this process has SIZE",),
    "allocated": ("SIZE is allocated by PyTorch", "SIZE already allocated", "MPS allocated: SIZE"),
    "unused": ("SIZE is reserved by PyTorch but unallocated", "SIZE cached"),
    "reserved": ("SIZE reserved in total",),
}


@dataclass(frozen=True)
class Allocation:
    """In bytes. A figure that the message does not give is left out of `figures`."""

    figures: dict[str, int]
    other_process: int | None = None

    @property
    def cause(self) -> str:
        """`request`, `other-process`, `fragmentation`, `full`, or `unknown` without figures."""
        get = self.figures.get
        request, capacity = get("request", 0), get("capacity")
        if not (request and capacity):
            return "unknown"
        others, unused = get("others", 0), get("unused", 0)
        if others >= capacity / 4 and others + get("free", 0) >= request:
            return "other-process"
        if unused >= max(request, capacity / 10):
            return "fragmentation"
        return "request" if request >= capacity / 3 else "full"

    @property
    def words(self) -> dict[str, str]:
        """The fields for a message."""
        named = {name: size(figure) for name, figure in self.figures.items()}
        return named | ({"pid": str(self.other_process)} if self.other_process else {})


def _bytes(number: str, unit: str) -> int:
    return round(float(number) * (1 << _UNITS[unit[0].lower()]))


def read(text: str) -> Allocation:
    """`text` starts at the message. Its lines may be wrapped or quoted."""
    first, _, rest = " ".join(re.sub(r"[>│]", " ", text[:MOST_TEXT]).split()).partition(
        "out of memory"
    )
    text = f"{first} {rest.partition('out of memory')[0]}"  # Another rank's message may follow.
    figures = {}
    for name, forms in _FIGURES.items():
        if found := next(
            filter(None, (re.search(f.replace("SIZE", _SIZE), text) for f in forms)), None
        ):
            figures[name] = _bytes(*found.groups())
    reserved, allocated = figures.pop("reserved", None), figures.get("allocated")
    if reserved is not None and allocated is not None:
        figures["unused"] = max(0, reserved - allocated)
    own = figures.pop("process", None)
    # In a container, the process itself is listed as one of the others.
    listed = re.findall(rf"Process (\d{{1,10}}) has {_SIZE}", text) if own is not None else []
    if own is None and allocated is not None:
        own = allocated + figures.get("unused", 0) + CONTEXT
    if own is not None and "capacity" in figures and "free" in figures:
        figures["others"] = max(0, figures["capacity"] - figures["free"] - own)
    largest = max(listed, key=lambda each: _bytes(*each[1:]), default=None)
    return Allocation(figures, int(largest[0]) if largest else None)
