"""Pixels at an 8-bit boundary, which clients hand over as they are."""

from torch2tfl.fileformat.metadata import Interface
from torch2tfl.ir import Encoding, Graph, Value, with_inputs
from torch2tfl.ops import tfl

_PIXELS = {"uint8": Encoding("uint8", 1.0, 0), "int8": Encoding("int8", 1.0, -128)}


def with_exact_pixels(graph: Graph, interface: Interface) -> Graph:
    """The input `image` takes one step for each level from 0 to 255, whatever range the calibration data had."""
    positions = [at for at, leaf in enumerate(interface.inputs.tensors) if leaf.name == "image"]

    def exact(position: int, x: Value) -> Value:
        encoding = x.encoding and position in positions and _PIXELS.get(x.encoding.dtype)
        return Value(x.shape, x.dtype, encoding) if encoding and encoding != x.encoding else x

    def as_calibrated(position: int, x: Value) -> Value:
        old = graph.inputs[position]
        return x if x is old else tfl.quantize(x, encoding=old.encoding)

    inputs = [exact(position, x) for position, x in enumerate(graph.inputs)]
    return graph if all(x in graph.inputs for x in inputs) else with_inputs(graph, inputs, as_calibrated)
