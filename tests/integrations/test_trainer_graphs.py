"""Autograd faults and leaks inside the Hugging Face Trainer and Lightning."""

import contextlib

import lightning
import pytest
import torch
import transformers
from support import mark, sampled
from torch import nn
from torch.utils.data import DataLoader

import torchsan

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = [{"x": torch.rand(128, 1)}] * 60


class Model(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.wide, self.head, self.spare = nn.Linear(1, 1024), nn.Linear(1024, 1), nn.Linear(1, 1)
        self.fault, self.norms, self.state = fault, [], 0

    def forward(self, x):
        hidden = self.wide(x).tanh()
        return {"loss": self.head(self.fault(self, hidden)).square().mean()}


def healthy(model, hidden):
    model.norms.append(hidden.detach().norm())
    return hidden


def overwritten(model, hidden):
    return hidden.mul_(2)  # culprit


def carried(model, hidden):
    model.state = model.state + hidden.mean()  # culprit
    return hidden + model.state


def cut_off(model, hidden):
    return hidden.detach()  # culprit


def leaking(model, hidden):
    model.norms.append(hidden.norm())  # culprit
    return hidden


def in_trainer(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=SAMPLES).train()


def in_lightning(model, folder):
    class Task(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    task = Task()
    task.model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", default_root_dir=folder, **quiet)
    trainer.fit(task, DataLoader(SAMPLES, batch_size=2))


CODES = {
    healthy: [],
    overwritten: ["saved-tensor-overwritten"],
    carried: ["graph-freed"],
    cut_off: ["weights-cut-off"],
    leaking: ["graph-kept"],
}
RUNS = [
    (fit, fault, level)
    for fit in (in_trainer, in_lightning)
    for fault in CODES
    for level in ("full", "watch")
]


@pytest.mark.parametrize(("fit", "fault", "level"), sampled(RUNS, 1))
def test_the_line_is_found(fit, fault, level, tmp_path):
    with contextlib.suppress(torchsan.SanitizerError), torchsan.guard(level) as run:
        fit(Model(fault), tmp_path)
    found = [each for each in run.findings if each.family in ("autograd", "memory")]
    assert [(f.code, mark(f.location)) for f in found] == [
        (code, "culprit") for code in CODES[fault]
    ]
