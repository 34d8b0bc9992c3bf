"""Following quantized tensors through a call of the model, while they are floats."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from torch2tfl.pytorch.ao.grid import Grid
from torch2tfl.pytorch.ao.operators import FLOAT_RESULT, QUANTIZED_RESULT
from torch2tfl.pytorch.dispatch import outside_export
from torch2tfl.pytorch.torchscript.interception import PACKAGE

_QPARAM = re.compile("scale|zero_point", re.IGNORECASE)
_KEEP_QPARAMS = ("torch.ao.", PACKAGE)  # elsewhere, a buffer of such a name may be state
_GRID_ARGUMENT = re.compile("(output_|Y_)?(scale|zero_point)(_i)?")
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
_QUERIES: dict[str, Callable[[Tensor, Grid], Any]] = {
    "dequantize": lambda x, grid: x.clone(),
    "dtype": lambda x, grid: grid.dtype,
    "int_repr": lambda x, grid: ((x / grid.scale).round() + grid.zero_point).to(_INTEGERS[grid.dtype]),
    "is_quantized": lambda x, grid: True,
    "q_scale": lambda x, grid: grid.scale,
    "q_zero_point": lambda x, grid: grid.zero_point,
    "qscheme": lambda x, grid: torch.per_tensor_affine,
}
_OWN_GRIDS = ("sigmoid", "tanh", "hardsigmoid")  # any other function of torch's keeps its input's


class QuantizedTensors(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.grids = WeakIdKeyDictionary()
        # Layers read these as Python numbers, which the buffers that export puts in their place cannot give.
        self._qparams = [
            (owner, name, x.item())
            for owner in module.modules()
            if isinstance(owner, torch.fx.GraphModule) or type(owner).__module__.startswith(_KEEP_QPARAMS)
            for name, x in owner._buffers.items()
            if _QPARAM.search(name) and x is not None and x.numel() == 1
        ]
        self._numbers: dict[int, float] = {}

    def call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._numbers = {id(owner._buffers[name]): number for owner, name, number in self._qparams}
        with self:
            return call(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, getattr(func, "overloadpacket", func)
        name = getattr(packet, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in ("__float__", "__int__", "item") and id(args[0]) in self._numbers:
            return getattr(self._numbers[id(args[0])], name, lambda: self._numbers[id(args[0])])()
        if name == "quantize_per_tensor":
            return self._quantize(*args, **kwargs)
        if name == "quantize_per_channel":
            return _per_channel(*args, **kwargs)
        if getattr(packet, "_qualified_op_name", "").startswith("quantized::") or name in FLOAT_RESULT:
            return self._operator(packet, name, args, kwargs)
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x in self.grids]
        if not given:
            return args[0].float() if name == "dequantize" and torch.is_tensor(args[0]) else func(*args, **kwargs)
        x, grid = given[0], self.grids[given[0]]
        if name in _QUERIES:
            return tree_map_only(Tensor, lambda one: _QUERIES[name](one, self.grids.get(one, grid)), args[0])
        if name.rstrip("_") in _OWN_GRIDS:
            grid = _grid_of(getattr(torch.ops.aten, name.rstrip("_")), grid)
        if name.rstrip("_") == "hardsigmoid":  # in two integer steps: the result's grid does the clamping
            sixth = Grid(self.grids[x].scale / 6, self.grids[x].zero_point, grid.dtype).rounded(x * (1 / 6))
            result = x.copy_(sixth + 0.5) if kwargs.get("inplace") or name.endswith("_") else sixth + 0.5
            return self._on(grid, result, in_place=result is x)
        version = x._version
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, functools.partial(self._follow, grid, x, x._version != version), result)

    def _follow(self, grid: Grid, x: Tensor, written: bool, result: Tensor) -> Tensor:
        if not result.is_floating_point():
            return result
        if not written and (result is x or result._is_view()):
            self.grids[result] = grid
            return result
        return self._on(grid, result, in_place=result is x)

    def _on(self, grid: Grid, x: Tensor, in_place: bool = False) -> Tensor:
        result = x.copy_(grid.rounded(x)) if in_place else grid.rounded(x)
        self.grids[result] = grid
        return result

    def _grid(self, scale: Any, zero_point: Any, dtype: torch.dtype) -> Grid:
        scale, zero_point = (self._numbers.get(id(x), x) for x in (scale, zero_point))
        return Grid(float(scale), int(zero_point), dtype)

    def _quantize(self, input: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
        return self._on(self._grid(scale, zero_point, dtype), input)

    def _operator(self, packet: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        known = name in FLOAT_RESULT or name in QUANTIZED_RESULT
        plain = name if known else name.replace("_relu", "")
        finish = (lambda x: x) if known else torch.relu
        if plain in FLOAT_RESULT:
            return finish(FLOAT_RESULT[plain](*args, **kwargs))
        if plain not in QUANTIZED_RESULT:
            raise NotImplementedError(f"quantized::{name} cannot be converted. Leave this layer in float.")
        names = [one.name for one in getattr(packet, "new", packet.default)._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        own = [key for key in names if _GRID_ARGUMENT.fullmatch(key)][:2]
        qparams = [given.pop(key, None) for key in own]
        operands = [given[key] for key in names if key in given]
        x = next(one for one in tree_leaves(operands) if isinstance(one, Tensor))
        if x not in self.grids:
            raise TypeError(f"quantized::{name} needs a quantized tensor, and was given floats")
        grid = self.grids[x]
        if qparams and qparams[0] is not None:
            grid = self._grid(qparams[0], qparams[1], grid.dtype)
        elif plain.startswith(("add", "mul")):
            (number,) = (float(one) for one in operands if one is not x)
            operands = [x, number if plain.startswith("mul") else round(number / grid.scale) * grid.scale]
            grid = _grid_of(lambda q: packet(q, number), grid)
        result = finish(QUANTIZED_RESULT[plain](*operands))
        return self._on(grid, result, in_place=result is x)


def _grid_of(function: Callable[[Tensor], Tensor], grid: Grid) -> Grid:
    """That of an elementwise function's result, as PyTorch's own kernel chooses it."""
    with outside_export():
        result = function(torch.quantize_per_tensor(torch.zeros(1), grid.scale, grid.zero_point, grid.dtype))
        return Grid(result.q_scale(), result.q_zero_point(), result.dtype)


def _per_channel(input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    """Only weights are quantized so, and nothing but a layer or `dequantize` reads them."""
    limits = torch.iinfo(dtype)
    zero_points = zero_points if zero_points.is_floating_point() else zero_points.int()
    return torch.fake_quantize_per_channel_affine(input, scales.float(), zero_points, axis, limits.min, limits.max)
