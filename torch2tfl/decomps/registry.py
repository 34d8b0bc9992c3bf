"""The decomposition table."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

aten = torch.ops.aten

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Any]
    order: int
    builtin: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__qualname__", repr(self.function))


Table = dict[OpOverload | OpOverloadPacket, list[Rule]]
TABLE: Table = {}
COMPLEX_TABLE: Table = {}  # built-in rules for calls that have a complex argument
NAMED_TABLE: dict[str, list[Rule]] = {}  # built-in rules for operators of packages that may not be imported yet
_order = itertools.count()


def register_decomp(*ops: Any) -> Callable[[Function], Function]:
    """Register a function that computes an operator from other torch operators.

    Each of `ops` is an overload (`aten.add.Tensor`), a whole packet (`aten.add`), a `torch.library.custom_op`, or a
    list of these. The function takes the operator's arguments. The latest registration wins, and one that returns
    `NotImplemented` passes the call on to the one before.
    """
    return _registrar(TABLE, ops)


def register_complex(*ops: Any) -> Callable[[Function], Function]:
    return _registrar(COMPLEX_TABLE, ops)


def register_by_name(name: str) -> Callable[[Function], Function]:
    """`name` is as in "torchvision::nms"."""

    def register(function: Function) -> Function:
        NAMED_TABLE.setdefault(name, []).append(Rule(function, next(_order), builtin=True))
        return function

    return register


def rules_for(op: OpOverload, is_complex: bool = False) -> list[Rule]:
    """The rules that may convert a call, the latest first."""
    keys = [op] if any(argument.is_out for argument in op._schema.arguments) else [op, op.overloadpacket]
    rules = [rule for key in keys for rule in TABLE.get(key, ()) if not (is_complex and rule.builtin)]
    if is_complex:
        rules += [rule for key in keys for rule in COMPLEX_TABLE.get(key, ())]
    else:
        rules += NAMED_TABLE.get(op.name(), ())
    return sorted(rules, key=lambda rule: -rule.order)


def _registrar(table: Table, ops: Any) -> Callable[[Function], Function]:
    keys = list(_operators(ops))
    if not keys:
        raise TypeError("register_decomp needs an operator, such as torch.ops.aten.gelu")

    def register(function: Function) -> Function:
        builtin = (getattr(function, "__module__", None) or "").startswith(f"{__package__}.")
        rule = Rule(function, next(_order), builtin)
        for key in keys:
            table.setdefault(key, []).append(rule)
        return function

    return register


def _operators(ops: Any) -> Iterator[OpOverload | OpOverloadPacket]:
    for op in ops:
        op = getattr(op, "_opoverload", op) if not isinstance(op, OpOverloadPacket) else op
        if isinstance(op, (list, tuple)):
            yield from _operators(op)
        elif isinstance(op, (OpOverload, OpOverloadPacket)):
            yield op
        else:
            raise TypeError(f"register_decomp takes operators such as torch.ops.aten.gelu, not {op!r}")
