"""Operators that keep state between calls. They have side effects, so only the serializer adds them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tflite import BuiltinOperator as Code

from torch2tfl.ops.control import run
from torch2tfl.ops.declare import op
from torch2tfl.ops.dtypes import ANY
from torch2tfl.ops.graph import Graph

if TYPE_CHECKING:
    from torch import Tensor


@op(Code.VAR_HANDLE, options=lambda node: ("VarHandleOptions", {"Container": "", "SharedName": node.name}))
def var_handle(*, name: str) -> list[Tensor]:
    return []


@op(Code.READ_VARIABLE, dtypes=ANY)
def read_variable(handle: list[Tensor]) -> Tensor:
    return handle[0]


@op(Code.ASSIGN_VARIABLE, dtypes=ANY)
def assign_variable(handle: list[Tensor], value: Tensor) -> None:
    handle[:] = [value]


@op(Code.CALL_ONCE, options=lambda node: ("CallOnceOptions", {"InitSubgraphIndex": node.body}))
def call_once(*, body: Graph) -> None:
    run(body, [])
