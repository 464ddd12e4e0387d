"""Ways to write an ATen call, the most natural first. A trial decides which mean the same."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from torchsan.repro.case import KeptCall

_CLASS_LOSS = "{self}, {target}, {weight}, ignore_index={ignore_index}, reduction={reduction}"
_ATTENTION = "F.scaled_dot_product_attention({query}, {key}, {value}"
_FORMS = {
    "add": ["{self} + {other}"],
    "sub": ["{self} - {other}"],
    "rsub": ["{other} - {self}"],
    "mul": ["{self} * {other}"],
    "div": ["{self} / {other}"],
    "floor_divide": ["{self} // {other}"],
    "remainder": ["{self} % {other}"],
    "pow": ["{self} ** {exponent}"],
    "mm bmm": ["{self} @ {mat2}"],
    "clamp_min": ["{self}.clamp(min={min})"],
    "_to_copy": ["{self}.to({dtype})"],
    "_local_scalar_dense": ["{self}.item()"],
    "index": ["{self}[{subscript}]"],
    "index_put_ _index_put_impl_": [
        "{self}[{subscript}] = {values}",
        "{self}.index_put_({indices}, {values}, accumulate={accumulate})",
    ],
    "embedding": ["F.embedding({indices}, {weight})"],
    "embedding_renorm_": ["F.embedding({indices}, {self}, max_norm={max_norm})"],
    "_embedding_bag _embedding_bag_forward_only": [
        "F.embedding_bag({indices}, {weight}, {offsets})",
        'F.embedding_bag({indices}, {weight}, {offsets}, mode="max")',
        "F.embedding_bag({indices}, {weight}, {offsets}, include_last_offset=True)",
    ],
    "max_unpool2d": ["F.max_unpool2d({self}, {indices}, kernel_size={output_size})"],
    "max_unpool3d": ["F.max_unpool3d({self}, {indices}, kernel_size={output_size})"],
    "nll_loss_forward nll_loss2d_forward": [
        "F.nll_loss({self}, {target})",
        f"F.nll_loss({_CLASS_LOSS})",
    ],
    "multilabel_margin_loss_forward": ["F.multilabel_margin_loss({self}, {target})"],
    "_ctc_loss": [
        "F.ctc_loss({log_probs}, {targets}, {input_lengths}, {target_lengths}, blank={blank})"
    ],
    "_softmax": ["{self}.softmax(dim={dim})"],
    "_log_softmax": ["{self}.log_softmax(dim={dim})"],
    "native_layer_norm": ["F.layer_norm({input}, {input}.shape[-1:], {weight}, {bias}, {eps})"],
    "native_batch_norm": [
        "F.batch_norm({input}, {running_mean}, {running_var}, training={training}, eps={eps})"
    ],
    "native_group_norm": ["F.group_norm({input}, {group}, {weight}, {bias}, {eps})"],
    "_scaled_dot_product_flash_attention_for_cpu": [
        _ATTENTION + ")",
        _ATTENTION + ", {attn_mask}, is_causal={is_causal}, scale={scale})",
    ],
    "_cdist_forward": ["torch.cdist({x1}, {x2}, p={p})"],
    "_linalg_svd": ["torch.linalg.svd({A}, full_matrices={full_matrices})"],
    "_linalg_eigh": ["torch.linalg.eigh({A})"],
    "_linalg_det": ["torch.linalg.det({A})"],
    "_linalg_slogdet": ["torch.linalg.slogdet({A})"],
    "_linalg_solve_ex": ["torch.linalg.solve({A}, {B})"],
    "linalg_inv_ex": ["torch.linalg.inv({A})"],
    "linalg_cholesky_ex": ["torch.linalg.cholesky({self})"],
    "sparse_coo_tensor": [
        "torch.sparse_coo_tensor({indices}, {values}, {size})",
        "torch.sparse_coo_tensor({indices}, {values})",
    ],
    "_fft_r2c": ["torch.fft.rfftn({self}, dim={dim})"],
}
FORMS = {name: forms for names, forms in _FORMS.items() for name in names.split()}
REDUCTIONS = ('"none"', '"mean"', '"sum"')
_MODULES = {"linalg_": torch.linalg, "special_": torch.special, "fft_": torch.fft}


def spellings(call: KeptCall, texts: Mapping[str, str]) -> Iterator[str]:
    """`texts` has the source of each argument. The last spelling is the call exactly as it was."""
    plain = dict(texts)
    if plain.get("reduction", "").isdigit():
        plain["reduction"] = REDUCTIONS[int(plain["reduction"])]
    subscript = plain.get("indices", "").strip("[]").replace("None", ":")
    for form in FORMS.get(call.name, ()):
        with contextlib.suppress(KeyError):  # Another overload of the op has other arguments.
            yield form.format(subscript=subscript, **plain)
    yield from _by_name(call, plain)
    yield f"{call.function}({', '.join(_arguments(call, texts))})"


def _by_name(call: KeptCall, texts: Mapping[str, str]) -> Iterator[str]:
    name, arguments = call.name, _arguments(call, texts)
    listed = ", ".join(arguments)
    for prefix, module in _MODULES.items():
        if name.startswith(prefix) and hasattr(module, name.removeprefix(prefix)):
            yield f"torch.{prefix[:-1]}.{name.removeprefix(prefix)}({listed})"
    is_function = hasattr(torch, name) and not name.endswith("_")
    if hasattr(F, name) and not hasattr(torch.Tensor, name):
        yield f"F.{name}({listed})"
    if is_function:
        yield f"torch.{name}({listed})"
    if hasattr(torch.Tensor, name) and arguments:
        yield f"{arguments[0]}.{name}({', '.join(arguments[1:])})"


def _arguments(call: KeptCall, texts: Mapping[str, str]) -> list[str]:
    return [
        *(texts[name] for name in call.positional),
        *(f"{name}={texts[name]}" for name in call.keywords),
    ]
