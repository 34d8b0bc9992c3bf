"""Deciding, for each operator called on stand-in tensors, how it becomes TFL operators."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch2tfl.decomps.registry import Rule, rules_for
from torch2tfl.decomps.tracing import folding, mutation
from torch2tfl.decomps.tracing.emptiness import emit_never_empty
from torch2tfl.decomps.tracing.tensor import Traced, narrow_dtype, narrowed, traced, untraced
from torch2tfl.errors import Unsupported
from torch2tfl.ir import NAMESPACE, OPS, Constant, Op
from torch2tfl.ir.sizes import is_symbolic, simplified
from torch2tfl.ops import tfl
from torch2tfl.pytorch.dispatch import map_arguments

DEEPEST = 48  # rules within rules
_NEVER_FOLDED = ("scalar_tensor", "_assert_scalar")  # export asserts that sizes are at least 2, which need not hold
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


CUSTOM_OPS = [declared.custom_op for declared in vars(tfl).values() if isinstance(declared, Op) and not declared.graphs]


class NoRule(Unsupported):
    def __init__(self, op: OpOverload, is_complex: bool = False) -> None:
        super().__init__(f"no rule for {op}")
        self.op, self.is_complex = op, is_complex


@dataclass(frozen=True)
class Traits:
    mutates: bool
    views: bool  # or may, if it is composite
    composite: bool
    foldable: bool


@functools.cache
def traits(op: OpOverload) -> Traits:
    mutates, views, name = op._schema.is_mutable, op.is_view, op.overloadpacket.__name__
    composite = _COMPOSITE in op.py_kernels or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    # In training, batch and instance norm write to their statistics, though their schemas do not say so.
    unrepeatable = torch.Tag.nondeterministic_seeded in op.tags or bool(re.search("empty|(batch|instance)_norm", name))
    return Traits(mutates, views, composite, not (mutates or views or unrepeatable or name in _NEVER_FOLDED))


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where composite operators such as `linear` arrive whole."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.user_rules: list[Rule] = []  # those that have run, for the caller to clear
        self._running: list[tuple[OpOverload, Rule | None]] = []
        self._rules = functools.cache(rules_for)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_arguments(_plain, args, kwargs or {})
        if op.namespace == NAMESPACE:
            declared = OPS[op.overloadpacket.__name__]
            inputs = args[0] if declared.variadic else [*args, *[None] * (len(declared.tensors) - len(args))]
            with self:
                results = emit_never_empty(declared, inputs, **kwargs)
            return results[0] if len(results) == 1 else tuple(results)
        leaves = list(_leaves(args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Traced)]
        is_complex = any(map(_is_complex, leaves))
        if len(self._running) > DEEPEST:
            raise NoRule(op, is_complex)
        rules = self._rules(op, is_complex)
        with self:
            constant = all([isinstance(x.cell.read(), Constant) for x in tensors])  # noqa: C419 - refresh them all
            claimed_by_user = op.namespace != "aten" and rules and not rules[0].builtin
            if constant and traits(op).foldable and not claimed_by_user and not any(map(is_symbolic, leaves)):
                with untraced():
                    if (result := folding.fold(op, args, kwargs, tensors)) is not NotImplemented:
                        return result
            if not ((constant and traits(op).views) or traits(op).mutates):
                args, kwargs = map_arguments(_narrow, args, kwargs)
            for rule in (*rules, None):
                if rule and self._is_running(op, rule):
                    continue
                self._running.append((op, rule))
                try:
                    result = self._apply(rule, op, args, kwargs) if rule else self._fall_back(op, args, kwargs)
                finally:
                    self._running.pop()
                if result is not NotImplemented:
                    self.counts[str(op)] += 1
                    return result
        raise NoRule(op, is_complex)

    def _is_running(self, op: OpOverload, rule: Rule) -> bool:
        """A built-in rule that needs the operator of the user's rule above it gets the built-in one."""
        if rule.builtin or (op, rule) not in self._running:
            return False
        since = self._running[self._running.index((op, rule)) :]
        if any(other and other.builtin for _, other in since):
            return True
        raise Unsupported(
            f"The decomposition {rule.name} calls {op}, which is the operator that it decomposes.\n"
            "Compute it from other operators, or return NotImplemented to leave a call to the built-in rule."
        )

    def _apply(self, rule: Rule, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if rule.builtin:
            return _owned(rule.function(*args, **kwargs), op, args, kwargs)
        self.user_rules.append(rule)
        given = args, kwargs
        if not (traits(op).mutates or traits(op).views):
            given = map_arguments(lambda x: x.cell.copy() if isinstance(x, Traced) else x, args, kwargs)
        try:
            result = rule.function(*_with_defaults(op, given[0]), **given[1])
        except (
            TypeError,
            ValueError,
            LookupError,
            AttributeError,
            NameError,
            AssertionError,
            ArithmeticError,
        ) as error:
            raise Unsupported(f"The decomposition {rule.name} raised {type(error).__name__}: {error}") from error
        return _owned(result, op, args, kwargs)

    def _fall_back(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch's own decompositions."""
        if traits(op).mutates and (result := mutation.mutate(op, args, kwargs)) is not NotImplemented:
            return result
        if self._running.count((op, None)) > 2:  # they go round in a circle
            return NotImplemented
        if traits(op).composite and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if op in decomposition_table:
            return _owned(decomposition_table[op](*args, **kwargs), op, args, kwargs)
        return NotImplemented


def _owned(result: Any, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a rule's result share memory with its input exactly if the operator says so."""
    if result is NotImplemented or traits(op).mutates or (traits(op).views and traits(op).composite):
        return result
    if traits(op).views:
        return mutation.as_view(result, op, args, kwargs)
    if isinstance(result, Tensor):
        return traced(result).cell.copy()
    return tree_map_only(Tensor, lambda x: traced(x).cell.copy(), result)


def _with_defaults(op: OpOverload, args: Any) -> list[Any]:
    """The dispatcher drops trailing arguments that have their default value."""
    return [*args, *(a.default_value for a in op._schema.arguments[len(args) :] if not a.kwarg_only)]


def _leaves(args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    for x in (*args, *kwargs.values()):
        yield from x if isinstance(x, list) else (x,)


def _plain(x: Any) -> Any:
    if isinstance(x, Tensor):
        return traced(x)
    return torch.device("cpu") if isinstance(x, torch.device) else simplified(x)


def _narrow(x: Any) -> Any:
    return narrowed(x) if isinstance(x, Traced) else narrow_dtype(x) if isinstance(x, torch.dtype) else x


def _is_complex(x: Any) -> bool:
    if isinstance(x, Traced):
        return x.cell.is_complex
    return x.is_complex if isinstance(x, torch.dtype) else type(x) is complex
