"""Keeping the scales of a model that torch.ao or torchao's PT2E flow has quantized."""

import numpy as np
import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant, Encoding, Graph, Node, Scale, Value
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.ops.quantized import PACKED_FLOAT16, PACKED_INT8
from torch2tfl.options import DYNAMIC_INT8, FLOAT, FP16, INT8, INT16X8, WEIGHTS_ONLY, Mode
from torch2tfl.quantize.layers import as_filter, as_matrix, floats, groups_of, is_packed, readers_in, weights_of
from torch2tfl.quantize.plan import Choice, Plan, touches_floats
from torch2tfl.quantize.ranges import encoding_of
from torch2tfl.quantize.weights import encoded


class Prequantized:
    """An operator becomes an integer kernel where the model rounds all its inputs and its result.

    A layer whose weights alone are rounded keeps them as they are, and takes floats.
    """

    def __init__(self, graph: Graph, kernels: QuantizedKernels) -> None:
        self._kernels = kernels
        self.masks: dict[Value, float] = {}
        self.plan: Plan = {}
        self._readers = readers_in(graph)
        self._static = any(node.op is tfl.fake_quantize for node in graph.walk())
        self._known: dict[Value, Encoding] = {}
        self._filters: dict[Value, Constant | None] = {}
        for node in graph.walk():
            if node.op is tfl.fake_quantize:
                self._known[node.out] = encoding_chosen_by(node)
            elif touches_floats(node):
                choice = self._choose(node)
                self.plan[node] = choice if choice.mode.integer else self._with_floats(node, choice.reason)

    @property
    def mode(self) -> Mode:
        """The one that describes the model best."""
        modes = {choice.mode for choice in self.plan.values()}
        if self._static:
            return INT16X8 if INT16X8 in modes else INT8
        return FP16 if modes <= {FP16, FLOAT} else DYNAMIC_INT8

    def encoding(self, value: Value, dtype: str) -> Encoding:
        if isinstance(value, Constant):
            if (found := _grid(value.tensor().reshape(1, -1))) is not None:
                return Encoding(dtype, float(found[1]))
            return encoding_of(min(float(value.tensor().min()), 0), max(float(value.tensor().max()), 0), dtype)
        if found_before := self._known.get(value) or self._rounded_to(value):
            return found_before
        raise ConversionError("an integer boundary needs every float input and output to be quantized in the model")

    def covering(self, values: list[Value], dtype: str) -> Encoding:
        return self.encoding(values[0], dtype)

    def filter(self, node: Node, weights: Constant, bits: int, one_scale: bool = False) -> Constant:
        found = self._filters[weights]
        assert found
        return found

    def bias(self, node: Node, filter: Constant) -> Value | None:
        return node.bias

    def _with_floats(self, node: Node, reason: str) -> Choice:
        reason, weights, kernel = reason if self._static else "", weights_of(node), self._kernels.of(node)
        if is_packed(node, PACKED_FLOAT16):
            return Choice(FP16, reason)
        if not (weights and is_packed(node, PACKED_INT8)) or (self._static and not self._kernels.hybrid):
            return Choice(FLOAT, reason)
        if not self._filters.setdefault(weights, _on_grid(node, weights)):
            return Choice(FLOAT, "the weights are not symmetric 8-bit integers")
        if node.op is tfl.gather or (kernel and kernel.hybrid and groups_of(node) == 1 and node.x not in self._known):
            return Choice(DYNAMIC_INT8, reason)
        return Choice(WEIGHTS_ONLY, reason or "TFLite has no fast kernel for floats with these 8-bit weights")

    def _choose(self, node: Node) -> Choice:
        kernel, weights = self._kernels.of(node), weights_of(node)
        given = [self._known.get(x) for x in floats(node.inputs)]
        if kernel is None:
            return Choice(FLOAT, "TFLite has no integer kernel")
        keeps = self._kernels.picks(node) and len(set(given)) == 1 and len(given) == len(node.op.data(node.inputs))
        result = self._rounded_to(node.out) or (given[0] if keeps or node.op is tfl.relu else None)
        if self._kernels.picks(node) and given == [None]:  # moving elements commutes with rounding them
            given = [self._rounded_to(floats(node.inputs)[0])]
        if not (given and result and all(x and x.dtype == result.dtype for x in given)):
            return Choice(FLOAT, "the model leaves an input or the result unquantized")
        if result.dtype == "int16" and kernel.int16 is None:
            return Choice(FLOAT, "TFLite has no int16 kernel")
        if kernel.scale is Scale.KEPT and given[0] != result:
            return Choice(FLOAT, "TFLite's kernel needs one scale for its input and its result")
        if node.op.is_layer and not (weights and self._filters.setdefault(weights, _on_grid(node, weights))):
            return Choice(FLOAT, "the weights are not symmetric 8-bit integers")
        self._known[node.out] = result
        return Choice(INT8 if result.dtype == "int8" else INT16X8)

    def _rounded_to(self, value: Value) -> Encoding | None:
        """The one encoding that all readers round the value to, perhaps after moving its elements."""
        found = {
            reader
            and (
                encoding_chosen_by(reader)
                if reader.op is tfl.fake_quantize
                else self._kernels.picks(reader) and self._rounded_to(reader.out)
            )
            for reader in self._readers.get(value, [])
        }
        return (found.pop() or None) if len(found) == 1 else None


def encoding_chosen_by(fake_quantize: Node) -> Encoding:
    return Encoding(f"int{fake_quantize.bits}", float(np.float32(fake_quantize.scale)), fake_quantize.zero_point)


def _on_grid(node: Node, weights: Constant) -> Constant | None:
    """Lowering has multiplied the integers by their scales, and the passes have moved them. Find both again."""
    matrix = as_matrix(node, weights.tensor())
    if (found := _grid(matrix.reshape(1, -1)) or _grid(matrix)) is None:
        return None
    integers, scales = as_filter(node, found[0].to(torch.int8), weights.shape), found[1].expand(len(matrix)).clone()
    return encoded(weights, lambda: integers, Encoding("int8", scales, axis=node.op.channel_axis))


def _grid(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """Integers, and a scale for each row, whose product is the matrix to within float32's rounding."""
    peak = matrix.abs().amax(1)
    scales, waiting = torch.full_like(peak, float(peak.max()) / 127 or 1.0), peak > 0
    for largest in (127, 128, *range(126, 0, -1)):
        rows = waiting.nonzero()[:, 0]
        for columns in (slice(64), slice(None)):  # a few columns rule out most
            q = matrix[rows, columns] / (peak[rows, None] / largest)
            rows = rows[(((q - q.round()).abs() < 1e-4) & (q < 127.5)).all(1)]
        scales[rows], waiting[rows] = peak[rows] / largest, False
        if not waiting.any():
            return (matrix / scales[:, None]).round(), scales
    return None
