"""Whether two ways can go on as one from a place, and the values that they then go on with."""

import collections
import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, track_tensor_tree
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from torch2tfl.pytorch.decisions.branches import BRANCH
from torch2tfl.pytorch.decisions.recorder import Recorder, plainly
from torch2tfl.pytorch.decisions.variables import Position, Variables
from torch2tfl.pytorch.decisions.ways import Arrival, Decision

_NUMBERS = {SymInt: int, SymFloat: float, SymBool: bool}


@dataclass(frozen=True)
class Leaf:
    """A tensor or a number, as it was at some place. Equal ones need no branch."""

    identity: Hashable
    value: Any = field(compare=False)
    kind: Any = field(compare=False)  # what the other way's must have too, to be joined with it
    sizes: tuple[Any, ...] = field(compare=False, default=())  # as sympy expressions; of an integer, the one value
    strides: tuple[Any, ...] = field(compare=False, default=())
    node: fx.Node | None = field(compare=False, default=None)


def leaf_of(x: Any, recorder: Recorder) -> Leaf:
    if not isinstance(x, Tensor):
        kind = _NUMBERS.get(type(x), type(x))
        identity = x.node._expr if type(x) in _NUMBERS else repr(x)
        return Leaf((kind, identity), x, kind, (_expression(x),) if kind is int else ())
    if type(x) not in (Tensor, FakeTensor, torch.nn.Parameter) or x.layout != torch.strided:
        return Leaf(id(x), x, id(x))
    sizes, strides = (tuple(map(_expression, numbers)) for numbers in (x.shape, x.stride()))
    return Leaf((id(x), x.ndim), x, (x.dtype, x.ndim, recorder.grids.get(x)), sizes, strides, recorder.node_of(x))


@dataclass(frozen=True)
class Meeting:
    """The ways differ only in the `pairs`. It is `exact` if they go on with static shapes and plain numbers."""

    then: Arrival
    otherwise: Arrival
    pairs: dict[Position, tuple[Leaf, Leaf]]

    @property
    def is_exact(self) -> bool:
        """A weight that is chosen by a branch is no constant any more, and makes its layer slow."""
        return all(
            isinstance(a.value, Tensor)
            and None not in self.sizes(a, b)
            and not any(isinstance(one.value, torch.nn.Parameter) for one in (a, b))
            for a, b in self.pairs.values()
        )

    @property
    def has_flags(self) -> bool:
        """`flag is True` cannot be followed for a flag that comes out of a branch."""
        return any(a.kind is bool for a, _ in self.pairs.values())

    def sizes(self, a: Leaf, b: Leaf) -> list[Any]:
        """None where they differ. In the way where n is 0, a size of 0 is n."""
        first, second = self.then.facts.replacements, self.otherwise.facts.replacements
        return [
            x if x.xreplace(second) == y else y if y.xreplace(first) == x else None
            for x, y in zip(a.sizes, b.sizes, strict=True)
        ]


def meeting(then: Arrival, otherwise: Arrival, variables: Variables) -> Meeting | None:
    pairs = {}
    for name in then.variables | otherwise.variables:
        a, b = (way.variables.get(name) or variables.untouched(name) for way in (then, otherwise))
        if a is None or b is None or a.structure != b.structure:
            return None
        for position, (x, y) in enumerate(zip(a.leaves, b.leaves, strict=True)):
            if x.kind != y.kind:
                return None
            if x != y:
                pairs[name, position] = x, y
    return Meeting(then, otherwise, pairs)


def join(decision: Decision, met: Meeting, recorder: Recorder) -> tuple[list[fx.Node], dict[Position, Any]]:
    """Adds the `branch` node, which comes first, and those that unpack it. Returns these and its results."""
    pairs = list(dict.fromkeys(met.pairs.values()))
    operands = [[one.node or recorder.argument(one.value) for one in side] for side in zip(*pairs, strict=True)]
    recorder.knowledge.restore(decision.facts)
    with untraced(recorder):
        results = {pair: _result(*pair, met, recorder.knowledge.env) for pair in pairs}
    for (one, _), result in results.items():
        recorder.share_grid(one.value, result)
    nodes = add_branch(decision, operands or [[], []], list(results.values()), recorder)
    return nodes, {position: results[pair] for position, pair in met.pairs.items()}


@contextlib.contextmanager
def untraced(recorder: Recorder) -> Iterator[None]:
    with plainly(), disable_proxy_modes_tracing(), recorder.knowledge.env.ignore_fresh_unbacked_symbols():
        yield


def add_branch(decision: Decision, operands: list[list[Any]], results: list[Any], recorder: Recorder) -> list[fx.Node]:
    tracer = recorder.tracer
    last, tracer.module_stack = recorder.last_node(), collections.OrderedDict(decision.modules)
    node = tracer.create_node("call_function", BRANCH, (decision.sources, *operands), {})
    with plainly():
        track_tensor_tree(results, tracer.proxy(node), constant=None, tracer=tracer)
    place = decision.place
    node.meta["stack_trace"] = f'File "{place.file}", line {place.line}, in forward\n    {place.code}'
    return recorder.nodes_after(last)


def _result(a: Leaf, b: Leaf, met: Meeting, env: Any) -> Any:
    if not isinstance(a.value, Tensor) and a.kind is not int:
        return env.create_unbacked_symbool() if a.kind is bool else env.create_unbacked_symfloat()
    sizes = []
    for size, x, y in zip(met.sizes(a, b), a.sizes, b.sizes, strict=True):
        if size is None:
            bounds = _bounds(x, met.then) | _bounds(y, met.otherwise)
            sizes.append(number := env.create_unbacked_symint())
            low = max(bounds.lower, 0) if isinstance(a.value, Tensor) else bounds.lower
            env.constrain_symbol_range(number.node.expr, low, bounds.upper)
        else:  # a new object, since export knows a size by the tensor that it first saw it on
            hint = None if free_unbacked_symbols(size) else int(size.xreplace(env.backed_var_to_val))
            sizes.append(env.create_symintnode(size, hint=hint))
    if a.kind is int:
        return sizes[0]
    # Whether a later `reshape` or `contiguous` copies depends on the strides.
    if a.strides == b.strides and a.sizes == b.sizes and all(one.is_Integer for one in (*a.strides, *a.sizes)):
        return torch.empty_strided(sizes, list(map(int, a.strides)), dtype=a.value.dtype)
    return torch.empty(sizes, dtype=a.value.dtype)


def _bounds(size: Any, arrival: Arrival) -> ValueRanges[Any]:
    return bound_sympy(size, {symbol: arrival.facts.ranges[symbol] for symbol in size.free_symbols})


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SymInt) else sympy.Integer(number)
