"""Pytrees: from nested Python values to the flat, named tensors of a file, and back."""

import collections
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import IN_FILE, Interface, Key, KeyPath, Tree
from torch2tfl.pytorch.dataclass_nodes import DataclassNode, as_instances, as_nodes

Spec = pytree.TreeSpec


def flatten(value: Any) -> tuple[list[Any], Spec]:
    """As PyTorch does, and through any dataclass."""
    return pytree.tree_flatten(as_nodes(value))


def unflatten(leaves: Iterable[Any], spec: Spec) -> Any:
    return as_instances(pytree.tree_unflatten(leaves, spec))


class Fields(dict[str, Any]):
    """Stands in for a class that a file can only name, such as a dataclass."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


pytree.register_pytree_node(
    Fields,
    lambda fields: (list(fields.values()), list(fields)),
    lambda values, keys: Fields(zip(keys, values, strict=True)),
    serialized_type_name="torch2tfl.Fields",
    flatten_with_keys_fn=lambda fields: ([(pytree.MappingKey(key), x) for key, x in fields.items()], list(fields)),
)


def constant(value: Any) -> Tree:
    if isinstance(value, float) and not math.isfinite(value):
        return Tree("constant", dtype="float", value=str(value))  # JSON has no infinity
    return Tree("constant", value=value if isinstance(value, int | float | str | None) else repr(value))


def tree_of(spec: Spec, leaves: Iterable[Tree]) -> Tree:
    remaining = iter(leaves)

    def build(spec: Spec) -> Tree:
        if spec.is_leaf():
            return next(remaining)
        kind, name, keys = _container(spec)
        return Tree(kind, name, keys=keys, children=tuple(map(build, spec.children())))

    return build(spec)


def paths(spec: Spec) -> list[KeyPath]:
    return [path for path, _ in tree_of(spec, [Tree("tensor")] * spec.num_leaves).leaves()]


def by_path(value: Any) -> dict[KeyPath, Any]:
    leaves, spec = flatten(value)
    return dict(zip(paths(spec), leaves, strict=True))


def children(value: Any) -> dict[Key, Any] | None:
    """One level of a container, or None for a leaf."""
    value = as_nodes(value)
    items, spec = pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
    return None if spec.is_leaf() else dict(zip(_container(spec)[2], items, strict=True))


def rebuild(tree: Tree, values: Mapping[str, Any]) -> Any:
    if tree.kind == "constant":
        return float(str(tree.value)) if tree.dtype == "float" else tree.value
    if tree.kind in IN_FILE:
        return values[tree.name].item() if tree.kind == "number" else values[tree.name]
    items = [rebuild(child, values) for child in tree.children]
    if tree.kind == "namedtuple":
        name = tree.name if tree.name.isidentifier() else "Output"
        return collections.namedtuple(name, map(str, tree.keys), rename=True)(*items)
    if tree.kind in ("dict", "object"):
        return (dict if tree.kind == "dict" else Fields)(zip(tree.keys, items, strict=True))  # type: ignore[arg-type]
    return tuple(items) if tree.kind == "tuple" else items


def positional_names(forward: Callable[..., Any], count: int) -> tuple[str, ...]:
    """The parameters that can be given by position, with `*args` spelled out as far as `count` arguments reach."""
    names: list[str] = []
    for parameter in inspect.signature(forward).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(count - len(names))]
    return tuple(_unique(names))


def input_names(key_paths: Iterable[KeyPath]) -> list[str]:
    return _unique("_".join(map(str, path)) for path in key_paths)


def output_names(key_paths: Sequence[KeyPath]) -> list[str]:
    names = []
    for i, path in enumerate(key_paths):
        named = next((path[at:] for at, key in enumerate(path) if isinstance(key, str) and key), ())
        names.append("_".join(map(str, named)) or ("output" if len(key_paths) == 1 else f"output_{i}"))
    return _unique(names)


def bind(interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The file's inputs by name, from the arguments of a call."""
    takes = f"the file takes ({', '.join(map(str, interface.inputs.keys))})"
    if len(args) > len(interface.positional):
        raise ConversionError(f"{len(args)} positional arguments were given, but {takes}")
    arguments = dict(zip(interface.positional, args, strict=False))
    if twice := arguments.keys() & kwargs.keys():
        raise ConversionError(f"{min(twice)} was given both by position and by name")
    given = by_path({**arguments, **kwargs})
    inputs = {}
    for path, leaf in interface.inputs.leaves():
        if leaf.kind == "tensor":
            if path not in given:
                raise ConversionError(f"the tensor {_spelled(path)} is missing: {takes}")
            inputs[leaf.name] = given.pop(path)
        elif path in given and constant(value := given.pop(path)) != leaf:
            shown = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
            raise ConversionError(
                f"{_spelled(path)} is {shown}, but the file was converted with {rebuild(leaf, {})!r}. "
                "Only tensors are inputs of a file: convert again with this value, or have the model take a tensor."
            )
    if extra := [path for path, value in given.items() if value is not None]:
        raise ConversionError(f"{_spelled(extra[0])} was not among the example inputs: {takes}")
    return inputs


def _spelled(path: KeyPath) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _unique(names: Iterable[str]) -> list[str]:
    wanted = list(names)
    result: dict[str, None] = {}
    for name in wanted:
        choice, count = name, 0
        while choice in result or (count and choice in wanted):
            count += 1
            choice = f"{name}_{count}"
        result[choice] = None
    return list(result)


def _container(spec: Spec) -> tuple[str, str, tuple[Key, ...]]:
    kind, context, count = spec.type, spec.context, spec.num_children
    if kind is DataclassNode:
        return "object", context[1].__name__, tuple(context[0])
    if kind is collections.namedtuple:
        return "namedtuple", context.__name__, context._fields
    if issubclass(kind, tuple) and len(getattr(kind, "__match_args__", ())) == count > 0:  # torch.return_types
        return "namedtuple", kind.__name__, kind.__match_args__
    if issubclass(kind, tuple | list | collections.deque):
        return "tuple" if issubclass(kind, tuple) else "list", "", tuple(range(count))
    # A dict's context is its keys. That of a dataclass or a defaultdict holds them beside something else.
    candidates = [*context, context] if isinstance(context, list | tuple) else []
    keys = next((keys for keys in candidates if isinstance(keys, list) and len(keys) == count), range(count))
    plain = kind in (dict, collections.OrderedDict, collections.defaultdict)
    stored = tuple(key if type(key) is int else str(key) for key in keys)
    return ("dict", "", stored) if plain else ("object", kind.__name__, stored)
