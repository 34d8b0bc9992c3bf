"""From a module and its example inputs to an exported program, with the names and sizes of what goes in and out."""

import contextlib
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch2tfl.capture import diagnosis, dynamic_shapes
from torch2tfl.capture.dynamic_shapes import Request, Slot
from torch2tfl.capture.exportable import Arguments, Exportable, name_of, parameter_names
from torch2tfl.capture.size_limits import SizeLimits
from torch2tfl.capture.specialised import Specialised
from torch2tfl.errors import ConversionError, Unsupported
from torch2tfl.fileformat.metadata import DynamicSize, Interface, Tree
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.pytorch import ao, export, in_eval_mode, pytrees, replace_tensors
from torch2tfl.pytorch.dataclass_nodes import as_nodes
from torch2tfl.pytorch.forward_monitor import Changes
from torch2tfl.pytorch.numpy_patches import numpy_patches, reach_for

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    interface: Interface
    symbols: dict[sympy.Symbol, DynamicSize]
    notices: list[str]


def capture(source: Exportable, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any = None) -> Captured:
    if isinstance(source, ExportedProgram):
        if shapes is not None:
            raise ConversionError("an ExportedProgram's dynamic sizes are set. Give dynamic_shapes to torch.export.")
        return _describe(source, source, {}, [])

    _check_arguments(source, args, kwargs)
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        try:
            shapes = shapes.dynamic_shapes(source, args, kwargs)
        except ValueError as error:
            raise ConversionError(f"dynamic_shapes does not fit the example inputs: {error}") from error
    distinct_args, distinct_kwargs = _blanks(args, kwargs, {})
    asked = dynamic_shapes.requests(source, distinct_args, distinct_kwargs, shapes) if shapes else {}
    failures = []
    for lengths in dynamic_shapes.attempts(asked):
        try:
            return _export(source, (args, kwargs), asked, lengths)
        except Exception as error:
            failures.append(error)
            if diagnosis.depends_on_values(error):
                break
    raise _explain(failures, source, args, kwargs, enlarged=any(request.example < 2 for request in asked.values()))


class _ExportFailed(Exception):
    """Its cause is what torch.export raised."""


def _check_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name, signature = name_of(module), inspect.signature(module.forward)
    takes = f"{name}.forward takes ({', '.join(signature.parameters)})"
    if signature.parameters and not args and not kwargs:
        raise ConversionError(f"no example input: {takes}. Give one, as in convert(model, (torch.randn(1, 3, 8, 8),)).")
    if len(args) > 1 and not kwargs and all(isinstance(arg, int) for arg in args):
        raise ConversionError(f"{args} is a shape. Give an example tensor, as in convert(model, torch.randn{args}).")
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ConversionError(f"the example inputs do not fit: {takes}, and the call has a fault: {error}") from None
    arguments = dict(zip(parameter_names(module, len(args)), args, strict=False)) | kwargs
    for path, value in pytrees.by_path(arguments).items():
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
            raise ConversionError(f"input {path[0]} is sparse or nested, and a file takes only dense tensors")
        if not isinstance(value, torch.Tensor | int | float | str | None):
            hint = "Give tensors, numbers or strings, in tuples, lists, dicts or dataclasses"
            if isinstance(value, np.ndarray):
                hint = "Give a tensor, as torch.from_numpy makes"
            raise ConversionError(f"input {path[0]} holds a value of type {type(value).__name__}. {hint}.")


def _blanks(args: tuple[Any, ...], kwargs: dict[str, Any], lengths: Mapping[Slot, int]) -> Any:
    """The arguments with a new tensor for each: export reads no values, marks its inputs, and merges identical ones."""
    leaves, spec = pytrees.flatten((args, kwargs))
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    for i, at in enumerate(tensors):
        shape = [lengths.get((i, axis), length) for axis, length in enumerate(leaves[at].shape)]
        leaves[at] = torch.empty(shape, dtype=leaves[at].dtype)
    return pytrees.unflatten(leaves, spec)


def _export(module: nn.Module, example: Arguments, asked: Mapping[Slot, Request], lengths: dict[Slot, int]) -> Captured:
    """A model that leaves tensors in its attributes for the next call is exported again, with these as buffers."""

    def described(program: ExportedProgram, changes: Changes) -> Captured:
        notices = ao.observer_notices(module)
        if changes.holders:  # few models do, and the others need not wait for these imports
            from torch2tfl.capture import python_state

            notices[:0] = python_state.check(module, example, changes)
        return _describe(module, program, {slot: asked[slot] for slot in lengths}, notices)

    program, changes = _trace(module, example, lengths)
    if not changes.stored:
        return described(program, changes)
    from torch2tfl.capture import attribute_state

    if variables := attribute_state.find(module, example, changes, list(program.constants.values())):
        try:
            with attribute_state.as_buffers(module, variables):
                return described(*_trace(module, example, lengths))
        except _ExportFailed as failure:
            if not isinstance(failure.__cause__, attribute_state.StateChangesForm):
                raise
    return described(program, changes)


