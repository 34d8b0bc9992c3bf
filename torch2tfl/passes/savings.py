"""Less arithmetic in convolutions: which forms are offered to the cost model, in which order, and at what price."""

from collections.abc import Sequence

from torch2tfl.ir import Graph
from torch2tfl.ops import tfl
from torch2tfl.passes import filters, padding, polyphase, resampling, winograd
from torch2tfl.passes.cost_model import CostModel, Form
from torch2tfl.transforms import RuleSet

# The share of the time that a form must save, for each share that it adds to the weights.
USUAL_PRICE, PRICE_FOR_SPEED = 2.0, 0.03

_WHOLE_LAYERS = [*resampling.MOVES, polyphase.TRANSPOSED]
_AROUND_RESAMPLING = [*_WHOLE_LAYERS, *resampling.REGROUPINGS, polyphase.SUB_PIXEL]
_WITHIN_LAYERS = [*resampling.FEWER_COPIES, polyphase.NARROW, *filters.FORMS]


def around_resampling(graph: Graph, in_float: bool, price: float = USUAL_PRICE) -> Graph:
    """In integers each partial sum would be rounded, so there a layer stays whole."""
    resamples = any(node.op is tfl.transpose_conv or resampling.resamples(node) for node in graph.walk())
    return _cheapest(graph, _AROUND_RESAMPLING if in_float else _WHOLE_LAYERS, price) if resamples else graph


def within_layers(graph: Graph) -> Graph:
    return _cheapest(graph, _WITHIN_LAYERS, USUAL_PRICE)


def for_speed(graph: Graph) -> Graph:
    """In place of `within_layers`."""
    graph = around_resampling(graph, True, PRICE_FOR_SPEED)
    return _cheapest(graph, [*_WITHIN_LAYERS, *winograd.FORMS], PRICE_FOR_SPEED)


def _cheapest(graph: Graph, forms: Sequence[Form], price: float) -> Graph:
    """A model that came quantized keeps the layers that it has rounded."""
    ops = {node.op for node in graph.walk()}
    if ops.isdisjoint((tfl.conv_2d, tfl.transpose_conv)) or tfl.fake_quantize in ops:
        return graph
    return RuleSet(CostModel(graph, price).cheapest(forms), padding.RULES, resampling.RULES)(graph)
