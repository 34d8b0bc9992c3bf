"""Matrix products, convolutions, pooling and resizing. Images are NHWC, and padding is "SAME" or "VALID"."""

from __future__ import annotations

from tflite import BuiltinOperator as Code
from tflite import Padding, TensorType

from torch2tfl.ir import IntegerKernel, Layout, Node, Scale, Value, op
from torch2tfl.ir.declaration import Bias, OptionsTable, Result, Weights, activate, fused
from torch2tfl.ir.lazy import Tensor, torch
from torch2tfl.ir.sizes import Size, broadcast_shapes, ceil_div, same


def window_of(node: Node) -> list[int]:
    """The height and width that a convolution or a pool looks at, with dilation."""
    if "window" in node.attrs:
        return node.window
    return _reach(node.filter, node.dilation)


def _reach(filter: Value | Tensor, dilation: list[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(filter.shape[1:3], dilation, strict=True)]


def same_padding(size: int, window: int, stride: int) -> tuple[int, int]:
    """What "SAME" adds before and after an axis."""
    total = max((ceil_div(size, stride) - 1) * stride + window - size, 0)
    return total // 2, total - total // 2


def _slid(node: Node, channels: Size) -> Result:
    batch, *sizes, _ = node.x.shape
    reach = window_of(node) if node.padding == "VALID" else (1, 1)
    sizes = [(size - window) // step + 1 for size, window, step in zip(sizes, reach, node.stride, strict=True)]
    return (batch, *sizes, channels), node.x.dtype


def _sliding(table: str, node: Node, **fields: int) -> OptionsTable:
    fields |= {"Padding": getattr(Padding, node.padding), "StrideH": node.stride[0], "StrideW": node.stride[1]}
    if "dilation" in node.attrs:
        fields |= {"DilationHFactor": node.dilation[0], "DilationWFactor": node.dilation[1]}
    if "window" in node.attrs:
        fields |= {"FilterHeight": node.window[0], "FilterWidth": node.window[1]}
    return table, fields | fused(node)


def padded_nchw(x: Tensor, window: list[int], stride: list[int], padding: str, value: float = 0.0) -> Tensor:
    rows, columns = map(same_padding, x.shape[1:3], window, stride) if padding == "SAME" else ((0, 0), (0, 0))
    return torch.nn.functional.pad(x.permute(0, 3, 1, 2), (*columns, *rows), value=value)


def _sums_in_int32(node: Node) -> bool:
    """16-bit kernels add up in the dtype of their bias, and only with int32 are they vectorised."""
    return node.x.dtype == torch.int16 and node.bias is not None and node.bias.dtype == torch.int32


def _accumulator(node: Node) -> dict[str, int]:
    return {"QuantizedBiasType": TensorType.INT32} if _sums_in_int32(node) else {}


def _dense_options(node: Node) -> OptionsTable:
    fields = fused(node) | _accumulator(node) | {"KeepNumDims": node.x.ndim != 2}
    return "FullyConnectedOptions", fields | {"AsymmetricQuantizeInputs": node.x.dtype != node.filter.dtype}


def _product(node: Node) -> Result:
    rows, columns = node.x.shape[-1 if node.adj_x else -2], node.y.shape[-2 if node.adj_y else -1]
    return (*broadcast_shapes(node.x.shape[:-2], node.y.shape[:-2]), rows, columns), node.x.dtype


def _resized(node: Node) -> Result:
    return (node.x.shape[0], *node.size, node.x.shape[3]), node.x.dtype


@op(
    Code.FULLY_CONNECTED,
    result=lambda node: ((*node.x.shape[:-1], node.filter.shape[0]), node.x.dtype),
    max_rank=6,
    layout=Layout.LAST_AXIS,
    options=_dense_options,
    version=lambda node: 11 if _sums_in_int32(node) else 5 if node.x.ndim != 2 else 1,
    integer=IntegerKernel(Scale.PRODUCT, 4, 7, hybrid=(9, 12), heavy=True),
)
def fully_connected(x: Tensor, filter: Weights, bias: Bias | None = None, *, activation: str = "NONE") -> Tensor:
    return activate(torch.nn.functional.linear(x, filter, bias), activation)


@op(
    Code.BATCH_MATMUL,
    result=_product,
    max_rank=5,
    options=lambda node: ("BatchMatMulOptions", {"AdjX": node.adj_x, "AdjY": node.adj_y}),
    integer=IntegerKernel(Scale.PRODUCT, heavy=True),
)
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: bool = False, adj_y: bool = False) -> Tensor:
    return (x.mT if adj_x else x) @ (y.mT if adj_y else y)


@op(
    Code.CONV_2D,
    result=lambda node: _slid(node, node.filter.shape[0]),
    options=lambda node: _sliding("Conv2DOptions", node, **_accumulator(node)),
    version=lambda node: 8 if _sums_in_int32(node) else 1 if same(node.x.shape[3], node.filter.shape[3]) else 6,
    integer=IntegerKernel(Scale.PRODUCT, 3, 4, hybrid=(5, 5), heavy=True),
)
def conv_2d(
    x: Tensor,
    filter: Weights,
    bias: Bias,
    *,
    stride: list[int],
    dilation: list[int],
    padding: str = "VALID",
    activation: str = "NONE",
) -> Tensor:
    """The filter is [out, height, width, in / groups]. The kernel fails without a bias."""
    padded, groups = padded_nchw(x, _reach(filter, dilation), stride, padding), x.shape[3] // filter.shape[3]
    y = torch.conv2d(padded, filter.permute(0, 3, 1, 2), bias, stride, 0, dilation, groups)
    return activate(y.permute(0, 2, 3, 1), activation)


@op(
    Code.DEPTHWISE_CONV_2D,
    result=lambda node: _slid(node, node.filter.shape[3]),
    options=lambda node: _sliding(
        "DepthwiseConv2DOptions", node, DepthMultiplier=node.filter.shape[3] // node.x.shape[3]
    ),
    version=lambda node: 1 if node.dilation == [1, 1] else 2,
    integer=IntegerKernel(Scale.PRODUCT, 3, 5, heavy=True),
    channel_axis=3,
)
def depthwise_conv_2d(
    x: Tensor,
    filter: Weights,
    bias: Bias,
    *,
    stride: list[int],
    dilation: list[int],
    padding: str = "VALID",
    activation: str = "NONE",
) -> Tensor:
    """The filter is [1, height, width, out]."""
    grouped = filter.transpose(0, 3)
    return conv_2d.kernel(x, grouped, bias, stride=stride, dilation=dilation, padding=padding, activation=activation)


@op(
    Code.TRANSPOSE_CONV,
    result=lambda node: ((node.x.shape[0], *node.size, node.filter.shape[0]), node.x.dtype),
    operands=(lambda node: list(node.out.shape), "filter", "x", "bias"),
    options=lambda node: _sliding("TransposeConvOptions", node),
    version=lambda node: 3 if node.activation == "NONE" else 4,
    integer=IntegerKernel(Scale.PRODUCT, 3, 3, heavy=True),
)
def transpose_conv(
    x: Tensor,
    filter: Weights,
    bias: Bias,
    *,
    size: list[int],
    stride: list[int],
    padding: str = "VALID",
    activation: str = "NONE",
) -> Tensor:
    """The gradient of `conv_2d` on an image of height and width `size`. The filter is [out, height, width, in]."""
    y = torch.conv_transpose2d(x.permute(0, 3, 1, 2), filter.permute(3, 0, 1, 2), None, stride)
    top, left = (
        same_padding(*axis)[0] * (padding == "SAME") for axis in zip(size, filter.shape[1:3], stride, strict=True)
    )
    y = torch.nn.functional.pad(y, (-left, size[1] + left - y.shape[3], -top, size[0] + top - y.shape[2]))
    return activate(y.permute(0, 2, 3, 1) + bias, activation)


@op(
    Code.MAX_POOL_2D,
    result=lambda node: _slid(node, node.x.shape[3]),
    options=lambda node: _sliding("Pool2DOptions", node),
    integer=IntegerKernel(Scale.PICKED),
)
def max_pool_2d(
    x: Tensor, *, window: list[int], stride: list[int], padding: str = "VALID", activation: str = "NONE"
) -> Tensor:
    y = torch.max_pool2d(padded_nchw(x, window, stride, padding, -torch.inf), window, stride)
    return activate(y.permute(0, 2, 3, 1), activation)


@op(
    Code.AVERAGE_POOL_2D,
    result=lambda node: _slid(node, node.x.shape[3]),
    options=lambda node: _sliding("Pool2DOptions", node),
    integer=IntegerKernel(Scale.KEPT),
)
def average_pool_2d(
    x: Tensor, *, window: list[int], stride: list[int], padding: str = "VALID", activation: str = "NONE"
) -> Tensor:
    """Padding is left out of the divisor."""
    total, share = (
        torch.nn.functional.avg_pool2d(padded_nchw(y, window, stride, padding), window, stride)
        for y in (x, torch.ones_like(x))
    )
    return activate((total / share).permute(0, 2, 3, 1), activation)


@op(
    Code.RESIZE_BILINEAR,
    result=_resized,
    operands=("x", "size"),
    options=lambda node: (
        "ResizeBilinearOptions",
        {"AlignCorners": node.align_corners, "HalfPixelCenters": not node.align_corners},
    ),
    version=lambda node: 1 if node.align_corners else 3,
    integer=IntegerKernel(Scale.KEPT, 2, 4),
)
def resize_bilinear(x: Tensor, *, size: list[int], align_corners: bool) -> Tensor:
    y = torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), size, mode="bilinear", align_corners=align_corners)
    return y.permute(0, 2, 3, 1)


@op(
    Code.RESIZE_NEAREST_NEIGHBOR,
    result=_resized,
    moves=True,
    operands=("x", "size"),
    options=lambda node: ("ResizeNearestNeighborOptions", {"HalfPixelCenters": node.half_pixel_centers}),
    version=lambda node: 3 if node.half_pixel_centers else 1,
    integer=IntegerKernel(Scale.PICKED, 2, 4),
)
def resize_nearest_neighbor(x: Tensor, *, size: list[int], half_pixel_centers: bool = False) -> Tensor:
    mode = "nearest-exact" if half_pixel_centers else "nearest"
    return torch.nn.functional.interpolate(x.permute(0, 3, 1, 2), size, mode=mode).permute(0, 2, 3, 1)
