"""Tiny models of Transformers and PyTorch Geometric, each with a batch, by name."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

NAMES_ARE = "model types such as llama, or layers such as GATConv"
WIDTH, WORDS, LENGTH, CLASSES, NODES = 32, 64, 8, 3, 12


class Example(NamedTuple):
    model: nn.Module
    loss: Callable
    """Of the model, on one batch."""
    predict: Callable
    """With the model: `generate` where there is one, else a forward pass."""


def _settings(table):
    return {name: value for names, value in table.items() for name in names.split()}


TINY = _settings(
    {
        "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim": WIDTH,
        "pooler_hidden_size attention_hidden_size intermediate_size d_ff d_inner ffn_dim": WIDTH,
        "hidden_dim dff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": WIDTH,
        "num_hidden_layers num_layers n_layer n_layers num_decoder_layers": 2,
        "encoder_layers decoder_layers": 1,
        "num_attention_heads num_key_value_heads num_heads n_head n_heads": 2,
        "encoder_attention_heads decoder_attention_heads": 2,
        "head_dim d_kv d_head": WIDTH // 2,
        "num_local_experts num_experts n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "vocab_size": WORDS,
        "max_position_embeddings n_positions": 64,
        "rotary_dim state_size": 8,
        "image_size": 32,
        "patch_size": 8,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
)
_STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
_SPEECH = {"conv_dim": [8, 8], "conv_stride": [4, 4], "conv_kernel": [8, 8]}
_SPEECH |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
SPECIAL = {
    "convnext": {**_STAGES, "num_stages": 2},
    "deepseek_v3": {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "q_lora_rank": 8}
    | {"kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "hubert": _SPEECH,
    "longformer": {"attention_window": 4},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 4},
    "mobilenet_v2": {"depth_multiplier": 0.1, "finegrained_output": False, "image_size": 64},
    "resnet": {**_STAGES, "embedding_size": 8},
    "swin": {"depths": [2, 1], "num_heads": [2, 2], "embed_dim": 8, "window_size": 2},
    "wav2vec2": _SPEECH,
    "whisper": {"num_mel_bins": 8, "max_source_positions": 8, "begin_suppress_tokens": None},
}


def _words(length=LENGTH):
    return torch.randint(3, WORDS, (2, length))


def _text(config):
    ids, mask = _words(), torch.ones(2, LENGTH, dtype=torch.long)
    ids[1, :2] = mask[1, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)


def _images(config):
    size = getattr(config, "image_size", 32)
    return {"pixel_values": torch.randn(2, 3, size, size)}, torch.tensor([0, 1])


def _sound(config):
    return {"input_values": torch.randn(2, 800)}, _words(4)


def _spectra(config):
    return {"input_features": torch.randn(2, 8, 16)}, _words()


TASKS = {
    (
        "CausalLM",
        _text,
    ): "bloom codegen cohere ctrl deepseek_v3 falcon gemma gemma2 gemma3_text glm "
    "gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite llama mamba mamba2 mistral mixtral mpt "
    "olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 rwkv stablelm starcoder2 xglm",
    ("MaskedLM", _text): "albert bert convbert deberta-v2 distilbert electra fnet longformer "
    "modernbert mpnet roberta roformer",
    ("Seq2SeqLM", _text): "bart longt5 m2m_100 marian pegasus switch_transformers t5",
    ("ImageClassification", _images): "beit convnext dinov2 mobilenet_v2 resnet swin vit",
    ("CTC", _sound): "hubert wav2vec2",
    ("SpeechSeq2Seq", _spectra): "whisper",
}


def transformer(name, task, make_batch):
    import transformers

    transformers.logging.set_verbosity_error()
    kind = transformers.CONFIG_MAPPING[name]
    tiny = {key: value for key, value in TINY.items() if key in kind.__dataclass_fields__}
    config = kind(**tiny | SPECIAL.get(name, {}))
    config.decoder_start_token_id = 0
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    inputs, labels = make_batch(config)

    def predict(model):
        if not model.can_generate():
            return model(**inputs).logits
        ways = {"do_sample": True, "top_p": 0.9}, {"num_beams": 2, "use_cache": name != "rwkv"}
        return [model.generate(**inputs, **way, max_new_tokens=3) for way in ways]

    return Example(model, lambda model: model(**inputs, labels=labels).loss, predict)


_SQUARE = {"in_channels": WIDTH, "out_channels": WIDTH}
_PNA = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification", "attenuation"],
    "deg": torch.tensor([2, 4, 4, 2]),
}
LAYERS = {
    "AGNNConv": {},
    "APPNP": {"K": 2, "alpha": 0.1},
    "ARMAConv": _SQUARE,
    "CGConv": {"channels": WIDTH, "dim": WIDTH},
    "ChebConv": {**_SQUARE, "K": 3},
    "EdgeConv": {"nn": (2 * WIDTH, WIDTH)},
    "FiLMConv": {**_SQUARE, "num_relations": 2},
    "GATConv": {**_SQUARE, "dropout": 0.2, "edge_dim": WIDTH},
    "GATv2Conv": {**_SQUARE, "edge_dim": WIDTH},
    "GCNConv": {**_SQUARE, "add_self_loops": False},
    "GENConv": {**_SQUARE, "learn_t": True},
    "GINConv": {"nn": (WIDTH, WIDTH), "train_eps": True},
    "GINEConv": {"nn": (WIDTH, WIDTH)},
    "GMMConv": {**_SQUARE, "dim": WIDTH, "kernel_size": 2},
    "GatedGraphConv": {"out_channels": WIDTH, "num_layers": 2},
    "GraphConv": {**_SQUARE, "aggr": "max"},
    "GraphNorm": {"in_channels": WIDTH},
    "LEConv": _SQUARE,
    "MFConv": {**_SQUARE, "max_degree": 3},
    "NNConv": {**_SQUARE, "nn": (WIDTH, WIDTH**2)},
    "PNAConv": {**_SQUARE, **_PNA, "edge_dim": WIDTH},
    "RGCNConv": {**_SQUARE, "num_relations": 2},
    "ResGatedGraphConv": {**_SQUARE, "edge_dim": WIDTH},
    "SAGEConv": {**_SQUARE, "normalize": True},
    "SGConv": {**_SQUARE, "K": 2},
    "TAGConv": _SQUARE,
    "TransformerConv": {**_SQUARE, "beta": True, "edge_dim": WIDTH},
}
"""Each layer's arguments. `nn` gives the sizes of a linear map."""


