"""Deciding the precision of every operator, with a reason wherever it is more than was asked for."""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.quantize.layers import (
    floats,
    graphs_in,
    groups_of,
    is_layer,
    is_rectified,
    path_of,
    readers_in,
    weights_of,
)
from torch2tfl.quantize.options import ACTIVATIONS, Quantization
from torch2tfl.quantize.ranges import Ranges

FLOAT = "float"
WEIGHTS_ONLY = "weights-only"  # 8 bits in the file, and floats once it is loaded
SHORTEST_ROW = 8  # below this, a channel's scale is about as large as its weights
LARGEST_HALF = 65504
FEWEST_OUTPUTS = 256  # of dense layers, for work on their input to be small beside their own
SMALLEST_TOLD = 1024  # elements of a constant that stays float, for the summary to say so
BESIDE_FLOAT = "they adjoin float operators, and converting in between would only cost time and precision"


@dataclass(frozen=True)
class Choice:
    mode: str
    reason: str = ""  # empty if the mode is what was asked for
    spreads: bool = False  # cheap neighbours stay float too

    @property
    def integer(self) -> bool:
        return self.mode in ACTIVATIONS


Plan = dict[Node, Choice]  # for the nodes that touch floats


def asked_for(graph: Graph, options: Quantization) -> Plan:
    nodes = [node for node in graph.walk() if touches_floats(node)]
    plan = dict.fromkeys(nodes, Choice(options.mode))
    for pattern, mode in options.layers.items():
        choice = Choice(mode, f"the pattern '{pattern}' says so" * (mode != options.mode))
        plan |= {node: choice for node in nodes if _matches(node, pattern)}
    return plan


def refuse_idle_patterns(graphs: Iterable[Graph], options: Quantization) -> None:
    nodes = [node for graph in graphs for node in graph.walk() if touches_floats(node)]
    for pattern in options.layers:
        if not any(_matches(node, pattern) for node in nodes):
            some = list(dict.fromkeys(filter(None, (path_of(node) for node in nodes if weights_of(node)))))
            shown = ", ".join(some[:3] + some[3:][-2:])
            raise ConversionError(
                f"the pattern '{pattern}' matches no module that has an operator in the file. "
                f"A norm may have been folded into its neighbour. Paths look like: {shown}"
            )


def _matches(node: Node, pattern: str) -> bool:
    paths = path_of(node), node.origin.module
    return any(fnmatch.fnmatchcase(path, glob) for path in paths for glob in (pattern, f"{pattern}.*"))


def feasible(graph: Graph, asked: Plan, options: Quantization, ranges: Ranges | None) -> Plan:
    """What the kernels and the data allow. Without `ranges`, the data is taken to allow anything."""
    plan = {node: _feasible(node, choice, options, ranges) for node, choice in asked.items()}
    if options.integer_only:
        return plan
    carried = {id(x) for inner in graphs_in(graph) for x in inner.inputs}
    carried -= set(map(id, graph.inputs[: len(graph.inputs) - len(graph.state)]))
    readers = readers_in(graph)

    def spreads(node: Node | None) -> bool:
        return node in plan and plan[node].spreads

    for node in (*plan, *reversed(plan), *plan):
        after = [reader for x in floats(node.outputs) for reader in readers.get(id(x), [])]
        fed_floats = any(spreads(x.node) or id(x) in carried for x in floats(node.inputs))
        if _is_cheap(node, plan) and (fed_floats or (after and all(map(spreads, after)))):
            plan[node] = Choice(FLOAT, BESIDE_FLOAT, spreads=True)
    return without_islands(plan, readers)


def without_islands(plan: Plan, readers: Mapping[int, list[Node | None]]) -> Plan:
    """A cheap operator between float ones is not worth converting for."""
    plan = dict(plan)
    for node in plan:
        beside = [x.node for x in floats(node.inputs)] + [r for x in node.outputs for r in readers.get(id(x), [])]
        if _is_cheap(node, plan) and any(beside) and not any(other in plan and plan[other].integer for other in beside):
            plan[node] = Choice(FLOAT, BESIDE_FLOAT)
    return plan


