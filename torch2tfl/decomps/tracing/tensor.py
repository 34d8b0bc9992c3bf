"""The stand-in for a tensor. It holds a graph value, and knows which other stand-ins share its memory."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch2tfl.errors import Unsupported
from torch2tfl.ir import Constant, Value, current_builder
from torch2tfl.ir.dtypes import TENSOR_TYPES, dtype_name
from torch2tfl.ops import tfl
from torch2tfl.pytorch import HalfWeights

# Within this context, torch operators compute for real.
untraced = torch._C._DisableTorchDispatch
_CPU = torch.device("cpu")


_TWIN = (
    "This reads a tensor that an in-place write may have changed: after an earlier decision, the two share memory in "
    "one of its ways only.\nCall .clone() on the tensor before that write, or use the operator that is not in place."
)


class Unknown(Value):
    """Contents that the file does not have. Only computing with them is refused, for this `reason`."""

    __slots__ = ("reason",)

    def __init__(self, like: Value, reason: str) -> None:
        super().__init__(like.shape, like.dtype)
        self.reason = reason


@dataclass(eq=False)
class Journal:
    """What a nested graph has done to the tensors from outside it, with what each held before."""

    depth: int  # the outermost graph, which has no journal, is at 1
    cells: dict["Cell", tuple[Value, int]] = field(default_factory=dict)
    reshaped: dict[int, tuple["Traced", "Cell"]] = field(default_factory=dict)  # by id, as == compares elements

    def undo(self) -> None:
        """Of the writes."""
        for cell, before in self.cells.items():
            cell.value, cell.seen = before
        self.cells.clear()


JOURNAL: ContextVar[Journal | None] = ContextVar("journal", default=None)


@dataclass(eq=False)
class Memory:
    """What a tensor and its views share."""

    writes: int = 0
    read_only: bool = False  # eager PyTorch shares it with a tensor that is not linked to it here
    # The bases that share it after some ways of a branch only, each with whether it then is the very same tensor.
    twins: dict["Cell", bool] = field(default_factory=dict)


@dataclass(frozen=True)
class View:
    """How to get a view from its parent, and how to get the parent's new contents from those of the view."""

    parent: "Cell"
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


class Cell:
    """The present contents of a tensor. A write goes up to the base at once, and down to other views when read."""

    __slots__ = ("home", "is_complex", "memory", "seen", "value", "view")

    def __init__(self, value: Value, is_complex: bool = False, view: View | None = None) -> None:
        self.value, self.is_complex, self.view = value, is_complex, view
        self.memory: Memory = view.parent.memory if view else Memory()
        self.seen = self.memory.writes
        self.home = JOURNAL.get()  # of the graph that it was made in

    @property
    def base(self) -> "Cell":
        cell = self
        while cell.view:
            cell = cell.view.parent
        return cell

    def read(self) -> Value:
        cell, stale = self, []
        while cell.view and cell.seen != cell.memory.writes:
            stale.append((cell, cell.view))
            cell = cell.view.parent
        for cell, view in reversed(stale):
            if isinstance(source := view.parent.value, Unknown):
                cell._hold(Unknown(cell.value, source.reason))
            else:
                cell._hold(value_of(view.forward(view.parent.copy())))
        return self.value

    def write(self, contents: Tensor) -> None:
        if self.memory.read_only:
            raise Unsupported("This writes to a tensor that shares memory with another. Call .clone() on it first.")
        cell, changes = self, [(self, value_of(contents))]
        while cell.view:
            contents = cell.view.backward(cell.view.parent.copy(), contents)
            cell = cell.view.parent
            changes.append((cell, value_of(contents)))
        self.memory.writes += 1
        for cell, value in changes:
            cell._hold(value)
        for twin, identical in self.memory.twins.items():
            if not (identical and twin.value is changes[-1][1]):  # copying a tensor onto itself changes nothing
                twin.replace(Unknown(twin.value, _TWIN))

    def replace(self, value: Value) -> None:
        """New contents for a base, with no effect on its twins."""
        self.memory.writes += 1
        self._hold(value)

    def copy(self) -> "Traced":
        return Traced(Cell(self.read(), self.is_complex))

    def _hold(self, value: Value) -> None:
        if (journal := JOURNAL.get()) and journal is not self.home:
            journal.cells.setdefault(self, (self.value, self.seen))
        self.value, self.seen = value, self.memory.writes


