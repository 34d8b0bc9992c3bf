"""Smoothing, as in SmoothQuant: evening out the channels of an activation, which share one scale.

The factors move into the weights, which have a scale for each channel.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.ir import Constant, Graph, Interpreter, Node, Role, Value
from torch2tfl.ops import tfl
from torch2tfl.quantize.layers import as_matrix, groups_of, readers_in, row_slabs, weights_of
from torch2tfl.quantize.plan import Plan, dynamic_inputs
from torch2tfl.quantize.rescaling import Rescaling, Step, scale_results, times
from torch2tfl.quantize.weight_cache import cached

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
UNEVEN = 8  # between the columns of a first layer, beyond which its inputs are taken to be as uneven
_WORTH = 0.7  # of the error before, above which evening out is not worth a multiplication


def smoothing(graph: Graph, plan: Plan, samples: Iterable[Sequence[Tensor]], in_step: bool = False) -> Rescaling:
    """With `in_step`, the samples go through the graph together, a layer at a time."""
    readers, changes = readers_in(graph), Rescaling()
    quantized = [node for node in plan if node.op.is_layer and weights_of(node) and plan[node].mode.bits]
    scalable = {node for node in quantized if len(readers[node.filter]) == 1}

    def maker(x: Value) -> Node | None:
        return x.node if x.node in scalable and x.node.activation in ("NONE", "RELU") else None

    def is_float(node: Node | None) -> bool:
        return node in plan and not plan[node].mode.integer

    def takers(x: Value) -> list[Node]:
        return [r for r in readers[x] if r in scalable and r.x is x and (r.op.channel_axis or groups_of(r) == 1)]

    def free_maker(x: Value) -> Node | None:
        """The layer that can scale x at no cost, as nothing else reads it."""
        return maker(x) if takers(x) == readers[x] else None

    values = [x for inner in graph.nested() for node in inner.nodes for x in node.outputs if x in readers]
    inputs = [x for x in values if takers(x) and (free_maker(x) or is_float(x.node))]
    outputs = {x: one for x in values if (one := maker(x)) and not is_float(one) and all(map(is_float, readers[x]))}
    stops = {node for node in quantized if in_step}
    seen = _Channels(graph, {*inputs, *outputs}).measure(samples, stops) if inputs or outputs else {}
    for x in inputs:
        if x in seen and (factors := _balance(takers(x), plan, *seen.pop(x))) is not None:
            if before := free_maker(x):
                scale_results(changes, before, 1 / factors)
            else:
                changes.for_layers[x] = _multiplication(1 / factors), takers(x)
            for layer in takers(x):
                repeats = layer.filter.shape[-1] // len(factors)
                changes.change(layer, Role.WEIGHTS, times(factors.repeat_interleave(repeats)))
    for x, before in outputs.items():
        peak = seen[x][0] if x in seen else torch.ones(1)
        factors = (peak / peak.max()) ** 0.75
        if factors.square().mean() < _WORTH / 2:
            scale_results(changes, before, 1 / factors)
            changes.for_all[x] = _multiplication(factors)
    return changes


def smoothing_without_data(graph: Graph, plan: Plan) -> Rescaling:
    """After a norm, whose gain is folded into the weights, faint columns mark the loud channels."""
    changes = Rescaling()
    for x, layers in dynamic_inputs(graph, plan):
        if follows_norm(x):
            size = _column_sizes(layers)
            _scale_input(changes, x, layers, (size / size.median()).nan_to_num(1).clamp(1e-3, 1.5) ** 0.75)
    return changes


def smoothing_of_inputs(graph: Graph, plan: Plan) -> Rescaling:
    """The same for features in their own units, where the first layer's weights make up for those."""
    changes, readers = Rescaling(), readers_in(graph)
    for x in graph.inputs:
        layers = [r for r in readers.get(x, []) if r and r.op is tfl.fully_connected and r.x is x and weights_of(r)]
        if layers := [r for r in layers if plan[r].mode.dynamic and len(readers[r.filter]) == 1]:
            size = _column_sizes(layers)
            if (live := size[size > 0]).numel() and live.max() > UNEVEN * live.quantile(0.1):
                _scale_input(changes, x, layers, (size / live.max()).where(size > 0, 1e-6))
    return changes


