"""The values of an exported graph's nodes during the walk. Those of one way of a decision are not seen outside it."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch2tfl.decomps import higher_order
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.decomps.tracing.tensor import traced
from torch2tfl.errors import Unsupported
from torch2tfl.ir import current_builder
from torch2tfl.ir.sizes import is_symbolic, simplified
from torch2tfl.pytorch.decisions import Loop, branch_of, sources_of, way_of


class _Arithmetic(PythonReferenceAnalysis):
    @staticmethod
    def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
        return math.trunc(x)


@dataclass(frozen=True)
class Scope:
    ways: Mapping[int | None, list[fx.Node]]
    compute: Callable[[fx.Node, "Scope"], Any]
    values: dict[fx.Node, Any]
    numbers: dict[sympy.Symbol, Any]  # ours for export's symbols; a tensor for one that is the item of a boolean
    has_decisions: bool
    is_outermost: bool = True

    @staticmethod
    def of(graph: fx.Graph, arguments: Sequence[Any], compute: Any, numbers: Mapping[sympy.Symbol, Any]) -> "Scope":
        ways = collections.defaultdict(list)
        for node in graph.nodes:
            if node.op in ("get_attr", "call_function"):
                ways[way_of(node)].append(node)
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        return Scope(ways, compute, values, dict(numbers), any(map(branch_of, ways[None])))

    def run(self, way: int | None) -> None:
        for node in self.ways[way]:
            self._compute(node)

    def read(self, node: fx.Node) -> Any:
        """A node from elsewhere is computed here. Export shares those of sizes among all ways."""
        if node not in self.values:
            like: Any = node.meta.get("val")
            if is_symbolic(like) and like.node._expr.free_symbols <= self.numbers.keys():
                return self._number(like.node._expr)
            if branch_of(node) or (isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable):
                raise Unsupported(
                    "A tensor from one way of a decision is kept where the other way finds it, as in a cache."
                )
            origin = current_builder().origin
            self._compute(node)
            current_builder().origin = origin
        return self.values[node]

    def branch(self, node: fx.Node) -> Sequence[Any]:
        branch, origin = branch_of(node), current_builder().origin
        assert branch
        if isinstance(branch, Loop):
            return self._loop(node, branch)

        def side(way: int, results: Any) -> Callable[[], Any]:
            def run() -> Any:
                scope = replace(self, values=dict(self.values), numbers=dict(self.numbers), is_outermost=False)
                scope.run(way)
                ends = fx.node.map_arg(results, scope.read)
                current_builder().origin = origin
                return ends

            return run

        ways = side(branch.then, node.args[1]), side(branch.otherwise, node.args[2])
        return higher_order.either(self._condition(branch.condition), *ways)

    def _loop(self, node: fx.Node, loop: Loop) -> Sequence[Any]:
        origin, (entry, *rest) = current_builder().origin, self.ways[loop.body]

        def one_round(*carried: Any) -> Any:
            scope = replace(self, values=self.values | {entry: carried}, numbers=dict(self.numbers), is_outermost=False)
            for one in rest:
                scope._compute(one)
            ends = fx.node.map_arg(node.args[2], scope.read)
            current_builder().origin = origin
            return ends

        start: Any = fx.node.map_arg(node.args[1], self.read)
        return higher_order.rounds(one_round, start, loop.writes)

    def _compute(self, node: fx.Node) -> None:
        self.values[node] = value = self.compute(node, self)
        for symbol, axis in sources_of(node) if self.has_decisions else ():
            if axis is not None:
                self.numbers.setdefault(symbol, value.shape[axis])
            elif isinstance(node.meta["val"], torch.SymBool) and node.all_input_nodes:
                self.numbers.setdefault(symbol, traced(self.read(node.all_input_nodes[0])).cell.copy())
            else:
                self.numbers.setdefault(symbol, value)

    def _condition(self, expr: Any) -> Any:
        if isinstance(expr, sympy.Eq) and expr.rhs == 1 and isinstance(self.numbers.get(expr.lhs), Tensor):
            return self.numbers[expr.lhs]
        return self._number(expr)

    def _number(self, expr: Any) -> Any:
        numbers = {symbol: self.numbers[symbol] for symbol in expr.free_symbols}
        numbers = {symbol: item(x.int(), 0, 1) if isinstance(x, Tensor) else x for symbol, x in numbers.items()}
        return simplified(sympy_interp(_Arithmetic, numbers, expr))
