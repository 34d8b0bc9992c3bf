"""One call of `forward`: it replays the events so far, and then records a way until that ends."""

import sys
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NoReturn

import sympy
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torch2tfl.errors import Problem
from torch2tfl.ir.sizes import is_symbolic
from torch2tfl.pytorch.decisions.branches import Undecidable
from torch2tfl.pytorch.decisions.bytecode import flow_of
from torch2tfl.pytorch.decisions.constants import VARIES, Constants, for_real
from torch2tfl.pytorch.decisions.joins import Leaf, leaf_of, meeting
from torch2tfl.pytorch.decisions.places import Head, Line, Place, Places
from torch2tfl.pytorch.decisions.recorder import Recorder, plainly
from torch2tfl.pytorch.decisions.variables import Position, Variable, Variables
from torch2tfl.pytorch.decisions.ways import (
    END,
    Arrival,
    Call,
    CameBack,
    Choice,
    Decision,
    Event,
    Failure,
    Join,
    Return,
    Round,
    Uncarried,
    Way,
)
from torch2tfl.pytorch.locations import in_model_code, locate
from torch2tfl.pytorch.module_state import Snapshot

_NUMBERS: dict[Any, Callable[[Any], Any]] = {
    Tensor.__bool__: lambda item: bool(item if isinstance(item, bool | torch.SymBool) else item != 0),
    Tensor.__int__: lambda item: int(torch.sym_int(item) if isinstance(item, torch.SymFloat) else item),
    Tensor.__float__: float,
}
_NUMBERS |= dict.fromkeys((torch.is_nonzero, Tensor.is_nonzero), _NUMBERS[Tensor.__bool__])
_READERS = (Tensor.item, Tensor.tolist)
_MODES = (torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "swapdims_", "swapaxes_", "as_strided_", "resize_"}
_REPEATS = "`forward` runs once for each way. It must do the same each time, given the same decisions."


class Stop(BaseException):
    """Ends a run. It is no Exception, so that the model's own code does not catch it."""


class Unrepeatable(Undecidable):
    pass


@dataclass
class Context:
    """What the runs of one export share."""

    forward: Callable[[], Any]
    start: Snapshot
    recorder: Recorder
    constants: Constants
    modules: dict[int, str]  # the path of each
    hidden: Any  # state that is in no variable of the model's
    lines: dict[Line, list[str]] = field(default_factory=dict)
    rolled: dict[Head, int] = field(default_factory=dict)  # loops, and how many of their rounds are unrolled first
    numbers: dict[sympy.Symbol, Any] = field(default_factory=dict)  # the values of constant symbols, or VARIES


