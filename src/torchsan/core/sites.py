"""Where an op ran. Noting a site is cheap; files, lines and names are worked out for a finding."""

from __future__ import annotations

import dis
import itertools
import sys
import threading
import weakref
from collections.abc import Iterable
from functools import cached_property
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch
from torch.nn import Module

from torchsan._compat import autograd
from torchsan._compat.modules import plain_path
from torchsan.core import places
from torchsan.core.ignoring import EVERY_CODE, ignored_codes
from torchsan.findings import Place

MOST_SITES = 20_000
MOST_NODES = 1 << 17
"""A backward op finds its forward line if no more autograd nodes than this were made since."""


class Site:
    """A call stack, innermost frame first. It keeps no frame, so no tensor of the program's."""

    def __init__(self, frames: Iterable[tuple[FrameType, int]], caller: Site | None = None) -> None:
        self._frames: list[tuple[CodeType, int]] = []
        self._modules: list[weakref.ref[Module]] = []
        self._ignored = ignored_codes.get()
        module_call = autograd.module_call_code()
        for frame, offset in frames:
            if frame.f_code is module_call and "self" in frame.f_locals:
                self._modules.append(weakref.ref(frame.f_locals["self"]))
            if caller is not None and frame.f_code is Sites.from_site.__code__:
                self._frames += caller._frames
                break
            if frame.f_globals.get("__name__") == "torchsan.cli.program":
                break
            self._frames.append((frame.f_code, offset))

    @classmethod
    def of_traceback(cls, traceback: TracebackType | None) -> Site:
        frames = []
        while traceback is not None:
            frames.append((traceback.tb_frame, traceback.tb_lasti))
            traceback = traceback.tb_next
        return cls(reversed(frames))

    @cached_property
    def _shown(self) -> list[tuple[CodeType, int]]:
        return [
            (code, offset)
            for code, offset in self._frames
            if not places.is_own(code.co_filename) and not places.is_launcher(code)
        ]

    @cached_property
    def _blamed(self) -> tuple[CodeType, int] | None:
        """The user's innermost frame; if all the code is installed, the innermost not torch's."""
        users = (each for each in self._shown if not places.is_library(each[0].co_filename))
        others = (each for each in self._shown if not places.is_in("torch", each[0].co_filename))
        return next(users, None) or next(others, None)

    @cached_property
    def stack(self) -> tuple[Place, ...]:
        """Outermost first, as in a traceback."""
        return tuple(places.place_at(*each) for each in reversed(self._shown))

    @cached_property
    def location(self) -> Place | None:
        return places.place_at(*self._blamed) if self._blamed else None

    @cached_property
    def is_raise(self) -> bool:
        """Whether the blamed instruction is a `raise` or a failing `assert`."""
        code, offset = self._blamed or (None, 0)
        return code is not None and code.co_code[offset] == dis.opmap["RAISE_VARARGS"]

    @cached_property
    def is_in_package(self) -> bool:
        """Whether a library other than torch and NumPy made the call, and not the user."""
        files = (code.co_filename for code, _ in self._shown)
        callers = (f for f in files if not (places.is_in("torch", f) or places.is_in("numpy", f)))
        return any(map(places.is_library, itertools.islice(callers, 1)))

    @cached_property
    def silenced(self) -> frozenset[str]:
        return self._ignored | (places.silenced_at(*self._blamed) if self._blamed else frozenset())

    def silences(self, code: str) -> bool:
        return code in self.silenced or EVERY_CODE in self.silenced

    @property
    def modules(self) -> list[Module]:
        """The modules that were being called, innermost first."""
        return [module for ref in self._modules if (module := ref()) is not None]

    @cached_property
    def module(self) -> tuple[str, str] | None:
        """The innermost module's path in the outermost one that holds it, and its class."""
        modules = self.modules
        for outer in reversed(modules):
            for path, module in outer.named_modules():
                if module is modules[0]:
                    kind = type(module).__name__
                    return plain_path(path) or kind, kind
        return None

    def pin_module(self) -> None:
        """Work out `module` now, for a finding that may come after the modules are gone."""
        _ = self.module

    @cached_property
    def is_autograds_own(self) -> bool:
        """Whether, in a backward pass, no code of the user's lies between the engine and the op."""
        for code, _ in self._frames:
            if autograd.is_engine_entry(code):
                break
            if not places.is_library(code.co_filename):
                return False
        return True

    @cached_property
    def outside_function(self) -> Site:
        """Where the custom autograd function that is running was applied; else this site."""
        for depth, (code, _) in enumerate(self._frames):
            if autograd.is_function_entry(code):
                outer = Site(())
                outer._frames, outer._modules = self._frames[depth:], self._modules
                return outer
        return self

    @property
    def line(self) -> tuple[str, int] | None:
        return (self.location.file, self.location.line) if self.location else None

    def __getstate__(self) -> dict[str, Any]:
        """On its way to another process, a site is worked out, and keeps the user's frames only."""
        stack = tuple(place for place in self.stack if not place.library)
        worked_out = {name: getattr(self, name) for name in ("location", "silenced", "module")}
        return {**worked_out, "stack": stack, "_frames": [], "_modules": []}


