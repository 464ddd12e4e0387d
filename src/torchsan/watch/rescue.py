"""Saves what the user needs to go on after a fault: the batches, and the last good state."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.optim import Optimizer

from torchsan import files
from torchsan._compat.modules import parameters_of
from torchsan.findings import Finding, Remark
from torchsan.watch.states import Models
from torchsan.watch.tape import Tape, as_kept


def save(
    folder: Path, finding: Finding, tape: Tape, known: Models, optimizers: Iterable[Optimizer]
) -> Finding:
    """Write the file, and give the finding with its path, or with the reason why there is none."""
    rank = "" if finding.rank is None else f"-rank-{finding.rank}"
    path = folder / f"step-{finding.step}{rank}.pt"
    models = [model for model in known.known if next(parameters_of(model), None) is not None]
    state = {
        "step": finding.step,
        "models": [model.state_dict() for model in models],
        "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        "batches": [as_kept(e.arguments[0][0]) for e in tape.entries if e.kind == "batch"],
        "inputs": [as_kept(e.arguments) for e in tape.entries if e.kind == "call" and not e.inputs],
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.atomically(path) as file:
            torch.save(state, file)
    except Exception as error:  # A full disk, or a batch that cannot be pickled.
        remark, details = Remark("rescue", f"{path} could not be written: {error}"), {}
    else:
        words = f"the batch and the last good model and optimizer state are in {path}"
        remark, details = Remark("rescue", words), {"rescue": str(path)}
    return dataclasses.replace(
        finding, remarks=(*finding.remarks, remark), details={**finding.details, **details}
    )
