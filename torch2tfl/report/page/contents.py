"""What a file holds, told by layer."""

from collections import defaultdict

from torch2tfl.fileformat import metadata
from torch2tfl.fileformat.reader import File, Operator, Tensor
from torch2tfl.targets import by_tensor_name

TOP_LEVEL = "(top level)"
_BORDERS = {"QUANTIZE", "DEQUANTIZE"}


def weights_by_layer(file: File) -> dict[str, list[Tensor]]:
    """In the order of running. Shared weights count once, for the first layer that reads them."""
    layers, seen = defaultdict(list), set()
    read = [(layer_of(operator, file) or TOP_LEVEL, x) for operator in file.operators() for x in operator.inputs if x]
    # No operator reads the scales of blockwise weights.
    for layer, x in read + [("(scales and others)", x) for graph in file.subgraphs for x in graph.tensors]:
        if x.constant and x.buffer not in seen:
            seen.add(x.buffer)
            layers[layer].append(x)
    return layers


def layer_of(operator: Operator, file: File) -> str:
    """Our fused operators are named after their last part, but their weights keep the layer's name."""
    weights = max((x for x in operator.inputs if x and x.constant), key=lambda x: x.nbytes, default=None)
    if metadata.KEY not in file.metadata:
        return by_tensor_name(operator, "").module
    if weights and "." in weights.name:
        return weights.name.rpartition(".")[0]
    return operator.outputs[0].name.rpartition("/")[0] if operator.outputs else ""


def is_quantized(file: File) -> bool:
    return any(x.quantized or x.dtype == "float16" for graph in file.subgraphs for x in graph.tensors)


def has_integer_activations(file: File) -> bool:
    return any(y.quantized for operator in file.operators() for y in operator.outputs)


def left_float(file: File) -> list[tuple[Operator, str]]:
    """With what each computes in. Where only weights are quantized, just the operators with float32 filters count."""
    found, everything = [], has_integer_activations(file)
    for operator in file.operators():
        if operator.name in _BORDERS or not any(y.dtype == "float32" for y in operator.outputs):
            continue
        weights = [x for x in operator.inputs if x and x.constant]
        if everything:
            found.append((operator, "float, with integer weights" if any(x.quantized for x in weights) else "float"))
        elif any(x.dtype == "float32" and sum(n > 1 for n in x.shape) > 1 for x in weights):
            found.append((operator, "float"))
    return found
