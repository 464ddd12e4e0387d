"""`preflight`: every batch's indices, checked before training and without the float math."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch.nn import Module

from torchsan import settings
from torchsan.api.preflight import batches
from torchsan.api.preflight.attempts import Attempts
from torchsan.api.preflight.calling import ModelCall
from torchsan.api.preflight.session import PreflightSession
from torchsan.api.preflight.state import ModelState, random_state_kept
from torchsan.api.preflight.tally import Tally
from torchsan.findings import Finding
from torchsan.findings.words import counted
from torchsan.render import terminal


def preflight(model: Module | Callable[[Any], object], loader: Iterable[Any]) -> list[Finding]:
    """Run every batch of `loader` through `model` with the index and graph checks.

    `model` is a module, or a function that runs one batch, the loss included. Heavy float math is
    skipped unless something depends on its values. The model and the RNGs are left as they were.

    Prints and returns one finding for each cause. Its `details["batches"]` lists each bad `batch`
    with its `rows` and, for a `DataLoader`, their indices in the data set, `samples`.
    """
    if not callable(model):
        raise TypeError(
            "preflight takes a module, or a function that runs one batch, "
            f"but `model` is a {type(model).__name__}"
        )
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(
            f"preflight takes an iterable of batches, but `loader` is a {type(loader).__name__}"
        )
    session = PreflightSession(settings.Settings(ignore=settings.load(Path.cwd()).ignore))
    state, tally = ModelState(), Tally()
    run = ModelCall(model, session.left_out) if isinstance(model, Module) else model
    attempts = Attempts(run, state, session)
    try:
        with contextlib.ExitStack() as undo:
            undo.enter_context(random_state_kept(batches.generators_of(loader)))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings())
            # The global hook that torch.compile warns of is the one that finds the modules.
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
            undo.callback(state.return_gradients)
            if isinstance(owner := getattr(model, "__self__", model), Module):
                state.keep(owner)
            session.open()
            undo.callback(session.close)
            _check_all(loader, attempts, session, tally)
    finally:
        findings = tally.findings(session.ledger.findings)
        for finding in findings:
            terminal.show_finding(finding)
    terminal.show(_closing_line(findings, tally, attempts, session.unseen))
    return findings


def _check_all(
    loader: Iterable[Any], attempts: Attempts, session: PreflightSession, tally: Tally
) -> None:
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    with (
        bar,
        contextlib.closing(
            batches.fetch(loader, session.findings_for, session.cannot_see)
        ) as fetched,
    ):
        task = bar.add_task("preflight", total=batches.count(loader))
        for batch in fetched:
            try:
                with session.running(batch):
                    errors = batch.errors or attempts.errors_in(batch.data)
            except Exception as error:
                error.add_note(f"torchsan.preflight stopped at batch {batch.number}")
                raise
            tally.add(batch, errors + session.take("warning"))
            bar.advance(task)


def _closing_line(
    findings: list[Finding], tally: Tally, attempts: Attempts, unseen: Collection[str]
) -> str:
    severities = Counter(finding.severity for finding in findings)
    parts = [
        ", ".join(counted(count, name) for name, count in severities.items()) or "no findings",
        f"preflight checked {counted(tally.batches, 'batch', 'batches')}",
    ]
    if attempts.real_batches:
        parts[-1] += (
            f", {attempts.real_batches:,} with the float math that {attempts.needed_by} needs"
        )
    if unseen:
        parts.append("not checked: " + ", ".join(unseen))
    return "torchsan: " + "; ".join(parts)
