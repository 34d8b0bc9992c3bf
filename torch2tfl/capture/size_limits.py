"""The dynamic sizes of an exported program: their names, their ranges and the guards on them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from torch2tfl.capture.diagnosis import refusal
from torch2tfl.capture.dynamic_shapes import Request, Slot
from torch2tfl.errors import Problem
from torch2tfl.fileformat import size_guards as guards
from torch2tfl.fileformat.metadata import Axis, DynamicSize
from torch2tfl.pytorch import export

LIMITS_SHOWN = 8
SAMPLES = 8192


class SizeLimits:
    """`inputs` holds the tensor inputs' fake values by name. Refuses a program that does not do what was asked."""

    def __init__(
        self, program: ExportedProgram, inputs: Mapping[str, torch.Tensor], asked: Mapping[Slot, Request], model: str
    ) -> None:
        self._program, self._names, self._model = program, list(inputs), model
        self._lengths: dict[Slot, Any] = {
            (i, at): n for i, x in enumerate(inputs.values()) for at, n in enumerate(x.shape)
        }
        symbolic = {slot: n.node.expr for slot, n in self._lengths.items() if isinstance(n, torch.SymInt)}
        self._expressions = {slot: expression for slot, expression in symbolic.items() if expression.free_symbols}
        self._asked = dict(asked) or self._declared()
        self.axes: dict[Slot, Axis] = {}
        self.sizes: dict[str, DynamicSize] = {}
        self.guards: list[guards.Expression] = []
        self.notices: list[str] = []

        self._refuse_fixed()
        self._name_axes()
        declared = dict(self.sizes)
        for slot, expression in self._expressions.items():
            if line := _linear(expression):
                self._narrow(slot, *_image(*self._exported_range(line.size), line))
        places = self._read_guards()
        self._refuse_excluded_example(places)
        self._raise_minimums()
        self._announce(declared, places)

    def shape(self, value: torch.Tensor) -> tuple[int | Axis | None, ...]:
        """An output's shape, with the axes that are an input's by name."""
        known = {self._expressions[slot]: axis for slot, axis in reversed(self.axes.items())}
        lengths = [n.node.expr if isinstance(n, torch.SymInt) else sympy.Integer(n) for n in value.shape]
        return tuple(int(n) if n.is_number else known.get(n) for n in lengths)

    def symbols(self) -> dict[sympy.Symbol, DynamicSize]:
        """The same limits on the symbols of the program's graph."""
        result: dict[str, DynamicSize] = {}
        for slot, expression in sorted(self._expressions.items(), key=lambda item: not item[1].is_Symbol):
            axis = self.axes[slot]
            size = self.sizes[axis.size]
            if line := _linear(expression):
                example = (axis.length(size.example) - line.offset) // line.scale
                name = str(axis) if expression.is_Symbol else axis.size
                known = result.get(line.size, DynamicSize(name, 1, None, example))
                result[line.size] = _within(known, *_preimage(*_image(size.low, size.high, axis), line))
        symbols = sorted({s for expression in self._expressions.values() for s in expression.free_symbols}, key=str)
        return {symbol: result[symbol.name] for symbol in symbols}

    def _declared(self) -> dict[Slot, Request]:
        """What a program that arrives already exported remembers of its `Dim`s."""
        found = {}
        for source, name in export.declared_names(self._program).items():
            slot = self._slot(source)
            if slot in self._expressions and name.isidentifier():
                declared = self._program.range_constraints[self._expressions[slot]]
                found[slot] = Request(self._example(slot), Axis(name), int(declared.lower))
        return found

    def _example(self, slot: Slot) -> int:
        length = self._lengths[slot]
        return int(length.node.hint or 2) if isinstance(length, torch.SymInt) else length

    def _describe(self, slot: Slot) -> str:
        where = f"axis {slot[1]} of {self._names[slot[0]]}"
        axis = self._asked[slot].axis
        return f"{axis} ({where})" if axis else where

    def _refuse_fixed(self) -> None:
        for slot, request in self._asked.items():
            if slot in self._expressions or (request.optional and self._example(slot) == request.example):
                continue
            places = {self._slot(source): place for source, place in export.fixing_places(self._program).items()}
            value = f" at {request.example}" if self._example(slot) == request.example else ""
            raise refusal(
                f"{self._describe(slot)} should be dynamic, but {self._model} fixes it{value}",
                places.get(slot, export.NOWHERE),
                "Use `x.shape` here rather than a fixed number, len() or int(); or leave the size static.",
            )

    def _name_axes(self) -> None:
        def priority(slot: Slot) -> tuple[bool, bool]:
            return slot not in self._asked or not self._asked[slot].axis, not self._expressions[slot].is_Symbol

        by_expression: dict[Any, Axis] = {}
        for slot in sorted(self._expressions, key=priority):
            expression = self._expressions[slot]
            request = self._asked.get(slot) or Request(self._example(slot))
            axis = request.axis or by_expression.get(expression)
            if axis is None:
                axis = Axis(f"{self._names[slot[0]]}_dim{slot[1]}")
                if line := _linear(expression):
                    (symbol,) = expression.free_symbols
                    root = by_expression.setdefault(symbol, axis)
                    axis = Axis(root.size, line.scale * root.scale, line.length(root.offset))
            by_expression.setdefault(expression, axis)
            self.axes[slot] = axis
            example = (request.example - axis.offset) // axis.scale
            self.sizes.setdefault(axis.size, DynamicSize(axis.size, 0, None, example))
            self._narrow(slot, max(request.low, 1), request.high)
        self.axes = dict(sorted(self.axes.items()))
        # An example of no rows has no place in the file, which needs one at least.
        for name, size in self.sizes.items():
            self.sizes[name] = dataclasses.replace(size, example=max(size.example, size.low))

    def _narrow(self, slot: Slot, low: int, high: int | None) -> None:
        axis = self.axes[slot]
        self.sizes[axis.size] = _within(self.sizes[axis.size], *_preimage(low, high, axis))

    def _exported_range(self, symbol: str) -> tuple[int, int | None]:
        bounds = next((bounds for key, bounds in self._program.range_constraints.items() if str(key) == symbol), None)
        if bounds is None:
            return 1, None
        # Export starts every size at 2, whatever the model allows, and some kernels end it near 2**63.
        high = int(bounds.upper) if bounds.upper.is_Integer and bounds.upper < 2**31 else None
        return int(bounds.lower) if bounds.lower > 2 else 1, high

    def _slot(self, source: str) -> Slot | None:
        """Find an axis that export spells as, say, `L['batch']['image'].size()[0]`."""
        if not (match := re.fullmatch(r"L(.*)\.size\(\)\[(\d+)\]", source)):
            return None
        keys = ["".join(groups) for groups in re.findall(r"\['(.*?)'\]|\[(\d+)\]|\.(\w+)", match[1])]
        if keys[0] == "flat_args":
            return int(keys[1]), int(match[2])
        spellings = ("_".join(keys), "_".join(keys[1:]))  # the second is for what **kwargs gathers
        return next(((self._names.index(name), int(match[2])) for name in spellings if name in self._names), None)

    def _size_at(self, source: str) -> guards.Expression:
        if (slot := self._slot(source)) not in self._lengths:
            raise LookupError(source)
        assert slot is not None
        if (axis := self.axes.get(slot)) is None:
            return self._example(slot)
        scaled = axis.size if axis.scale == 1 else ["*", axis.scale, axis.size]
        return ["+", scaled, axis.offset] if axis.offset else scaled

    def _read_guards(self) -> list[Problem]:
        """Store the guards, and return the line that made each."""
        places: list[Problem] = []
        for code, place in export.guards_of(self._program).items():
            try:
                guard = guards.parse(code, self._size_at)
            except (LookupError, SyntaxError):
                self.notices.append(f"The file holds only where {code}, and calls from Python cannot check that.")
                continue
            if guards.names(guard) and guard not in self.guards and not (guard[0] == "==" and guard[1] == guard[2]):
                self.guards.append(guard)
                places.append(place)
        return places

    def _raise_minimums(self) -> None:
        for name, size in self.sizes.items():
            values = np.arange(size.low, size.example + 1)[:SAMPLES]
            holds = np.ones(len(values), bool)
            for guard in self.guards:
                if guards.names(guard) == {name}:
                    holds &= guards.evaluate(guard, {name: values})
            self.sizes[name] = _within(size, int(values[holds.argmax()]), None)

    def _announce(self, declared: Mapping[str, DynamicSize], places: Sequence[Problem]) -> None:
        """Tell how the file is narrower than was declared, leaving out the guards that earlier ones imply."""
        guarded = set().union(*map(guards.names, self.guards))
        limits = [f"{n} is {size.range}" for n, size in self.sizes.items() if n in guarded and size != declared[n]]
        samples, allowed = _samples(list(self.sizes.values())), np.bool_(True)
        for guard, place in zip(self.guards, places, strict=True):
            holds = guards.evaluate(guard, samples)
            if np.any(allowed & ~holds):
                limits.append(guards.text(guard) + (f" ({place.file}:{place.line})" if place.file else ""))
            allowed = allowed & holds
        if len(limits) > LIMITS_SHOWN:
            limits[LIMITS_SHOWN - 1 :] = [f"{len(limits) - LIMITS_SHOWN + 1} more conditions are met"]
        if limits:
            checked = "Calls from Python check this; other runtimes do not."
            self.notices.append(f"The file holds only where {' and '.join(limits)}. {checked}")

    def _refuse_excluded_example(self, places: Sequence[Problem]) -> None:
        """Export saw a stand-in for each example size of 1, and may have gone another way than the example does."""
        examples = {name: size.example for name, size in self.sizes.items()}
        hint = "Export takes the way that larger sizes take. Give an example with the sizes that the file is for."
        for guard, place in zip(self.guards, places, strict=True):
            if not guards.evaluate(guard, examples):
                raise refusal(f"{self._model} needs {guards.text(guard)}, which the example does not meet", place, hint)
        for slot, request in self._asked.items():
            if (axis := self.axes.get(slot)) is None:
                continue
            size = self.sizes[axis.size]
            if not size.allows(size.example) or (request.example and axis.length(size.example) != request.example):
                summary = f"{self._model} needs {self._describe(slot)} to be other than the example's {request.example}"
                raise refusal(summary, export.NOWHERE, hint)


