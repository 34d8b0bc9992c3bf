"""From a module and its example inputs to an exported program, with the names and sizes of what goes in and out."""

import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torch2tfl import diagnosis, dynamic_shapes, exporting, nesting
from torch2tfl.borrowing import borrowed, replace_tensors
from torch2tfl.dynamic_shapes import Request, Slot
from torch2tfl.errors import ConversionError
from torch2tfl.metadata import Interface, KeyPath, Size, Tree
from torch2tfl.size_limits import SizeLimits

Source = torch.nn.Module | ExportedProgram

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    interface: Interface
    symbols: dict[sympy.Symbol, Size]
    notices: list[str]


def as_source(source: Any) -> Source:
    """Refuse what is not a model, and take off the wrappers that only change how one is run."""
    if isinstance(source, ExportedProgram):
        return source
    if isinstance(source, torch.jit.ScriptModule):
        raise ConversionError("a TorchScript module cannot be exported. Convert the nn.Module that it was made from.")
    if isinstance(source, type) and issubclass(source, torch.nn.Module):
        raise ConversionError(f"{source.__name__} is a class. Give an instance: {source.__name__}(...).")
    if not isinstance(source, torch.nn.Module):
        raise ConversionError(f"expected a torch.nn.Module or an ExportedProgram, not {type(source).__name__}")
    if isinstance(source, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return as_source(source.module)
    if "_orig_mod" in dict(source.named_children()):  # from torch.compile
        return as_source(source.get_submodule("_orig_mod"))
    for path, submodule in source.named_modules():
        if isinstance(submodule, torch.jit.ScriptModule):
            hint = "Put the nn.Module that it was made from in its place."
            raise ConversionError(f"{path} of {name_of(source)} is TorchScript, which cannot be exported. {hint}")
    for path, tensor in itertools.chain(source.named_parameters(), source.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ConversionError(f"{path} of {name_of(source)} is not initialised. Call the model once first.")
        if tensor.device.type != "cpu":
            raise ConversionError(f"{path} of {name_of(source)} is on {tensor.device}. Load the weights on the CPU.")
    return source


def as_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a list holds the positional arguments, and anything else is the only one."""
    if not isinstance(kwargs, Mapping | None):
        raise ConversionError(f"kwargs must be a dict of keyword arguments, not {type(kwargs).__name__}")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    return args, dict(kwargs or {})


def name_of(source: Source) -> str:
    if isinstance(source, torch.nn.Module):
        return type(source).__name__
    stacks = (node.meta.get("nn_module_stack") or {} for node in source.graph.nodes)
    classes = (str(kind) for stack in stacks for path, kind in stack.values() if not path)
    return next(classes, "the program").rpartition(".")[2]


def parameter_names(source: Source, count: int) -> tuple[str, ...]:
    """The names of the positional parameters, for a call with `count` positional arguments."""
    if isinstance(source, torch.nn.Module):
        return nesting.positional_names(source.forward, count)
    signature = source.module_call_graph[0].signature
    assert signature is not None
    count = signature.in_spec.child(0).num_children
    return tuple((signature.forward_arg_names or [f"args_{i}" for i in range(count)])[:count])


def example_tensors(source: Source, args: Any = (), kwargs: Any = None) -> list[list[torch.Tensor]]:
    """The example's tensors in the file's order, in a list that is empty for a program that has lost its example."""
    given = source.example_inputs if isinstance(source, ExportedProgram) else (args, kwargs or {})
    tensors = [x.detach() for x in nesting.flatten(given)[0] if isinstance(x, torch.Tensor)]
    return [tensors] if given and all(type(x) is torch.Tensor and not x.is_meta for x in tensors) else []


def capture(source: Source, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any = None) -> Captured:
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
            return _export(source, args, kwargs, asked, lengths)
        except Exception as error:
            failures.append(error)
            if diagnosis.depends_on_values(error):
                break
    raise _explain(failures, source, args, kwargs, enlarged=any(request.example < 2 for request in asked.values()))


class _ExportFailed(Exception):
    """Its cause is what torch.export raised."""


def _check_arguments(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
    for path, value in nesting.by_path(arguments).items():
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
            raise ConversionError(f"input {path[0]} is sparse or nested, and a file takes only dense tensors")
        if not isinstance(value, torch.Tensor | int | float | str | None):
            hint = "Give tensors, numbers or strings, in tuples, lists or dicts"
            if isinstance(value, np.ndarray):
                hint = "Give a tensor, as torch.from_numpy makes"
            elif is_dataclass(value):
                hint += f", or call torch.export.register_dataclass({type(value).__name__}) first"
            raise ConversionError(f"input {path[0]} holds a value of type {type(value).__name__}. {hint}.")


def _blanks(args: tuple[Any, ...], kwargs: dict[str, Any], lengths: Mapping[Slot, int]) -> Any:
    """The arguments with a new tensor for each: export reads no values, marks its inputs, and merges identical ones."""
    leaves, spec = nesting.flatten((args, kwargs))
    tensors = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    for i, at in enumerate(tensors):
        shape = [lengths.get((i, axis), length) for axis, length in enumerate(leaves[at].shape)]
        leaves[at] = torch.empty(shape, dtype=leaves[at].dtype)
    return nesting.unflatten(leaves, spec)


def _export(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    asked: Mapping[Slot, Request],
    lengths: Mapping[Slot, int],
) -> Captured:
    args, kwargs = _blanks(args, kwargs, lengths)
    # Every dynamic axis is exported as Dim.AUTO, and SizeLimits holds the result against what was declared. With a
    # named Dim, export would refuse over guards that only concern strides, and not say which line fixed a size.
    shapes = torch.export.ShapesCollection()
    for i, tensor in enumerate(leaf for leaf in nesting.flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)):
        shapes[tensor] = {axis: Dim.AUTO for position, axis in lengths if position == i}
    try:
        program, assigned = exporting.export(module, args, kwargs, shapes if lengths else None)
    except Exception as error:
        raise _ExportFailed(str(error)) from error
    notices = [
        f"forward assigns self.{name}, which the file does not keep between calls. If it is state, make it a buffer."
        for name in assigned
    ]
    return _describe(module, program, {slot: asked[slot] for slot in lengths}, notices)


def _explain(
    failures: Sequence[Exception], module: torch.nn.Module, args: Any, kwargs: dict[str, Any], enlarged: bool
) -> Exception:
    first, name = failures[0], name_of(module)
    error = first.__cause__
    if not isinstance(first, _ExportFailed) or not isinstance(error, Exception):
        return first
    refusal = diagnosis.export_failure(error, module, name)
    if not diagnosis.depends_on_values(error):
        leaves, spec = nesting.flatten((args, kwargs))
        args, kwargs = nesting.unflatten([x.detach().clone() if torch.is_tensor(x) else x for x in leaves], spec)
        try:
            with borrowed(module):
                replace_tensors(module, torch.clone, parameters=True)
                module(*args, **kwargs)
        except Exception as eager_error:
            error, refusal = eager_error, diagnosis.rejection(eager_error, module, name, leaves)
        else:
            if enlarged and refusal.problems[0].file:
                (problem,) = refusal.problems
                hint = f"{problem.hint}\nMake this line work for other sizes, or leave the size static."
                refusal = diagnosis.refusal(f"{name} fixes a size that should be dynamic at 1", problem, hint)
    refusal.__cause__ = error
    return refusal


def _describe(source: Source, program: ExportedProgram, asked: Mapping[Slot, Request], notices: list[str]) -> Captured:
    name, signature = name_of(source), program.graph_signature
    in_spec, out_spec = program.call_spec.in_spec, program.call_spec.out_spec
    placeholders = zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    inputs = [
        getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in placeholders
        if spec.kind == InputKind.USER_INPUT
    ]
    results = zip(program.graph.output_node().args[0], signature.output_specs, strict=True)
    outputs = [
        result.meta.get("val") if isinstance(result, torch.fx.Node) else result
        for result, spec in results
        if spec.kind == OutputKind.USER_OUTPUT
    ]

    positional = parameter_names(source, in_spec.child(0).num_children)
    keys = (*positional[: in_spec.child(0).num_children], *in_spec.child(1).context)
    paths: list[KeyPath] = [
        (positional[int(key)] if part == 0 else key, *rest) for part, key, *rest in nesting.paths(in_spec)
    ]
    for path, value in zip(paths, inputs, strict=True):
        if isinstance(value, _NUMBERS):
            raise ConversionError(
                f"input {path[0]} of {name} is a dynamic number. Have the model take a tensor instead."
            )
    tensors = {at: value for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
    names = nesting.input_names(paths[at] for at in tensors)
    limits = SizeLimits(program, dict(zip(names, tensors.values(), strict=True)), asked, name)

    leaves = [nesting.constant(None if at in tensors else value) for at, value in enumerate(inputs)]
    for i, (at, value) in enumerate(tensors.items()):
        shape = tuple(limits.axes.get((i, axis)) or int(length) for axis, length in enumerate(value.shape))
        leaves[at] = Tree("tensor", names[i], nesting.dtype_name(value.dtype), shape)
    by_position, by_name = nesting.tree_of(in_spec, leaves).children
    input_tree = Tree("dict", keys=keys, children=by_position.children + by_name.children)

    interface = Interface(
        positional,
        input_tree,
        _output_tree(outputs, out_spec, limits),
        tuple(limits.sizes.values()),
        tuple(limits.guards),
    )
    if not interface.outputs.tensors:
        raise ConversionError(f"{name} returns no tensor, so the file would compute nothing")
    return Captured(program, interface, limits.symbols(), notices + limits.notices)


def _output_tree(values: Sequence[Any], spec: nesting.Spec, limits: SizeLimits) -> Tree:
    paths = nesting.paths(spec)
    computed = [at for at, value in enumerate(values) if isinstance(value, (torch.Tensor, *_NUMBERS))]
    names = dict(zip(computed, nesting.output_names([paths[at] for at in computed]), strict=True))

    def leaf(at: int, value: Any) -> Tree:
        if isinstance(value, torch.Tensor):
            return Tree("tensor", names[at], nesting.dtype_name(value.dtype), limits.shape(value))
        return Tree("number", names[at]) if at in names else nesting.constant(value)

    return nesting.tree_of(spec, itertools.starmap(leaf, enumerate(values)))
