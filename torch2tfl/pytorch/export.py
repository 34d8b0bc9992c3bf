"""The call of torch.export, and what it learns about sizes. It uses export's private parts."""

import contextlib
import dataclasses
import functools
import inspect
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import Parameter
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimConstraints, ShapeEnv, ShapeGuardPythonPrinter

from torch2tfl.errors import Problem
from torch2tfl.pytorch import ao, decisions
from torch2tfl.pytorch.export_patches import export_patches
from torch2tfl.pytorch.export_shortcuts import export_shortcuts
from torch2tfl.pytorch.forward_monitor import Changes, monitored
from torch2tfl.pytorch.holders import Owner
from torch2tfl.pytorch.locations import in_model_code, locate
from torch2tfl.pytorch.module_casts import module_casts
from torch2tfl.pytorch.module_state import in_eval_mode
from torch2tfl.pytorch.vmap_patches import vmap_patches

aten = torch.ops.aten
NOWHERE = Problem("", "")
_CHECKS = "torch2tfl_checks"


@dataclass(frozen=True)
class _Origin:
    """Where a guard arose. It rides in the field that torch.export leaves empty for the user's line."""

    place: Problem
    inside_operator: bool


def export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[ExportedProgram, Changes]:
    """The program, and what `forward` changed. Only a model that export rejects pays for following its decisions."""
    with contextlib.suppress(Exception):  # if it is no matter of a decision, it comes again
        return _export(module, args, kwargs, dynamic_shapes, with_decisions=False)
    return _export(module, args, kwargs, dynamic_shapes, with_decisions=True)


def unmade_checks(program: ExportedProgram) -> list[Problem]:
    """Where the model raises on some values, and the program goes on."""
    return list(program.graph_module.meta.get(_CHECKS, ()))


def _export(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any, with_decisions: bool
) -> tuple[ExportedProgram, Changes]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(in_eval_mode(module, Owner.USER))
        stack.enter_context(export_patches())
        stack.enter_context(export_shortcuts())
        stack.enter_context(vmap_patches())
        stack.enter_context(module_casts())
        stack.enter_context(_quiet())
        stack.enter_context(_called(module))
        grids = stack.enter_context(ao.as_floats(module))
        changes = stack.enter_context(monitored(module))
        checks = stack.enter_context(decisions.following_decisions(module, changes, grids)) if with_decisions else []
        if dynamic_shapes is not None:
            stack.enter_context(_guard_origins(module))
            # The solver only words export's suggested fixes, and fails on some guards after the graph is complete.
            stack.enter_context(mock.patch.object(DimConstraints, "solve", lambda _: None))
            _spell_out_keywords(module, kwargs)
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    program.graph_module.meta[_CHECKS] = checks
    return program, changes


def guards_of(program: ExportedProgram) -> dict[str, Problem]:
    """The conditions on input sizes under which the program holds, as Python text, each with the line that made it."""
    found = dict.fromkeys(program._guards_code, NOWHERE)
    if (env := _shape_env(program)) is None:
        return found
    printer = ShapeGuardPythonPrinter(env.var_to_sources, lambda source: source.name, env.var_to_sources)
    squeezed = {
        size.node.expr
        for node in program.graph.nodes
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_)
        for size in node.args[0].meta["val"].shape
        if isinstance(size, torch.SymInt)
    }
    for guard in env.guards:
        origin = guard.sloc.maybe_user_loc
        if not isinstance(origin, _Origin) or not all(map(env.var_to_sources.get, guard.expr.free_symbols)):
            continue
        code = printer.doprint(guard.expr)
        # Inside an operator, `!=` only picks strides or a shortcut, and the graph holds that operator whole.
        # Squeezing is the exception: there it decides the rank.
        if isinstance(guard.expr, sympy.Ne) and origin.inside_operator:
            difference = env.replace(guard.expr.lhs - guard.expr.rhs)
            if difference + 1 not in squeezed:
                found.pop(code, None)
        if code in found:
            found[code] = origin.place
    return found


def declared_names(program: ExportedProgram) -> dict[str, str]:
    """The names of the `Dim`s that a program was exported with, by axis. A saved program has lost them."""
    env = _shape_env(program)
    return dict(env.source_name_to_debug_name) if env else {}


def fixing_places(program: ExportedProgram) -> dict[str, Problem]:
    """For each input axis that export replaced by something else, the line that caused it."""
    if (env := _shape_env(program)) is None:
        return {}
    places = {}
    for source, symbol in env.source_to_var.items():
        # A size may be fixed through another that it was found equal to.
        equal = [guard.expr.free_symbols for guard in env.guards if isinstance(guard.expr, sympy.Eq)]
        related = {symbol}.union(*(symbols for symbols in equal if symbol in symbols))
        slocs = [sloc for replaced, sloc in env.replacements_slocs.items() if replaced in related]
        if slocs and isinstance(origin := slocs[-1].maybe_user_loc, _Origin):
            places[source] = origin.place
    return places


def _shape_env(program: ExportedProgram) -> Any:
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: Iterator[Any] = (size for value in values if isinstance(value, torch.Tensor) for size in value.shape)
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


def _spell_out_keywords(module: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    """Torch 2.13 cannot match dynamic shapes with arguments that `**kwargs` gathers."""
    signature = inspect.signature(module.forward)
    if gathered := [Parameter(name, Parameter.KEYWORD_ONLY) for name in kwargs if name not in signature.parameters]:
        declared = [parameter for parameter in signature.parameters.values() if parameter.kind != Parameter.VAR_KEYWORD]
        forward: Any = functools.partial(module.forward)
        forward.__signature__ = signature.replace(parameters=declared + gathered)
        module.forward = forward


def _called(module: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Export interprets a GraphModule, and so would pass by all that wraps its `_call_impl`."""
    if not isinstance(module, torch.fx.GraphModule):
        return contextlib.nullcontext()
    run = torch.fx.Interpreter.run
    vars(module).setdefault("_call_impl", lambda *args: run(torch.fx.Interpreter(module), *args))

    def interpreted(interpreter: torch.fx.Interpreter, *args: Any, **kwargs: Any) -> Any:
        return module._call_impl(*args) if interpreter.module is module else run(interpreter, *args, **kwargs)

    return mock.patch.object(torch.fx.Interpreter, "run", interpreted)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Export logs, warns and prints partial graphs on its way to an exception that says the same."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _guard_origins(module: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Export notes only the innermost frame of a guard, which is usually in PyTorch itself."""
    original = ShapeEnv._get_sloc
    paths = {id(submodule): path for path, submodule in module.named_modules()}

    def with_origin(env: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
        frames: list[tuple[FrameType, int]] = list(traceback.walk_stack(sys._getframe(1)))
        inside_operator = False
        for frame, _ in frames:
            if in_model_code(frame):
                break
            inside_operator |= frame.f_code.co_name in ("__torch_function__", "__torch_dispatch__")
        origin: Any = _Origin(locate(frames, paths), inside_operator)
        return dataclasses.replace(original(env, *args, **kwargs), maybe_user_loc=origin)

    return mock.patch.object(ShapeEnv, "_get_sloc", with_origin)
