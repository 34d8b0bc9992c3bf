"""Channels last: exposing image inputs and outputs as NHWC."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.metadata import TO_FIRST, TO_LAST, Interface, Tree
from torch2tfl.ops import tfl
from torch2tfl.ops.builder import Builder, rebuild
from torch2tfl.ops.graph import Graph, Value

Choice = bool | str | Iterable[str]


def with_channels_last(interfaces: Mapping[str, Interface], choice: Choice) -> dict[str, Interface]:
    """True stands for all images: the float inputs and outputs with four axes."""
    if choice is False or choice is None:
        return dict(interfaces)
    leaves = [leaf for one in interfaces.values() for leaf in (*one.inputs.tensors, *one.outputs.tensors)]
    if choice is True:
        if not any(map(_is_image, leaves)):
            raise ConversionError("channels last has no effect: no input or output is an image, with four axes")
        names = {leaf.name for leaf in leaves if _is_image(leaf)}
    elif isinstance(choice, Iterable):
        names = {choice} if isinstance(choice, str) else set(map(str, choice))
    else:
        raise ConversionError(f"channels_last must be True, or names of inputs and outputs, not {choice!r}")
    fitting = dict.fromkeys(leaf.name for leaf in leaves if len(leaf.shape) == 4)
    if wrong := sorted(names - fitting.keys()):
        others = f"These have: {', '.join(fitting)}." if fitting else "None has."
        raise ConversionError(f"channels last: '{wrong[0]}' is no input or output with four axes. {others}")

    def marked(tree: Tree) -> Tree:
        chosen = tree.kind == "tensor" and tree.name in names and len(tree.shape) == 4
        return dataclasses.replace(tree, channels_last=chosen, children=tuple(map(marked, tree.children)))

    return {
        key: dataclasses.replace(one, inputs=marked(one.inputs), outputs=marked(one.outputs))
        for key, one in interfaces.items()
    }


def exposed(graph: Graph, interface: Interface) -> Graph:
    """With a transpose at each such input and output, which cancels against those of the convolutions."""
    inputs, outputs = ([leaf.channels_last for leaf in side.tensors] for side in (interface.inputs, interface.outputs))
    if not any(inputs + outputs):
        return graph
    new, moved = list(graph.inputs), {}
    with Builder() as before:
        for position in _true(inputs):
            x = graph.inputs[position]
            new[position] = Value([x.shape[axis] for axis in TO_LAST], x.dtype)
            moved[position] = tfl.transpose(new[position], perm=list(TO_FIRST))
    inner = rebuild(graph, inputs=[moved.get(position, x) for position, x in enumerate(new)])
    results = list(inner.outputs)
    with Builder() as after:
        for position in _true(outputs):
            results[position] = tfl.transpose(results[position], perm=list(TO_LAST))
    return dataclasses.replace(inner, inputs=new, nodes=before.nodes + inner.nodes + after.nodes, outputs=results)


def as_graph_takes(tensors: Sequence[torch.Tensor], interface: Interface, graph: Graph) -> list[torch.Tensor]:
    """The module's inputs in the layout and dtypes that the options and the target have given the graph."""
    triples = zip(tensors, interface.inputs.tensors, graph.inputs, strict=False)
    return [(x.permute(TO_LAST) if leaf.channels_last else x).to(like.dtype).contiguous() for x, leaf, like in triples]


def _is_image(leaf: Tree) -> bool:
    return len(leaf.shape) == 4 and ("float" in leaf.dtype or leaf.dtype == "uint8")


def _true(flags: Sequence[Any]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]
