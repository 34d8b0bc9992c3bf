"""The record of one way through `forward`: what a later run needs to replay it, and where it stopped."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor, fx

from torch2tfl.errors import Problem
from torch2tfl.pytorch.decisions.facts import Facts
from torch2tfl.pytorch.decisions.places import Head, Line, Place
from torch2tfl.pytorch.decisions.variables import Position, Variable

END: Place = "the end of forward"


@dataclass(eq=False)
class Decision:
    condition: Any  # a sympy expression
    sources: list[fx.Node]
    place: Problem
    line: Line | None
    position: list[tuple[int, ...]]
    modules: Any  # export's stack of modules
    facts: Facts
    in_call: bool  # of a torch function
    turns: dict[Head, int]  # of the loops round it, outermost first
    globals: dict[CodeType, dict[str, Any]]  # of the functions under way
    head: Head | None = None  # it is no choice of two ways, but the start of this rolled loop
    arrival: "Arrival | None" = None  # at that head


@dataclass(frozen=True)
class Failure:
    error: Exception
    place: Problem
    is_check: bool = False  # eager PyTorch raises there too


@dataclass(frozen=True)
class Return:
    result: Any


@dataclass(frozen=True)
class Effect:
    """What a call does to a tensor that it is given, as far as export sees."""

    tensor: Tensor
    slot: Any  # export's record of the node that stands for it
    geometry: tuple[Any, ...] | None  # its shape, strides and offset, if they change


@dataclass(frozen=True)
class Call:
    function: Any
    tensors: list[Tensor]
    result: Any
    effects: list[Effect]
    facts: Facts
    is_setting: bool  # it has nothing to do with tensors, so a replay makes it again


@dataclass(frozen=True, eq=False)
class Choice:
    decision: Decision
    value: bool
    is_past_the_end: bool = False  # the other way raised IndexError at once


@dataclass(frozen=True)
class Join:
    decision: Decision
    place: Place
    leaves: dict[Position, Any]  # the results of the branch, by where they go
    facts: Facts


@dataclass(frozen=True)
class Round:
    """A rolled loop goes on from its head with these leaves."""

    start: Decision
    leaves: dict[Position, Any]
    facts: Facts
    is_last: bool  # it never comes back. Otherwise it is the loop's body, and the run ends with it.


class Uncarried(Exception):
    """A round has changed these leaves too; or with none, more than leaves."""

    def __init__(self, head: Head, leaves: dict[Position, Any]) -> None:
        self.head, self.leaves = head, leaves


class CameBack(Exception):
    """The last round of a loop does not go this way. If it has no other, the loop never ends."""


Event = Call | Choice | Join | Round


@dataclass(frozen=True)
class Arrival:
    """At a place, after so many events and nodes of its way."""

    events: int
    nodes: int
    variables: dict[Hashable, Variable]
    facts: Facts


@dataclass(eq=False)
class Way:
    """`nodes` leaves out those within its branches. It has no `end` if it stopped at meeting its `rival`."""

    events: list[Event]
    rival: "Way | None" = None
    nodes: list[fx.Node] = field(default_factory=list)
    arrivals: dict[Place, Arrival] = field(default_factory=dict)
    end: Decision | Failure | Return | None = None

    def go_on(self, way: "Way") -> None:
        for place, one in way.arrivals.items():
            moved = Arrival(one.events + len(self.events), one.nodes + len(self.nodes), one.variables, one.facts)
            self.arrivals.setdefault(place, moved)
        self.events += way.events
        self.nodes += way.nodes
        self.end = way.end
