"""The same mistakes where the `Trainer`, Lightning or Accelerate runs the loop."""

import tempfile

import accelerate
import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from checks.training.tables import Programs, batch, loss_of, mlp, sgd
from torch import nn
from torch.utils.data import DataLoader

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
programs = Programs(probe=True)
faulty, healthy = programs.faulty, programs.healthy


def samples():
    return [{"x": x, "labels": y} for x, y in zip(*batch(48), strict=True)]


class Classifier(nn.Module):
    def __init__(self, finish=lambda model, out: out):
        super().__init__()
        self.net, self.extra, self.finish = mlp(nn.Dropout(0.1)), [nn.Linear(3, 3)], finish

    def forward(self, x, labels):
        logits = self.finish(self, self.net(x))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def with_trainer(model):
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=4,
            warmup_steps=4,
            eval_strategy="epoch",
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=samples(), eval_dataset=samples()
        )
        trainer.train()  # culprit


@healthy
def the_trainer():
    with_trainer(Classifier())


@faulty("untrained-weights", "`extra` is a plain list")
def the_trainer_misses_a_listed_layer():
    with_trainer(Classifier(lambda model, out: model.extra[0](out)))


@faulty("wrong-loss-input")
def the_trainer_gets_probabilities():
    with_trainer(Classifier(lambda model, out: out.softmax(1)))  # culprit


@faulty("evaluation-in-train-mode")
def the_trainer_evaluates_with_dropout():
    with_trainer(Classifier(lambda model, out: F.dropout(out)))  # culprit


class Task(lightning.LightningModule):
    def __init__(self, model=None, interval="epoch"):
        super().__init__()
        self.model, self.interval = model or Classifier(), interval

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self.model(**batch)["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)  # culprit
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
        return [optimizer], [{"scheduler": schedule, "interval": self.interval}]


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.model(**batch)["loss"])
        self.optimizers().step()  # culprit


def with_lightning(task, **options):
    quiet = dict.fromkeys(
        ("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, **quiet, **options)
    trainer.fit(task, DataLoader(samples(), batch_size=4), DataLoader(samples(), batch_size=16))


@healthy
def lightning_with_clipping_and_accumulation():
    with_lightning(Task(), gradient_clip_val=1.0, accumulate_grad_batches=2)


@faulty("zero-learning-rate")
def lightning_steps_the_schedule_each_batch():
    with_lightning(Task(interval="step"))


@faulty("gradients-not-zeroed")
def lightning_with_manual_optimization():
    with_lightning(Manual())


@faulty("samples-mixed")
def lightning_with_a_softmax_along_the_batch():
    with_lightning(Task(Classifier(lambda model, out: out * out.softmax(0))))  # culprit


def with_accelerate(late_clip=False, back_to_train=True):
    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
        Classifier(),
    )
    parts = model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(samples(), batch_size=4)
    model, optimizer, loader = accelerator.prepare(*parts)
    for _ in range(3):
        for data in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**data)["loss"])
                if accelerator.sync_gradients and not late_clip:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                if accelerator.sync_gradients and late_clip:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)  # culprit
                optimizer.zero_grad()
        model.eval()  # culprit
        with torch.no_grad():
            model(**data)["loss"].item()
        if back_to_train:
            model.train()


@healthy
def accelerate_with_accumulation():
    with_accelerate()


@faulty("misplaced-clipping")
def accelerate_clips_after_the_step():
    with_accelerate(late_clip=True)


@faulty("misplaced-clipping", "before `backward`")
def accelerate_clips_before_backward():
    accelerator, optimizer = accelerate.Accelerator(cpu=True), sgd(model := mlp())
    for _ in range(10):
        optimizer.zero_grad()
        accelerator.clip_grad_norm_(model.parameters(), 1.0)  # culprit
        accelerator.backward(loss_of(model))
        optimizer.step()


@faulty("training-in-eval-mode")
def accelerate_stays_in_eval_mode():
    with_accelerate(back_to_train=False)


@programs.parametrize
def test_program(program, code, says, level):
    programs.check(program, code, says, level)
