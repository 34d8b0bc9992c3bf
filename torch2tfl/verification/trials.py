"""The inputs to compare on, with PyTorch's answers to them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import Axis, Interface, KeyPath, Tree
from torch2tfl.options import VerifyOptions
from torch2tfl.pytorch import pytrees
from torch2tfl.verification import inputs, sizes
from torch2tfl.verification.reference import Arguments, ModelError, Reference
from torch2tfl.verification.sizes import Sizes

MADE_UP_LIMIT = 2**28


@dataclass(frozen=True)
class Candidate:
    """`inputs` are in the source's order."""

    label: str
    sizes: Sizes
    inputs: list[Tensor]

    def feed(self, leaves: Sequence[Tree]) -> dict[str, Tensor]:
        """The inputs by their names in the file."""
        return {leaf.name: x for leaf, x in zip(leaves, self.inputs, strict=True)}

    def answered(self, outputs: dict[KeyPath, Any]) -> "Trial":
        return Trial(self.label, self.sizes, self.inputs, outputs)


@dataclass(frozen=True)
class Trial(Candidate):
    outputs: dict[KeyPath, Any]


def shape_at(leaf: Tree, chosen: Sizes) -> list[int]:
    return [axis.length(chosen[axis.size]) if isinstance(axis, Axis) else axis or 0 for axis in leaf.shape]


def made_up_examples(interface: Interface, seed: int) -> Iterator[Arguments]:
    """Arguments from the file's shapes and dtypes alone: first the most telling, then ones that more models take."""
    generator = torch.Generator().manual_seed(seed)
    chosen = {size.name: size.example for size in interface.sizes}
    if (count := sum(math.prod(shape_at(leaf, chosen)) for leaf in interface.inputs.tensors)) > MADE_UP_LIMIT:
        raise ConversionError(f"the file's inputs have {count:,} values, and at most {MADE_UP_LIMIT:,} are made up")
    # Other converters narrow int64 inputs, so the last try widens them again.
    for draw, whole, widen in ((torch.randn, 1, False), (torch.rand, 1, False), (torch.rand, 0, True)):
        values = {}
        for leaf in interface.inputs.tensors:
            shape, dtype = shape_at(leaf, chosen), getattr(torch, leaf.dtype)
            if dtype.is_floating_point and "mask" not in leaf.name.lower():
                values[leaf.name] = draw(shape, generator=generator).to(dtype)
            else:
                dtype = torch.int64 if widen and dtype == torch.int32 else dtype
                values[leaf.name] = torch.full(shape, whole, dtype=dtype)
        kwargs = pytrees.rebuild(interface.inputs, values)
        leading = next((i for i, name in enumerate(interface.positional) if name not in kwargs), None)
        yield tuple(kwargs.pop(name) for name in interface.positional[:leading]), kwargs


def has_nan(outputs: dict[KeyPath, Any]) -> set[KeyPath]:
    return {path for path, x in outputs.items() if isinstance(x, Tensor) and x.isnan().any()}


def fresh_trials(
    reference: Reference, example: Trial, leaves: list[Tree], interface: Interface, settings: VerifyOptions, near: bool
) -> tuple[list[Trial], list[str]]:
    """Further trials, and notices of those that could not be made. `leaves` describes the example's inputs.

    With `near` they stay close to the example, as calibrated ranges hold only for data like the real thing.
    """
    generator = torch.Generator().manual_seed(settings.seed + 1)
    expected_nan = has_nan(example.outputs)
    turns = itertools.count()  # every other one follows the statistics that the model has for its inputs

    def attempt(label: str, chosen: Sizes, advance: bool = True) -> Trial | None:
        shapes = [shape_at(leaf, chosen) for leaf in leaves]
        described = list(zip(leaves, example.inputs, shapes, strict=True))
        rows = reference.hints.table_rows.get
        bold = [inputs.drawn(leaf.name, x, shape, rows(i), generator) for i, (leaf, x, shape) in enumerate(described)]
        for i, statistics in reference.hints.statistics.items() if next(turns) % 2 == 0 else ():
            bold[i] = inputs.drawn_from(*statistics, shapes[i], generator)
        timid = [inputs.nudged(inputs.resized(x, shape), generator) for _, x, shape in described]
        floats_only = [new if new.is_floating_point() else old for new, old in zip(bold, timid, strict=True)]
        for values in (timid,) if near else (bold, floats_only, timid):
            # An input that PyTorch rejects, or turns to NaN, is outside what the model is for.
            try:
                outputs = reference(values, lambda outputs: advance and has_nan(outputs) <= expected_nan)
            except ModelError:
                continue
            if outputs is not None or not advance:
                return Trial(label, chosen, values, outputs or {})
        return None

    fresh = [attempt(f"fresh input {i + 1}", example.sizes) for i in range(settings.trials)]
    notices = []
    if fresh and not any(fresh):
        notices.append("PyTorch rejected every fresh input or gave NaN for it, so only the example was compared.")
    if interface.sizes:
        others = sizes.to_try(interface, example.sizes, lambda chosen: bool(attempt("", chosen, advance=False)))
        sized = [attempt(sizes.label(chosen), chosen) for chosen in others]
        if not any(sized):
            notices.append("PyTorch ran at none of the other sizes that were tried, so only one size was compared.")
        fresh += sized
    return [trial for trial in fresh if trial], notices
