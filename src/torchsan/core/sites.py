"""Where an op ran. Noting a site is cheap; files, lines and names are worked out for a finding."""

from __future__ import annotations

import dis
import inspect
import itertools
import sys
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
from torchsan.core.frames import of_traceback
from torchsan.core.ignoring import covers, ignored_codes
from torchsan.core.nodes import NodeSites
from torchsan.findings import Place

MOST_SITES = 20_000
_FUNCTIONAL = vars(torch.nn.functional)
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Site:
    """A call stack, innermost frame first. It keeps no frame, so no tensor of the program's."""

    def __init__(self, frames: Iterable[tuple[FrameType, int]]) -> None:
        self._frames: list[tuple[CodeType, int]] = []
        self._modules: list[weakref.ref[Module]] = []
        self._ignored = ignored_codes.get()
        self.origins: dict[str, Any] = {}
        """The origin of each op that has run here, by its label."""
        module_call = autograd.module_call_code()
        for frame, offset in frames:
            if frame.f_code is module_call and "self" in frame.f_locals:
                self._modules.append(weakref.ref(frame.f_locals["self"]))
            if frame.f_code is _FROM_SITE:
                caller = frame.f_locals["caller"]
                self._frames += caller._frames
                self._modules += caller._modules
                self._ignored |= caller._ignored
                break
            if frame.f_globals.get("__name__") == "torchsan.cli.program":
                break
            self._frames.append((frame.f_code, offset))

    @classmethod
    def of_traceback(cls, traceback: TracebackType | None) -> Site:
        return cls(reversed(of_traceback(traceback)))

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
        users = (each for each in self._frames if not places.is_library(each[0].co_filename))
        return next(users, None) or next(
            (each for each in self._shown if not places.is_in("torch", each[0].co_filename)), None
        )

    @property
    def has_location(self) -> bool:
        """Cheaper than `location`, which reads the source. A site from another process has that."""
        return (self._blamed if self._frames else self.location) is not None

    @cached_property
    def stack(self) -> tuple[Place, ...]:
        """Outermost first, as in a traceback."""
        return tuple(places.place_at(*each) for each in reversed(self._shown))

    @cached_property
    def innermost_file(self) -> str:
        files = (code.co_filename for code, _ in self._frames)
        return next(itertools.filterfalse(places.is_own, files), "")

    @cached_property
    def location(self) -> Place | None:
        return places.place_at(*self._blamed) if self._blamed else None

    @cached_property
    def is_raise(self) -> bool:
        """Whether the blamed instruction is a `raise` or a failing `assert`."""
        code, offset = self._blamed or (None, 0)
        return code is not None and code.co_code[offset] == dis.opmap["RAISE_VARARGS"]

    @property
    def is_programs_raise(self) -> bool:
        """Of a traceback: the program's own code raised it, in whatever words."""
        return self.is_raise and not self.stack[-1].library

    @cached_property
    def is_in_package(self) -> bool:
        """Whether a library other than torch and NumPy made the call, and not the user."""
        # A function mode only hands the call on.
        files = (c.co_filename for c, _ in self._shown if c.co_name != "__torch_function__")
        callers = (f for f in files if not (places.is_in("torch", f) or places.is_in("numpy", f)))
        return any(map(places.is_library, itertools.islice(callers, 1)))

    @cached_property
    def silenced(self) -> frozenset[str]:
        return self._ignored | (places.silenced_at(*self._blamed) if self._blamed else frozenset())

    def silences(self, code: str) -> bool:
        return covers(self.silenced, code)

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
                outer._frames, outer._modules = self._frames[depth + 1 :], self._modules
                return outer
        return self

    def inside(self, frames: list[tuple[CodeType, int]], modules: list[Module]) -> Site:
        """The site of an op in a compiled graph that was called here. Both start innermost."""
        root = [(code.co_filename, code.co_firstlineno) for code, _ in frames[-1:]]
        starts = [(code.co_filename, code.co_firstlineno) for code, _ in self._frames]
        depth = starts.index(root[0]) + 1 if root and root[0] in starts else 0
        inner = Site(())
        inner._frames, inner._ignored = frames + self._frames[depth:], self._ignored
        inner._modules = [*map(weakref.ref, modules), *self._modules]
        return inner

    @cached_property
    def outside_modules(self) -> Site:
        """Where the outermost module was called; else this site."""
        module_call = autograd.module_call_code()
        calls = [depth for depth, (code, _) in enumerate(self._frames) if code is module_call]
        outer = Site(())
        outer._frames, outer._ignored = self._frames[calls[-1] if calls else 0 :], self._ignored
        return outer

    @property
    def line(self) -> tuple[str, int] | None:
        return (self.location.file, self.location.line) if self.location else None

    def __getstate__(self) -> dict[str, Any]:
        """On its way to another process, a site is worked out, and keeps the user's frames only."""
        stack = tuple(place for place in self.stack if not place.library)
        worked_out = {name: getattr(self, name) for name in ("location", "silenced", "module")}
        return {**worked_out, "stack": stack, "_frames": [], "_modules": [], "origins": {}}