def _linear(expression: sympy.Expr) -> Axis | None:
    """The expression as `scale * symbol + offset`, if it is one."""
    offset, term = expression.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return Axis(symbol.name, int(scale), int(offset)) if symbol.is_Symbol and scale.is_Integer and scale > 0 else None


def _image(low: int, high: int | None, axis: Axis) -> tuple[int, int | None]:
    return axis.length(low), None if high is None else axis.length(high)


def _preimage(low: int, high: int | None, axis: Axis) -> tuple[int, int | None]:
    return -((axis.offset - low) // axis.scale), None if high is None else (high - axis.offset) // axis.scale


def _within(size: DynamicSize, low: int, high: int | None) -> DynamicSize:
    highs = [bound for bound in (size.high, high) if bound is not None]
    return dataclasses.replace(size, low=max(size.low, low), high=min(highs, default=None))


def _samples(sizes: Sequence[DynamicSize]) -> dict[str, np.ndarray]:
    """Values to try the guards on: every small one, and some up to a million."""
    if not sizes:
        return {}
    generator = np.random.default_rng(0)
    samples = {}
    for size in sizes:
        spread = (2 ** generator.uniform(0, 20 if len(sizes) == 1 else 14, SAMPLES)).astype(np.int64) - 1
        offsets = np.concatenate([generator.permutation(SAMPLES), spread, np.arange(SAMPLES)])
        samples[size.name] = size.low + (offsets if size.high is None else offsets % (size.high - size.low + 1))
    return samples
