"""A case for every operator that claims an integer kernel."""

import torch
import torch.nn.functional as F
from torch import nn

from torch2tfl.ir import OPS
from torch2tfl.ops import tfl

IMAGE, ROWS = (1, 8, 6, 6), (2, 5, 12)
INDEX = torch.tensor([3, 0, 1], dtype=torch.int32)
SLOPES = torch.linspace(0.1, 0.5, 12)


def other(x):
    return x.flip(0)


# By operator: a function or a module's constructor, and the input's shape.
CASES = {
    "fully_connected": (lambda: nn.Linear(12, 7), ROWS),
    "conv_2d": (lambda: nn.Conv2d(8, 6, 3, padding=2, dilation=2, groups=2), IMAGE),
    "depthwise_conv_2d": (lambda: nn.Conv2d(8, 16, 3, groups=8), IMAGE),
    "transpose_conv": (lambda: nn.ConvTranspose2d(8, 4, 2), IMAGE),  # with a stride, the CPU gets plain convolutions
    "batch_matmul": (lambda x: x @ other(x).mT, ROWS),
    "max_pool_2d": (lambda x: F.max_pool2d(x, 2), IMAGE),
    "average_pool_2d": (lambda x: F.avg_pool2d(x, 2), IMAGE),
    "resize_bilinear": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), IMAGE),
    "resize_nearest_neighbor": (lambda x: tfl.resize_nearest_neighbor(x, size=[16, 12]), IMAGE),
    "add": (lambda x: x + other(x), ROWS),
    "sub": (lambda x: x - other(x), ROWS),
    "mul": (lambda x: x * other(x), ROWS),
    "maximum": (lambda x: x.maximum(other(x) * 2), ROWS),
    "minimum": (lambda x: x.minimum(other(x) * 2), ROWS),
    "squared_difference": (lambda x: tfl.squared_difference(x, other(x)), ROWS),
    "prelu": (lambda x: tfl.prelu(x, SLOPES), ROWS),
    "select": (lambda x: torch.where(SLOPES > 0.3, x, other(x) * 2), ROWS),
    "tile": (lambda x: tfl.tile(x, multiples=[1, 2, 1]), ROWS),
    "abs": (torch.abs, ROWS),
    "sqrt": (lambda x: (x + 5).sqrt(), ROWS),
    "rsqrt": (lambda x: tfl.rsqrt(x + 5), ROWS),
    "exp": (torch.exp, ROWS),
    "log": (lambda x: (x + 5).log(), ROWS),
    "logistic": (torch.sigmoid, ROWS),
    "tanh": (torch.tanh, ROWS),
    "relu": (torch.relu, ROWS),
    "relu6": (F.relu6, ROWS),
    "relu_n1_to_1": (F.hardtanh, ROWS),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.2), ROWS),
    "elu": (F.elu, ROWS),
    "hard_swish": (F.hardswish, ROWS),
    "gelu": (F.gelu, ROWS),
    "sum": (lambda x: x.sum(1), ROWS),
    "mean": (lambda x: x.mean(1), ROWS),
    "reduce_max": (lambda x: x.amax(1), ROWS),
    "reduce_min": (lambda x: x.amin(1), ROWS),
    "arg_max": (lambda x: tfl.arg_max(x, axis=0), ROWS),
    "arg_min": (lambda x: tfl.arg_min(x, axis=0), ROWS),
    "topk": (lambda x: tfl.topk(x, k=3)[0], ROWS),
    "softmax": (lambda x: x.softmax(-1), ROWS),
    "log_softmax": (lambda x: x.log_softmax(-1), ROWS),
    "reshape": (lambda x: x.reshape(10, 12), ROWS),
    "transpose": (lambda x: x.mT, ROWS),
    "slice": (lambda x: x[:, 1:3], ROWS),
    "strided_slice": (lambda x: x[:, ::2], ROWS),
    "concatenation": (lambda x: torch.cat([x, x.tanh()], 1), ROWS),
    "pad": (lambda x: F.pad(x + 1, (1, 2)), ROWS),
    "padv2": (lambda x: F.pad(x, (1, 2), value=1.5), ROWS),
    "mirror_pad": (lambda x: F.pad(x, (1, 2), "reflect"), ROWS),
    "broadcast_to": (lambda x: x.expand(3, -1, -1, -1), ROWS),
    "reverse": (other, ROWS),
    "depth_to_space": (lambda x: tfl.depth_to_space(x, block=2), (1, 3, 3, 8)),
    "space_to_depth": (lambda x: tfl.space_to_depth(x, block=2), IMAGE),
    "gather": (lambda x: tfl.gather(x, INDEX, axis=1), ROWS),
    "batch_gather": (lambda x: x.gather(2, INDEX.long().expand(2, 5, 3)), ROWS),
    "gather_nd": (lambda x: tfl.gather_nd(x, INDEX[None, 1:]), ROWS),
    "dynamic_update_slice": (lambda x: x.index_copy(1, INDEX[:1].long(), x[:, :1] * 2), ROWS),
}
NEED_A_DYNAMIC_SIZE = ("strided_slice", "padv2", "broadcast_to")  # else the passes choose other operators
CLAIMS = [
    (name, mode)
    for name, op in OPS.items()
    for mode in ("int8", "int16x8")
    if op.integer and (mode == "int8" or op.integer.int16)
]


LAYERS = {
    "dense": (lambda: nn.Linear(64, 12), (2, 5, 64)),
    "rectified": (lambda: nn.Sequential(nn.Linear(64, 12, bias=False), nn.ReLU()), (5, 64)),
    "narrow dense": (lambda: nn.Linear(64, 2), (3, 64)),
    "convolution": (lambda: nn.Conv2d(8, 6, 3, padding=1), (2, 8, 6, 6)),
    "dilated": (lambda: nn.Conv2d(8, 6, 3, dilation=2), IMAGE),
    "grouped": (lambda: nn.Conv2d(8, 6, 3, groups=2), IMAGE),
    "depthwise": CASES["depthwise_conv_2d"],
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, 2, 2), IMAGE),
    "embedding": (lambda: nn.Embedding(50, 64), None),
}