def _scale_input(changes: Rescaling, x: Value, layers: list[Node], factors: Tensor) -> None:
    """The layers read x times the factors, and their weights undo that."""
    changes.for_layers[x] = _multiplication(factors), layers
    for layer in layers:
        changes.change(layer, Role.WEIGHTS, times(1 / factors))


def follows_norm(x: Value) -> bool:
    norm = x.made_by(tfl.mul)
    return bool(norm and any(y.made_by(tfl.rsqrt) for y in norm.inputs))


def _column_sizes(layers: list[Node]) -> Tensor:
    return torch.stack(list(map(_column_energy, layers))).sum(0).sqrt()


def _column_energy(layer: Node) -> Tensor:
    def measure() -> Tensor:
        total = torch.zeros(layer.filter.shape[1])
        for _, matrix in row_slabs(layer, layer.filter):
            total += matrix.square().sum(0)
        return total

    return cached("column energy", layer.filter, measure)


class _Channels(Interpreter):
    def __init__(self, graph: Graph, wanted: set[Value]) -> None:
        super().__init__(graph)
        self._wanted, self._seen = wanted, dict[Value, tuple[Tensor, Tensor, int]]()

    def call(self, node: Node, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        results = super().call(node, inputs, attrs)
        for value, x in zip(node.outputs, results, strict=True):
            if value in self._wanted and x.numel():
                rows = x.reshape(-1, x.shape[-1]).abs()
                peak, power, count = self._seen.get(value, (rows[0], torch.zeros(()), 0))
                self._seen[value] = peak.maximum(rows.amax(0)), power + rows.square_().mean(0), count + 1
        return results

    def measure(self, samples: Iterable[Sequence[Tensor]], stops: set[Node]) -> dict[Value, tuple[Tensor, Tensor]]:
        """Each channel's largest magnitude and mean square."""
        for _ in self.in_step(samples, stops) if stops else map(self, samples):
            pass
        # A channel that was quiet in these few samples may not stay so.
        return {
            value: (peak.clamp(min=max(peak.median() / 2, peak.max() / 1000)), power / count)
            for value, (peak, power, count) in self._seen.items()
            if power.isfinite().all() and peak.max() > 1e-20
        }


def _balance(layers: list[Node], plan: Plan, peak: Tensor, power: Tensor) -> Tensor | None:
    """What to divide the channels by, for the least error of rounding them and the weights together."""
    levels, weights = {"int8": 127, "int16": 16000}.get(plan[layers[0]].mode.activations), []
    for layer in layers:
        matrix = as_matrix(layer, layer.filter.tensor()).abs()
        if layer.op.channel_axis:  # a depthwise filter's scales follow its input's channels, so it loses nothing
            weights.append((matrix.square().view(len(peak), -1).sum(1), None, 0))
        else:
            taps = matrix.unflatten(1, (len(peak), -1))
            some_rows = taps[:: len(taps) // 256 + 1].amax(2)
            weights.append((taps.square().sum((0, 2)), some_rows, len(taps) * taps.shape[2]))
    energy = torch.stack([w[0] for w in weights]).sum(0)
    size = energy.sqrt().clamp(min=float(energy.max().sqrt()) / 1000 + 1e-20)

    def error(factors: Tensor) -> Tensor:
        # A dynamic kernel finds a range for each row, which is nearer to the usual magnitudes than to their peaks.
        reach = peak / levels if levels else torch.minimum(peak, 3 * power.sqrt()) / 127
        total = (reach / factors).max().square() * (energy * factors.square()).sum()
        for layer, (_, sample, count) in zip(layers, weights, strict=True):
            if sample is not None:
                width, most = (32, 7.5) if plan[layer].mode.blockwise else (len(peak), 127)
                steps = (sample * factors).unflatten(1, (-1, width)).amax(2) / most
                total += count * steps.square().mean(0) @ (power / factors.square()).view(-1, width).sum(1)
        return total

    best = min((peak**strength / size ** (1 - strength) for strength in _STRENGTHS), key=lambda x: float(error(x)))
    return best / best.median() if error(best) < _WORTH * error(torch.ones_like(peak)) else None


def _multiplication(factors: Tensor) -> Step:
    return lambda x: tfl.mul(x, Constant.of(factors, "smoothing"))
