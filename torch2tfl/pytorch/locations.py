"""Where in the user's model something happened: a node of an exported graph, or a frame of a running one."""

import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterable, Mapping
from types import FrameType

import torch
from torch.fx import Node

from torch2tfl.errors import Problem, shown_path
from torch2tfl.ir import Origin

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n {4}(.*))?')
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
PLUMBING = {"torch", "torch2tfl", "sympy", "numpy", "typing_extensions"}


def _operator_name(target: object) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def origin_of(node: Node, outer: Node | None = None) -> Origin:
    """`outer` is the node that runs the nested graph that `node` is in."""
    stack = node.meta.get("nn_module_stack") or (outer and outer.meta.get("nn_module_stack"))
    module = next(reversed(stack.values()))[0] if stack else ""

    def problem(hint: str) -> Problem:
        frames = [frame for n in (outer, node) if n for frame in _FRAME.findall(n.meta.get("stack_trace") or "")]
        frames = [frame for frame in frames if not frame[0].startswith((_TORCH, "<eval_with_key>"))] or frames
        file, line, code = frames[-1] if frames else ("", 0, "")
        return Problem(_operator_name(node.target), hint, module, shown_path(file), int(line), code.strip())

    return Origin(module, problem)


def in_model_code(frame: FrameType) -> bool:
    """Whether the frame is the user's, a model library's, or one of PyTorch's ready-made layers."""
    return _is_users(frame) or _is_layer(frame)


def locate(frames: Iterable[tuple[FrameType, int]], module_paths: Mapping[int, str]) -> Problem:
    """The place in the model of a stack that is given innermost first."""
    # Beyond torch.export is whoever called the converter.
    stack = list(itertools.takewhile(lambda entry: entry[0].f_globals.get("__name__") != "torch.export", frames))
    places = [entry for entry in stack if _is_users(entry[0])] or [entry for entry in stack if _is_layer(entry[0])]
    if not places:
        return Problem("", "")
    owners = (id(frame.f_locals.get("self")) for frame, _ in stack if in_model_code(frame))
    module = next((module_paths[owner] for owner in owners if owner in module_paths), "")
    file, line = places[0][0].f_code.co_filename, places[0][1]
    return Problem("", "", module, shown_path(file), line, linecache.getline(file, line).strip())


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
    if package in sys.stdlib_module_names:  # a user's code.py or test.py has such a name too
        return not frame.f_code.co_filename.startswith((sys.base_prefix, "<frozen"))
    generated = not package or frame.f_code.co_filename.startswith("<eval_with_key>")
    return package not in PLUMBING and not generated


def _is_layer(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__", ""))
    return name.startswith(("torch.nn.modules.", "torch.nn.functional")) and name != "torch.nn.modules.module"