class _ForwardSites:
    """One thread's sites by autograd sequence number, in a ring."""

    def __init__(self) -> None:
        self.last = -1
        self.sites: list[Site | None] = [None] * MOST_NODES

    def get(self, number: int) -> Site | None:
        return (
            self.sites[number % MOST_NODES]
            if self.last - MOST_NODES < number <= self.last
            else None
        )


class Sites:
    """Hands out one `Site` for each distinct stack, and leads from a backward op to its forward."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Site] = {}
        self._module_call = autograd.module_call_code()
        self._local = threading.local()
        self._latest: _ForwardSites | None = None
        self._caller: Site | None = None

    def from_site(self, caller: Site, function: Any, args: Any, kwargs: Any) -> Any:
        """Call `function`, and blame its ops as if it had been called at `caller`."""
        self._caller = caller
        return function(*args, **kwargs)

    def live(self) -> Site:
        """The stack as it is now."""
        start: FrameType | None = sys._getframe(1)
        frame, module_call = start, self._module_call
        parts: list[object] = [ignored_codes.get()]
        while frame is not None:
            code = frame.f_code
            if code is module_call:
                # A site keeps this weak reference alive, so its id is never given to another.
                parts.append(id(weakref.ref(frame.f_locals["self"])))
            else:
                # The bytecode lies inside the code object, so this address names one instruction.
                parts.append(id(code) + frame.f_lasti)
            frame = frame.f_back
        key = tuple(parts)
        site = self._known.get(key)
        if site is None:
            if len(self._known) >= MOST_SITES:
                self._known.clear()
            site = self._known[key] = Site(_frames_from(start), self._caller)
        return site

    def models(self) -> list[Module]:
        """The outermost modules that have been called, and are still alive."""
        outermost = (model for site in list(self._known.values()) for model in site.modules[-1:])
        return list({id(model): model for model in outermost}.values())

    def here(self) -> Site:
        """The site to blame for the running op: for a backward op, that of its forward."""
        site = self.live()
        if autograd.in_backward() and site.is_autograds_own:
            return self._forward_of(autograd.running_node()) or site
        return site

    def note_forward(self, site: Site) -> None:
        """Tie the autograd nodes made since the last call to `site`."""
        number = autograd.next_sequence_number() - 1
        ring = getattr(self._local, "ring", None)
        if ring is None:
            ring = self._local.ring = _ForwardSites()
        if number == ring.last:
            return
        if not torch.is_grad_enabled():
            site = site.outside_function
        if number == ring.last + 1:
            ring.sites[number % MOST_NODES] = site
        else:
            # The commonest views make nodes too, and are not noted.
            for skipped in range(max(ring.last + 1, number - MOST_NODES), number + 1):
                ring.sites[skipped % MOST_NODES] = site if number - skipped < 64 else None
        ring.last = number
        self._latest = ring

    def note_next_node(self, site: Site) -> None:
        """The op that was just noted is about to make one more node."""
        ring = self._local.ring
        ring.last += 1
        ring.sites[ring.last % MOST_NODES] = site

    def _forward_of(self, node: Any) -> Site | None:
        # On an accelerator, backward runs in a thread that has made no node itself.
        ring = getattr(self._local, "ring", self._latest)
        return ring.get(autograd.sequence_number(node)) if ring and node else None


def _frames_from(frame: FrameType | None) -> Iterable[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lasti
        frame = frame.f_back
