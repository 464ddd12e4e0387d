"""Multiplying the integer tensors [1] and [256] stops a program: there is no kernel for it.

    torchsan run examples/integer_multiply.py          the first failure, as a finding
    torchsan run --fix examples/integer_multiply.py    256, in the dtype and on the device asked for

Give `device` or `dtype` to run one half alone.
"""

import sys

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend


def plug_in_accelerator():
    """A second device, `toy`, written in Python. It multiplies floats only, as young ones do."""
    _setup_privateuseone_for_python_backend("toy")
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")

    def holding(values):
        tensor = torch._C._acc.create_empty_tensor(values.shape, values.dtype)
        tensor.untyped_storage().values = values
        return tensor

    def on_host(tensor):
        return tensor if tensor.is_cpu else tensor.untyped_storage().values

    def empty(size, *_, dtype=None, **__):
        return holding(torch.zeros(size, dtype=dtype))

    def copy(source, target, non_blocking=False):
        on_host(target).copy_(on_host(source))
        return target

    def multiply(left, right):
        if not left.is_floating_point():
            raise NotImplementedError(f"\"mul\" not implemented for '{left.dtype}'")
        return holding(on_host(left) * on_host(right))

    library.impl("empty.memory_format", empty)
    library.impl("empty_strided", empty)
    library.impl("_copy_from", copy)
    library.impl("mul.Tensor", multiply)
    return library


def int32_on_a_device_without_the_kernel():
    _kernels = plug_in_accelerator()
    one = torch.tensor([1], dtype=torch.int32).to("toy")
    scale = torch.tensor([256], dtype=torch.int32).to("toy")
    product = one * scale
    print(product.cpu().tolist(), product.dtype, "on", product.device.type)


def uint32_on_this_cpu():
    one = torch.tensor([1], dtype=torch.uint32)
    scale = torch.tensor([256], dtype=torch.uint32)
    product = one @ scale
    print(product.item(), product.dtype, "on", product.device.type)


HALVES = {"device": int32_on_a_device_without_the_kernel, "dtype": uint32_on_this_cpu}

if __name__ == "__main__":
    for half in sys.argv[1:] or HALVES:
        HALVES[half]()
