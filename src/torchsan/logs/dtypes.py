"""The names that PyTorch's messages have for dtypes."""

import re

_CPP_NAMES = {
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "ComplexHalf": "complex32",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "signed char": "int8",
    "unsigned char": "uint8",
}
"""Those that differ from Python's by more than their case."""


def python_dtype(name: str) -> str:
    """`float16` for `Half`, `c10::Half`, `torch.cuda.HalfTensor` or `CPUHalfType`."""
    bare = re.sub(r".*[:.]|CPU|CUDA|Tensor|Type", "", name)
    return _CPP_NAMES.get(bare, bare.lower().removesuffix("_t"))
