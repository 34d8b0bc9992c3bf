"""The record stored in each file: what calling and verifying need beyond its signatures. It is JSON, and data only."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import size_guards as guards
from torch2tfl.fileformat.size_guards import Expression

KEY = "torch2tfl"
KERNELS_KEY = "torch2tfl.kernels"  # only in a file whose target has no XNNPACK: the kernels to verify and call it with
PRECISION_KEY, FLOAT16_PERMISSION = "reduced_precision_support", b"fp16accfp16"  # LiteRT's own entry
TASK_KEY = "torch2tfl.task"  # the record of `tasks/record.py`
VERSION = 2  # adds channels last. A record without that is written as version 1, which every release reads.
DEFAULT_SIGNATURE = "serving_default"

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

Key = str | int
KeyPath = tuple[Key, ...]

IN_FILE = ("tensor", "number")
LEAVES = (*IN_FILE, "constant")
CONTAINERS = ("tuple", "list", "dict", "namedtuple", "object")


@dataclass(frozen=True)
class DynamicSize:
    """A dynamic size. Both bounds are inclusive."""

    name: str
    low: int
    high: int | None
    example: int

    def allows(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)

    @property
    def range(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"


@dataclass(frozen=True)
class Axis:
    """A dynamic axis, whose length is `scale * size + offset`."""

    size: str
    scale: int = 1
    offset: int = 0

    def length(self, size: int) -> int:
        return self.scale * size + self.offset

    def __str__(self) -> str:
        scaled = self.size if self.scale == 1 else f"{self.scale}*{self.size}"
        return f"{scaled} {'+' if self.offset > 0 else '-'} {abs(self.offset)}" if self.offset else scaled


@dataclass(frozen=True)
class Tree:
    """How values nest. `name` is a leaf's name in the file, or a container's class. `shape` is PyTorch's."""

    kind: str
    name: str = ""
    dtype: str = ""
    shape: tuple[int | Axis | None, ...] = ()
    value: int | float | str | None = None
    keys: tuple[Key, ...] = ()
    children: tuple["Tree", ...] = ()
    channels_last: bool = False  # the file has it as NHWC

    def leaves(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, "Tree"]]:
        if self.kind in LEAVES:
            yield path, self
        for key, child in zip(self.keys, self.children, strict=True):
            yield from child.leaves((*path, key))

    @property
    def tensors(self) -> list["Tree"]:
        """The leaves that are inputs or outputs of the file, in its order."""
        return [leaf for _, leaf in self.leaves() if leaf.kind in IN_FILE]


@dataclass(frozen=True)
class Interface:
    """One signature as Python sees it. `inputs` is a dict by parameter name."""

    positional: tuple[str, ...]
    inputs: Tree
    outputs: Tree
    sizes: tuple[DynamicSize, ...] = ()
    guards: tuple[Expression, ...] = ()
    random_outputs: tuple[str, ...] = ()

    def sizes_of(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """Read the dynamic sizes off the inputs' shapes, and refuse shapes that the file was not made for."""
        found: dict[str, int] = {}
        limits = {size.name: size for size in self.sizes}
        for leaf in self.inputs.tensors:
            shape = shapes[leaf.name]
            wrong = f"input {leaf.name} has shape {list(shape)}, but the file takes [{', '.join(map(str, leaf.shape))}]"
            if leaf.channels_last:
                wrong += " from Python, as the module does (the call moves the channels last)"
            if len(shape) != len(leaf.shape):
                raise ConversionError(wrong)
            for length, axis in zip(shape, leaf.shape, strict=True):
                if not isinstance(axis, Axis):
                    if length != axis:
                        raise ConversionError(wrong)
                    continue
                value, remainder = divmod(length - axis.offset, axis.scale)
                if remainder:
                    raise ConversionError(wrong)
                if found.setdefault(axis.size, value) != value:
                    raise ConversionError(f"{wrong}, and an earlier axis makes {axis.size} {found[axis.size]}")
                if not limits[axis.size].allows(value):
                    raise ConversionError(f"{wrong}, where {axis.size} is {limits[axis.size].range}")
        for guard in self.guards:
            if not guards.evaluate(guard, found):
                values = ", ".join(f"{name} = {found[name]}" for name in sorted(guards.names(guard)))
                raise ConversionError(f"the file holds only where {guards.text(guard)}, and the inputs have {values}")
        return found


def encode(interfaces: Mapping[str, Interface]) -> bytes:
    leaves = (leaf for one in interfaces.values() for side in (one.inputs, one.outputs) for leaf in side.tensors)
    record = {"version": VERSION if any(leaf.channels_last for leaf in leaves) else 1, "signatures": interfaces}
    return json.dumps(record, default=_fields, separators=(",", ":"), allow_nan=False).encode()


def decode(data: bytes) -> dict[str, Interface]:
    try:
        record = json.loads(data)
        if record["version"] > VERSION:
            raise ConversionError("the file was written by a newer torch2tfl: upgrade to load it")
        return {name: _interface(entry) for name, entry in record["signatures"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ConversionError(f"the file's {KEY} record is damaged ({type(error).__name__}: {error})") from error


def _fields(item: Any) -> dict[str, Any]:
    return {f.name: getattr(item, f.name) for f in dataclasses.fields(item) if getattr(item, f.name) != f.default}


def _interface(entry: dict[str, Any]) -> Interface:
    interface = Interface(
        positional=tuple(entry["positional"]),
        inputs=_tree(entry["inputs"]),
        outputs=_tree(entry["outputs"]),
        sizes=tuple(
            DynamicSize(str(size["name"]), int(size["low"]), size["high"] and int(size["high"]), int(size["example"]))
            for size in entry.get("sizes", ())
        ),
        guards=tuple(entry.get("guards", ())),
        random_outputs=tuple(entry.get("random_outputs", ())),
    )
    examples = {size.name: size.example for size in interface.sizes}
    axes = [axis for leaf in interface.inputs.tensors for axis in leaf.shape if not isinstance(axis, int)]
    if not all(axis and axis.scale > 0 for axis in axes) or {axis.size for axis in axes if axis} != set(examples):
        raise ValueError("its axes and sizes disagree")
    for guard in interface.guards:
        guards.evaluate(guard, examples)
    return interface


def _tree(entry: dict[str, Any]) -> Tree:
    tree = Tree(
        kind=entry["kind"],
        name=str(entry.get("name", "")),
        dtype=str(entry.get("dtype", "")),
        shape=tuple(_axis(axis) for axis in entry.get("shape", ())),
        value=entry.get("value"),
        keys=tuple(key if isinstance(key, int) else str(key) for key in entry.get("keys", ())),
        children=tuple(map(_tree, entry.get("children", ()))),
        channels_last=bool(entry.get("channels_last")),
    )
    if tree.channels_last and len(tree.shape) != 4:
        raise ValueError(f"{tree.name} has channels last, but not four axes")
    if tree.kind not in LEAVES + CONTAINERS or len(tree.keys) != len(tree.children):
        raise ValueError(f"malformed {tree.kind}")
    return tree


def _axis(entry: Any) -> int | Axis | None:
    if isinstance(entry, dict):
        return Axis(str(entry["size"]), int(entry.get("scale", 1)), int(entry.get("offset", 0)))
    return None if entry is None else int(entry)


def permits_float16(entries: Mapping[str, memoryview]) -> bool:
    """As XNNPACK reads the entry: it lists float16 among the types to compute in, and as the one to sum in."""
    return bool(re.fullmatch(rb"(bf16)*fp16(fp16|bf16)*accfp16", entries.get(PRECISION_KEY, b"")))
