"""Deciding the precision of every operator, with a reason wherever it is more than was asked for."""

import fnmatch
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant, Graph, Node, Value
from torch2tfl.ir.sizes import is_one
from torch2tfl.ops import tfl
from torch2tfl.ops.quantization_support import QuantizedKernels
from torch2tfl.options import AUTO, DYNAMIC_INT8, FLOAT, WEIGHTS_ONLY, Mode, Quantization, mode_named
from torch2tfl.quantize.layers import Readers, floats, groups_of, is_rectified, path_of, readers_in, weights_of
from torch2tfl.quantize.ranges import Ranges

SHORTEST_ROW = 8  # below this, a channel's scale is about as large as its weights
LARGEST_HALF = 65504
FEWEST_OUTPUTS = 256  # of dense layers, for work on their input to be small beside their own
SMALLEST_TOLD = 1024  # elements of a constant that stays float, for the summary to say so
UNLIKE = "one scale cannot hold values of such unlike ranges"
BESIDE_FLOAT = "they adjoin float operators, and converting in between would only cost time and precision"


@dataclass(frozen=True)
class Choice:
    mode: Mode
    reason: str = ""  # empty if the mode is what was asked for
    spreads: bool = False  # cheap neighbours stay float too


Plan = dict[Node, Choice]  # for the nodes that touch floats


@dataclass(frozen=True)
class Planner:
    options: Quantization
    kernels: QuantizedKernels

    def plan(
        self, graph: Graph, ranges: Ranges | None = None, keep_float: Iterable[Node] = (), unlike: Container[Value] = ()
    ) -> Plan:
        """What was asked for, as far as the kernels and the data allow. Without `ranges`, the data allows anything.

        No integer operator makes or reads the values in `unlike`.
        """
        asked = self._asked_for(graph) | dict.fromkeys(keep_float, Choice(FLOAT))
        plan = {node: self._feasible(node, choice, ranges) for node, choice in asked.items()}
        for node in _on_waveforms(graph):
            if plan[node].mode.dynamic:
                plan[node] = Choice(
                    WEIGHTS_ONLY, "one scale for a whole recording would round its quiet stretches away"
                )
        if self.options.integer_only:
            return plan
        for node, choice in plan.items():
            if choice.mode.integer and any(x in unlike for x in (*node.inputs, *node.outputs)):
                rounds_input = node.op.is_layer and node.x in unlike
                plan[node] = self.with_float_activations(node, WEIGHTS_ONLY if rounds_input else DYNAMIC_INT8, UNLIKE)
        carried = {x for inner in graph.nested() for x in inner.inputs}
        carried -= set(graph.inputs[: len(graph.inputs) - len(graph.state)])
        readers = readers_in(graph)

        def spreads(node: Node | None) -> bool:
            return node in plan and plan[node].spreads

        for node in (*plan, *reversed(plan), *plan):
            after = [reader for x in floats(node.outputs) for reader in readers.get(x, [])]
            fed_floats = any(spreads(x.node) or x in carried for x in floats(node.inputs))
            if _is_cheap(node, plan) and (fed_floats or (after and all(map(spreads, after)))):
                plan[node] = Choice(FLOAT, BESIDE_FLOAT, spreads=True)
        return without_islands(plan, readers)

    def with_float_activations(self, node: Node, mode: Mode, reason: str) -> Choice:
        """The nearest to a weight mode that the node has a kernel for."""
        weights = weights_of(node)
        if weights is None:
            return Choice(FLOAT, reason)
        if not mode.bits:
            fits = weights.peak() <= LARGEST_HALF
            return Choice(mode, reason) if fits else Choice(FLOAT, "the weights do not fit float16")
        # Where no integer mode is asked for, float would be no quantization at all. The runtime's limits refuse that.
        if not self.kernels.hybrid and any(one.integer for one in self.options.modes):
            return Choice(FLOAT, reason)
        if node.op.is_layer and weights.numel() < SHORTEST_ROW * node.out.shape[-1]:
            return Choice(FLOAT, reason or "the scales would be as large as the weights")
        blocks = weights.ndim == 2 and weights.shape[0] >= 4 and weights.shape[1] % self.options.block_size == 0
        if mode.blockwise and not blocks:
            mode, reason = DYNAMIC_INT8, "only dense layers and embeddings of whole blocks have a 4-bit kernel"
        kernel = self.kernels.of(node)
        if mode.dynamic and node.op.is_layer and not (kernel and kernel.hybrid and groups_of(node) == 1):
            return Choice(WEIGHTS_ONLY, reason or "TFLite has no fast kernel for floats with these 8-bit weights")
        return Choice(mode, reason)

    def is_named(self, node: Node) -> bool:
        """Whether the user has chosen its mode by a pattern."""
        names = [name for pattern, name in self.options.layers.items() if _matches(node, pattern)]
        return bool(names) and names[-1] != AUTO

    def _asked_for(self, graph: Graph) -> Plan:
        nodes = [node for node in graph.walk() if touches_floats(node)]
        plan = dict.fromkeys(nodes, Choice(mode_named(self.options.mode)))
        for pattern, given in self.options.layers.items():
            name = self.options.mode if given == AUTO else given
            choice = Choice(mode_named(name), f"the pattern '{pattern}' says so" * (name != self.options.mode))
            plan |= {node: choice for node in nodes if _matches(node, pattern)}
        return plan

    def _feasible(self, node: Node, choice: Choice, ranges: Ranges | None) -> Choice:
        if choice.mode is FLOAT:
            return choice
        if choice.mode.integer:
            if not (reason := self._obstacle(node, choice.mode, ranges)):
                return choice
            return Choice(self.with_float_activations(node, DYNAMIC_INT8, reason).mode, reason, spreads=True)
        if weights_of(node):
            return self.with_float_activations(node, choice.mode, choice.reason)
        if not choice.mode.bits:  # any constant can be float16
            return choice
        if node.op.is_layer:
            return Choice(FLOAT, choice.reason or "the weights or the bias are computed")
        constants = (x for x in node.inputs if isinstance(x, Constant) and x.dtype == torch.float32)
        large = any(x.numel() >= SMALLEST_TOLD for x in constants)
        return Choice(FLOAT, choice.reason or "only the constants of layers and embeddings are quantized" * large)

    def _obstacle(self, node: Node, mode: Mode, ranges: Ranges | None) -> str:
        kernel, demanded = self.kernels.of(node), self.options.integer_only
        if node.op.graphs:
            return "" if demanded else "rounding errors would build up in what loops and branches carry"
        if kernel is None or (mode.activations == "int16" and kernel.int16 is None):
            return f"TFLite has no {mode.activations} kernel"
        if node.op.is_layer and not weights_of(node):
            return "the weights or the bias are computed"
        if kernel.coarse and not demanded:
            return "small values matter as much as large ones there"
        if node.op is tfl.gather and weights_of(node) and self.kernels.hybrid and not demanded:
            return "only then can each row of an embedding have its own scale"
        values = floats(node.inputs + node.outputs)
        if ranges and not all(map(ranges.histogram, values)):
            return "the calibration data never reaches there"
        if ranges and any(map(ranges.is_infinite, values)):
            return "infinite, masked or NaN values occur there"
        return ""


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


