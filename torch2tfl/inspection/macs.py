"""Counting the multiply-accumulates of one call. Loops are followed by working out their counters."""

import operator
from collections.abc import Callable, Sequence
from math import prod

from torch2tfl.fileformat import Damaged
from torch2tfl.fileformat.nesting import room_for_nesting
from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.ir import Role
from torch2tfl.ops.roles import DECLARED, LAYERS

STEPS = 300_000  # how many operators are visited in loops, before the count is given up as inexact
Known = list[int | None]  # for each tensor, its value if that is one integer and does not depend on the file's inputs

_SCALAR: dict[tuple[str, int], Callable[..., int]] = {
    ("ADD", 2): operator.add,
    ("SUB", 2): operator.sub,
    ("MUL", 2): operator.mul,
    ("MINIMUM", 2): min,
    ("MAXIMUM", 2): max,
    ("LESS", 2): operator.lt,
    ("LESS_EQUAL", 2): operator.le,
    ("GREATER", 2): operator.gt,
    ("GREATER_EQUAL", 2): operator.ge,
    ("LOGICAL_AND", 2): operator.and_,
    ("NEG", 1): operator.neg,
    ("CAST", 1): int,
    ("RESHAPE", 2): lambda value, shape: value,
}


class MacCounter:
    def __init__(self, file: File) -> None:
        self._graphs, self._steps, self._exact = file.subgraphs, STEPS, True
        self._macs = {op: macs(op) for op in file.operators()}
        self._busy: set[int] = set()  # the subgraphs with something to count
        for at in file.callees_first():
            if any(self._macs[op] or self._busy.intersection(op.calls) for op in self._graphs[at].operators):
                self._busy.add(at)
        counters = ([x for x in graph.tensors if x.constant and _is_counter(x)] for graph in self._graphs)
        self._constants = [{x: int(x.array().item()) for x in some} for some in counters]

    @room_for_nesting()
    def count(self, subgraph: int) -> tuple[int, bool]:
        """And whether it is exact. If not, a loop of unknown length counts once, and a branch as its dearest side."""
        self._exact = True
        return self._walk(subgraph, [])[0], self._exact

    def _walk(self, subgraph: int, arguments: Known) -> tuple[int, Known]:
        graph, total = self._graphs[subgraph], 0
        known = {**self._constants[subgraph], **dict(zip(graph.inputs, arguments, strict=False))}
        self._steps -= 1 + len(known) + len(graph.outputs)
        for op in graph.operators:
            self._steps -= 1 + (len(op.inputs) + len(op.outputs) + len(op.calls)) // 8
            values = [known.get(x) if x else None for x in op.inputs]
            inner, results = self._call(op, values) if op.calls else (0, [_evaluate(op, values)])
            known.update(zip(op.outputs, results, strict=False))
            total += self._macs[op] + inner
        return total, [known.get(x) for x in graph.outputs]

    def _call(self, op: Operator, values: Known) -> tuple[int, Known]:
        if op.name == "CALL_ONCE" or self._busy.isdisjoint(op.calls):
            return 0, []
        if op.name in ("WHILE", "STABLEHLO_WHILE") and len(op.calls) == 2:
            return self._loop(op.calls[0], op.calls[1], values)
        sides = [self._walk(callee, [])[0] for callee in op.calls]
        self._exact &= min(sides) == max(sides)
        return max(sides), []

    def _loop(self, condition: int, body: int, values: Known) -> tuple[int, Known]:
        total = 0
        while True:
            testing, answer = self._walk(condition, values)
            if answer == [False]:
                return total + testing, values
            stepping, values = self._walk(body, values if answer == [True] else [])
            total += testing + stepping
            if answer != [True] or self._steps < 0:
                self._exact = False
                return total, []


def macs(op: Operator) -> int:
    """Of convolutions, matrix products and recurrent layers, at the shapes in the file. Padding counts."""

    def shape(tensors: Sequence[Tensor | None], position: int) -> tuple[int, ...]:
        if position >= len(tensors) or not (x := tensors[position]):
            side = "input" if tensors is op.inputs else "output"
            raise Damaged(f"operator {op.index} ({op.name}) of subgraph {op.subgraph} lacks its {side} {position}")
        return x.shape

    def per_result(sizes: Sequence[int]) -> int:
        return prod(shape(op.outputs, 0)) * prod(sizes)

    match op.name:
        case "CONV_3D":
            return per_result(shape(op.inputs, 1)[:-1])
        case "TRANSPOSE_CONV" | "CONV_3D_TRANSPOSE":
            return prod(shape(op.inputs, 2)) * prod(shape(op.inputs, 1)[:-1])
        case name if name in LAYERS:
            weights = shape(op.inputs, DECLARED[name].position_in_file(Role.WEIGHTS) or 0)
            return per_result([n for axis, n in enumerate(weights) if axis != DECLARED[name].channel_axis])
        case "BATCH_MATMUL":
            return per_result(shape(op.inputs, 0)[-2:-1] if op.options["AdjX"] else shape(op.inputs, 0)[-1:])
        case "STABLEHLO_DOT_GENERAL":
            summed = set(op.options["LhsContractingDimensions"] or ())
            return per_result([n for axis, n in enumerate(shape(op.inputs, 0)) if axis in summed])
        case "STABLEHLO_CONVOLUTION":
            kept = op.options["KernelOutputFeatureDimension"]
            return per_result([n for axis, n in enumerate(shape(op.inputs, 1)) if axis != kept])
        case name if name.endswith(("LSTM", "RNN", "SVDF")):
            matrices = (x for x in op.inputs[1:] if x and x.ndim == 2 and not x.variable and _is_weights(op, x))
            return prod(shape(op.inputs, 0)[:-1]) * sum(prod(x.shape) for x in matrices)
    return 0


def _is_weights(op: Operator, x: Tensor) -> bool:
    """The basic LSTM kernel takes its state as plain inputs, around its one matrix."""
    return not op.options["KernelType"] or x in op.inputs[2:3]


def _is_counter(x: Tensor) -> bool:
    return x.dtype in ("int32", "int64", "bool") and prod(x.shape) == 1 and not (x.sparse or x.quantized)


def _evaluate(op: Operator, values: Known) -> int | None:
    function = _SCALAR.get((op.name, len(values)))
    if not function or None in values[: 1 if op.name == "RESHAPE" else 2] or op.options["FusedActivationFunction"]:
        return None
    result = function(*values)
    return result if abs(result) < 2**31 and all(map(_is_counter, op.outputs)) else None
