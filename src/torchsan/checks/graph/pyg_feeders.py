"""The lines whose graphs go into batches, such as the one in a data set's `__getitem__`.

They run for every sample of every epoch. Their graphs are checked as a part of the batch, and all
share one history, whose site is the line and its caller instead of the whole stack.
"""

from types import FrameType
from typing import Any

from torch import Tensor

from torchsan._compat import dispatch
from torchsan.checks.graph import pyg_history
from torchsan.checks.graph.pyg_history import Assignment, History
from torchsan.core import places
from torchsan.core.ignoring import ignored_codes
from torchsan.core.sites import Site, Sites

MOST_LINES = 256
MOST_VERSIONS = 16

Line = tuple[object, ...]

_lines: dict[Site, Line] = {}
"""For the call stacks that have built a graph."""
_feeders: dict[Line, dict[int | None, History]] = {}
"""For the lines that have fed a batch: a history for each version of `edge_index`."""


def forget() -> None:
    _lines.clear()
    _feeders.clear()


def _line(frame: FrameType) -> Line:
    """The ids stay valid, as a site in `_lines` keeps the code alive."""
    outer = frame.f_back or frame
    return id(frame.f_code), frame.f_lasti, id(outer.f_code), outer.f_lasti, ignored_codes.get()


def note_built(site: Site, caller: FrameType) -> None:
    if site not in _lines and len(_lines) < MOST_LINES:
        _lines[site] = _line(caller)


def note_batched(store: Any) -> None:
    past = pyg_history.histories.get(store)
    site = past.built.site if past and past.built else None
    if site in _lines:
        _feeders.setdefault(_lines[site], {})


def adopts(store: Any, caller: FrameType, sites: Sites) -> bool:
    """If `caller` is at a line that has fed a batch, note that it built the store."""
    shared = _feeders.get(_line(caller))
    if shared is None:
        return False
    edges = store._mapping.get("edge_index")
    version = dispatch.version(edges) if type(edges) is Tensor else None
    if (past := shared.get(version)) is None:
        frames = [(frame, frame.f_lasti) for frame in (caller, caller.f_back) if frame]
        # If both frames are a library's, the line to blame lies further out, and may vary.
        is_users = not all(places.is_library(frame.f_code.co_filename) for frame, _ in frames)
        built = Assignment(Site(frames) if is_users else sites.live(), 0)
        past = History(built, is_shared=True)
        past.assignments["edge_index"] = built._replace(version=version)
        if is_users and len(shared) < MOST_VERSIONS:
            shared[version] = past
    pyg_history.build_like(store, past)
    return True