def _on_waveforms(graph: Graph) -> Iterator[Node]:
    """The convolutions along time, from a raw input of one or two channels up to the first layer of another kind."""
    raw, signal = set(graph.inputs), set[Value]()
    for node in graph.nodes:
        along_time = node.op.is_layer and node.filter.ndim == 4 and any(map(is_one, node.x.shape[1:3]))
        if along_time and (node.x in signal or (node.x in raw and node.filter.shape[3] <= 2)):
            signal.add(node.out)
            yield node
        elif not node.op.is_layer and node.op not in (tfl.batch_matmul, tfl.shape):
            for reached in (one for one in (raw, signal) if not one.isdisjoint(node.inputs)):
                reached.update(node.outputs)


def without_islands(plan: Plan, readers: Readers) -> Plan:
    """A cheap operator between float ones is not worth converting for."""
    plan = dict(plan)
    for node in plan:
        beside = [x.node for x in floats(node.inputs)] + [r for x in node.outputs for r in readers.get(x, [])]
        if (
            _is_cheap(node, plan)
            and any(beside)
            and not any(other in plan and plan[other].mode.integer for other in beside)
        ):
            plan[node] = Choice(FLOAT, BESIDE_FLOAT)
    return plan


def dynamic_inputs(graph: Graph, plan: Plan) -> Iterator[tuple[Value, list[Node]]]:
    """Values that dense layers with weights of their own round as they run, where a further operator costs little."""
    readers = readers_in(graph)
    for x in (x for inner in graph.nested() for node in inner.nodes for x in floats(node.outputs)):
        layers = [r for r in readers.get(x, []) if r and r.op is tfl.fully_connected and r.x is x]
        layers = [r for r in layers if plan[r].mode.dynamic and len(readers[r.filter]) == 1]
        if sum(layer.filter.shape[0] for layer in layers) >= FEWEST_OUTPUTS and not is_rectified(x):
            yield x, layers


def touches_floats(node: Node) -> bool:
    is_data = node.op.code is not None and node.op is not tfl.shape
    return is_data and any(x is not None and x.dtype == torch.float32 for x in (*node.inputs, *node.outputs))


def _is_cheap(node: Node, plan: Plan) -> bool:
    return plan[node].mode.integer and not (node.op.integer and node.op.integer.heavy)
