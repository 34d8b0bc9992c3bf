"""Channels last: exposing image inputs and outputs as NHWC."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import TO_FIRST, TO_LAST, Interface, Tree
from torch2tfl.ir import Builder, Graph, Node, Value, constant, with_outputs
from torch2tfl.ops import tfl
from torch2tfl.ops.shaping import transposed
from torch2tfl.options import ChannelsLast


def with_channels_last(interfaces: Mapping[str, Interface], choice: ChannelsLast) -> dict[str, Interface]:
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
        return replace(tree, channels_last=chosen, children=tuple(map(marked, tree.children)))

    return {key: replace(x, inputs=marked(x.inputs), outputs=marked(x.outputs)) for key, x in interfaces.items()}


def transposed_at_boundary(graph: Graph, interface: Interface) -> Graph:
    """With a transpose at each such input and output, which cancels against those of the convolutions."""
    sides = interface.inputs.tensors, interface.outputs.tensors
    first, last = ({position for position, leaf in enumerate(side) if leaf.channels_last} for side in sides)
    if not first | last:
        return graph
    inputs = [Value([x.shape[a] for a in TO_LAST], x.dtype) if i in first else x for i, x in enumerate(graph.inputs)]
    images = {inputs[position] for position in first}

    def as_before(x: Any) -> Any:
        return transposed(x, TO_FIRST) if x in images else x

    def visit(node: Node, operands: list[Any]) -> Sequence[Value]:
        # Sizes are read from the input itself, ahead of the transpose, which may become a reshape that needs them.
        if node.op is tfl.shape and operands[0] in images:
            return [tfl.gather(tfl.shape(operands[0]), constant(list(TO_FIRST), torch.int32), axis=0)]
        return builder.copy(node, list(map(as_before, operands)))

    with Builder() as builder:
        outputs = list(map(as_before, builder.inline(graph, inputs, visit)))
        graph = builder.finish(graph, inputs, outputs)
    return with_outputs(graph, lambda position, y: transposed(y, TO_LAST) if position in last else y)


def as_graph_takes(tensors: Sequence[torch.Tensor], interface: Interface, graph: Graph) -> list[torch.Tensor]:
    """The module's inputs in the layout and dtypes that the options and the target have given the graph."""
    triples = zip(tensors, interface.inputs.tensors, graph.inputs, strict=False)
    return [(x.permute(TO_LAST) if leaf.channels_last else x).to(like.dtype).contiguous() for x, leaf, like in triples]


def _is_image(leaf: Tree) -> bool:
    return len(leaf.shape) == 4 and ("float" in leaf.dtype or leaf.dtype == "uint8")
