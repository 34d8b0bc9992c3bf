"""Operators that only quantized graphs have. In PyTorch, an encoded tensor is the real numbers that it stands for."""

from __future__ import annotations

from tflite import BuiltinOperator as Code

from torch2tfl.ir import Constant, Graph, Layout, Node, op
from torch2tfl.ir.declaration import Index
from torch2tfl.ir.dtypes import ANY
from torch2tfl.ir.lazy import Tensor, torch

# Weights that the model itself keeps in these dtypes have names that end so. The passes keep a constant's name.
PACKED_INT8, PACKED_FLOAT16 = PACKED = "packed_int8", "packed_float16"


def came_quantized(graph: Graph) -> bool:
    """Whether the model itself rounds any of its weights or activations."""
    nodes = list(graph.walk())
    names = (x.name for node in nodes for x in node.inputs if isinstance(x, Constant))
    return any(node.op is fake_quantize for node in nodes) or any(name.endswith(PACKED) for name in names)


def _dequantize_version(node: Node) -> int:
    if node.x.dtype in (torch.float16, torch.int16):
        return 3
    return 1 if node.x.dtype == torch.uint8 else 2 if isinstance(node.x.encoding.scale, float) else 5


@op(Code.QUANTIZE, dtypes=ANY, max_rank=64, version=lambda node: 2 if node.out.dtype == torch.int16 else 1)
def quantize(x: Tensor) -> Tensor:
    """From floats, or from another encoding. A call gives the result's as `encoding=`."""
    return x


@op(
    Code.DEQUANTIZE,
    result=lambda node: (node.x.shape, torch.float32),
    dtypes=ANY,
    max_rank=64,
    version=_dequantize_version,
    folds=False,
)
def dequantize(x: Tensor) -> Tensor:
    return x


@op(
    Code.EMBEDDING_LOOKUP,
    result=lambda node: ((*node.index.shape, node.table.shape[1]), torch.float32),
    version=lambda node: 4,
)
def embedding_lookup(index: Index, table: Tensor) -> Tensor:
    """Float rows from a table with a scale for each row or block. The index is int32, and has one axis."""
    return table[index]


@op(None, layout=Layout.ELEMENTWISE, max_rank=64)
def fake_quantize(x: Tensor, *, scale: float, zero_point: int, bits: int) -> Tensor:
    """Rounds to an encoding that the model itself chose. The quantizer turns it into that encoding."""
    most = 2 ** (bits - 1)
    return ((x / scale).round() + zero_point).clamp(-most, most - 1).sub(zero_point) * scale
