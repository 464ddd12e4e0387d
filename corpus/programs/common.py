"""What the programs share: seeds, a tiny tokenizer, and a last line with their result and time."""

import contextlib
import hashlib
import json
import os
import random
import signal
import time

import numpy as np
import torch

LENGTH = int(os.environ.get("CORPUS_LENGTH", "1"))
"""Multiplies the number of steps."""
WORDS = "the a cat dog bird sees likes finds near under red small old house tree river".split()  # noqa: SIM905


@contextlib.contextmanager
def training():
    """Gives a list for the modules whose weights are the result. Imports are not timed."""
    if os.environ.get("CORPUS_TAKES_TURNS"):
        signal.raise_signal(signal.SIGSTOP)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    start, modules = time.process_time(), []
    yield modules
    seconds, digest = time.process_time() - start, hashlib.sha256()
    for tensor in (each for module in modules for each in module.parameters()):
        digest.update(tensor.detach().contiguous().numpy().tobytes())
    print("\n" + json.dumps({"weights": digest.hexdigest(), "seconds": seconds}))


def sentences(count, length=24):
    return [" ".join(random.choices(WORDS, k=random.randint(4, length))) for _ in range(count)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    ids = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=512, num_attention_heads=4, **sizes))


TRAINER = {
    "output_dir": "out",
    "per_device_train_batch_size": 16,
    "num_train_epochs": LENGTH,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}
