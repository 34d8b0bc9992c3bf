"""Evening out the channels of activations, which share one scale, at the expense of weights, which have many."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.ops import tfl
from torch2tfl.ops.graph import Constant, Graph, Node, Value
from torch2tfl.ops.parts import mapped
from torch2tfl.quantize.layers import (
    as_matrix,
    channel_axis,
    graphs_in,
    groups_of,
    inserted,
    is_layer,
    readers_in,
    row_slabs,
    weights_of,
)
from torch2tfl.quantize.plan import FLOAT, Plan, dynamic_inputs
from torch2tfl.quantize.remembering import remembered
from torch2tfl.quantize.watching import Runner, plainly

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_WORTH = 0.7  # of the error before, above which evening out is not worth a multiplication


def smooth(graph: Graph, plan: Plan, samples: Iterable[Sequence[Tensor]]) -> None:
    """Changes the graph in place. It computes the same."""
    readers = readers_in(graph)
    quantized = [
        node for node in plan if is_layer(node) and weights_of(node) and plan[node].mode not in (FLOAT, "fp16")
    ]
    scalable = {node for node in quantized if len(readers[id(node.filter)]) == 1}

    def gives(x: Value) -> bool:
        return bool(x.node and x.node in scalable and x.node.activation in ("NONE", "RELU"))

    def is_float(node: Node | None) -> bool:
        return node in plan and not plan[node].integer

    def takers(x: Value) -> list[Any]:
        return [
            r for r in readers[id(x)] if r and r in scalable and r.x is x and (channel_axis(r) or groups_of(r) == 1)
        ]

    def fed_for_free(x: Value) -> bool:
        return gives(x) and takers(x) == readers[id(x)]

    values = [
        (inner, x) for inner in graphs_in(graph) for node in inner.nodes for x in node.outputs if id(x) in readers
    ]
    inputs = [(inner, x) for inner, x in values if takers(x) and (fed_for_free(x) or is_float(x.node))]
    outputs = [
        (inner, x)
        for inner, x in values
        if gives(x) and plan[x.node].integer and all(map(is_float, readers[id(x)]))  # type: ignore[index]
    ]
    seen = _channels(graph, {id(x) for _, x in inputs + outputs}, samples) if inputs or outputs else {}
    for inner, x in inputs:
        layers, free = takers(x), fed_for_free(x)
        if id(x) in seen and (factors := _balance(layers, plan, *seen.pop(id(x)))) is not None:
            if free:
                _scale_results(x.node, 1 / factors)
            else:
                evened = _multiply(inner, x, 1 / factors, Value(x.shape, x.dtype))
            for layer in layers:
                repeats = layer.filter.shape[-1] // len(factors)
                layer.inputs[:2] = x if free else evened, _times(layer.filter, factors.repeat_interleave(repeats))
    for inner, x in outputs:
        peak = seen[id(x)][0] if id(x) in seen else torch.ones(1)
        factors = (peak / peak.max()) ** 0.75
        if factors.square().mean() < _WORTH / 2:
            maker: Any = x.node
            _scale_results(maker, 1 / factors)
            maker.outputs = [Value(x.shape, x.dtype, maker)]
            _multiply(inner, maker.out, factors, x)


def smooth_without_data(graph: Graph, plan: Plan) -> None:
    """After a norm, whose gain is folded into the weights, faint columns mark the loud channels."""
    for inner, x, layers in dynamic_inputs(graph, plan):
        if follows_norm(x):
            size = torch.stack(list(map(_column_energy, layers))).sum(0).sqrt()
            factors = (size / size.median()).nan_to_num(1).clamp(1e-3, 1.5) ** 0.75
            evened = _multiply(inner, x, factors, Value(x.shape, x.dtype))
            for layer in layers:
                layer.inputs[:2] = evened, _times(layer.filter, 1 / factors)


def follows_norm(x: Value) -> bool:
    norm = x.made_by(tfl.mul)
    return bool(norm and any(y.made_by(tfl.rsqrt) for y in norm.inputs))


def _column_energy(layer: Node) -> Tensor:
    def measure() -> Tensor:
        total = torch.zeros(layer.filter.shape[1])
        for _, matrix in row_slabs(layer, layer.filter):
            total += matrix.square().sum(0)
        return total

    return remembered("column energy", layer.filter, measure)


def _channels(graph: Graph, wanted: set[int], samples: Iterable[Sequence[Tensor]]) -> dict[int, tuple[Tensor, Tensor]]:
    """Each channel's largest magnitude and mean square."""
    seen: dict[int, Any] = {}

    def step(node: Node, tensors: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Tensor]:
        results = plainly(node, tensors, attrs)
        for value, x in zip(node.outputs, results, strict=True):
            if id(value) in wanted and x.numel():
                rows = x.reshape(-1, x.shape[-1]).abs()
                peak, power, count = seen.get(id(value), (rows[0], 0, 0))
                seen[id(value)] = peak.maximum(rows.amax(0)), power + rows.square_().mean(0), count + 1
        return results

    run = Runner(graph, step)
    for sample in samples:
        run(sample)
    # A channel that was quiet in these few samples may not stay so.
    return {
        key: (peak.clamp(min=max(peak.median() / 2, peak.max() / 1000)), power / count)
        for key, (peak, power, count) in seen.items()
        if power.isfinite().all() and peak.max() > 1e-20
    }