class GraphClassifier(nn.Module):
    def __init__(self, layer, pool):
        super().__init__()
        self.embed, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layer, self.pool = layer, pool

    def forward(self, graphs):
        wanted = inspect.signature(self.layer.forward).parameters
        inputs = {name: graphs[name] for name in wanted if name in graphs}
        hidden = self.layer(**inputs | {"x": self.embed(graphs.x)})
        return self.head(self.pool(hidden.relu(), graphs.batch))


def graph_layer(name):
    import torch_geometric as pyg

    def graph():
        # The last node has no edge, which makes an Inf inside some layers.
        edges = torch.randint(NODES - 1, (2, 2 * NODES))
        return {
            "x": torch.randn(NODES, WIDTH),
            "edge_index": edges,
            "edge_attr": torch.rand(2 * NODES, WIDTH),
            "edge_type": torch.randint(2, (2 * NODES,)),
            "y": torch.randint(CLASSES, (1,)),
        }

    def predict(model):
        return model(pyg.data.Batch.from_data_list([pyg.data.Data(**each) for each in graphs]))

    arguments = {key: nn.Linear(*v) if key == "nn" else v for key, v in LAYERS[name].items()}
    model = GraphClassifier(getattr(pyg.nn, name)(**arguments), pyg.nn.global_mean_pool)
    graphs = [graph() for _ in range(3)]
    labels = torch.cat([each["y"] for each in graphs])
    return Example(model, lambda model: F.cross_entropy(predict(model), labels), predict)


BUILDERS = {
    name: functools.partial(transformer, name, *task)
    for task, names in TASKS.items()
    for name in names.split()
} | {name: functools.partial(graph_layer, name) for name in LAYERS}


def build(name):
    torch.manual_seed(0)
    return BUILDERS[name]()


def train(example, steps=1, around=contextlib.nullcontext):
    """A trained copy of the model, and the losses. Forward and backward run in `around()`."""
    torch.manual_seed(0)
    np.random.seed(0)  # Speech models draw their masks with NumPy.
    model, losses = copy.deepcopy(example.model).train(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        with around():
            loss = example.loss(model)
            loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model, losses


def fault_numbers(name, faults):
    """Of so many faults in all the models together, those that are planted in this one."""
    place, count = list(BUILDERS).index(name), len(BUILDERS)
    return range(faults * place // count, faults * (place + 1) // count)


def left_behind(model, losses):
    """All that a training leaves, for a comparison of bits."""
    gradients = [each.grad for each in model.parameters()]
    return losses, model.state_dict(), gradients, torch.get_rng_state()
