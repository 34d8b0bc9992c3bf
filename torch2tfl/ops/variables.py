"""Operators that keep state between calls. They have side effects, so only the serializer adds them."""

from __future__ import annotations

from typing import Any

from tflite import BuiltinOperator as Code

from torch2tfl.ir import Node, op
from torch2tfl.ir.declaration import Index, Result, Subgraph
from torch2tfl.ir.dtypes import ANY
from torch2tfl.ir.lazy import Tensor, torch

RESOURCE: Any = "resource"  # the dtype of a variable's handle


def _nothing(node: Node) -> list[Result]:
    return []


@op(
    Code.VAR_HANDLE,
    result=lambda node: ((), RESOURCE),
    options=lambda node: ("VarHandleOptions", {"Container": "", "SharedName": node.name}),
)
def var_handle(*, name: str) -> Tensor:
    return torch.empty(0)


@op(Code.READ_VARIABLE, dtypes=ANY)
def read_variable(handle: Index) -> Tensor:
    return handle


@op(Code.ASSIGN_VARIABLE, result=_nothing, dtypes=ANY)
def assign_variable(handle: Index, value: Tensor) -> None:
    handle.data = value


@op(Code.CALL_ONCE, result=_nothing, options=lambda node: ("CallOnceOptions", {"InitSubgraphIndex": node.body}))
def call_once(*, body: Subgraph) -> None:
    body([])
