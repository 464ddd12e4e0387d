"""Runs one batch until its faults are certain: fast first, and for real where that is in doubt."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from torchsan.api.preflight.batches import copied
from torchsan.api.preflight.session import PreflightSession
from torchsan.api.preflight.skipping import Reads, Skipper, ValuesNeeded
from torchsan.api.preflight.state import ModelState, random_state_kept
from torchsan.api.preflight.tally import cause_of
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.sites import Site
from torchsan.findings import Finding, SanitizerError
from torchsan.findings.error import error_for
from torchsan.render.terminal import where

GIVE_UP_AFTER = 2
"""After this many batches in a row have needed the float math, it is no longer skipped."""


class Attempts:
    def __init__(
        self, run: Callable[[Any], object], state: ModelState, session: PreflightSession
    ) -> None:
        self.needed_by: str | None = None
        """The first line that needed the float math."""
        self.real_batches = 0
        self._run = run
        self._state = state
        self._session = session
        self._skipper = Skipper(state.before_write, self._is_certain)
        self._certain: set[object] = set()
        self._found: list[Finding] = []
        self._latest: Finding | None = None
        self._in_a_row = 0

    def errors_in(self, batch: Any) -> list[Finding]:
        """A new cause counts only once it has stopped a run in which no math was skipped."""
        self._found = []
        skips = may_skip = self._in_a_row < GIVE_UP_AFTER
        while True:
            try:
                self._attempt(batch, skips)
                break
            except ValuesNeeded as need:
                if self._found:
                    break
                place = Site.of_traceback(need.__traceback__).location
                line = where(place) if place else "the model"
                if not skips:
                    self._session.cannot_see(f"what follows {line}, which reads skipped math")
                    break
                self.needed_by = self.needed_by or line
                may_skip = False
            except SanitizerError as error:
                if self._is_certain(error):
                    break
                if not (skips and self._skipper.skipped):
                    # Once more, and this time past it.
                    self._certain.add(cause_of(error.finding))
                    self._found.append(error.finding)
                    skips = may_skip
                    continue
            except Exception as failure:
                if self._found:
                    break  # It follows from the fault.
                if not (skips and self._skipper.skipped):
                    self._found += self._session.findings_for(failure)
                    break
            skips = False
        self._in_a_row = 0 if may_skip else self._in_a_row + 1
        self.real_batches += not may_skip
        return self._found

    def _is_certain(self, error: SanitizerError) -> bool:
        self._latest = error.finding
        if cause_of(error.finding) in self._certain:
            self._found.append(error.finding)
        return cause_of(error.finding) in self._certain

    def _attempt(self, batch: Any, skips: bool) -> None:
        """Each attempt starts from the same batch, model and RNG."""
        with contextlib.suppress(TypeError, RuntimeError):  # Not everything can be copied.
            batch = copied(batch)
        skipper = self._skipper
        skipper.skips, skipper.skipped, self._latest = skips, 0, None
        try:
            with (
                random_state_kept(),
                register_module_forward_pre_hook(self._state.keep),
                Reads(skipper),
                skipper,
                torch.no_grad(),
            ):
                self._run(batch)
        except SanitizerError:
            raise
        except Exception as error:
            if wrapped := sanitizer_errors(error):  # PyG's layers raise one of their own from it.
                raise error_for(wrapped[0].finding) from None
            # TorchScript replaces an op's exception by one of its own.
            if self._latest is not None and "TorchScript interpreter" in str(error):
                raise error_for(self._latest) from None
            raise
        finally:
            self._state.rewind()
            skipper.trust(self._state.storages)
