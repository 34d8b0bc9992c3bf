"""Computing in int32 what the model computes in int64, which many kernels lack.

Each node is narrowed alone, between casts that then cancel. `PROVED` does so only where value ranges prove that nothing
changes. For a runtime without int64, `narrowed` assumes it, and `overflow.py` lists where that is risky.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torch2tfl.ir import OPS, Constant, Graph, Layout, Node, Replacement, Type, Value, current_builder, with_inputs
from torch2tfl.ops import tfl
from torch2tfl.ops.bounds import INT32_RANGE, bounds, within
from torch2tfl.ops.shaping import casted, computed_in
from torch2tfl.transforms.overflow import drop_harmless
from torch2tfl.transforms.rules import RuleSet

HASHING = 2**16  # a factor this large is there to fill 64 bits
_GROWING = (tfl.add, tfl.sub, tfl.mul, tfl.sum, tfl.cumsum, tfl.reduce_prod, tfl.cast, tfl.scatter_nd, tfl.segment_prod)
_ON_INTEGERS = [op for op in OPS.values() if "int32" in op.dtypes and op.layout is not Layout.FIXED]
_ON_INTEGERS = [op for op in _ON_INTEGERS if op not in (tfl.cast, tfl.broadcast_to)]

PROVED = RuleSet()


@PROVED.rule(*_ON_INTEGERS, tfl.reshape, tfl.transpose, tfl.gather, tfl.topk, tfl.arg_max, tfl.arg_min)
def where_it_fits(node: Node) -> Replacement:
    """Keep index arithmetic in int32 while it fits: several int64 kernels are missing, and are slow to work round."""
    operands = node.data
    if not operands or operands[0].dtype != torch.int64 or all(isinstance(x, Constant) for x in operands):
        return None
    if not all(within(bounds(x), INT32_RANGE) for x in (*operands, *node.outputs)):
        return None
    if node.op is tfl.floor_mod and bounds(node.x)[0] == INT32_RANGE[0] and bounds(node.y)[0] < 0:
        return None  # the least int32 modulo -1 traps in the processor
    return computed_in(node, torch.int32)


@PROVED.rule(tfl.gather, tfl.gather_nd)
def int32_index(node: Node) -> Value | None:
    widened = node.index.made_by(tfl.cast)
    if widened and widened.x.dtype == torch.int32:
        return node.again(index=widened.x)
    if isinstance(node.index, Constant) and node.index.dtype == torch.int64 and within(bounds(node.index), INT32_RANGE):
        return node.again(index=casted(node.index, torch.int32))
    return None


def narrowed(graph: Graph, everywhere: bool = False) -> Graph:
    """With int32 inputs and outputs too. What is known to need 64 bits keeps them, and so do state and loops.

    `everywhere` is for a runtime that cannot even cast from int64. It narrows all, or nothing if a constant is too big.
    """
    values = [x for one in graph.nested() for x in (*one.inputs, *one.outputs, *one.state)]
    wide = {x for x in values + [x for node in graph.walk() for x in node.inputs] if x and x.dtype == torch.int64}
    constants = {x: _narrow_constant(x, saturate=everywhere) for x in wide if isinstance(x, Constant)}
    if not wide or (everywhere and not all(constants.values())):
        return graph

    def narrow(x: Value) -> Value:
        """The same numbers in int32, if they are at hand."""
        if x.dtype != torch.int64:
            return x
        if isinstance(x, Constant):
            return (constants[x] if x in constants else _narrow_constant(x, everywhere)) or x
        widening = x.made_by(tfl.cast)
        return widening.x if widening and widening.x.dtype == torch.int32 else x

    rules = RuleSet()

    @rules.rule()
    def assuming_it_fits(node: Node) -> Replacement:
        inputs, widens = [x and narrow(x) for x in node.inputs], any(y.dtype == torch.int64 for y in node.outputs)
        if not everywhere and (node.op.graphs or node.op in (tfl.define, tfl.where)):
            return None
        if (inputs == node.inputs and not widens) or any(x and x.dtype == torch.int64 for x in inputs):
            return None
        if node.op is tfl.cast and widens and node.x.dtype == torch.int32:
            return None
        risky = node.op in _GROWING and widens and not within(bounds(node.out), INT32_RANGE)
        if risky and not everywhere and _needs_64_bits(node):
            return None
        builder = current_builder()
        builder.origin = replace(node.origin, may_wrap=risky)
        if node.op is tfl.cast:
            results: Sequence[Value] = [casted(inputs[0], torch.int32 if widens else node.dtype)]
        else:
            attrs = node.attrs | {name: at_the_boundary(inner) for name, inner in node.subgraphs().items()}
            results = builder.emit(node.op, inputs, attrs, list(map(_in_int32, node.outputs)))
        builder.origin = node.origin
        return [casted(result, like.dtype) for result, like in zip(results, node.outputs, strict=True)]

    def at_the_boundary(old: Graph) -> Graph:
        given, returned = (len(side) - len(old.state) * (not everywhere) for side in (old.inputs, old.outputs))
        inputs = [Value(*_in_int32(x)) if position < given else x for position, x in enumerate(old.inputs)]
        inner = rules(with_inputs(old, inputs, lambda position, x: casted(x, old.inputs[position].dtype)))
        outputs = [narrow(y) if position < returned else y for position, y in enumerate(inner.outputs)]
        state = [constants.get(x) or x if everywhere else x for x in old.state]
        result = replace(inner, outputs=outputs, state=state).pruned()
        drop_harmless(result)
        return result

    return at_the_boundary(graph)


def _in_int32(x: Value) -> Type:
    return Type(x.shape, torch.int32) if x.dtype == torch.int64 else x.type


def _narrow_constant(x: Constant, saturate: bool) -> Constant | None:
    """With `saturate`, the ends of int64 stand for "beyond all others", as those of int32 will."""
    numbers, ends = x.tensor(), torch.iinfo(torch.int64)
    fits = (numbers.int() == numbers) | (((numbers == ends.min) | (numbers == ends.max)) & saturate)
    return Constant.of(numbers.clamp(*INT32_RANGE).int(), x.name) if fits.all() else None


def _needs_64_bits(node: Node) -> bool:
    low, high = bounds(node.out)
    scaling = node.x.made_by(tfl.mul) if node.op is tfl.cast else node if node.op is tfl.mul else None
    factors = [x for x in (scaling.inputs if scaling else []) if isinstance(x, Constant)]
    return low > INT32_RANGE[1] or high < INT32_RANGE[0] or any(max(map(abs, bounds(x))) >= HASHING for x in factors)
