"""Running one signature on arrays that are as the module takes them, whatever the file has made of its boundary."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import metadata
from torch2tfl.fileformat.metadata import TO_FIRST, TO_LAST, Axis, DynamicSize, Interface, Tree
from torch2tfl.ir.lazy import torch
from torch2tfl.results import QuantizedSpec, TensorSpec
from torch2tfl.runtime.entries import Entry, Port
from torch2tfl.runtime.local_session import LocalSession
from torch2tfl.runtime.session import Session


class Runner:
    """`interface` is from the file's metadata record, or for a file from another converter from its signature alone."""

    def __init__(self, entry: Entry, recorded: Interface | None) -> None:
        self.entry, self.is_recorded = entry, recorded is not None
        self.interface = recorded or _plain_interface(entry)
        self.inputs = self._specs(self.interface.inputs, entry.inputs)
        self.outputs = self._specs(self.interface.outputs, entry.outputs)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec.dtype}[{', '.join(map(_axis_text, spec.shape))}]" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"({inputs}) -> ({outputs})"

    def run(self, session: Session | LocalSession, inputs: Mapping[str, object]) -> dict[str, np.ndarray]:
        """The inputs are arrays or tensors, by name."""
        self.refuse_other_dtypes()
        arrays = {spec.name: _array(inputs[spec.name], spec) for spec in self.inputs}
        self.interface.sizes_of({name: array.shape for name, array in arrays.items()})
        for leaf in self.interface.inputs.tensors:
            if leaf.channels_last:
                arrays[leaf.name] = np.ascontiguousarray(arrays[leaf.name].transpose(TO_LAST))
        return self._returned(session.run(self.entry, arrays))

    def run_changed(self, session: Session | LocalSession, inputs: Mapping[str, object]) -> dict[str, np.ndarray]:
        """As `run`, but inputs may be left out. They stay as the last call had them, and so do all sizes."""
        if all(spec.name in inputs for spec in self.inputs):
            return self.run(session, inputs)
        arrays = {spec.name: _array(inputs[spec.name], spec) for spec in self.inputs if spec.name in inputs}
        return self._returned(session.run_again(self.entry, arrays))

    def _returned(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        pairs = zip(self.outputs, self.interface.outputs.tensors, strict=True)
        return {spec.name: _as_module_gives(np.asarray(results[spec.name]), spec, leaf) for spec, leaf in pairs}

    def run_tensors(self, session: Session | LocalSession, inputs: Mapping[str, object]) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(y) for name, y in self.run(session, inputs).items()}

    def refuse_other_dtypes(self) -> None:
        for spec in self.inputs + self.outputs:
            if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex\d+", spec.dtype):
                raise ConversionError(f"{spec.name} is of type {spec.dtype}, which a call from Python cannot carry")

    def _specs(self, tree: Tree, ports: list[Port]) -> list[TensorSpec]:
        by_name = {port.name: port for port in ports}
        if by_name.keys() != {leaf.name for leaf in tree.tensors}:
            raise ConversionError(f"the file's {metadata.KEY} record does not describe its signature")
        specs = []
        for leaf in tree.tensors:
            named = tuple(str(axis) if isinstance(axis, Axis) else axis for axis in leaf.shape)
            named = tuple(named[axis] for axis in TO_LAST) if leaf.channels_last else named
            port = by_name[leaf.name]
            plain = leaf.name, named if self.is_recorded else port.shape, port.dtype
            specs.append(QuantizedSpec(*plain, port.scale, port.zero_point) if port.scale else TensorSpec(*plain))
        return specs


def _axis_text(axis: int | str | None) -> str:
    return "?" if axis is None else str(axis)


def _plain_interface(entry: Entry) -> Interface:
    """For a file from another converter: flat inputs, and one output, a tuple of numbered ones or a dict."""
    sizes, inputs = [], []
    for port in entry.inputs:
        shape = [Axis(f"{port.name}_dim{i}") if n is None else n for i, n in enumerate(port.shape)]
        axes = zip(shape, port.example, strict=True)
        sizes += [DynamicSize(axis.size, 1, None, n) for axis, n in axes if isinstance(axis, Axis)]
        inputs.append(Tree("tensor", port.name, "float32" if port.scale else port.dtype, tuple(shape)))
    leaves = tuple(Tree("tensor", port.name, port.dtype, port.shape) for port in entry.outputs)
    if len(leaves) == 1:
        outputs = leaves[0]
    elif all(re.fullmatch(r"output_\d+", leaf.name) for leaf in leaves):
        outputs = Tree("tuple", keys=tuple(range(len(leaves))), children=leaves)
    else:
        outputs = Tree("dict", keys=tuple(leaf.name for leaf in leaves), children=leaves)
    names = tuple(port.name for port in entry.inputs)
    return Interface(names, Tree("dict", keys=names, children=tuple(inputs)), outputs, tuple(sizes))


def _as_module_gives(y: np.ndarray, spec: TensorSpec, leaf: Tree) -> np.ndarray:
    """Undo what options and targets change at the boundary."""
    if isinstance(spec, QuantizedSpec):
        y = np.asarray((y.astype(np.float32) - spec.zero_point) * np.float32(spec.scale))
    y = np.ascontiguousarray(y.transpose(TO_FIRST)) if leaf.channels_last and y.ndim == 4 else y
    return y.astype(np.int64) if leaf.dtype == "int64" and y.dtype == np.int32 else y


def _array(value: Any, spec: TensorSpec) -> np.ndarray:
    """The value in the file's dtype, where that loses nothing but float precision."""
    if "torch" in sys.modules and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, np.ndarray | np.generic):
        raise ConversionError(f"input {spec.name} must be a tensor or a NumPy array, not {type(value).__name__}")
    wanted = np.dtype(spec.dtype)
    if isinstance(spec, QuantizedSpec) and value.dtype.kind == "f":
        if np.isnan(value).any():
            raise ConversionError(f"input {spec.name} holds NaN, which the file's {spec.dtype} cannot stand for")
        steps = np.rint(value.astype(np.float32) / np.float32(spec.scale)) + spec.zero_point
        value = steps.clip(np.iinfo(wanted).min, np.iinfo(wanted).max).astype(wanted)
    if value.dtype.kind.replace("u", "i") != wanted.kind.replace("u", "i"):
        raise ConversionError(f"input {spec.name} is {value.dtype}, but the file takes {spec.dtype}")
    array = np.asarray(value, wanted, order="C")
    if wanted.kind in "iu" and value.dtype != wanted and not np.array_equal(array, value):
        raise ConversionError(f"input {spec.name} has values that do not fit the file's {spec.dtype}")
    return array
