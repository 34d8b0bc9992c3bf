"""TorchScript's operators as Python functions.

Those on tensors are the dispatcher's. Those on numbers and containers are Python's own, because TorchScript's would fix
a symbolic size, and change a copy of a list.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch2tfl.pytorch.torchscript import fused_layers, size_tensors

Function = Callable[..., Any]

# TorchScript holds each of these as its position here.
DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
    torch.bfloat16,
]
_LAYOUTS = [torch.strided, torch.sparse_coo, torch.sparse_csr]
_FORMATS = [torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d]
_ENUMS: dict[str, list[Any]] = {"ScalarTypeType": DTYPES, "LayoutType": _LAYOUTS, "MemoryFormatType": _FORMATS}


def schema_of(node: Any) -> Any:
    """None for the nodes that are the language itself, such as a loop."""
    return _parsed(node.schema())


def enum_kind(argument: Any) -> str:
    kind = argument.real_type
    return str((kind.getElementType() if kind.kind() == "OptionalType" else kind).kind())


@functools.cache
def function_for(text: str) -> Function:
    """It takes all the arguments of that schema by position."""
    schema = _parsed(text)
    namespace, _, name = schema.name.partition("::")
    whole = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    is_dispatched, is_builtin = torch._C._dispatch_has_kernel(whole), namespace in ("aten", "prim")
    function = _ON_TENSORS.get(name) if is_builtin else None
    if is_builtin and not is_dispatched:
        function = _JIT_ONLY.get(f"{name}.{schema.overload_name}") or _JIT_ONLY.get(name) or function
    if function is None:
        function = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
        function = _with_keywords(function, [one.name for one in schema.arguments if one.kwarg_only])
        function = size_tensors.following(name, function)
    enums = {at: _ENUMS[kind] for at, one in enumerate(schema.arguments) if (kind := enum_kind(one)) in _ENUMS}

    def call(*args: Any) -> Any:
        result = function(*(enums[at][x] if at in enums and x is not None else x for at, x in enumerate(args)))
        return DTYPES.index(result) if isinstance(result, torch.dtype) else result

    return call


@functools.cache
def _parsed(text: str) -> Any:
    return None if text == "(no schema)" else torch._C.parse_schema(text)


def _with_keywords(function: Function, names: list[str]) -> Function:
    def call(*args: Any) -> Any:
        count = len(args) - len(names)
        return function(*args[:count], **dict(zip(names, args[count:], strict=True)))

    return call


def _method(name: str) -> Function:
    return lambda x, *args: getattr(x, name)(*args)


def _in_place(name: str) -> Function:
    def call(x: Any, *args: Any) -> Any:
        getattr(x, name)(*args)
        return x

    return call


def _item(x: Any) -> Any:
    """Unlike `int` and `float`, it leaves a tensor's value symbolic."""
    x = size_tensors.number_in(x)
    return (x.long() if x.dtype == torch.bool else x).item() if isinstance(x, Tensor) else x


def _to_int(x: Any) -> Any:
    return torch.sym_int(_item(x))


def _to_float(x: Any) -> Any:
    return torch.sym_float(_item(x))


def _select(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[index] if dim == 0 and isinstance(index, int) else x.select(dim, index)


def _of_torch(name: str) -> Function:
    return lambda *args: getattr(torch, name)(*args)


def _extreme(pick: Function) -> Function:
    return lambda *args: functools.reduce(pick, args[0] if len(args) == 1 else args)


def _tensor(data: Any, dtype: Any, device: Any, requires_grad: bool = False) -> Tensor:
    return data.to(dtype or data.dtype) if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype)


def _to(x: Tensor, dtype: int | None, non_blocking: bool, copy: bool) -> Tensor:
    return x.to(x.dtype if dtype is None else DTYPES[dtype], copy=copy)


