"""Export's tracer in the middle of its work, and the part of its state that a run must be able to take back."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, fetch_sym_proxy, get_proxy_mode

from torch2tfl.ir.sizes import is_symbolic
from torch2tfl.pytorch.decisions.facts import Knowledge
from torch2tfl.pytorch.decisions.ways import Effect


class Recorder:
    def __init__(self, grids: Any) -> None:
        self.grids = grids  # by tensor, for those that stand for quantized ones
        mode: Any = get_proxy_mode()
        self.tracer = mode.tracer
        self.fake_mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        self.knowledge = Knowledge(self.fake_mode.shape_env)
        self.undoing: list[Effect] = []
        self._first_facts, self._first_modules = self.knowledge.now(), self.modules()

    def modules(self) -> Any:
        return collections.OrderedDict(self.tracer.module_stack)

    def node_of(self, x: Tensor) -> fx.Node | None:
        slot = self.tracer.tensor_tracker.get(x)
        return slot and slot.proxy.node

    def argument(self, x: Any) -> Any:
        """A tensor or a number, as a node takes it."""
        return self.tracer.create_arg(fetch_sym_proxy(self.tracer)(x) if is_symbolic(x) else x)

    def share_grid(self, source: Any, x: Any) -> None:
        if isinstance(source, Tensor) and source in self.grids:
            self.grids[x] = self.grids[source]

    def last_node(self) -> fx.Node:
        return next(iter(reversed(self.tracer.graph.nodes)))

    def nodes_after(self, node: fx.Node) -> list[fx.Node]:
        found = []
        while (node := node.next).op != "root":
            found.append(node)
        return found

    def state_of(self, x: Tensor, with_geometry: bool) -> Effect:
        with plainly():
            geometry = (x.shape, x.stride(), x.storage_offset()) if with_geometry else None
        return Effect(x, self.tracer.tensor_tracker.get(x), geometry)

    def forget_value(self, x: Tensor) -> None:
        """Export keeps the value of a tiny constant, and would let one way's writes to it reach the other."""
        if isinstance(x, FakeTensor):
            x.constant = None
        if slot := self.tracer.tensor_tracker.get(x):
            slot.constant = None

    def note_writes(self, tensors: Iterable[Tensor]) -> None:
        """A tensor remembers its item until its version changes, but one from inference mode has no version."""
        with plainly():
            if any(x.is_inference() for x in tensors):
                self.forget_items()

    def forget_items(self) -> None:
        self.fake_mode.epoch += 1

    def apply(self, effect: Effect) -> None:
        self.undoing.append(self.state_of(effect.tensor, bool(effect.geometry)))
        self._put(effect)

    def leave_way(self, start: int) -> None:
        """The tensors that the way wrote to stand for their earlier nodes again, as its own are out of reach."""
        for effect in self.undoing[start:][::-1]:
            self.apply(Effect(effect.tensor, effect.slot, None))

    def rewind(self) -> None:
        if self.undoing:  # a tensor remembers its item and its count of nonzeros, which a write may have changed
            self.forget_items()
        while self.undoing:
            self._put(self.undoing.pop())
        self.knowledge.restore(self._first_facts)
        self.tracer.module_stack = collections.OrderedDict(self._first_modules)

    def _put(self, effect: Effect) -> None:
        if effect.geometry:
            with plainly(), disable_proxy_modes_tracing():
                effect.tensor.as_strided_(*effect.geometry)
        if effect.slot is None:
            self.tracer.tensor_tracker.pop(effect.tensor, None)
        else:
            self.tracer.tensor_tracker[effect.tensor] = effect.slot


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Our own looks at a tensor are no calls of the model's."""
    with torch._C.DisableTorchFunction():
        yield