def has_programs_words(error: BaseException) -> bool:
    """Whether the program raised it, and had no error of a library's that it could quote."""
    is_alone = error.__cause__ is None and error.__context__ is None
    return is_alone and Site.of_traceback(error.__traceback__).is_programs_raise


class _Stack:
    """A node in the tree of all call stacks seen.

    A running frame holds the node of its callers in `f_trace`, so only new frames are walked. That
    slot dies with the frame, and Python does not use it while there is no debugger.
    """

    __slots__ = ("callees", "kept", "sites", "tree")

    def __init__(self, tree: object, kept: object = None) -> None:
        self.tree = tree
        self.kept = kept
        """What its key is the id of. While this lives, no other object gets that id."""
        self.callees: dict[int, _Stack] = {}
        self.sites: dict[frozenset[str], Site] = {}

    def __call__(self, *event: object) -> None:
        """A debugger that starts later calls this for each line."""


class Sites:
    """Hands out one `Site` for each distinct stack, and leads from a backward op to its forward."""

    def __init__(self) -> None:
        self._known: list[Site] = []
        self._root = _Stack(object())
        self._module_call = autograd.module_call_code()
        self._forward = NodeSites[Site]()

    def from_site(self, caller: Site, function: Any, args: Any, kwargs: Any) -> Any:
        """Call `function`, and blame its ops as if it had been called at `caller`."""
        return function(*args, **kwargs)

    def live(self, depth: int = 1) -> Site:
        """The stack as it is now, from `depth` frames above this one."""
        try:
            start: FrameType | None = sys._getframe(depth)
        except ValueError:
            start = None  # A thread that C++ has started.
        frame, stack, new = start, self._root, []
        tree, module_call = stack.tree, self._module_call
        while frame is not None:
            new.append(frame)
            mark: Any = frame.f_trace
            if type(mark) is _Stack and mark.tree is tree:
                stack = mark
                break
            frame = frame.f_back
        may_mark = sys.gettrace() is None
        while new:
            frame = new.pop()
            code = frame.f_code
            # A generator may be resumed by other callers.
            if may_mark and not code.co_flags & _RESUMABLE:
                frame.f_trace = stack
            if code is module_call:
                kept: object = weakref.ref(frame.f_locals["self"])
                key = id(kept)
            elif code is _FROM_SITE:
                kept = frame.f_locals["caller"]
                key = id(kept)
            else:
                # The bytecode lies inside the code object, so this address names one instruction.
                kept, key = code, id(code) + frame.f_lasti
            stack = stack.callees.get(key) or stack.callees.setdefault(key, _Stack(tree, kept))
        return stack.sites.get(ignored_codes.get()) or self._new_site(stack, start)

    def _new_site(self, stack: _Stack, start: FrameType | None) -> Site:
        if len(self._known) >= MOST_SITES:
            self._known, self._root = [], _Stack(object())
        site = stack.sites[ignored_codes.get()] = Site(_frames_from(start))
        self._known.append(site)
        return site

    def models(self) -> list[Module]:
        """The outermost modules that have been called, and are still alive."""
        outermost = (model for site in list(self._known) for model in site.modules[-1:])
        return list({id(model): model for model in outermost}.values())

    def here(self) -> Site:
        """The site to blame for the running op: for a backward op, that of its forward."""
        return self.in_backward()[0] if autograd.in_backward() else self.live(2)

    def in_backward(self) -> tuple[Site, Any]:
        """The site to blame for a backward op, and the node whose own op it is, if it is one."""
        site = self.live(2)
        node = autograd.running_node() if site.is_autograds_own else None
        return self._forward.of(node) or site, node

    def of_node(self, node: Any) -> Site | None:
        """Where an autograd node was made, if its op was seen."""
        return self._forward.of(node)

    def note_forward(self, site: Site, result: object = None) -> None:
        """Tie the autograd nodes made since the last call to `site`, whose op gave `result`."""
        self._forward.note(site if torch.is_grad_enabled() else site.outside_function, result)

    def note_view(self, depth: int) -> None:
        """The same for a view, unless it is one of the many inside `torch.nn.functional`."""
        caller = sys._getframe(depth - 1).f_back
        if caller is not None and caller.f_globals is not _FUNCTIONAL:
            self.note_forward(self.live(depth + 1))

    def note_next_node(self, site: Site) -> None:
        """The op that was just noted is about to make one more node."""
        self._forward.note(site, None, ahead=1)


_FROM_SITE = Sites.from_site.__code__


def _frames_from(frame: FrameType | None) -> Iterable[tuple[FrameType, int]]:
    while frame is not None:
        yield frame, frame.f_lasti
        frame = frame.f_back
