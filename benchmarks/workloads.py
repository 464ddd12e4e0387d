"""Training steps to measure: a small MLP, and one language model in three sizes."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 2000

# Width, layers, sequences in a batch, tokens in a sequence.
LANGUAGE_MODELS = {
    "lm-small": (64, 2, 4, 32),
    "lm": (256, 4, 8, 128),
    "lm-compiled": (256, 4, 8, 128),
    "lm-large": (1024, 12, 16, 512),
}
NAMES = ["mlp", *LANGUAGE_MODELS]


class Decoder(nn.Module):
    causal: Tensor

    def __init__(self, width: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, width)
        self.places = nn.Embedding(tokens, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
            for _ in range(layers)
        )
        self.scores = nn.Linear(width, VOCABULARY)
        self.register_buffer("causal", torch.full((tokens, tokens), -torch.inf).triu(1))

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.words(ids) + self.places(torch.arange(len(self.causal), device=ids.device))
        for block in self.blocks:
            hidden = block(hidden, self.causal, is_causal=True)
        return self.scores(hidden).view(-1, VOCABULARY)


def build(
    name: str, device: str = "cpu", *, ddp: bool = False, dynamic: bool | None = None
) -> Callable[[], None]:
    """A function that takes one AdamW step of the workload. Each `dynamic` has a graph of its own."""
    torch.manual_seed(0)
    model: nn.Module
    with torch.device(device):
        if name == "mlp":
            model = nn.Sequential(
                nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
            )
            batch, labels = torch.randn(64, 784), torch.randint(10, (64,))
        else:
            width, layers, sequences, tokens = LANGUAGE_MODELS[name]
            model = Decoder(width, layers, tokens)
            batch = torch.randint(VOCABULARY, (sequences, tokens))
            labels = batch.view(-1)
    if ddp:
        model = nn.parallel.DistributedDataParallel(model)
    forward = torch.compile(model, dynamic=dynamic) if name.endswith("compiled") else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(forward(batch), labels).backward()
        optimizer.step()

    return step
