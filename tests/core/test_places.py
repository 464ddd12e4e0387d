"""Whose code a file is."""

from pathlib import Path

import torch

from torchsan.core import places


def test_an_environment_named_torch_is_not_torch():
    assert places.is_in("torch", torch.nn.functional.__file__)
    assert not places.is_in("torch", "/opt/conda/envs/torch/lib/site-packages/timm/train.py")
    assert not places.is_in("torch", str(Path(torch.__file__).parents[1] / "torchvision/io.py"))
