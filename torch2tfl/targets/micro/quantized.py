"""The rewrites that need encodings, and so come after quantization."""

from dataclasses import replace

import torch

from torch2tfl.ir import Constant, Encoding, Node, Value
from torch2tfl.ir.sizes import known, static
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import casted
from torch2tfl.targets.micro.kernels import SOFTMAX_TOTAL
from torch2tfl.transforms import RuleSet
from torch2tfl.transforms.expansions import functions

TABULATED = (tfl.gelu, tfl.exp, tfl.log, tfl.sqrt)  # LiteRT has int8 kernels for them, and TFLite Micro has not
_BYTES = Encoding("uint8", 1.0)

RULES = RuleSet()


@RULES.rule(*TABULATED)
def lookup_table(node: Node) -> Value | None:
    """An int8 tensor has 256 values, so a function of it is a table."""
    given, wanted = node.x.encoding, node.out.encoding
    if not (given and wanted and given.dtype == "int8"):
        return None
    real = (torch.arange(-128.0, 128.0) - given.zero_point) * given.scale
    results = node.op.run([real], node.attrs)[0].nan_to_num(nan=-torch.inf) / wanted.step + wanted.zero_point
    table = Constant.of(results.round().clamp(-128, 127).to(torch.int8), "table", encoding=wanted)
    return tfl.gather(table, tfl.add(tfl.cast(node.x, dtype=torch.int32), 128), axis=0)


@RULES.rule(tfl.gelu)
def float_gelu(node: Node) -> Value | None:
    return functions.gelu(node) if node.x.dtype == torch.float32 else None


@RULES.rule()
def bounds_within_int32(node: Node) -> Value | None:
    """Kernels refuse a fused activation whose bound is more steps away than int32 counts. Saturation comes sooner."""
    unbounded = {"RELU6": "RELU", "RELU_N1_TO_1": "NONE"}.get(node.attrs.get("activation", ""))
    if unbounded and node.out.encoding and node.out.encoding.step < 2**-24:
        return node.again(activation=unbounded)
    return None


@RULES.rule(tfl.quantize)
def uint8_from_int8(node: Node) -> Value | None:
    if (wanted := node.out.encoding) is None or wanted.dtype != "uint8" or node.x.dtype == torch.int8:
        return None
    return node.again(node.again(encoding=replace(wanted, dtype="int8", zero_point=wanted.zero_point - 128)))


@RULES.rule(tfl.softmax)
def long_softmax_in_int16(node: Node) -> Value | None:
    if node.out.dtype != torch.int8 or not known(node.x.shape[-1] >= SOFTMAX_TOTAL):
        return None
    return tfl.quantize(node.again(encoding=Encoding("int16", 2.0**-16, -(2**15))), encoding=node.out.encoding)


@RULES.rule(tfl.cast, tfl.copy)
def missing_casts(node: Node) -> Value | None:
    """CAST gives no bool. Only QUANTIZE and DEQUANTIZE take uint8, and with a scale of 1 they cast."""
    x, dtype, shape = node.x, node.out.dtype, list(node.x.shape)
    if node.op is tfl.copy and dtype == torch.bool:
        return tfl.logical_or(x, x)
    if torch.uint8 not in (x.dtype, dtype) or not static(*shape):
        return None
    if x.dtype == torch.uint8:
        x = tfl.dequantize(tfl.reshape(x, shape=shape, encoding=_BYTES))
    if dtype != torch.uint8:
        return casted(casted(x, torch.int32), dtype) if dtype == torch.int8 else casted(x, dtype)
    shifted = tfl.cast(tfl.sub(casted(x, torch.int32), 128), dtype=torch.int8, encoding=Encoding("int8", 1.0, -128))
    return tfl.reshape(tfl.quantize(shifted, encoding=_BYTES), shape=shape, encoding=None)
