"""The tensors inside a file, from the real interpreter."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch2tfl.fileformat import reader
from torch2tfl.ops.roles import LAYERS
from torch2tfl.runtime import Session
from torch2tfl.verification.ways import Branches, called

MOST_BYTES = 4 * 2**30  # of the file's tensors, all kept at once
_BETWEEN = {"RESHAPE", "TRANSPOSE", "PAD", "QUANTIZE", "DEQUANTIZE", "MUL", "BATCH_MATMUL"}  # added after folding
_NUMBERS = {"float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool"}


@dataclass(frozen=True, eq=False)
class Probe:
    """A tensor that an operator gives. `module` is None for an output, whose name does not tell."""

    tensor: reader.Tensor
    subgraph: int
    module: str | None
    leaves_module: bool
    may_be_scaled: bool  # the quantizer evens out the channels between two layers
    may_be_affine: bool  # a gain and a shift before a layer go into its weights


class ProbingSession(Session):
    """Keeps every tensor. XNNPACK shows only the edges of what it is given, so it gets one operator at a time."""

    def __init__(self, path: Path, kernels: str) -> None:
        options: dict[str, Any] = {"experimental_preserve_all_tensors": True}
        options |= {"experimental_disable_delegate_node_fusion": True} if kernels == "xnnpack" else {}
        super().__init__(path, kernels=kernels, **options)

    def values(self, probe: Probe) -> Tensor:
        """What it stood for in the last call, in float32."""
        tensor = probe.tensor
        if (array := self.tensor(tensor.index, probe.subgraph)) is None:
            return torch.empty(0)
        x = torch.as_tensor(array).float()
        return (x - int(tensor.zero_points[0])) * float(tensor.scales[0]) if tensor.scales.size == 1 else x


class Probes:
    """Those of a signature's graph, and of the graphs that its IF operators may run."""

    def __init__(self, file: reader.File, subgraph: int, branches: Branches | None) -> None:
        self._main, self._branches = subgraph, branches
        nested = (called(*way) for way in branches.ways) if branches else ()
        self._by_subgraph = {at: probes_of(file.subgraphs[at]) for at in (subgraph, *nested)}
        self.all = [probe for probes in self._by_subgraph.values() for probe in probes]

    def of_last_call(self, session: ProbingSession) -> list[Probe]:
        nested = (called(*way) for way in self._branches.taken(session)) if self._branches else ()
        return [probe for at in dict.fromkeys((self._main, *nested)) for probe in self._by_subgraph[at]]


def probes_of(graph: reader.Subgraph) -> list[Probe]:
    readers = defaultdict(list)
    for operator in graph.operators:
        for x in operator.inputs:
            readers[x].append(operator)
    outputs = set(graph.outputs)

    def module_of(x: reader.Tensor) -> str | None:
        return None if x in outputs else x.name.rpartition("/")[0]

    probes = []
    before_layer: set[reader.Tensor] = set()
    for operator in reversed(graph.operators):
        is_layer = operator.name in LAYERS
        for y in operator.outputs:
            module = module_of(y)
            leaves = y in outputs or any(module_of(z) != module for after in readers[y] for z in after.outputs)
            scaled = is_layer and y.quantized and all(after.name in LAYERS for after in readers[y] or [operator])
            if y.dtype in _NUMBERS:
                feeds_layer = y in before_layer
                probes.append(
                    Probe(y, operator.subgraph, module, leaves, scaled and feeds_layer, not is_layer and feeds_layer)
                )
        varying = [x for x in operator.inputs if x and not x.constant and x.dtype != "int32"]
        if is_layer or (
            operator.name in _BETWEEN and len(varying) == 1 and before_layer.intersection(operator.outputs)
        ):
            before_layer.update(varying[:1])
    return probes[::-1]