def _balance(layers: list[Node], plan: Plan, peak: Tensor, power: Tensor) -> Tensor | None:
    """What to divide the channels by, for the least error of rounding them and the weights together."""
    levels, weights = {"int8": 127, "int16x8": 16000}.get(plan[layers[0]].mode), []
    for layer in layers:
        matrix = as_matrix(layer, layer.filter.tensor()).abs()
        if channel_axis(layer):  # a depthwise filter's scales follow its input's channels, so it loses nothing
            weights.append((matrix.square().view(len(peak), -1).sum(1), None, 0))
        else:
            taps = matrix.unflatten(1, (len(peak), -1))
            weights.append(
                (taps.square().sum((0, 2)), taps[:: len(taps) // 256 + 1].amax(2), len(taps) * taps.shape[2])
            )
    energy = torch.stack([w[0] for w in weights]).sum(0)
    size = energy.sqrt().clamp(min=float(energy.max().sqrt()) / 1000 + 1e-20)

    def error(factors: Tensor) -> Tensor:
        # A dynamic kernel finds a range for each row, which is nearer to the usual magnitudes than to their peaks.
        reach = peak / levels if levels else torch.minimum(peak, 3 * power.sqrt()) / 127
        total = (reach / factors).max().square() * (energy * factors.square()).sum()
        for layer, (_, sample, count) in zip(layers, weights, strict=True):
            if sample is not None:
                width, most = (32, 7.5) if plan[layer].mode == "dynamic-int4" else (len(peak), 127)
                steps = (sample * factors).unflatten(1, (-1, width)).amax(2) / most
                total += count * steps.square().mean(0) @ (power / factors.square()).view(-1, width).sum(1)
        return total

    best = min((peak**strength / size ** (1 - strength) for strength in _STRENGTHS), key=lambda x: float(error(x)))
    return best / best.median() if error(best) < _WORTH * error(torch.ones_like(peak)) else None


def _times(weights: Constant, factors: Tensor) -> Constant:
    return mapped(torch.mul, "times", weights.dtype, weights, Constant.of(factors))


def _scale_results(layer: Any, factors: Tensor) -> None:
    along = factors.view(-1, *[1] * (layer.filter.ndim - 1 - channel_axis(layer)))
    layer.inputs[1:] = _times(layer.filter, along), layer.bias and _times(layer.bias, factors)


def _multiply(graph: Graph, x: Any, factors: Tensor, result: Value) -> Value:
    return inserted(graph, tfl.mul, [x, Constant.of(factors, "smoothing")], result)
