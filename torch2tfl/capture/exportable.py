"""What can be exported: a module with example arguments, a program, or several programs as signatures."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.export import ExportedProgram

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE
from torch2tfl.pytorch import pytrees
from torch2tfl.pytorch.torchscript import without_torchscript

Exportable = torch.nn.Module | ExportedProgram
Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs
Exportables = Exportable | Mapping[str, ExportedProgram]


def as_exportable(source: object) -> Exportable:
    """Refuse what is not a model, and take off the wrappers that only change how one is run."""
    if isinstance(source, ExportedProgram):
        return source
    if isinstance(source, torch.jit.ScriptModule) and not hasattr(source, "forward"):
        raise ConversionError("the TorchScript module has no forward. Call its method from an nn.Module of your own.")
    if isinstance(source, type) and issubclass(source, torch.nn.Module):
        raise ConversionError(f"{source.__name__} is a class. Give an instance: {source.__name__}(...).")
    if not isinstance(source, torch.nn.Module):
        raise ConversionError(f"expected a torch.nn.Module or an ExportedProgram, not {type(source).__name__}")
    if isinstance(source, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return as_exportable(source.module)
    if "_orig_mod" in dict(source.named_children()):  # from torch.compile
        return as_exportable(source.get_submodule("_orig_mod"))
    source = without_torchscript(source)
    for path, tensor in itertools.chain(source.named_parameters(), source.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ConversionError(f"{path} of {name_of(source)} is not initialised. Call the model once first.")
        if tensor.device.type != "cpu":
            raise ConversionError(f"{path} of {name_of(source)} is on {tensor.device}. Load the weights on the CPU.")
    return source


def is_signatures(source: object) -> TypeGuard[Mapping[Any, Any]]:
    """A module that is a mapping too is still one model."""
    return isinstance(source, Mapping) and not isinstance(source, nn.Module)


def as_exportables(source: object, has_examples: bool = False) -> dict[str, Exportable]:
    """Each signature's source, by its name."""
    if not is_signatures(source):
        return {DEFAULT_SIGNATURE: as_exportable(source)}
    if not source:
        raise ConversionError("the mapping of signatures is empty")
    for key, program in source.items():
        if not isinstance(program, ExportedProgram):
            raise ConversionError(
                f"signature {key!r} is a {type(program).__name__}, not an ExportedProgram. "
                "Give torch.export.export(module, args) for each, or one nn.Module in place of the mapping."
            )
        if not isinstance(key, str) or not re.fullmatch(r"[^\0\ud800-\udfff]+", key):
            raise ConversionError(f"{key!r} cannot name a signature: give some plain text")
    if has_examples:
        raise ConversionError("each signature's example inputs are those that it was exported with. Give no others.")
    return dict(source)


def as_arguments(args: Any, kwargs: Any) -> Arguments:
    """A tuple or a list holds the positional arguments, and anything else is the only one."""
    if not isinstance(kwargs, Mapping | None):
        raise ConversionError(f"kwargs must be a dict of keyword arguments, not {type(kwargs).__name__}")
    args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
    return args, dict(kwargs or {})


def name_of(source: Exportable) -> str:
    if isinstance(source, torch.nn.Module):
        return type(source).__name__
    stacks = (node.meta.get("nn_module_stack") or {} for node in source.graph.nodes)
    classes = (str(kind) for stack in stacks for path, kind in stack.values() if not path)
    return next(classes, "the program").rpartition(".")[2]


def title_of(sources: Mapping[str, Exportable]) -> str:
    return " and ".join(dict.fromkeys(map(name_of, sources.values())))


def parameter_names(source: Exportable, count: int) -> tuple[str, ...]:
    """The names of the positional parameters, for a call with `count` positional arguments."""
    if isinstance(source, torch.nn.Module):
        return pytrees.positional_names(source.forward, count)
    signature = source.module_call_graph[0].signature
    assert signature is not None
    count = signature.in_spec.child(0).num_children
    return tuple((signature.forward_arg_names or [f"args_{i}" for i in range(count)])[:count])


def example_tensors(source: Exportable, args: Any = (), kwargs: Any = None) -> list[list[torch.Tensor]]:
    """The example's tensors in the file's order, in a list that is empty for a program that has lost its example."""
    given = source.example_inputs if isinstance(source, ExportedProgram) else (args, kwargs or {})
    tensors = [x.detach() for x in pytrees.flatten(given)[0] if isinstance(x, torch.Tensor)]
    return [tensors] if given and all(type(x) is torch.Tensor and not x.is_meta for x in tensors) else []