def _convolution(x: Tensor, *args: Any) -> Tensor:
    """What a trace records. Its last arguments only choose among CUDA's kernels."""
    weight, bias, stride, padding, dilation, transposed, output_padding, groups = args[:8]
    if transposed:
        convolve = getattr(torch, f"conv_transpose{weight.ndim - 2}d")
        return convolve(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(torch, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _format(text: str, *args: Any) -> str:
    pieces = text.split("{}")
    shown = ["a tensor" if isinstance(x, Tensor) else str(x) for x in args] + [""] * len(pieces)
    return "".join(piece + value for piece, value in zip(pieces, shown, strict=False))


def _nothing(*args: Any) -> None:
    return None


_ON_TENSORS: dict[str, Function] = {
    "size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "sym_size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "stride": lambda x, *dim: x.stride(*dim) if dim else list(x.stride()),
    "item": _item,
    "is_nonzero": bool,
    "is_contiguous": lambda x, *form: x.is_contiguous(memory_format=form[0]) if form else x.is_contiguous(),
    # Packed sequences are followed through the calls that PyTorch's own Python makes.
    **{name: _of_torch(name) for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    **{name: _of_torch(name) for name in ("_pack_padded_sequence", "_pad_packed_sequence")},
    "select": _select,
    "_convolution": _convolution,
    "_native_multi_head_attention": fused_layers.attention,
    "_transformer_encoder_layer_fwd": fused_layers.encoder_layer,
    **{name: _method(name) for name in ("dim", "numel", "is_floating_point", "is_complex", "element_size")},
}
_JIT_ONLY: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("__and__", "__or__", "__xor__", "__getitem__", "__contains__")},
    **{name: _method(name) for name in ("insert", "pop", "extend", "clear", "reverse", "remove", "update", "copy")},
    **{name: _method(name) for name in ("setdefault", "get", "popitem", "count")},
    **{name: operator.attrgetter(name) for name in ("device", "dtype", "data", "type", "requires_grad", "mT", "mH")},
    **{f"is_{name}": operator.attrgetter(f"is_{name}") for name in ("cpu", "cuda", "nested", "sparse", "quantized")},
    **dict.fromkeys(("warn", "Print", "set_grad_enabled"), _nothing),
    **dict.fromkeys(("Int", "IntImplicit"), _to_int),
    **dict.fromkeys(("Float", "FloatImplicit"), _to_float),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    **dict.fromkeys(("cpu", "_unwrap_optional", "unchecked_unwrap_optional"), lambda x: x),
    "ScalarImplicit": _item,
    "Bool": lambda x: bool(size_tensors.number_in(x)),
    "NumToTensor": size_tensors.tensor_of,
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": lambda base, power: _to_float(base) ** power,
    "pow.int_to_int": operator.pow,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,  # type: ignore[attr-defined]
    "round": lambda x: _to_float(round(x)),
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    **{function.__name__: function for function in (sum, sorted, divmod, all, any, id)},
    "__not__": torch.sym_not,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__range_length": lambda start, stop, step: torch.sym_max(-((start - stop) // step), 0),
    "__derive_index": lambda index, start, step: start + index * step,
    "len": lambda x: x.size(0) if isinstance(x, Tensor) else len(x),
    "shape": lambda x: list(x.shape),
    "layout": lambda x: _LAYOUTS.index(x.layout),
    "list": list,
    "dict": dict,
    "keys": list,
    "values": lambda x: list(x.values()),
    "items": lambda x: list(x.items()),
    "slice": lambda x, start, stop, step: x[start:stop:step],
    "select": operator.getitem,
    "TupleIndex": operator.getitem,
    "append": _in_place("append"),
    "add_": _in_place("extend"),
    "mul_": operator.imul,
    "_set_item": _in_place("__setitem__"),
    "Delete": operator.delitem,
    "sort": lambda x, reverse: x.sort(reverse=reverse),
    "copy_": _method("fill_"),
    "index": lambda x, *args: torch.ops.aten.index.Tensor(x, *args) if isinstance(x, Tensor) else x.index(*args),
    "to.prim_Device": lambda x, device, *rest: _to(x, *rest),
    "to.prim_dtype": _to,
    "to.prim_other": lambda x, *rest: _to(x, None, *rest),
    "format": _format,
    "percentFormat": lambda text, *args: text % args,
    "str": lambda x: _format("{}", x),
    "Size": list,
    "_infer_size": lambda *shapes: list(torch.broadcast_shapes(*shapes)),
    "broadcast_shapes": lambda *shapes: list(torch.broadcast_shapes(*shapes)),
    "__round_to_zero_floordiv": lambda a, b: math.trunc(a / b),
    "__interpolate": torch.nn.functional.interpolate,
    "numpy_T": operator.attrgetter("T"),
    "matrix_H": operator.attrgetter("H"),
    "index_put": torch.ops.aten.index_put.default,
    "index_put_": torch.ops.aten.index_put_.default,
    "EnumName": operator.attrgetter("name"),
    "EnumValue": operator.attrgetter("value"),
}
