"""`%load_ext torchsan` checks each cell, and `%%torchsan OPTIONS` sets the options of one."""

from __future__ import annotations

import io
import re
import shlex
import weakref
from pathlib import Path
from typing import Any

import click
from IPython.core.error import UsageError
from rich.console import Console

from torchsan import settings as settings_module
from torchsan.core.ledger import sanitizer_errors
from torchsan.core.patches import when_imported
from torchsan.core.session import Session
from torchsan.findings import SanitizerError
from torchsan.process.features import equip
from torchsan.render import terminal
from torchsan.settings import Settings

MAGIC = "torchsan"
_MAGIC_LINE = re.compile(rf"%%{MAGIC}(\s.*|)", re.DOTALL)
_OPTIONS = click.Command(
    f"%%{MAGIC}",
    add_help_option=False,
    params=[
        *(click.Option([f"--{name}"]) for name in ("level", "target", "repro", "rescue")),
        *(
            click.Option([f"--{name}"], is_flag=True, default=None)
            for name in ("fix", "shadow", "keep-going", "strict", "probe")
        ),
        click.Option(["--full-from"], type=int),
        click.Option(["--ignore"], multiple=True),
    ],
)

_loaded: weakref.WeakKeyDictionary[Any, _Cells] = weakref.WeakKeyDictionary()


def load_ipython_extension(shell: Any) -> None:
    cells = _loaded[shell] = _Cells(shell, settings_module.load(Path.cwd()))
    shell.events.register("pre_run_cell", cells.before)
    shell.events.register("post_run_cell", cells.after)
    shell.register_magic_function(cells.with_options, "cell", MAGIC)
    shell.input_transformers_cleanup.append(_magic_as_call)
    # IPython shows this in place of a traceback.
    SanitizerError._render_traceback_ = lambda error: cells.rendered(error)  # type: ignore[attr-defined]
    cells.before()  # For the rest of this cell.


def unload_ipython_extension(shell: Any) -> None:
    cells = _loaded.pop(shell)
    cells.close(None)
    shell.events.unregister("pre_run_cell", cells.before)
    shell.events.unregister("post_run_cell", cells.after)
    del shell.magics_manager.magics["cell"][MAGIC]
    shell.input_transformers_cleanup.remove(_magic_as_call)
    del SanitizerError._render_traceback_  # type: ignore[attr-defined]


def _magic_as_call(lines: list[str]) -> list[str]:
    """So IPython runs the body as any cell: with its line numbers, its result and its status."""
    if lines and (match := _MAGIC_LINE.fullmatch(lines[0])):
        return [f"get_ipython().find_cell_magic({MAGIC!r})({match[1].strip()!r});\n", *lines[1:]]
    return lines


class _Cells:
    def __init__(self, shell: Any, settings: Settings) -> None:
        self._shell = shell
        self._settings = settings
        self._session: Session | None = None
        self._tag_prefix: str | None = None
        self._depth = 0
        """A magic such as `%%capture` runs a cell inside a cell."""

    def before(self, info: object = None) -> None:
        self._depth += 1
        if self._session is None:
            self._open(self._settings)

    def after(self, result: Any) -> None:
        self._depth = max(0, self._depth - 1)
        ending = result and result.error_in_exec
        if self._depth == 0:
            if (error := self.close(ending, may_fail=result is not None)) is not None:
                result.error_in_exec = error
                self._shell.showtraceback((type(error), error, None))
        else:
            self._was_shown(ending)

    def with_options(self, line: str, cell: str = "") -> None:
        """Check this cell with options of `torchsan run`: `%%torchsan --level watch --fix`."""
        try:
            flags = _OPTIONS.make_context(_OPTIONS.name, shlex.split(line)).params
            flags["ignore"] = (*self._settings.ignore, *flags["ignore"])
            settings = self._settings.updated(flags)
        except click.ClickException as error:
            raise UsageError(f"%%{MAGIC}: {error.format_message()}") from None
        except ValueError as error:
            raise UsageError(f"%%{MAGIC}: {error}") from None
        self.close(None)
        self._open(settings)
        if cell:
            self._shell.run_cell(cell)

    def _open(self, settings: Settings) -> None:
        session = self._session = Session(settings, equip)
        session.open()
        session.undo.enter_context(when_imported("torch", lambda: self._carry_on(session)))

    def _carry_on(self, session: Session) -> None:
        """What earlier cells noted on tensors holds for as long as every op has been seen."""
        from torchsan.core.monitor import monitor_of  # It needs torch.

        monitor = monitor_of(session)
        if monitor is None or not monitor.sees_ops:
            self._tag_prefix = None
        elif self._tag_prefix is None:
            self._tag_prefix = monitor.tags.prefix
        else:
            monitor.tags.continue_from(self._tag_prefix)

    def _was_shown(self, ending: BaseException | None) -> None:
        if self._session is not None and isinstance(ending, SanitizerError):
            for error in sanitizer_errors(ending):
                self._session.ledger.record(error.finding, 0, shown=True)

    def close(self, ending: BaseException | None, may_fail: bool = False) -> SanitizerError | None:
        """With `may_fail`, gives the error that ends a cell which ran to its end under `strict`."""
        self._was_shown(ending)
        session, self._session = self._session, None
        if session is None:
            return None
        error = session.close(ending, raises=may_fail and session.settings.strict and not ending)
        if error is not None:
            session.ledger.record(error.finding, 0, shown=True)
        session.show(notes=True)
        if session.unseen:
            terminal.show(terminal.closing_line(session.report()))
        return error

    def rendered(self, error: SanitizerError) -> list[str]:
        """The finding, with each cell under the name that the notebook has for it."""
        finding, text = error.finding, io.StringIO()
        console = Console(
            file=text,
            soft_wrap=True,
            force_terminal=self._shell.colors.lower() != "nocolor",
            force_jupyter=False,
        )
        console.print(terminal.finding_text(finding))
        shown = text.getvalue()
        for place in filter(None, (*finding.stack, *(each.place for each in finding.remarks))):
            if name := self._shell.compile.format_code_name(place.file):
                shown = shown.replace(terminal.where(place), f"{' '.join(name)}:{place.line}")
        return shown.splitlines()
