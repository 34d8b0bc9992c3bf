"""Holding each lowering against what export recorded for its node: shape, dtype, and which tensors share memory."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch2tfl.decomps.registry import Rule
from torch2tfl.decomps.tracing.symbols import Symbols
from torch2tfl.decomps.tracing.tensor import Traced, narrow_dtype, traced
from torch2tfl.decomps.tracing.tracer import traits
from torch2tfl.errors import Unsupported
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.ir.sizes import ceil_div, expression, is_symbolic, simplified, static

aten = torch.ops.aten
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.unsafe_split.Tensor)
_DROPOUTS = [op.default for op in (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)]


class Checker:
    def __init__(self, program: ExportedProgram, examples: Mapping[sympy.Symbol, int], symbols: Symbols) -> None:
        self.ranges, self.examples, self.symbols = program.range_constraints, examples, symbols
        graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
        targets = {node.target for graph in graphs for node in graph.nodes}
        self.mutates = any(isinstance(target, OpOverload) and target._schema.is_mutable for target in targets)
        self._theirs = functools.cache(lambda expr: expr.xreplace(examples))
        self._ours = functools.cache(  # doit: PyTorch leaves such terms as Max(2, 3) standing
            lambda expr: sympy.sympify(expr.xreplace({s: symbols.examples[s] for s in symbols.names})).doit()
        )

    def check(self, node: fx.Node, args: Any, result: Any, user_rules: list[Rule]) -> Any:
        like = node.meta.get("val")
        if isinstance(like, torch.SymInt) and node.target in (aten.item.default, aten._local_scalar_dense.default):
            self._copy_range(like, result)
        if not isinstance(like, (Tensor, list, tuple)):
            return result
        # A rule may give None for a result that nothing reads, such as one kept for the backward pass.
        read = {0} if isinstance(like, Tensor) else {user.args[-1] for user in node.users if user.users}
        both = enumerate(zip(_listed(result), _listed(like), strict=False))
        pairs = [pair for position, pair in both if pair[0] is not None or position in read]
        if len(_listed(result)) != len(_listed(like)) or not all(self._agrees(*pair) for pair in pairs):
            names = " and ".join(dict.fromkeys(rule.name for rule in user_rules))
            culprit = f"The decomposition {names}" if names else "The lowering"
            advice = "" if names else "\nThis is a bug in torch2tfl. Please report it."
            raise Unsupported(f"{culprit} returned {_describe(result)}, where PyTorch gives {_describe(like)}.{advice}")
        if not (self.mutates and isinstance(node.target, OpOverload)) or traits(node.target).mutates:
            return result
        if node.target in _DROPOUTS and not (args[1] and args[2]):
            return args[0]  # as in eager PyTorch, though torch 2.13 exports a copy
        shared = [self._share_as_eager(node, args, x, i) for i, x in enumerate(_listed(result))]
        return shared[0] if isinstance(like, Tensor) else shared

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The node's own call, unless it splits a dynamic axis: export knows into how many parts, and guards that."""
        if node.target in _SPLITS:
            x, amount, dim = (*args, kwargs.get("dim", 0))[:3]
            if not static(x.shape[dim], amount):
                length = ceil_div(x.shape[dim], amount) if node.target is aten.chunk.default else amount
                others = len(node.meta["val"]) - 1
                return x.split_with_sizes([*[length] * others, x.shape[dim] - length * others], dim)
        return node.target(*self._completed(node, args), **kwargs)  # type: ignore[operator]

    def _completed(self, node: fx.Node, args: Any) -> Any:
        """The arguments, with what depends on the strides or the precision that only export's tensors have."""
        if node.target in (aten.as_strided.default, aten.as_strided_.default, aten.as_strided_copy.default):
            return self._on_storage(node, args)
        if node.target is aten.rms_norm.default and node.meta["val"].dtype == torch.float64 and not node.kwargs:
            x, shape, weight, eps = (*args, None, None)[:4]
            return x, shape, weight, torch.finfo(torch.float64).eps if eps is None else eps
        return args

    def _on_storage(self, node: fx.Node, args: Any) -> Any:
        """`as_strided` speaks of memory. Give it the base tensor, with its axes in the order that they lie there."""
        x, (size, stride, offset) = args[0], (*args, None)[1:4]
        source: Any = node.args[0]
        offset = source.meta["val"].storage_offset() if offset is None else offset
        while isinstance(source.target, OpOverload) and _share(source.meta["val"], source.all_input_nodes[:1]):
            source = source.all_input_nodes[0]
        cell, base = traced(x).cell.base, source.meta["val"]
        if source.op == "placeholder":
            offset -= base.storage_offset()
        order = sorted(range(base.ndim), key=lambda axis: -self.example(base.stride(axis)))
        return Traced(cell).permute(order), size, stride, offset

    def example(self, number: Any) -> Any:
        """A value that one of export's numbers may have."""
        if not is_symbolic(number):
            return number
        value = self._theirs(number.node.expr)
        value = value.xreplace(dict.fromkeys(value.free_symbols, 2)) if hasattr(value, "free_symbols") else value
        return number.node.pytype(value)

    def translate(self, size: Any, numbers: Mapping[sympy.Symbol, Any]) -> Any:
        """One of export's sizes, in our symbols."""
        if is_symbolic(size) and size.node.expr.free_symbols <= numbers.keys():
            return simplified(sympy_interp(PythonReferenceAnalysis, dict(numbers), size.node.expr))
        return self.example(size)

    def _agrees(self, x: Any, like: Any) -> bool:
        if not isinstance(like, Tensor):
            return True
        if not isinstance(x, Tensor) or narrow_dtype(x.dtype) != narrow_dtype(like.dtype) or x.ndim != like.ndim:
            return False
        for ours, theirs in zip(x.shape, like.shape, strict=True):
            ours = self._ours(expression(ours)) if is_symbolic(ours) else ours
            theirs = self._theirs(theirs.node.expr) if isinstance(theirs, torch.SymInt) else theirs
            if ours != theirs and not any(getattr(size, "free_symbols", ()) for size in (ours, theirs)):
                return False
        return True

    def _copy_range(self, like: torch.SymInt, number: Any) -> None:
        """What `torch._check` has said of an item. A least value of 2 may be export's own assumption."""
        bounds = self.ranges.get(like.node.expr)
        if bounds and is_symbolic(number) and expression(number).is_Symbol:
            low, high = (int(bound) if bound.is_Integer else None for bound in (bounds.lower, bounds.upper))
            self.symbols.limit(number, low and min(low, 1), high)

    def _share_as_eager(self, node: fx.Node, args: Any, x: Any, position: int) -> Any:
        """Whether `reshape` or `contiguous` copies depends on strides, which only export's tensors have."""
        if not isinstance(x, Tensor) or not args or not traits(node.target).composite:
            return x
        if torch._C._functorch.is_batchedtensor(x):  # under vmap, tensors show no memory
            return x
        sources = [source for source in tree_leaves(args) if isinstance(source, Traced)]
        ours = any(traced(x).cell.memory is source.cell.memory for source in sources)
        theirs = _share(_listed(node.meta["val"])[position], node.all_input_nodes)
        if ours and not theirs:  # a saved program has lost which of its tensors share memory
            fakes = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
                again = node.target(*fakes[0], **fakes[1])  # type: ignore[operator]
            return x if _share(_listed(again)[position], node.all_input_nodes) else traced(x).cell.copy()
        if theirs and not ours:
            for tensor in (x, *sources):
                traced(tensor).cell.memory.read_only = True
        return x


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _share(x: Tensor, nodes: list[fx.Node]) -> bool:
    others = (other for node in nodes for other in _listed(node.meta.get("val")) if isinstance(other, Tensor))
    return any(x.untyped_storage()._cdata == other.untyped_storage()._cdata for other in others)


def _describe(result: Any) -> str:
    parts = [f"{dtype_name(x.dtype)}{list(x.shape)}" if isinstance(x, Tensor) else repr(x) for x in _listed(result)]
    return ", ".join(parts)
