"""A layer norm of float16 zeros with eps=1e-12 should give zeros, and gives NaN.

    torchsan run examples/layer_norm_float16.py          names the eps that float16 rounds to 0
    torchsan run --fix examples/layer_norm_float16.py    computes that expression in float32

PyTorch's own layer norm works in float32 inside, and is right. Many models write theirs by hand.
"""

import torch
from torch import nn


class LayerNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.weight * (x - mean) / torch.sqrt(variance + self.eps) + self.bias


zeros = torch.zeros(4, dtype=torch.float16)
with torch.no_grad():
    print("built in:", nn.LayerNorm(4, eps=1e-12).half()(zeros).tolist())
    print("by hand: ", LayerNorm(4, eps=1e-12).half()(zeros).tolist())