def _trace(
    module: nn.Module, example: Arguments, lengths: dict[Slot, int], numpy_failure: Exception | None = None
) -> tuple[ExportedProgram, Changes]:
    """NumPy is patched only for a model that turns out to need it."""
    args, kwargs = as_nodes(_blanks(*example, lengths))
    # Every dynamic axis is exported as Dim.AUTO, and SizeLimits holds the result against what was declared. With a
    # named Dim, export would refuse over guards that only concern strides, and not say which line fixed a size.
    shapes = torch.export.ShapesCollection()
    for i, tensor in enumerate(leaf for leaf in pytrees.flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)):
        shapes[tensor] = {axis: Dim.AUTO for position, axis in lengths if position == i}
    try:
        with numpy_patches(numpy_failure) if numpy_failure else contextlib.nullcontext():
            return export.export(module, args, kwargs, shapes if lengths else None)
    except Exception as error:
        if reach_for(error) <= reach_for(numpy_failure):
            raise _ExportFailed(str(error)) from error
        numpy_failure = error
    return _trace(module, example, lengths, numpy_failure)


def _explain(failures: Sequence[Exception], module: nn.Module, args: Any, kwargs: Any, enlarged: bool) -> Exception:
    first, name = failures[0], name_of(module)
    error = first.__cause__
    if not isinstance(first, _ExportFailed) or not isinstance(error, Exception):
        return first
    refusal = diagnosis.export_failure(error, module, name)
    if isinstance(error, Unsupported):
        refusal = diagnosis.refusal(f"{name} has a step that cannot be followed", refusal.problems[0], str(error))
    if not diagnosis.depends_on_values(error):
        leaves, spec = pytrees.flatten((args, kwargs))
        args, kwargs = pytrees.unflatten([x.detach().clone() if torch.is_tensor(x) else x for x in leaves], spec)
        try:
            with in_eval_mode(module):
                replace_tensors(module, torch.clone, parameters=True)
                module(*args, **kwargs)
        except Exception as eager_error:
            error, refusal = eager_error, diagnosis.rejection(eager_error, module, name, leaves)
        else:
            if enlarged and refusal.problems[0].file and not isinstance(error, Unsupported):
                (problem,) = refusal.problems
                hint = f"{problem.hint}\nMake this line work for other sizes, or leave the size static."
                refusal = diagnosis.refusal(f"{name} fixes a size that should be dynamic at 1", problem, hint)
    refusal.__cause__ = error
    return refusal


def _describe(
    source: Exportable, program: ExportedProgram, asked: Mapping[Slot, Request], notices: list[str]
) -> Captured:
    name, signature = name_of(source), program.graph_signature
    in_spec, out_spec = program.call_spec.in_spec, program.call_spec.out_spec
    placeholders = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    given = [(node, spec) for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    inputs = [getattr(spec.arg, "value", node.meta.get("val")) for node, spec in given]
    results = zip(program.graph.output_node().args[0], signature.output_specs, strict=True)
    returned = [result for result, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    outputs = [result.meta.get("val") if isinstance(result, torch.fx.Node) else result for result in returned]

    positional = parameter_names(source, in_spec.child(0).num_children)
    keys = (*positional[: in_spec.child(0).num_children], *in_spec.child(1).context)
    paths = [(positional[int(key)] if part == 0 else key, *rest) for part, key, *rest in pytrees.paths(in_spec)]
    for path, value in zip(paths, inputs, strict=True):
        if isinstance(value, _NUMBERS):
            hint = "Have the model take a tensor instead."
            raise ConversionError(f"input {path[0]} of {name} is a dynamic number. {hint}")
    tensors = {at: value for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
    names = pytrees.input_names(paths[at] for at in tensors)
    limits = SizeLimits(program, dict(zip(names, tensors.values(), strict=True)), asked, name)

    leaves = [pytrees.constant(None if at in tensors else value) for at, value in enumerate(inputs)]
    for i, (at, value) in enumerate(tensors.items()):
        shape = tuple(limits.axes.get((i, axis)) or int(length) for axis, length in enumerate(value.shape))
        leaves[at] = Tree("tensor", names[i], dtype_name(value.dtype), shape)
    by_position, by_name = pytrees.tree_of(in_spec, leaves).children
    input_tree = Tree("dict", keys=keys, children=by_position.children + by_name.children)

    output_tree = _output_tree(outputs, out_spec, limits)
    interface = Interface(positional, input_tree, output_tree, tuple(limits.sizes.values()), tuple(limits.guards))
    if not interface.outputs.tensors:
        raise ConversionError(f"{name} returns no tensor, so the file would compute nothing")
    notices = [*notices, *diagnosis.on_checks(export.unmade_checks(program))]
    if isinstance(program, Specialised):
        return Captured(program, *program.fixed(interface, limits.symbols()), notices)
    return Captured(program, interface, limits.symbols(), notices + limits.notices)


def _output_tree(values: Sequence[Any], spec: pytrees.Spec, limits: SizeLimits) -> Tree:
    paths = pytrees.paths(spec)
    computed = [at for at, value in enumerate(values) if isinstance(value, (torch.Tensor, *_NUMBERS))]
    names = dict(zip(computed, pytrees.output_names([paths[at] for at in computed]), strict=True))

    def leaf(at: int, value: Any) -> Tree:
        if isinstance(value, torch.Tensor):
            return Tree("tensor", names[at], dtype_name(value.dtype), limits.shape(value))
        return Tree("number", names[at]) if at in names else pytrees.constant(value)

    return pytrees.tree_of(spec, itertools.starmap(leaf, enumerate(values)))
