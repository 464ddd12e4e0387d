"""A small English-to-Spanish Transformer with three faults. It does not import torchsan.

    python examples/translation.py          the loss turns NaN, then validation crashes
    torchsan run examples/translation.py    the first fault, at the line where it is produced

Each flag applies one fix: `--drop-empty` for the NaN, `--truncate` for the crash, and `--eval` for
the dropout that stays on in validation.
"""

import argparse
import math
import random
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

NOUNS = {"cat": "gato", "dog": "perro", "bird": "pájaro", "horse": "caballo", "bear": "oso"}
ADJECTIVES = {"red": "rojo", "old": "viejo", "small": "pequeño", "slow": "lento"}
VERBS = {"sleeps": "duerme", "runs": "corre", "eats": "come", "sings": "canta"}
LEXICON = {"the": "el", "and": "y", **NOUNS, **ADJECTIVES, **VERBS}
WORDS = ["<pad>", "<start>", "<end>", *LEXICON, *LEXICON.values()]
PAD, START, END = range(3)
WIDTH, HEADS, MAX_LENGTH = 32, 4, 12


def sentence_pair(clauses):
    english, spanish = [], []
    for _ in range(clauses):
        adjective, noun, verb = (random.choice(list(kind)) for kind in (ADJECTIVES, NOUNS, VERBS))
        english.append(f"the {adjective} {noun} {verb}")
        spanish.append(f"el {NOUNS[noun]} {ADJECTIVES[adjective]} {VERBS[verb]}")
    return " and ".join(english), " y ".join(spanish)


def load_corpus():
    training = [sentence_pair(random.randint(1, 2)) for _ in range(800)]
    training[100] = ("...", "...")  # As in any scraped corpus, one line has no words.
    validation = [sentence_pair(clauses) for clauses in (1, 2, 2, 1, 3, 1)]
    return training, validation


def tokenize(text):
    return [WORDS.index(word) for word in re.findall(r"\w+", text)]


def make_batch(pairs, options):
    if options.drop_empty:
        pairs = [pair for pair in pairs if tokenize(pair[0])]
    sources = [tokenize(english) for english, _ in pairs]
    targets = [[START, *tokenize(spanish), END] for _, spanish in pairs]
    limit = MAX_LENGTH if options.truncate else None
    return [
        pad_sequence([torch.tensor(ids[:limit]).long() for ids in side], batch_first=True)
        for side in (sources, targets)
    ]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, memory, hidden):
        query, key, value = (
            each.unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for each in (self.query(x), self.key(memory), self.value(memory))
        )
        scores = query @ key.transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        scores = scores.masked_fill(hidden, -math.inf)
        weights = scores.softmax(dim=-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
        self.dropout = nn.Dropout(0.1)
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x, memory, hidden):
        x = self.norm1(x + self.attention(x, memory, hidden))
        return self.norm2(x + self.dropout(self.mlp(x)))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.encoder, self.decoder, self.cross = Layer(), Layer(), Layer()
        self.head = nn.Linear(WIDTH, len(WORDS))

    def embed(self, ids):
        steps = torch.arange(ids.size(1))
        return self.words(ids) + self.positions(steps)

    def forward(self, source, previous):
        padding = (source == PAD)[:, None, None, :]
        future = torch.ones(previous.size(1), previous.size(1), dtype=torch.bool).triu(1)
        x, y = self.embed(source), self.embed(previous)
        memory = self.encoder(x, x, padding)
        return self.head(self.cross(self.decoder(y, y, future), memory, padding))


def batch_loss(model, source, target):
    logits = model(source, target[:, :-1])
    return F.cross_entropy(logits.transpose(1, 2), target[:, 1:], ignore_index=PAD)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--drop-empty", action="store_true", help="drop lines without a word")
    parser.add_argument("--truncate", action="store_true", help=f"keep {MAX_LENGTH} tokens at most")
    parser.add_argument("--eval", action="store_true", help="switch dropout off for validation")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    training, validation = load_corpus()
    model = Translator()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step, first in enumerate(range(0, len(training), 16)):
        loss = batch_loss(model, *make_batch(training[first : first + 16], options))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 15 == 0:
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)

    if options.eval:
        model.eval()
    with torch.no_grad():
        losses = [batch_loss(model, *make_batch([pair], options)).item() for pair in validation]
    print(f"validation loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main()
