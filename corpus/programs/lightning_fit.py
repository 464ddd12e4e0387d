"""Lightning: a convolutional classifier with validation and clipping."""

import lightning
import torch
from common import LENGTH, training
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2)]
        self.net = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(9216, 4))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def loader(count):
    labels = torch.randint(4, (count,))
    images = torch.randn(count, 1, 28, 28) + 0.1 * labels.view(-1, 1, 1, 1)
    return DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)


with training() as trained:
    trained.append(model := Classifier())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_epochs=3 * LENGTH, gradient_clip_val=1.0, accelerator="cpu", **quiet
    )
    trainer.fit(model, loader(1920), loader(256))