class Traced(Tensor):
    """Always looks contiguous. A complex one holds a real value with a last axis of 2."""

    cell: Cell
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, cell: Cell) -> "Traced":
        shape, dtype = cell.value.shape, cell.value.dtype
        if cell.is_complex:
            shape, dtype = shape[:-1], dtype.to_complex()
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        self.cell = cell
        return self

    def become(self, cell: Cell) -> None:
        """Change the shape in place, as `squeeze_` does."""
        if (journal := JOURNAL.get()) and journal is not self.cell.home:
            journal.reshaped.setdefault(id(self), (self, self.cell))
        with untraced():
            self.data = Traced(cell)
        self.cell = cell

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was called on a tensor that only stands in for one during a conversion")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)}, {self.dtype})"


def wrap(value: Value, is_complex: bool = False) -> Traced:
    return Traced(Cell(value, is_complex))


def traced(x: Tensor, name: str = "") -> Traced:
    """A real tensor becomes a constant, without a copy."""
    if isinstance(x, Traced):
        return x
    if x.layout != torch.strided or x.is_quantized or x.is_meta:
        raise Unsupported("Sparse, quantized and meta tensors cannot be stored. Use a plain tensor with values.")
    with untraced():
        if isinstance(x, HalfWeights):
            return wrap(Constant.of(x.held(), name, x.dtype))
        x = x.detach().cpu()
        return wrap(Constant.of(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x, name), x.is_complex())


def value_of(x: Tensor) -> Value:
    value = traced(x).cell.read()
    if isinstance(value, Unknown):
        raise Unsupported(value.reason)
    return value


def narrow_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that the file computes in."""
    return torch.complex64 if dtype.is_complex else torch.float32 if dtype.is_floating_point else dtype


def file_dtype(dtype: torch.dtype) -> torch.dtype:
    dtype = narrow_dtype(dtype)
    if dtype_name(dtype) not in TENSOR_TYPES:
        way = "torch.view_as_real" if dtype.is_complex else "int32 or int64"
        raise Unsupported(f"A file cannot hold {dtype_name(dtype)} here. Use {way}.")
    return dtype


def narrowed(x: Traced) -> Traced:
    """Only constants are ever of another precision than the file's."""
    if narrow_dtype(x.dtype) == x.dtype:
        return x
    value = x.cell.read()
    with untraced():
        return wrap(tfl.cast(value, dtype=torch.float32), x.cell.is_complex)


def is_constant(x: Tensor) -> bool:
    return isinstance(value_of(x), Constant)


def contents(x: Tensor) -> np.ndarray | None:
    """The elements of a tensor that is known at conversion, or else None."""
    value = value_of(x)
    with untraced():
        return value.tensor().numpy() if isinstance(value, Constant) else None


def emit(op: Any, inputs: list[Any], narrow: bool = True, **attrs: Any) -> list[Traced]:
    """Add a node to the graph that is being traced. Unless `narrow`, a result that folds keeps its precision."""
    values = [x if x is None else value_of(narrowed(traced(x)) if narrow else x) for x in inputs]
    with untraced():
        results = current_builder().emit(op, values, op.defaults | attrs)
        if all(isinstance(value, Constant) for value in results) or all(
            x is None or narrow_dtype(x.dtype) == x.dtype for x in values
        ):
            return list(map(wrap, results))
    return emit(op, inputs, **attrs)
