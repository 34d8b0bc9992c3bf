"""Meeting the builtin kernels' limits on dtype and rank, always exactly."""

import torch

from torch2tfl.ir import Graph, Node, Op, Replacement, Rewrite
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import computed_in
from torch2tfl.transforms import RuleSet, ranks
from torch2tfl.transforms.expansions import functions, integers, reductions

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)
_FOR_INTEGERS: dict[Op, Rewrite] = {
    tfl.floor_div: integers.floor_div_by_digits,
    tfl.div: integers.div_by_flooring,
    tfl.abs: functions.absolute,
    tfl.sign: functions.sign,
    tfl.bitwise_xor: integers.xor_by_and,
    tfl.arg_max: reductions.position_by_comparing,
    tfl.arg_min: reductions.position_by_comparing,
    tfl.batch_matmul: reductions.product_by_summing,
}
RULES = RuleSet()


def fit(graph: Graph) -> Graph:
    return RULES(graph) if any(_missing_dtype(node) or ranks.exceeds(node) for node in graph.walk()) else graph


@RULES.rule()
def in_a_dtype_that_it_has(node: Node) -> Replacement:
    if (dtype := _missing_dtype(node)) is None:
        return None
    if dtype in _NARROW and ("int32" in node.op.dtypes or node.op in _FOR_INTEGERS):
        return computed_in(node, torch.int32)
    return _FOR_INTEGERS[node.op](node) if node.op in _FOR_INTEGERS else None


RULES.rule()(ranks.within_rank)


def _missing_dtype(node: Node) -> torch.dtype | None:
    return next((x.dtype for x in node.data if dtype_name(x.dtype) not in node.op.dtypes), None)
