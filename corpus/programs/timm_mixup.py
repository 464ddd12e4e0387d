"""timm: a ResNet with its mixup, loss, optimizer, scheduler and moving average."""

import timm
import torch
from common import LENGTH, training
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3

with training() as trained:
    model = timm.create_model("resnet10t", num_classes=10, drop_path_rate=0.1)
    optimizer = create_optimizer_v2(model, "sgd", lr=0.02, weight_decay=1e-4)
    schedule, average = CosineLRScheduler(optimizer, 40 * LENGTH, warmup_t=4), ModelEmaV3(model)
    mixup, criterion = Mixup(0.2, 1.0, num_classes=10), SoftTargetCrossEntropy()
    for step in range(40 * LENGTH):
        images, targets = mixup(torch.randn(16, 3, 48, 48), torch.randint(10, (16,)))
        optimizer.zero_grad()
        criterion(model(images), targets).backward()
        optimizer.step()
        average.update(model, step)
        schedule.step(step + 1)
    trained.append(model)
