"""Where in the user's model an exported node came from."""

import os
import re

import torch
from torch.fx import Node

from torch2tfl.errors import Problem, shown_path
from torch2tfl.ops.graph import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n {4}(.*))?')
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def operator_name(target: object) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def origin_of(node: Node, outer: Node | None = None) -> Origin:
    """`outer` is the node that runs the nested graph that `node` is in."""
    stack = node.meta.get("nn_module_stack") or (outer and outer.meta.get("nn_module_stack"))
    module = next(reversed(stack.values()))[0] if stack else ""

    def problem(hint: str) -> Problem:
        frames = [frame for n in (outer, node) if n for frame in _FRAME.findall(n.meta.get("stack_trace") or "")]
        frames = [frame for frame in frames if not frame[0].startswith((_TORCH, "<eval_with_key>"))] or frames
        file, line, code = frames[-1] if frames else ("", 0, "")
        return Problem(operator_name(node.target), hint, module, shown_path(file), int(line), code.strip())

    return Origin(module, problem)
