"""TorchScript's values in Python. An instance of a class or of an enum, whose code may be absent, is a plain record."""

import collections
import functools
import re
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch2tfl.pytorch.torchscript import size_tensors
from torch2tfl.pytorch.torchscript.graphs import Graph, Node, Value, as_function

Fields = dict[str, dict[str, Any]]  # for each class, the types of those attributes that any code reads

_KINDS: dict[str, Any] = {
    "Tensor": torch.Tensor,
    "int": int | torch.SymInt,
    "float": float | torch.SymFloat,
    "bool": bool | torch.SymBool,
    "str": str,
    "NoneType": type(None),
    "Device": torch.device,
    "Dict": dict,
    "list": list,
    "tuple": tuple,
    "": tuple,
}


def constant_of(node: Node) -> Any:
    if node.output().type().kind() == "EnumType":
        graph: Graph = torch._C.Graph()
        return _read(graph, graph.insertNode(graph.createClone(node, lambda x: x)).output(), (), {})
    value = node.output().toIValue()
    if isinstance(value, torch.Tensor):
        value = value.detach()
        return size_tensors.note(value, value.item()) if value.ndim == 0 and not value.is_quantized else value
    return value


def is_packed(value: Any) -> bool:
    """Whether a constant holds the weights of a quantized layer."""
    return any(isinstance(x, torch.ScriptObject) or getattr(x, "is_quantized", False) for x in tree_leaves(value))


def is_record(kind: Any) -> bool:
    return kind.kind() == "EnumType" or (kind.kind() == "ClassType" and ".torch.classes." not in str(kind))


def record_in(module: Any, name: str, kind: Any, fields: Fields) -> SimpleNamespace:
    """An attribute of a module, which only TorchScript's own code can look into."""
    graph: Graph = torch._C.Graph()
    return _read(graph, _attribute(graph, graph.addInput().setType(module._type()), name, kind), (module,), fields)


def _attribute(graph: Graph, owner: Value, name: str, kind: Any) -> Value:
    return graph.insertNode(graph.create("prim::GetAttr", [owner]).s_("name", name)).output().setType(kind)


def _read(graph: Graph, value: Value, args: tuple[Any, ...], fields: Fields) -> Any:
    kind = value.type()
    if kind.kind() == "EnumType":
        parts = {"name": graph.insert("prim::EnumName", [value]), "value": graph.insert("prim::EnumValue", [value])}
    elif is_record(kind):
        parts = {name: _attribute(graph, value, name, inner) for name, inner in fields.get(str(kind), {}).items()}
    else:
        graph.registerOutput(value)
        function = as_function(graph.copy())
        graph.eraseOutput(0)
        return function(*args)
    return SimpleNamespace(**{name: _read(graph, part, args, fields) for name, part in parts.items()})


def tuple_class(kind: Any) -> Any:
    """None for a plain tuple. The names of its fields show only in a type's text."""
    text, names = kind.str(), []
    if not text.startswith("NamedTuple("):
        return None
    text = text.removeprefix("NamedTuple(")
    for element in kind.elements():
        name, _, text = text.partition(" : ")
        names.append(name)
        text = text[len(element.str()) + len(", ") :]
    return _named_tuple(kind.annotation_str.rpartition(".")[2], tuple(names))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Output", fields, rename=True)


def tested_types(node: Node) -> list[str]:
    """Those of a `prim::isinstance`, which show only in its text."""
    listed = str(node).partition("[types=[")[2].rpartition("]](")[0]
    while (shorter := re.sub(r"\([^()]*\)", "<>", listed)) != listed:
        listed = shorter
    return listed.split(", ")


def is_instance(value: Any, kinds: list[str]) -> bool:
    def matches(value: Any, kind: str) -> bool:
        if kind.endswith("?"):
            return value is None or matches(value, kind[:-1])
        if kind.endswith("[]"):
            return isinstance(value, list) and all(matches(item, kind[:-2]) for item in value)
        expected = _KINDS.get(kind.removesuffix("<>"), tuple if kind.startswith("NamedTuple") else SimpleNamespace)
        return isinstance(value, expected) and not (kind == "int" and isinstance(value, bool))

    return any(matches(value, kind) for kind in kinds)
