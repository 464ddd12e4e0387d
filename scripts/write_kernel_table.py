"""Write this torch's table behind `--target cuda` from PyTorch's op tests. It needs no GPU.

`op_db` gives the dtypes of each public function on the CPU and on CUDA. Each function's samples
run here, to see which ATen ops it is made of. CUDA has an (op, dtype) if some function that it
supports uses it, and lacks it if only functions that it does not support do.
"""

import contextlib
import itertools
import json
import warnings
from collections import defaultdict

import torch
from torch.testing._internal import common_cuda
from torch.utils._python_dispatch import TorchDispatchMode

from torchsan._compat.ops import op_info
from torchsan._compat.tensors import tensors_in
from torchsan.checks.kernel.target import TABLES, computed_in, release
from torchsan.findings.words import dtype_name

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
SAMPLES = 12


class OpsSeen(TorchDispatchMode):
    """The ops that compute something in one dtype."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.names = dtype, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors, plan = list(tensors_in(args)), op_info(op)
        has_work = not plan.is_idle and all(each.numel() for each in tensors)
        if has_work and computed_in(tensors) == self.dtype:
            self.names.add(plan.name)
        return result


def ops_of(info, dtype):
    seen = OpsSeen(dtype)
    with contextlib.suppress(Exception):  # Some samples are for CUDA only.
        for sample in itertools.islice(info.sample_inputs("cpu", dtype), SAMPLES):
            with seen:
                info(sample.input, *sample.args, **sample.kwargs)
    return seen.names


def load_op_db():
    """As it reads on an Ampere GPU: its entries ask the machine which generation it has."""
    for capability in (53, 60, 70, 75, 80):
        setattr(common_cuda, f"SM{capability}OrLater", True)
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def main():
    warnings.simplefilter("ignore")
    has, lacks = defaultdict(set), defaultdict(set)
    for info in load_op_db():
        for dtype in set(DTYPES) & info.supported_dtypes("cpu"):
            side = has if dtype in info.supported_dtypes("cuda") else lacks
            for name in ops_of(info, dtype):
                side[name].add(dtype)

    def spelled(dtypes):
        return [dtype_name(each) for each in DTYPES if each in dtypes]

    rows = [
        f'  "{name}": ' + json.dumps({"lacks": spelled(missing), "has": spelled(has[name])})
        for name in sorted(lacks)
        if (missing := lacks[name] - has[name])
    ]
    version = torch.__version__.partition("+")[0]
    file = TABLES / "{}.{}.json".format(*release(version))
    file.write_text(f'{{"torch": "{version}", "ops": {{\n' + ",\n".join(rows) + "\n}}\n")
    print(f"wrote {len(rows)} ops to {file}")


if __name__ == "__main__":
    main()
