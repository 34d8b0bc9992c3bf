"""The element types of a file, by their PyTorch names."""

from __future__ import annotations

from tflite import TensorType

from torch2tfl.ir.lazy import torch

TENSOR_TYPES = {
    "float32": TensorType.FLOAT32,
    "int64": TensorType.INT64,
    "int32": TensorType.INT32,
    "int16": TensorType.INT16,
    "int8": TensorType.INT8,
    "uint8": TensorType.UINT8,
    "bool": TensorType.BOOL,
}

FLOAT = frozenset({"float32"})
INT32 = frozenset({"int32"})
INT64 = frozenset({"int64"})
BOOL = frozenset({"bool"})
NUMBER = FLOAT | INT32 | INT64
# Most kernels read 8-bit and 16-bit integers as quantized, and crash without a scale. Few take this whole set.
ANY = frozenset(TENSOR_TYPES)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