class Run(TorchFunctionMode):
    """A replayed call is not traced again. It gives the very tensors that it gave before."""

    def __init__(self, context: Context, script: list[Event], path: list[fx.Node], way: Way) -> None:
        """`script` and `path` are the events and nodes that lead to the start of `way`."""
        super().__init__()
        self.context, self.way, self.recorder = context, way, context.recorder
        self.variables = Variables(context.start, self._leaf, context.hidden)
        self.call_start: fx.Node | None = None  # the last node before the torch function that is running
        self.has_ended = False
        self.body: tuple[Round, FrameType] | None = None  # of the rolled loop whose round this run traces
        self.has_blank_text = False  # in place of a number, so an error may be of our own making
        self._script, self._path, self._done = [*script, *way.events], path, 0
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        self._entered: dict[Decision, int] = {}  # how many effects came before each

    def go(self) -> None:
        self.context.start.restore()
        self.recorder.rewind()
        self.places = Places(sys._getframe(), self, self.context.lines, self.context.rolled)
        try:
            with self.places.watching(), self:
                result = self.context.forward()
            self._on_end(result)
        except Stop:
            pass
        except Exception as error:
            if not self.has_ended:
                frames = list(traceback.walk_tb(error.__traceback__))[::-1]
                self.way.end = Failure(
                    error, locate(frames, self.context.modules), _is_check(error) and not self.has_blank_text
                )

    def stop(self, end: Decision | Failure | Return | None) -> NoReturn:
        if not self.has_ended:
            self.way.end, self.has_ended = end, True
        raise Stop

    def refuse(self, reason: str, hint: str, kind: type[Undecidable] = Undecidable) -> NoReturn:
        self.stop(Failure(kind(reason, self.place(), hint), self.place()))

    def place(self) -> Problem:
        return locate(traceback.walk_stack(sys._getframe()), self.context.modules)

    def nodes(self) -> list[fx.Node]:
        """Those that lead here. A call that is under way may have made some."""
        pending = self.recorder.nodes_after(self.call_start) if self.call_start else []
        return [*self._path, *self.way.nodes, *(node for node in pending if "val" in node.meta)]

    def upcoming(self, ahead: int = 0) -> Event | None:
        return self._script[self._done + ahead] if self._done + ahead < len(self._script) else None

    def replayed(self, kind: type[Any]) -> Any:
        """The next event, which must be of this kind; or None once there are no more."""
        if (event := self.upcoming()) is None:
            return None
        if not isinstance(event, kind):
            self.refuse("goes another way when it is called again", _REPEATS, Unrepeatable)
        self._done += 1
        if isinstance(event, Choice):
            self._entered[event.decision] = len(self.recorder.undoing)
            self.places.note(event.decision, event)
        return event

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.has_ended:  # as in a `finally`, whose writes the next run must not see
            self.recorder.undoing += [self.recorder.state_of(x, _reshapes(func)) for x in _tensors((args, kwargs))]
            return func(*args, **kwargs)
        with self.places.paused():
            if func in _NUMBERS and not kwargs:
                return _NUMBERS[func](self._call(Tensor.item, args, {}))
            if func is Tensor.__index__ and not args[0].is_floating_point():
                return int(self._call(Tensor.item, args, {}))
            if func is Tensor.__format__ and args[0].ndim == 0:
                return format(self._call(Tensor.item, args[:1], {}), args[1])
            if func in (torch.equal, Tensor.equal):
                return args[0].shape == args[1].shape and self._all(torch.eq, args, {})
            if func in (torch.allclose, Tensor.allclose):
                return self._all(torch.isclose, args, kwargs)
            return self._call(func, args, kwargs)

    def _all(self, comparison: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        return bool(self._call(Tensor.item, [self._call(torch.all, [self._call(comparison, args, kwargs)], {})], {}))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        choices = 0
        while isinstance(event := self.upcoming(choices), Choice) and event.decision.in_call:
            choices += 1
        if event is None:
            return _own(self._record(func, args, kwargs))
        for _ in range(choices):
            self.replayed(Choice)
        call, tensors = self.replayed(Call), _tensors((args, kwargs))
        if call.function != func or len(call.tensors) != len(tensors):
            self.refuse("goes another way when it is called again", _REPEATS, Unrepeatable)
        # A tensor that no torch function makes, as with torch.from_numpy, is a new object in each run.
        self._aliases.update(
            (id(new), (new, old)) for new, old in zip(tensors, call.tensors, strict=True) if new is not old
        )
        for effect in call.effects:
            self.recorder.apply(effect)
        self.recorder.knowledge.restore(call.facts)
        return func(*args, **kwargs) if call.is_setting else _own(call.result)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._aliases:
            args, kwargs = tree_map_only(Tensor, self._original, (args, kwargs))
        recorder, tensors = self.recorder, _tensors((args, kwargs))
        reshapes = _reshapes(func)
        before = [recorder.state_of(x, reshapes) for x in tensors]
        for x in tensors:
            recorder.forget_value(x)
        self.call_start = start = recorder.last_node()
        try:
            result = self._constant(func, args[0]) if func in _READERS else VARIES
            result = func(*args, **kwargs) if result is VARIES else result
        finally:
            self.call_start = None
            after = [recorder.state_of(x, reshapes) for x in tensors]
            changed = [(old, new) for old, new in zip(before, after, strict=True) if old.slot is not new.slot]
            recorder.undoing += [old for old, _ in changed]
            recorder.note_writes(old.tensor for old, _ in changed)
        for x in (results := _tensors(result)):
            recorder.forget_value(x)
        is_setting = not tensors and not results and not is_symbolic(result)
        nodes = [node for node in recorder.nodes_after(start) if node.target not in _MODES]
        self.way.nodes += nodes
        for node in nodes:
            if node.target is torch.ops.aten.item.default:
                self._learn_item(node)
        facts = recorder.knowledge.now()
        self.way.events.append(Call(func, tensors, result, [new for _, new in changed], facts, is_setting))
        return result

    def _learn_item(self, node: fx.Node) -> None:
        """An operator takes items too, as `x.view(n)` does of a tensor `n`. A constant one makes a static size."""
        with plainly():
            if not isinstance(number := node.meta.get("val"), torch.SymInt):
                return
            if (value := self.context.constants.value(node, self.nodes())) is VARIES:
                self.recorder.knowledge.bound(node, self.context.constants.is_written_by(self.nodes()))
            elif number.node.expr.free_symbols:
                self.recorder.knowledge.assume(sympy.Eq(number.node.expr, value), True)

    def _constant(self, reader: Any, x: Tensor) -> Any:
        node = self.recorder.node_of(x) or self.recorder.node_of(x.detach())
        if node is None or (value := self.context.constants.value(node, self.nodes())) is VARIES:
            return VARIES
        with for_real():
            return reader(value)

    def _original(self, x: Any) -> Any:
        return self._aliases.get(id(x), (x, x))[1]

    def _leaf(self, x: Any) -> Leaf:
        return leaf_of(self._original(x), self.recorder)

    def decision(self, condition: Any, sources: list[fx.Node]) -> Decision:
        where = self.place(), self.places.line(), self.places.position(), self.recorder.modules()
        loops = self.places.turns(), {frame.f_code: frame.f_globals for frame in self.places.frames(sys._getframe())}
        return Decision(condition, sources, *where, self.recorder.knowledge.now(), bool(self.call_start), *loops)

    def on_place(self, place: Place, frame: FrameType, names: dict[str, Any]) -> None:
        if not self.has_ended:
            self._arrive(place, lambda new: self.variables.at(self.places.frames(frame), names, new))

    def on_loop_start(self, head: Head, frame: FrameType, names: dict[str, Any]) -> None:
        if self.has_ended:
            return
        if (event := self.replayed(Round)) is None:
            arrival = self._at_head(frame, names, {})
            self.stop(replace(self.decision(None, []), head=head, arrival=arrival))
        self._at_head(frame, names, event.leaves)
        self.recorder.knowledge.restore(event.facts)
        self.recorder.forget_items()
        if not event.is_last:
            self.body = event, frame

    def on_coming_back(self, head: Head, frame: FrameType, names: dict[str, Any]) -> None:
        if self.has_ended:
            return
        if not (body := self._body_at(head, frame)):
            self.stop(Failure(CameBack("This loop never ends."), self.place(), is_check=True))
        assert body.start.arrival
        arrival = self._at_head(frame, names, {})
        with plainly():
            met = meeting(body.start.arrival, arrival, self.variables)
        if met is None or not met.pairs.keys() <= body.leaves.keys():
            self.stop(
                Failure(Uncarried(head, {at: a for at, (a, _) in met.pairs.items()} if met else {}), self.place())
            )
        ends = {at: arrival.variables.get(at[0]) or self.variables.untouched(at[0]) for at in body.leaves}
        self._on_end([*(one.leaves[at[1]].value for at, one in ends.items() if one), True])

    def on_leaving(self, head: Head, frame: FrameType) -> None:
        if not self.has_ended and (body := self._body_at(head, frame)):
            self._on_end([*body.leaves.values(), False])

    def _body_at(self, head: Head, frame: FrameType) -> Round | None:
        return self.body[0] if self.body and self.body[1] is frame and self.body[0].start.head == head else None

    def _at_head(self, frame: FrameType, names: dict[str, Any], new: dict[Position, Any]) -> Arrival:
        counter = self.places.counters.get(frame, {}).get(frame.f_lasti)
        if counter is None and flow_of(frame.f_code).at(frame.f_lasti).opname == "FOR_ITER":
            self.stop(Failure(Uncarried((frame.f_code, frame.f_lasti), {}), self.place()))
        with plainly():
            variables = self.variables.at(self.places.frames(frame), names, new, counter)
        return Arrival(0, 0, variables, self.recorder.knowledge.now())

    def _on_end(self, result: Any) -> None:
        def read(new: dict[Position, Any]) -> dict[Hashable, Variable]:
            nonlocal result
            variables, result = self.variables.of_result(result, new)
            return variables

        if not self.has_ended:
            self._arrive(END, read)
            self.replayed(Join)  # none may be left
        self.stop(Return(result))

    def _arrive(self, place: Place, read: Callable[[dict[Position, Any]], dict[Hashable, Variable]]) -> None:
        way, knowledge = self.way, self.recorder.knowledge
        with plainly():
            while isinstance(join := self.upcoming(), Join) and join.place == place:
                self.replayed(Join)
                if join.leaves:
                    read(join.leaves)
                self.recorder.leave_way(self._entered[join.decision])
                knowledge.restore(join.facts)
            if self.upcoming() is not None or place in way.arrivals or not self._entered:
                return
            way.arrivals[place] = arrival = Arrival(len(way.events), len(way.nodes), read({}), knowledge.now())
            if way.rival and (other := way.rival.arrivals.get(place)):
                met = meeting(other, arrival, self.variables)
                if met and met.is_exact:
                    self.stop(None)


def _tensors(x: Any) -> list[Tensor]:
    if isinstance(x, list | tuple | dict):
        return [tensor for one in (x.values() if isinstance(x, dict) else x) for tensor in _tensors(one)]
    return [x] if isinstance(x, Tensor) else []


def _reshapes(func: Any) -> bool:
    return getattr(func, "__name__", "").partition(".")[0] in _RESHAPING


def _own(result: Any) -> Any:
    """The model may change a list that it is given."""
    return list(map(_own, result)) if type(result) is list else result


def _is_check(error: Exception) -> bool:
    """Whether the model raised the error, and not the tracer."""
    last: Any = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    if isinstance(error, IndexError) or last.tb_frame.f_code is torch._assert.__code__:
        return True
    is_raise = flow_of(last.tb_frame.f_code).at(last.tb_lasti).opname == "RAISE_VARARGS"
    return in_model_code(last.tb_frame) and (isinstance(error, KeyError) or (is_raise and error.__context__ is None))
