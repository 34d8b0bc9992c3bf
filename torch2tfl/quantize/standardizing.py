"""Letting a layer stay integer although its channels have unlike ranges, by taking those ranges out of the tensor.

The layer then gives, or reads, channels of one range. A float factor and shift for each stand outside it.
"""

from torch import Tensor

from torch2tfl.ir import Constant, Graph, Node, Role, Value
from torch2tfl.ir.sizes import static
from torch2tfl.ops import tfl
from torch2tfl.quantize.layers import groups_of, readers_in, weights_of
from torch2tfl.quantize.plan import Plan
from torch2tfl.quantize.rescaling import Rescaling, scale_results, times
from torch2tfl.quantize.unlike_ranges import UnlikeRanges


def standardizing(graph: Graph, plan: Plan, unlike: UnlikeRanges) -> Rescaling:
    readers, changes = readers_in(graph), Rescaling()

    def is_scalable(node: Node | None) -> bool:
        own = node and node.op.is_layer and weights_of(node) and len(readers[node.filter]) == 1
        return bool(own and node in plan and plan[node].mode.integer)

    for x in (x for x in unlike.seen if x in unlike.values):  # in an order that is the same on every run
        if not (static(*x.shape[-1:]) and (ranges := unlike.seen[x].along(x.ndim - 1))):
            continue
        low, high = ranges
        if x.node and is_scalable(x.node) and x.node.activation in ("NONE", "RELU"):
            centred = x.node.activation == "NONE" and x.node.bias is not None
            _in_results(changes, x.node, *_factors(low, high, centred))
        if layers := [r for r in readers[x] if r and is_scalable(r) and r.x is x and groups_of(r) == 1]:
            centred = all(r.op is tfl.fully_connected and r.bias is not None for r in layers)  # padding would shift too
            _in_inputs(changes, x, layers, *_factors(low, high, centred))
    return changes


def _factors(low: Tensor, high: Tensor, centred: bool) -> tuple[Tensor, Tensor | None]:
    """Each channel's reach and, if `centred`, the middle that it is from."""
    peak = low.abs().maximum(high.abs())
    reach = ((high - low) / 2).maximum(peak / 1000) if centred else peak
    live = reach > 1e-20
    return reach.where(live, reach[live].max() if live.any() else 1), (low + high) / 2 if centred else None


def _in_results(changes: Rescaling, layer: Node, reach: Tensor, middle: Tensor | None) -> None:
    if middle is not None:
        changes.change(layer, Role.BIAS, lambda bias: Constant.of(bias.tensor() - middle, bias.name))
    scale_results(changes, layer, 1 / reach)

    def restored(x: Value) -> Value:
        x = tfl.mul(x, Constant.of(reach, "ranges"))
        return x if middle is None else tfl.add(x, Constant.of(middle, "middles"))

    changes.for_all[layer.out] = restored


def _in_inputs(changes: Rescaling, x: Value, layers: list[Node], reach: Tensor, middle: Tensor | None) -> None:
    def standardized(x: Value) -> Value:
        return tfl.mul(
            x if middle is None else tfl.sub(x, Constant.of(middle, "middles")), Constant.of(1 / reach, "ranges")
        )

    changes.for_layers[x] = standardized, layers
    for layer in layers:
        if middle is not None:
            shift = changes.operand(layer, Role.WEIGHTS).tensor() @ middle
            changes.change(layer, Role.BIAS, lambda bias, shift=shift: Constant.of(bias.tensor() + shift, bias.name))  # type: ignore[misc]
        changes.change(layer, Role.WEIGHTS, times(reach))