def with_float_activations(node: Node, mode: str, reason: str, block_size: int = 32) -> Choice:
    """The nearest to a weight mode that the node has a kernel for."""
    weights = weights_of(node)
    if weights is None:
        return Choice(FLOAT, reason)
    if mode == "fp16":
        fits = weights.peak() <= LARGEST_HALF
        return Choice(mode, reason) if fits else Choice(FLOAT, "the weights do not fit float16")
    if is_layer(node) and weights.numel() < SHORTEST_ROW * node.out.shape[-1]:
        return Choice(FLOAT, reason or "the scales would be as large as the weights")
    blockwise = weights.ndim == 2 and weights.shape[0] >= 4 and weights.shape[1] % block_size == 0
    if mode == "dynamic-int4" and not blockwise:
        mode, reason = "dynamic-int8", "only dense layers and embeddings of whole blocks have a 4-bit kernel"
    if is_layer(node) and not (node.op.integer and node.op.integer.hybrid and groups_of(node) == 1):
        return Choice(WEIGHTS_ONLY, reason or "TFLite has no fast kernel for floats with these 8-bit weights")
    return Choice(mode, reason)


def dynamic_inputs(graph: Graph, plan: Plan) -> Iterator[tuple[Graph, Value, list[Node]]]:
    """Values that dense layers with weights of their own round as they run, where a further operator costs little."""
    readers = readers_in(graph)
    values = [(inner, x) for inner in graphs_in(graph) for node in inner.nodes for x in floats(node.outputs)]
    for inner, x in values:
        layers = [r for r in readers.get(id(x), []) if r and r.op is tfl.fully_connected and r.x is x]
        layers = [r for r in layers if plan[r].mode.startswith("dynamic") and len(readers[id(r.filter)]) == 1]
        if sum(layer.filter.shape[0] for layer in layers) >= FEWEST_OUTPUTS and not is_rectified(x):
            yield inner, x, layers


def touches_floats(node: Node) -> bool:
    is_data = node.op.code is not None and node.op is not tfl.shape
    return is_data and any(x is not None and x.dtype == torch.float32 for x in (*node.inputs, *node.outputs))


def _feasible(node: Node, choice: Choice, options: Quantization, ranges: Ranges | None) -> Choice:
    if choice.mode == FLOAT:
        return choice
    if choice.integer:
        if not (reason := _obstacle(node, choice.mode, options.integer_only, ranges)):
            return choice
        return Choice(with_float_activations(node, "dynamic-int8", reason).mode, reason, spreads=True)
    if weights_of(node):
        return with_float_activations(node, choice.mode, choice.reason, options.block_size)
    if choice.mode == "fp16":
        return choice
    if is_layer(node):
        return Choice(FLOAT, choice.reason or "the weights or the bias are computed")
    large = any(
        isinstance(x, Constant) and x.dtype == torch.float32 and x.numel() >= SMALLEST_TOLD for x in node.inputs
    )
    return Choice(FLOAT, choice.reason or "only the constants of layers and embeddings are quantized" * large)


def _obstacle(node: Node, mode: str, demanded: bool, ranges: Ranges | None) -> str:
    role = node.op.integer
    if node.op.graphs:
        return "" if demanded else "rounding errors would build up in what loops and branches carry"
    if role is None or (mode == "int16x8" and role.int16 is None):
        return f"TFLite has no {ACTIVATIONS[mode]} kernel"
    if is_layer(node) and not weights_of(node):
        return "the weights or the bias are computed"
    if role.coarse and not demanded:
        return "small values matter as much as large ones there"
    if node.op is tfl.gather and weights_of(node) and not demanded:
        return "only then can each row of an embedding have its own scale"
    if ranges and not all(map(ranges.spread, floats(node.inputs + node.outputs))):
        return "the calibration data never reaches there"
    values = floats(node.inputs + node.outputs)
    if ranges and any(map(ranges.is_infinite, values)):
        return "infinite, masked or NaN values occur there"
    return ""


def _is_cheap(node: Node, plan: Plan) -> bool:
    return plan[node].integer and not (node.op.integer and node.op.integer.heavy)
