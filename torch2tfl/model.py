"""A converted or loaded model: a file that can be saved and called."""

import functools
import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch2tfl import metadata, nesting, runtime
from torch2tfl.c_array import C_SUFFIXES, write_c_array
from torch2tfl.errors import ConversionError
from torch2tfl.metadata import TO_FIRST, TO_LAST, Axis, Interface, Size, Tree
from torch2tfl.saving import replacing


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the file. A dynamic axis is its size's name, or None if it has none."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str


@dataclass(frozen=True)
class QuantizedSpec(TensorSpec):
    """Integers that stand for (integer - zero_point) * scale. A call from Python takes and returns the floats."""

    scale: float
    zero_point: int


class OwnedFile:
    """A temporary file that lives as long as this object, and the interpreter that calls share."""

    def __init__(self) -> None:
        handle, name = tempfile.mkstemp(prefix="torch2tfl-", suffix=".tflite")
        os.close(handle)
        self.path = Path(name)
        self.lock = threading.Lock()
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def new_session(self) -> runtime.Session:
        return runtime.Session(self.path, torch.get_num_threads())

    @functools.cached_property
    def session(self) -> runtime.Session:
        return self.new_session()


class Signature:
    """One entry point of a file. Calling it takes and returns what the module does."""

    def __init__(
        self, file: OwnedFile, entry: runtime.Entry, recorded: Interface | None, output_spec: nesting.Spec | None
    ) -> None:
        self._file, self._entry, self._output_spec = file, entry, output_spec
        self._recorded = recorded is not None
        self._interface = recorded or _plain_interface(entry)
        self.inputs = self._specs(self._interface.inputs, entry.inputs)
        self.outputs = self._specs(self._interface.outputs, entry.outputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._file.lock:
            outputs = self._run(self._file.session, nesting.bind(self._interface, args, kwargs))
        if self._output_spec is None:
            return nesting.rebuild(self._interface.outputs, outputs)
        leaves = [nesting.rebuild(leaf, outputs) for _, leaf in self._interface.outputs.leaves()]
        return nesting.unflatten(leaves, self._output_spec)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec.dtype}[{', '.join(map(_axis_text, spec.shape))}]" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"({inputs}) -> ({outputs})"

    def _run(self, session: runtime.Session, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        self._refuse_other_dtypes()
        arrays = {spec.name: _array(inputs[spec.name], spec) for spec in self.inputs}
        self._interface.sizes_of({name: array.shape for name, array in arrays.items()})
        for leaf in self._interface.inputs.tensors:
            if leaf.channels_last:
                arrays[leaf.name] = np.ascontiguousarray(arrays[leaf.name].transpose(TO_LAST))
        results = session.run(self._entry, arrays)
        pairs = zip(self.outputs, self._interface.outputs.tensors, strict=True)
        return {spec.name: _as_module_gives(_tensor(results[spec.name], spec), leaf) for spec, leaf in pairs}

    def _refuse_other_dtypes(self) -> None:
        for spec in self.inputs + self.outputs:
            if not (hasattr(np, spec.dtype) and hasattr(torch, spec.dtype)):
                raise ConversionError(f"{spec.name} is of type {spec.dtype}, which a call from Python cannot carry")

    def _specs(self, tree: Tree, ports: list[runtime.Port]) -> list[TensorSpec]:
        by_name = {port.name: port for port in ports}
        if by_name.keys() != {leaf.name for leaf in tree.tensors}:
            raise ConversionError(f"the file's {metadata.KEY} record does not describe its signature")
        specs = []
        for leaf in tree.tensors:
            named = tuple(str(axis) if isinstance(axis, Axis) else axis for axis in leaf.shape)
            named = tuple(named[axis] for axis in TO_LAST) if leaf.channels_last else named
            port = by_name[leaf.name]
            plain = leaf.name, named if self._recorded else port.shape, port.dtype
            specs.append(QuantizedSpec(*plain, port.scale, port.zero_point) if port.scale else TensorSpec(*plain))
        return specs


class Model:
    """A `.tflite` file, from `convert` or `load`. It keeps its own copy, so it outlives changes to its source."""

    def __init__(self, file: OwnedFile, output_specs: Mapping[str, nesting.Spec] | None = None) -> None:
        self._file, self._output_specs = file, output_specs or {}
        self.summary: str | None = None  # of its quantization, for a model that `convert` has just made

    @functools.cached_property
    def signatures(self) -> dict[str, Signature]:
        entries, record = runtime.read(self._file.path)
        interfaces = metadata.decode(record) if record else {}
        return {
            name: Signature(self._file, entry, interfaces.get(name), self._output_specs.get(name))
            for name, entry in entries.items()
        }

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._default_signature()(*args, **kwargs)

    def __bytes__(self) -> bytes:
        return self._file.path.read_bytes()

    def __repr__(self) -> str:
        return f"<torch2tfl model {'; '.join(f'{name}{signature}' for name, signature in self.signatures.items())}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file, or a C array of it to a `.cc` or `.h` path. On any failure, `path` is left untouched."""
        with replacing(_checked(path)) as partial:
            if Path(path).suffix.lower() in C_SUFFIXES:
                write_c_array(self._file.path, partial, Path(path))
            else:
                shutil.copyfile(self._file.path, partial)

    def _default_signature(self) -> Signature:
        if len(self.signatures) == 1:
            return next(iter(self.signatures.values()))
        if metadata.DEFAULT_SIGNATURE not in self.signatures:
            raise ConversionError(f"the file has no default signature: pick one of {', '.join(self.signatures)}")
        return self.signatures[metadata.DEFAULT_SIGNATURE]


def load(path: str | os.PathLike[str]) -> Model:
    """Open any `.tflite` file, to call it like a module."""
    try:
        with open(_checked(path), "rb") as original:
            if original.read(8)[4:] != b"TFL3":
                raise ConversionError(f"{path} is not a .tflite file")
        file = OwnedFile()
        shutil.copyfile(path, file.path)
    except OSError as error:
        raise ConversionError(f"cannot read {path}: {error.strerror or error}") from error
    model = Model(file)
    try:
        file.session  # noqa: B018 - the interpreter checks the file's structure, before Python follows any offset in it
    except ConversionError as error:
        reason = error.summary.replace(str(file.path), str(path))
        raise ConversionError(f"{path} is truncated, damaged or made for a newer runtime. {reason}") from error
    model.signatures  # noqa: B018 - a damaged record is refused now rather than at the first call
    return model


def _checked(path: Any) -> str:
    if not isinstance(path, str | os.PathLike):
        raise ConversionError(f"expected the path of a .tflite file, not {type(path).__name__}")
    return os.fsdecode(path)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child shares the file with its parent
        path.unlink(missing_ok=True)


def _axis_text(axis: int | str | None) -> str:
    return "?" if axis is None else str(axis)


def _plain_interface(entry: runtime.Entry) -> Interface:
    """For a file from another converter: flat inputs, and one output, a tuple of numbered ones or a dict."""
    sizes, inputs = [], []
    for port in entry.inputs:
        shape = [Axis(f"{port.name}_dim{i}") if n is None else n for i, n in enumerate(port.shape)]
        sizes += [Size(a.size, 1, None, n) for a, n in zip(shape, port.example, strict=True) if isinstance(a, Axis)]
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


def _tensor(array: np.ndarray, spec: TensorSpec) -> torch.Tensor:
    x = torch.from_numpy(np.asarray(array))
    return (x.float() - spec.zero_point) * spec.scale if isinstance(spec, QuantizedSpec) else x


def _as_module_gives(x: torch.Tensor, leaf: Tree) -> torch.Tensor:
    """Undo what options and targets change at the boundary."""
    x = x.permute(TO_FIRST).contiguous() if leaf.channels_last and x.ndim == 4 else x
    return x.long() if leaf.dtype == "int64" and x.dtype == torch.int32 else x


def _array(value: Any, spec: TensorSpec) -> np.ndarray:
    """The value in the file's dtype, where that loses nothing but float precision."""
    if isinstance(value, torch.Tensor):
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
