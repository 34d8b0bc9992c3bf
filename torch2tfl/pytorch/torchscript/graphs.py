"""Copies of TorchScript's graphs, set up as all models are here: on the CPU, in float32, with no fused layers."""

import re
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from torch2tfl.pytorch.claimed_functions import _CLAIMS
from torch2tfl.pytorch.half_weights import HALVES
from torch2tfl.pytorch.torchscript.interception import OUR_NAME
from torch2tfl.pytorch.torchscript.operators import DTYPES, enum_kind, schema_of

# torch's stubs lack most of their methods.
Graph: TypeAlias = Any
Block: TypeAlias = Any
Node: TypeAlias = Any
Value: TypeAlias = Any

MODULE_CALL = "torch2tfl::call"
CLAIMED_CALL = "torch2tfl::claimed"

_FUSED = (
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer_fwd",
    "aten::_nested_tensor_from_mask",
)
_HALF_CODES = [DTYPES.index(dtype) for dtype in HALVES]


def prepared(original: Graph, keep_modules: bool) -> Graph:
    """Functions are inlined. With `keep_modules`, a call of a module's method stays, as does a claimed one."""
    graph = original.copy()
    for node in graph.findAllNodes("prim::CallMethod") if keep_modules else ():
        if _is_module(node.inputsAt(0)):
            _keep_call(graph, node, MODULE_CALL, node.s("name"), list(node.inputs()))
    for node in graph.findAllNodes("prim::CallFunction") if keep_modules else ():
        function, *args = node.inputs()
        name = re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", function.type().annotation_str)
        if claimed_function(name):
            _keep_call(graph, node, CLAIMED_CALL, name, args)
    torch._C._jit_pass_inline_fork_wait(graph)
    torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_inline_fork_wait(graph)
    for node in list(nodes_in(graph)):
        _use_float32(graph, node)
        _avoid_fused_layer(graph, node)
        if (replacement := _replacement(graph, node)) is not None:
            node.output().replaceAllUsesWith(replacement)
            node.destroy()
    return graph


def nodes_in(block: Graph | Block) -> Iterator[Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_in(inner)


def as_function(graph: Graph) -> Any:
    return torch._C._create_function_from_graph(OUR_NAME, graph)


def claimed_function(path: str) -> Any:
    """The library's own function of this dotted name, if it is one that is converted whole."""
    module, _, name = path.rpartition(".")
    is_claimed = any((claim.module, claim.shapes.__name__) == (module, name) for claim in _CLAIMS)
    return getattr(sys.modules.get(module), name, None) if is_claimed else None


def _keep_call(graph: Graph, node: Node, kind: str, name: str, args: list[Value]) -> None:
    """As a kind of node that the inliner does not know."""
    call = graph.create(kind, args).insertBefore(node)
    call.copyMetadata(node)
    call.s_("name", name).output().setType(node.output().type())
    node.replaceAllUsesWith(call)
    node.destroy()


def _is_module(value: Value) -> bool:
    kind = value.type()
    if kind.kind() != "ClassType":
        return kind.kind() == "InterfaceType"
    try:
        torch._C.ConcreteModuleType.from_jit_type(kind)
    except RuntimeError:
        return False
    return True


def _constant(graph: Graph, value: Any, before: Node) -> Value:
    with graph.insert_point_guard(before):
        return graph.insertConstant(value)


def _replacement(graph: Graph, node: Node) -> Value | None:
    if node.kind() == "aten::cuda":
        return node.inputsAt(0)
    if node.kind() in ("prim::Constant", "aten::device") and node.output().type().kind() == "DeviceObjType":
        return _constant(graph, torch.device("cpu"), node)
    if node.kind() == "aten::_nested_tensor_from_mask_left_aligned":  # a condition of the fast path
        return _constant(graph, False, node)
    return None


def _use_float32(graph: Graph, node: Node) -> None:
    if node.kind() == "prim::Constant" and node.hasAttribute("value") and node.kindOf("value") == "t":
        if node.t("value").dtype in HALVES:
            node.t_("value", node.t("value").float()).output().setType(torch._C.TensorType.get())
    elif schema := schema_of(node):
        for at, (argument, value) in enumerate(zip(schema.arguments, node.inputs(), strict=False)):
            if enum_kind(argument) == "ScalarTypeType" and value.toIValue() in _HALF_CODES:
                node.replaceInput(at, _constant(graph, DTYPES.index(torch.float32), node))


def _avoid_fused_layer(graph: Graph, node: Node) -> None:
    """PyTorch's transformer layers test whether they may take a fast path, which zeroes the padded positions."""
    if node.kind() == "prim::If":
        ways = [any(inner.kind() in _FUSED for inner in block.nodes()) for block in node.blocks()]
        if sum(ways) == 1 and _tests_text(condition := node.input()):
            condition.replaceAllUsesWith(_constant(graph, ways[1], condition.node()))


def _tests_text(value: Value, depth: int = 5) -> bool:
    """Those layers keep their reason against the fast path in a string. Any other branch is the user's."""
    operands = value.node().inputs() if depth else ()
    is_length = value.node().kind() == "aten::len"
    return any(one.type().kind() == "StringType" if is_length else _tests_text(one, depth - 1) for one in operands)
