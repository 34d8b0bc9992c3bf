"""Sending runs both ways at each decision, until all ways are joined."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map

from torch2tfl.errors import Problem
from torch2tfl.pytorch.decisions import guards
from torch2tfl.pytorch.decisions.branches import ANYWHERE, Branch, Loop, Undecidable
from torch2tfl.pytorch.decisions.constants import Constants, is_random
from torch2tfl.pytorch.decisions.joins import Leaf, Meeting, join, meeting
from torch2tfl.pytorch.decisions.places import Place
from torch2tfl.pytorch.decisions.recorder import Recorder, plainly
from torch2tfl.pytorch.decisions.rolling import Replanned, Rolling
from torch2tfl.pytorch.decisions.runs import Context, Run, Unrepeatable
from torch2tfl.pytorch.decisions.stand_ins import number_patches
from torch2tfl.pytorch.decisions.variables import Position
from torch2tfl.pytorch.decisions.ways import (
    END,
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
from torch2tfl.pytorch.forward_monitor import Changes
from torch2tfl.pytorch.holders import Owner
from torch2tfl.pytorch.module_state import Snapshot

DEEPEST = 256  # decisions within each other, such as the rounds of a loop that may be left early
MOST_DECISIONS = 2048

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_ENDLESS = f"""\
A loop stays one in the file if its rounds change only numbers, and tensors that keep their shapes, and draw nothing
at random. A variable may be assigned or changed in place, but not both. Any other loop is unrolled, up to {DEEPEST}
rounds. Fill a tensor instead of a list, or give the loop a bound."""
_TOO_MANY = """\
After a decision, the ways go on as one only once their variables differ in nothing but tensors and numbers.
Keep lists equally long and flags out of variables, or use torch.where."""
_UNLIKE = """\
A file's outputs are the same on every call, but for their sizes. Return as many tensors on both ways, with the same
dtypes and ranks, and no None or text on only one."""


@contextlib.contextmanager
def following_decisions(module: torch.nn.Module, changes: Changes, grids: Any) -> Iterator[list[Problem]]:
    """Round an export of the module. Yields the places of the checks that the program does not make."""
    explorer, evaluate = _Explorer(module, module._call_impl, changes, grids), SymNode.evaluate

    def evaluated(number: SymNode, *args: Any, **kwargs: Any) -> Any:
        if explorer.run is None:
            return evaluate(number, *args, **kwargs)
        knowledge = explorer.run.recorder.knowledge
        if (question := (knowledge.now(), number.expr)) not in knowledge.open or any((*args, *kwargs.values())):
            with contextlib.suppress(GuardOnDataDependentSymNode):
                return evaluate(number, *args, **kwargs)
            knowledge.open.add(question)
        with explorer.run.places.paused(), plainly():
            return guards.answer(explorer.run, number)

    def text_of(number: Any, spec: str) -> str:
        return guards.text_of(explorer.run, number, spec) if explorer.run else repr(number)

    vars(module)["_call_impl"] = explorer.call
    # What export asserts of one way need not hold on the other.
    no_asserts = mock.patch("torch.export._trace.apply_runtime_assertion_pass", lambda *program: program)
    with mock.patch.object(SymNode, "evaluate", evaluated), number_patches(text_of), no_asserts:
        yield explorer.checks


class _Explorer:
    def __init__(self, module: torch.nn.Module, call: Callable[..., Any], changes: Changes, grids: Any) -> None:
        self._module, self._call, self._changes, self._grids = module, call, changes, grids
        self._real = _stored(module)
        self._inside: dict[fx.Node, tuple[Any, list[fx.Node], list[fx.Node]]] = {}  # a branch's condition and ways
        self._loops: dict[fx.Node, tuple[list[fx.Node], bool]] = {}  # a loop's body, and whether that writes
        self.checks: list[Problem] = []
        self.run: Run | None = None

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.run:  # a module may call itself
            return self._call(*args, **kwargs)
        module, recorder = self._module, Recorder(self._grids)
        nodes = {name: recorder.node_of(x) for name, x in _stored(module).items()}
        constants = Constants(recorder.tracer.root, {node: self._real[name] for name, node in nodes.items() if node})
        paths = {id(one): path for path, one in module.named_modules()}
        first = recorder.last_node()

        def forward() -> Any:  # the model may change a list or a dict that it is given
            return self._call(*_copied(args), **_copied(kwargs))

        self._context = Context(
            forward, Snapshot(module, Owner.USER), recorder, constants, paths, self._changes.rebound
        )
        self._rolling = Rolling(self._context)
        way = self._explore(first)
        if isinstance(way.end, Return):  # another way may have run last
            self._advance([], [], way)
        if isinstance(way.end, Failure):
            raise way.end.error
        assert isinstance(way.end, Return)
        returned = [recorder.argument(x) for x in tree_leaves(way.end.result) if isinstance(x, _TRACED)]
        self._mark(way.nodes, recorder.nodes_after(first), returned)
        return way.end.result

    def _explore(self, first: fx.Node) -> Way:
        """Starts again where an assumption has proved wrong."""
        constants, self._may_loosen, repeated_with = self._context.constants, True, -1
        while True:
            self.checks.clear()
            self._context.numbers.clear()
            self._decisions, self._has_loosened = 0, False
            try:
                self._finish([], [], way := Way([]), ())
            except Replanned:
                continue
            with plainly():
                state = constants.written(self._context.recorder.nodes_after(first)) & constants.assumed
            error = way.end.error if isinstance(way.end, Failure) else None
            if state - constants.state:
                constants.state |= state
            elif isinstance(error, Unrepeatable) and repeated_with < len(self._context.lines):
                # The first run may have imported or cached something, or passed a line that now has stand-ins.
                repeated_with = len(self._context.lines)
            elif error and self._has_loosened:
                self._may_loosen = False
            else:
                return way

    def _finish(self, script: list[Event], path: list[fx.Node], way: Way, outer: tuple[Decision, ...]) -> None:
        self._advance(script, path, way)
        while isinstance(way.end, Decision):
            self._settle(script, path, way, outer)

    def _advance(self, script: list[Event], path: list[fx.Node], way: Way) -> None:
        """Until the way ends. A run stops early where a line needs stand-ins."""
        lines = None
        while lines != len(self._context.lines):
            lines, self.run = len(self._context.lines), Run(self._context, script, path, way)
            try:
                self.run.go()
                self._variables = self.run.variables
            finally:
                self.run = None
        if isinstance(way.end, Failure) and isinstance(way.end.error, Uncarried) and not way.end.error.leaves:
            self._rolling.give_up(way.end.error.head)

    def _settle(self, script: list[Event], path: list[fx.Node], way: Way, outer: tuple[Decision, ...]) -> None:
        """Takes a way past the decision that it has stopped at, which lies within the `outer` ones."""
        decision = way.end
        assert isinstance(decision, Decision)
        self._decisions += 1
        if len(outer) >= DEEPEST:
            raise Undecidable("has a loop with no bound in sight", decision.place, _ENDLESS)
        if self._decisions > MOST_DECISIONS:
            raise Undecidable(f"has more than {MOST_DECISIONS} decisions to follow", decision.place, _TOO_MANY)
        inner = [*script, *way.events], [*path, *way.nodes]
        if decision.head:
            self._roll(inner, decision, way, (*outer, decision))
            self._advance(script, path, way)
            return
        self._rolling.consider((*outer, decision))
        self._advance(*inner, then := Way([Choice(decision, True)]))
        is_past_the_end = isinstance(then.end, Failure) and isinstance(then.end.error, IndexError) and not then.nodes
        self._advance(*inner, otherwise := Way([Choice(decision, False, is_past_the_end)], then))
        then.rival = otherwise
        meetings: dict[Place, Meeting | None] = {}
        while not (found := self._meeting(then, otherwise, meetings)):
            failures = [one.end for one in (then, otherwise) if isinstance(one.end, Failure)]
            waiting = [(one.end.position, one) for one in (then, otherwise) if isinstance(one.end, Decision)]
            if fault := next((one for one in failures if not one.is_check), None):
                way.end = fault
                return
            if failures:
                is_new = failures[0].place not in self.checks and not isinstance(failures[0].error, CameBack)
                self.checks += [failures[0].place] * is_new
                way.go_on(otherwise if then.end is failures[0] else then)
                return
            if not waiting:
                reason = "returns results of different kinds on the two ways of a decision"
                way.end = Failure(Undecidable(reason, decision.place, _UNLIKE), decision.place)
                return
            self._settle(*inner, min(waiting, key=lambda pair: pair[0])[1], (*outer, decision))
        place, met = found
        self._changes.deciding.update(filter(None, [decision.line]))
        nodes, leaves = join(decision, met, self._context.recorder)
        ways = then.nodes[: met.then.nodes], otherwise.nodes[: met.otherwise.nodes]
        self._inside[nodes[0]] = decision.condition, *ways
        with plainly():
            self._context.constants.written_in[nodes[0]] = self._context.constants.written(itertools.chain(*ways))
        facts = self._context.recorder.knowledge.now()
        way.events += [*otherwise.events[: met.otherwise.events], Join(decision, place, leaves, facts)]
        way.nodes += nodes
        self._advance(script, path, way)

    def _roll(
        self, inner: tuple[list[Event], list[fx.Node]], start: Decision, way: Way, outer: tuple[Decision, ...]
    ) -> None:
        """Traces a round until it is known what the loop carries, and what it writes to."""
        assert start.head
        recorder, constants = self._context.recorder, self._context.constants
        carried: dict[Position, Leaf] = {}
        written: set[Hashable] = set()
        while True:
            self._advance(*inner, Way([]))  # the tensors stand for the nodes that they have at the head
            entry, leaves = self._rolling.fresh(start, carried, None)
            constants.written_in[entry[0]] = written
            body = Way([Round(start, leaves, recorder.knowledge.now(), is_last=False)], nodes=list(entry))
            self._finish(*inner, body, outer)
            if isinstance(body.end, Failure) and isinstance(body.end.error, Uncarried):
                carried |= body.end.error.leaves
                continue
            if isinstance(body.end, Failure):
                self._rolling.give_up(start.head)
            with plainly():
                if not (new := constants.written(body.nodes) - written - set(self._within(body.nodes[len(entry) :]))):
                    break
            if not new.isdisjoint(entry):
                self._rolling.give_up(start.head)
            written = written | new
        self._advance(*inner, body)
        assert isinstance(body.end, Return)
        if any(map(is_random, self._within(body.nodes))):  # the last round would draw anew
            self._rolling.give_up(start.head)
        nodes, leaves = self._rolling.fresh(start, carried, body.end.result)
        self._loops[nodes[0]], constants.written_in[nodes[0]] = (body.nodes, bool(written)), written
        way.events.append(Round(start, leaves, recorder.knowledge.now(), is_last=True))
        way.nodes += nodes

    def _within(self, nodes: list[fx.Node]) -> Iterator[fx.Node]:
        waiting = list(nodes)
        while waiting:
            yield (node := waiting.pop())
            waiting += itertools.chain(*self._inside[node][1:]) if node in self._inside else ()
            waiting += self._loops[node][0] if node in self._loops else ()

    def _meeting(self, then: Way, otherwise: Way, known: dict[Place, Meeting | None]) -> tuple[Place, Meeting] | None:
        """The first that is exact. Sizes and numbers become dynamic only where the ways would else multiply."""
        for place in otherwise.arrivals:
            if place in then.arrivals and place not in known:
                with plainly():
                    met = known[place] = meeting(then.arrivals[place], otherwise.arrivals[place], self._variables)
                if met and (met.is_exact or place is END):
                    return place, met
        a, b = then.end, otherwise.end
        if self._may_loosen and isinstance(a, Decision) and isinstance(b, Decision) and a.position == b.position:
            for place, met in reversed(known.items()):
                if met and not met.has_flags:
                    self._has_loosened = True
                    return place, met
        return None

    def _mark(self, top: list[fx.Node], made: list[fx.Node], returned: list[Any]) -> None:
        """Gives each node its way, and erases those of the runs that were given up."""
        ways: dict[fx.Node, int | None] = dict.fromkeys(top)
        numbers, waiting = itertools.count(), list(top)
        while waiting:
            if (node := waiting.pop()) in self._inside:
                condition, *sides = self._inside[node]
                node.meta["branch"] = branch = Branch(condition, next(numbers), next(numbers))
                for number, nodes in zip((branch.then, branch.otherwise), sides, strict=True):
                    ways |= dict.fromkeys(nodes, number)
                    waiting += nodes
            elif node in self._loops:
                nodes, writes = self._loops[node]
                node.meta["branch"] = loop = Loop(next(numbers), writes)
                ways |= dict.fromkeys(nodes, loop.body)
                waiting += nodes
        for node in reversed(made):
            node.meta["way"] = ways.get(node, ANYWHERE)
            if not node.users and (node.op == "get_attr" or (node not in ways and node not in returned)):
                node.graph.erase_node(node)


def _stored(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _copied(arguments: Any) -> Any:
    return tree_map(lambda x: x, arguments)
