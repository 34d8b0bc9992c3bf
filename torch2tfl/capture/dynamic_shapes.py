"""What a `dynamic_shapes` argument asks for, and the example shapes to export it with."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import Axis
from torch2tfl.pytorch import pytrees

# An input's position among the tensor inputs, and one of its axes.
Slot = tuple[int, int]

# Export fixes a size whose example is 0 or 1, so it sees one of these instead. The first leaves room for `x[1:]`
# and is seldom another axis's length; the second is the likelier to take the same branches as 1.
STAND_INS = (5, 2)
SHORT, ROOMY = 5, 12  # in the last attempt, an axis below the first length has the second


@dataclass(frozen=True)
class Request:
    """One axis that should be dynamic. The bounds are on its length, and `axis` is None unless it was named."""

    example: int
    axis: Axis | None = None
    low: int = 0
    high: int | None = None
    optional: bool = False


def requests(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> dict[Slot, Request]:
    """The tensors in `args` and `kwargs` must be distinct objects."""
    tensors = [leaf for leaf in pytrees.flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    positions = {id(tensor): i for i, tensor in enumerate(tensors)}
    found = {}
    for where, value, spec in _arguments(module, args, kwargs, dynamic_shapes):
        for tensor, axis, request in _walk(where, value, spec):
            found[positions[id(tensor)], axis] = request
    examples: dict[str, int] = {}
    for request in found.values():
        if request.axis:
            name, value = request.axis.size, (request.example - request.axis.offset) // request.axis.scale
            if examples.setdefault(name, value) != value:
                raise ConversionError(f"the size {name} is both {examples[name]} and {value} in the example inputs")
    return dict(sorted(found.items()))


def attempts(asked: Mapping[Slot, Request]) -> list[dict[Slot, int]]:
    """The lengths to export the dynamic axes with, best first. Axes that an attempt leaves out are static."""
    small = _shorter_than(2, asked)
    # With Dim.AUTO, a 1 may well be a channel count or a broadcast axis, which cannot grow.
    doubtful = {slot for slot in small if asked[slot].optional}
    result = []
    for static in (set(), {slot for slot in doubtful if slot[1] > 0}, doubtful):
        for stand_in in STAND_INS:
            dynamic = {slot: request for slot, request in asked.items() if slot not in static}
            lengths = {at: _enlarged(one, stand_in) if at in small else one.example for at, one in dynamic.items()}
            if lengths not in result:
                result.append(lengths)
    # A part of a short axis may have length 1, as after `chunk`, and that too fixes it.
    short = _shorter_than(SHORT, asked)
    roomy = {at: _enlarged(one, ROOMY) if at in short else one.example for at, one in asked.items()}
    return result + [roomy] * (roomy not in result)


def _shorter_than(length: int, asked: Mapping[Slot, Request]) -> set[Slot]:
    """The axes whose example is, and those that share a size with one of them."""
    short = {slot for slot, request in asked.items() if request.example < length}
    named = {axis.size for slot in short if (axis := asked[slot].axis)}
    return short | {slot for slot, request in asked.items() if request.axis and request.axis.size in named}


def _enlarged(request: Request, stand_in: int) -> int:
    axis = request.axis or Axis("")
    length = axis.length(stand_in - min(0, axis.offset // axis.scale))
    return length if request.high is None else min(length, request.high)


def _arguments(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any
) -> Iterator[tuple[str, Any, Any]]:
    """Each argument with its part of `spec`. What `*args` and `**kwargs` gather may be given nested or flat."""
    nested = dict(inspect.signature(module.forward).bind(*args, **kwargs).arguments)
    flat = dict(zip(pytrees.positional_names(module.forward, len(args)), args, strict=False)) | kwargs
    if isinstance(spec, list | tuple):
        fits = len(spec) == len(nested) and not any(
            isinstance(value, tuple) and isinstance(part, dict)
            for value, part in zip(nested.values(), spec, strict=True)
        )
        if not fits and len(spec) != len(flat):
            raise ConversionError(f"dynamic_shapes has {len(spec)} entries, for the arguments ({', '.join(flat)})")
        spec = dict(zip(nested if fits else flat, spec, strict=True))
    if not isinstance(spec, dict):
        raise ConversionError(f"dynamic_shapes must be a dict or a tuple as torch.export takes it, not {spec!r}")
    known = flat | nested
    for name, part in spec.items():
        if name not in known:
            raise ConversionError(f"dynamic_shapes names {name!r}, but the arguments are ({', '.join(flat)})")
        yield name, known[name], part


def _walk(where: str, value: Any, spec: Any) -> Iterator[tuple[torch.Tensor, int, Request]]:
    if spec is None:
        return
    is_tensor = isinstance(value, torch.Tensor)
    parts = dict(enumerate(value.shape)) if is_tensor else pytrees.children(value)
    if parts is None:
        if spec == Dim.STATIC or spec == Dim.AUTO:
            return
        hint = "Have the model take a tensor instead."
        raise ConversionError(f"{where} is not a tensor, so it cannot be dynamic. {hint}")
    if isinstance(spec, list | tuple) and len(spec) == len(parts):
        spec = dict(zip(parts, spec, strict=True))
    if not isinstance(spec, dict):
        what = "axes" if is_tensor else "items"
        raise ConversionError(f"dynamic_shapes for {where} must be a dict, or list its {len(parts)} {what}: {spec!r}")
    for key, part in spec.items():
        at = key + len(parts) if is_tensor and isinstance(key, int) and key < 0 else key
        if at not in parts:
            what = "axis" if is_tensor else "item"
            raise ConversionError(f"dynamic_shapes names {what} {key!r}, which {where} lacks")
        if not is_tensor:
            yield from _walk(f"{where}[{key!r}]", parts[at], part)
        elif request := _request(f"axis {at} of {where}", parts[at], part):
            yield value, at, request


def _request(where: str, length: int, dim: Any) -> Request | None:
    if dim is None or dim == Dim.STATIC or (isinstance(dim, int) and dim == length):
        return None
    if isinstance(dim, Dim):
        root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda size: size)
        axis = Axis(root.__name__, int(derive(1) - derive(0)), int(derive(0)))
        high = axis.length(root.max) if isinstance(root.max, int) else None
        request = Request(length, axis, axis.length(root.min), high)
        if (length - axis.offset) % axis.scale:
            raise ConversionError(f"{where} is {length} in the example, which is not of the form {axis}")
    elif isinstance(dim, type(Dim.AUTO)):
        request = Request(length, None, dim.min or 0, dim.max, optional=dim.type == Dim.AUTO.type)
    else:
        raise ConversionError(f"{where} is {length}, but dynamic_shapes gives {dim!r}: use a torch.export.Dim or None")
    if max(length, 1) < request.low:
        raise ConversionError(f"{where} is {length} in the example, below its declared minimum of {request.low}")
    if request.high is not None and length > request.high:
        raise ConversionError(f"{where} is {length} in the example, above its declared maximum of {request.high}")
    return None if request.high is not None and request.high < 2 else request
