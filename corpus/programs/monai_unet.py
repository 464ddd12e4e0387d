"""MONAI: a 3-D UNet with its transforms, Dice loss and metric."""

import torch
from common import LENGTH, training
from monai import transforms
from monai.data import DataLoader, Dataset, create_test_image_3d
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

with training() as trained:
    set_determinism(0)
    keys = "image", "mask"
    pairs = [create_test_image_3d(40, 40, 40, 4, 10, 3, 0.2, 1) for _ in range(16)]
    prepare = [
        transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
        transforms.ScaleIntensityd("image"),
        transforms.RandSpatialCropd(keys, (32, 32, 32)),
        transforms.RandFlipd(keys, prob=0.5),
    ]
    volumes = [dict(zip(keys, pair, strict=True)) for pair in pairs]
    loader = DataLoader(Dataset(volumes, transforms.Compose(prepare)), batch_size=4, shuffle=True)
    model = UNet(3, 1, 1, (16, 32, 64), (2, 2), num_res_units=2)
    criterion, dice = DiceCELoss(sigmoid=True), DiceMetric()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(10 * LENGTH):
        for batch in loader:
            optimizer.zero_grad()
            scores = model(batch["image"])
            criterion(scores, batch["mask"].float()).backward()
            optimizer.step()
            dice(scores.detach() > 0, batch["mask"])
    print(dice.aggregate().item())
    trained.append(model)
