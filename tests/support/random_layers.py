"""Seeded random layers, with the neighbours that a runtime may merge into them."""

import operator
import random

import torch
from torch import nn

CHANNELS = (1, 1, 2, 3, 4, 4, 5, 8, 12, 20)
ARITHMETIC = (operator.add, operator.sub, operator.mul, torch.maximum, torch.minimum)


class Binary(nn.Module):
    """Of two inputs, or of one and a constant on either side."""

    def __init__(self, function, constant=None, flipped=False):
        super().__init__()
        self.function, self.flipped = function, flipped
        self.register_buffer("constant", constant)

    def forward(self, x, y=None):
        y = self.constant if y is None else y
        return self.function(y, x) if self.flipped else self.function(x, y)

    def extra_repr(self):
        return f"{self.function.__name__}, {None if self.constant is None else list(self.constant.shape)}"


def random_layer(seed):
    """A module and its arguments."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    make = draw.choice([_convolution] * 4 + [_transposed] * 2 + [_pool, _dense, _broadcast, _broadcast, _product])
    module, *shapes = make(draw)
    return module.eval(), tuple(map(torch.randn, shapes))


def _grouping(draw):
    """Input channels, output channels and groups."""
    groups = draw.choice((1, 1, 2, 3, 4, 8))
    if draw.random() < 0.4:
        return groups, groups * draw.choice((1, 2, 3, 4, 8)), groups
    return groups * draw.choice(CHANNELS), groups * draw.choice(CHANNELS), groups


def _pair(draw, *options):
    first = draw.choice(options)
    return first, first if draw.random() < 0.7 else draw.choice(options)


def _convolution(draw):
    (given, out, groups), window = _grouping(draw), _pair(draw, 1, 1, 1, 2, 3, 3, 5)
    stride, dilation = _pair(draw, 1, 1, 2, 3), _pair(draw, 1, 1, 1, 2, 3)
    reach = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    padding = [draw.choice((0, size // 2, size // 2, 1)) for size in reach]
    sizes = [max(size - 2 * pad, 1) + draw.choice((0, 1, 4, 7)) for size, pad in zip(reach, padding, strict=True)]
    if draw.random() < 0.2:
        layer = nn.Conv1d(given, out, window[0], stride[0], padding[0], dilation[0], groups)
        return layer, (draw.choice((1, 2)), given, sizes[0])
    layer = nn.Conv2d(given, out, window, stride, padding, dilation, groups, bias=draw.random() < 0.8)
    return _among_neighbours(draw, layer, given, out), (draw.choice((1, 1, 2)), given, *sizes)


def _transposed(draw):
    given, out, groups = _grouping(draw) if draw.random() < 0.3 else (draw.choice(CHANNELS), draw.choice(CHANNELS), 1)
    window, stride = _pair(draw, 1, 2, 3, 4, 5), _pair(draw, 1, 2, 2, 3)
    padding, extra = [draw.randrange((size + 1) // 2) for size in window], list(map(draw.randrange, stride))
    layer = nn.ConvTranspose2d(given, out, window, stride, padding, extra, groups, dilation=draw.choice((1, 1, 1, 2)))
    return _among_neighbours(draw, layer, given, out), (draw.choice((1, 1, 2)), given, *_pair(draw, 1, 2, 5, 6))


def _among_neighbours(draw, layer, given, out):
    def by_channel(channels):
        return [Binary(draw.choice((operator.mul, operator.add)), torch.randn(channels, 1, 1))]

    before = draw.choice(([], [], [], by_channel(given), [nn.Conv2d(given, given, 1), nn.ReLU()]))
    after = draw.choice(([], [], [nn.ReLU()], [nn.ReLU6(), *by_channel(out)], [nn.Conv2d(out, 8, 1)]))
    return nn.Sequential(*before, layer, *after)


def _pool(draw):
    window, stride = _pair(draw, 1, 2, 3, 5), _pair(draw, 1, 2, 3)
    padding, ceil_mode = [draw.choice((0, size // 2)) for size in window], draw.random() < 0.3
    layer = draw.choice((nn.MaxPool2d, nn.AvgPool2d))(window, stride, padding, ceil_mode=ceil_mode)
    return layer, (draw.choice((1, 2)), draw.choice(CHANNELS), *(size + draw.choice((0, 3, 6)) for size in window))


def _sizes(draw, least, most):
    return [draw.choice((1, 2, 3, 4, 5)) for _ in range(draw.randint(least, most))]


def _dense(draw):
    layer = nn.Linear(draw.choice((3, 8, 33, 64)), draw.choice(CHANNELS), bias=draw.random() < 0.8)
    layer.weight.data *= torch.logspace(0, draw.choice((0, -1)), layer.out_features)[:, None]
    return nn.Sequential(layer, *[nn.ReLU()] * draw.randrange(2)), (*_sizes(draw, 0, 4), layer.in_features)


def _broadcastable(draw, shape):
    return [size if draw.random() < 0.6 else 1 for size in shape[draw.choice((0, 0, 1, 2)) :]]


def _of_two(draw, function, first, second):
    if draw.random() < 0.5:
        return Binary(function), first, second
    flipped = draw.random() < 0.5
    constant, given = (first, second) if flipped else (second, first)
    return Binary(function, torch.randn(constant), flipped), given


def _broadcast(draw):
    shape = _sizes(draw, 1, 5)
    return _of_two(draw, draw.choice(ARITHMETIC), *(_broadcastable(draw, shape) or [1] for _ in range(2)))


def _product(draw):
    batch, (rows, depth, columns) = _sizes(draw, 0, 3), draw.choices(CHANNELS, k=3)
    left, right = (_broadcastable(draw, batch) for _ in range(2))
    return _of_two(draw, torch.matmul, [*left, rows, depth], [*right, depth, columns])
