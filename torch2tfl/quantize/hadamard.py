"""Hadamard rotation: spreading the outliers of a dense layer's input over their neighbours. It needs no data.

With an orthogonal H, x @ W.T is (x @ H) @ (W @ H).T. Both factors come out nearer to Gaussian, which rounds best.
"""

import torch

from torch2tfl.ir import Box, Constant, Graph, Role, SlabReader, Value
from torch2tfl.ir.sizes import numel
from torch2tfl.ops import tfl
from torch2tfl.quantize.plan import Plan, dynamic_inputs
from torch2tfl.quantize.rescaling import Rescaling

SIZE = 16  # channels that are mixed. The product costs as much as so many more outputs of the layer.


def rotation(graph: Graph, plan: Plan) -> Rescaling:
    signs = torch.ones(1, 1)
    while len(signs) < SIZE:
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    hadamard, changes = Constant.of(signs / SIZE**0.5, "rotation"), Rescaling()

    def rotate(x: Value) -> Value:
        rows = tfl.reshape(x, shape=[numel([*x.shape[:-1], x.shape[-1] // SIZE]), SIZE])
        return tfl.reshape(tfl.batch_matmul(rows, hadamard), shape=list(x.shape))

    for x, layers in dynamic_inputs(graph, plan):
        if x.shape[-1] % SIZE == 0:
            changes.for_layers[x] = rotate, layers
            for layer in layers:
                changes.change(layer, Role.WEIGHTS, lambda weights: _rotated(weights, hadamard))
    return changes


def _rotated(weights: Constant, hadamard: Constant) -> Constant:
    def part(box: Box, read: SlabReader) -> torch.Tensor:
        rows, columns = box
        start, stop = columns.start // SIZE * SIZE, -(-columns.stop // SIZE) * SIZE
        mixed = read(weights, (rows, slice(start, stop))).reshape(-1, SIZE) @ hadamard.tensor()
        return mixed.view(-1, stop - start)[:, columns.start - start : columns.stop - start]

    return Constant.derived(weights.type, None, [weights], "rotated", part)
