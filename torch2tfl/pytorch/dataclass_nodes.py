"""Dataclasses that nobody registered with PyTorch, as pytree nodes. The caller's classes stay unregistered."""

import dataclasses
import enum
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import torch
from torch.utils import _pytree as pytree

_SETTINGS = (enum.Enum, torch.dtype, torch.device, PurePath)  # export takes these only as text


class DataclassNode:
    """An instance's attributes. Its context is their names, the class, and the settings among them."""

    def __init__(self, values: Iterable[Any], context: list[Any]) -> None:
        self._values, self._context = list(values), context
        vars(self).update(zip(context[0], self._values, strict=True))  # export spells an input as `batch.image`


pytree.register_pytree_node(
    DataclassNode,
    lambda node: (node._values, node._context),
    DataclassNode,
    serialized_type_name="torch2tfl.DataclassNode",
    flatten_with_keys_fn=lambda node: (
        list(zip(map(pytree.GetAttrKey, node._context[0]), node._values, strict=True)),
        node._context,
    ),
)


def as_nodes(value: Any) -> Any:
    """With a node for each unregistered dataclass. A value that has none is returned itself."""
    leaves, spec = pytree.tree_flatten(value)
    if not any(map(_is_instance, leaves)):
        return value
    return pytree.tree_unflatten([_node(leaf) if _is_instance(leaf) else leaf for leaf in leaves], spec)


def as_instances(value: Any) -> Any:
    """The reverse of `as_nodes`."""
    leaves, spec = pytree.tree_flatten(value, is_leaf=_is_node)
    if not any(map(_is_node, leaves)):
        return value
    return pytree.tree_unflatten([_instance(leaf) if _is_node(leaf) else leaf for leaf in leaves], spec)


def _is_node(value: Any) -> bool:
    return type(value) is DataclassNode


def _is_instance(value: Any) -> bool:
    kind = type(value)
    return dataclasses.is_dataclass(kind) and not issubclass(kind, torch.nn.Module | dict | list | tuple | enum.Enum)


def _node(instance: Any) -> DataclassNode:
    fields = {
        one.name: getattr(instance, one.name) for one in dataclasses.fields(instance) if hasattr(instance, one.name)
    }
    fields |= getattr(instance, "__dict__", {})
    settings = {name: x for name, x in fields.items() if isinstance(x, _SETTINGS)}
    values = [repr(x) if name in settings else as_nodes(x) for name, x in fields.items()]
    return DataclassNode(values, [list(fields), type(instance), settings])


def _instance(node: DataclassNode) -> Any:
    """`__post_init__` has had its effect on these values, so it is not run again."""
    names, kind, settings = node._context
    instance = object.__new__(kind)
    for name, value in zip(names, node._values, strict=True):
        object.__setattr__(instance, name, settings[name] if name in settings else as_instances(value))
    return instance
