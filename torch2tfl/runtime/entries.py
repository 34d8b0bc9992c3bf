"""A file's entry points, with their inputs and outputs as the file declares them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch2tfl.fileformat import metadata

if TYPE_CHECKING:  # a worker process needs only the records
    from torch2tfl.fileformat.reader import Reader, Tensor


@dataclass(frozen=True)
class Port:
    """An input or output as the file declares it. `shape` has None on dynamic axes, where `example` has a length."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    example: tuple[int, ...]
    index: int
    scale: float = 0.0  # of quantized integers
    zero_point: int = 0


@dataclass(frozen=True)
class Entry:
    """A signature. `key` is None for the main graph of a file that declares none."""

    key: str | None
    inputs: list[Port]
    outputs: list[Port]
    subgraph: int = 0


def entries_of(reader: Reader) -> dict[str, Entry]:
    entries = {}
    for key, signature in reader.signatures().items():
        inputs, outputs = reader.boundary(signature.subgraph)
        ports = _ordered(signature.inputs, inputs), _ordered(signature.outputs, outputs)
        entries[key] = Entry(key, *ports, signature.subgraph)
    if not entries:
        inputs, outputs = reader.boundary(0)
        entries[metadata.DEFAULT_SIGNATURE] = Entry(None, [*map(_port, inputs)], [*map(_port, outputs)])
    return entries


def _port(x: Tensor, name: str = "") -> Port:
    shape = tuple(None if axis in x.dynamic else size for axis, size in enumerate(x.shape))
    is_quantized = len(x.scales) == 1 and "int" in x.dtype
    encoding = (float(x.scales[0]), int(x.zero_points[0])) if is_quantized else ()
    return Port(name or x.name or f"tensor_{x.index}", x.dtype, shape, x.shape, x.index, *encoding)


def _ordered(named: Mapping[str, Tensor], graph_order: list[Tensor]) -> list[Port]:
    """In the graph's order, unless the names are numbered: litert-torch shuffles the graph's."""
    places = {x.index: place for place, x in enumerate(dict.fromkeys(graph_order))}

    def position(port: Port) -> tuple[int, int]:
        numbered = re.fullmatch(r"(?:args|output)_(\d{1,9})", port.name)
        return (0, int(numbered[1])) if numbered else (1, places.get(port.index, len(places)))

    return sorted((_port(x, name) for name, x in named.items()), key=position)
