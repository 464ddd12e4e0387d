"""Hugging Face Trainer and Lightning, with one poisoned sample among 500."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import both_levels, error_of, findings_of, mark
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

pytestmark = pytest.mark.filterwarnings("ignore")
LEVELS = both_levels
SAMPLES, BATCH = 500, 4


@pytest.fixture(scope="module")
def gpt():
    """Only the last norm learns, which keeps the steps short."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.requires_grad_(False).transformer.ln_f.requires_grad_(True)
    return model


class Texts(Dataset):
    def __init__(self, poisoned, poison):
        self.poisoned, self.poison = poisoned, poison

    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        ids = torch.tensor([number, number + 1])
        sample = {"input_ids": ids, "labels": ids.clone(), "weight": torch.tensor(1.0)}
        return {**sample, **self.poison} if number == self.poisoned else sample


class WeightedTrainer(transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, **_):
        loss = model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss  # model
        return (loss * inputs["weight"].sqrt()).mean()  # weighting


def fine_tune(model, folder, texts, accumulate, steps=-1):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=accumulate,
        num_train_epochs=1,
        max_steps=steps,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    WeightedTrainer(model, arguments, train_dataset=texts).train()


@LEVELS
@pytest.mark.parametrize(
    ("poison", "accumulate", "code", "line", "module"),
    [
        (
            {"input_ids": torch.tensor([5, 50257])},
            1,
            "index-out-of-range",
            "model",
            "transformer.wte",
        ),
        ({"labels": torch.tensor([5, 60000])}, 2, "label-out-of-range", "model", "GPT2LMHeadModel"),
        ({"weight": torch.tensor(-1.0)}, 1, "outside-domain", "weighting", None),
        ({"weight": torch.tensor(-1.0)}, 2, "outside-domain", "weighting", None),
    ],
)
def test_trainer(gpt, tmp_path, level, poison, accumulate, code, line, module):
    batch, row = 4, 2
    texts = Texts(batch * BATCH + row, poison)
    finding = error_of(lambda: fine_tune(gpt, tmp_path, texts, accumulate), level=level)
    assert (finding.code, mark(finding.location), finding.module) == (code, line, module)
    assert finding.step == batch // accumulate
    assert (finding.details["batch"], finding.details["batch_rows"]) == (batch, [row])
    assert gpt.transformer.ln_f.weight.abs().max() < 100


@LEVELS
def test_a_healthy_trainer_is_silent(gpt, tmp_path, level):
    assert (
        findings_of(lambda: fine_tune(gpt, tmp_path, Texts(None, {}), 2, steps=2), level=level)
        == []
    )


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.shops = nn.Embedding(10, 4)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    def training_step(self, batch):
        shop, sales = batch
        prediction = self.head(self.shops(shop))  # shop
        loss = F.mse_loss(prediction, sales.log())  # sales
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(poison, accumulate, batches=1.0):
    torch.manual_seed(0)
    model, columns = (
        Regressor(),
        {"shop": torch.arange(SAMPLES) % 10, "sales": torch.ones(SAMPLES, 1)},
    )
    if poison:
        columns[poison][322] = -1
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        accumulate_grad_batches=accumulate,
        limit_train_batches=batches,
        gradient_clip_val=1.0,
        barebones=True,
    )
    fit.model = model
    trainer.fit(model, DataLoader(TensorDataset(*columns.values()), batch_size=BATCH))
    return model


@LEVELS
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("poison", ["shop", "sales"])
def test_lightning(level, accumulate, poison):
    finding = error_of(lambda: fit(poison, accumulate), level=level)
    assert (mark(finding.location), finding.step) == (poison, 80 // accumulate)
    assert (finding.details["batch"], finding.details["batch_rows"]) == (80, [2])
    stopped = fit.model
    assert all(
        map(torch.equal, stopped.parameters(), fit(None, accumulate, batches=80).parameters())
    )


@LEVELS
def test_healthy_lightning_is_silent_and_unchanged(level):
    assert findings_of(lambda: fit(None, 2, batches=20), level=level) == []
    checked = fit.model
    assert all(map(torch.equal, checked.parameters(), fit(None, 2, batches=20).parameters()))
