"""Which ways a call takes through a file. Each IF has two, and the real interpreter shows the condition that chose."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import reader
from torch2tfl.results import Way, Ways
from torch2tfl.runtime import Session
from torch2tfl.verification.job import Job

Taken = tuple[reader.Operator, bool]  # an IF, and the value of its condition

_COMPARISONS = {"EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"}


class Endless(ConversionError):
    """A loop in the file was stopped."""


class Branches:
    """The IF operators that a signature can reach, nested ones too."""

    def __init__(self, job: Job) -> None:
        self.job, self.file = job, reader.read_file(job.file.path)
        self._control = functools.cache(lambda at: [op for op in self.file.subgraphs[at].operators if op.calls])
        self._operators = list(dict.fromkeys(self._walk(job.signature.entry.subgraph)))
        self.ways: list[Taken] = [(op, way) for op in self._operators if op.name == "IF" for way in (True, False)]
        self.has_loops = any(op.name == "WHILE" for op in self._operators)
        self.has_state = any(op.name == "VAR_HANDLE" for op in self._operators)
        tensors = {x for op in self._operators for x in (*op.inputs, *op.outputs) if x}
        self.has_state |= any(x.variable for x in tensors)
        self.weight_bytes = sum(x.nbytes for x in tensors if x.constant)
        self.activation_bytes = sum(x.nbytes for x in tensors if not x.constant)
        self._deciding_loops = {op for op in self._operators if op.name == "WHILE" and self._decides(op)}

    @staticmethod
    def of(job: Job) -> "Branches | None":
        """None if the signature has no IF."""
        return found if job.file.has_branches and (found := Branches(job)).ways else None

    def thresholds(self) -> list[float]:
        """The numbers that the file compares something with."""
        operands = (x for op in self._operators if op.name in _COMPARISONS for x in op.inputs if x and x.constant)
        numbers = (x.array() for x in operands if not x.quantized and x.nbytes <= 8)
        return list(dict.fromkeys(float(x.flat[0]) for x in numbers if x.size == 1 and np.isfinite(x).all()))

    def taken(self, session: Session, subgraph: int | None = None) -> Iterator[Taken]:
        """By the last call of a session that keeps every tensor. Of a loop, only the last round is left to see."""
        at = self.job.signature.entry.subgraph if subgraph is None else subgraph
        control = self._control(at)
        decisions = [(op, x) for op in control if op.name == "IF" and (x := op.input(0))]
        conditions = session.tensors([x.index for _, x in decisions], at) if decisions else []
        for (op, _), condition in zip(decisions, conditions, strict=True):
            if condition is not None:
                yield op, bool(condition.any())
                yield from self.taken(session, called(op, bool(condition.any())))
        for loop in (op for op in control if op in self._deciding_loops):
            yield from self.taken(session, loop.options["CondSubgraphIndex"])
            if _changed_something(loop, session):  # a body that never ran holds whatever was in its memory
                body = self.file.subgraphs[index := loop.options["BodySubgraphIndex"]]
                # What the loop carries has been overwritten for a round that did not take place.
                renewed = {x for x, y in zip(body.inputs, body.outputs, strict=False) if x is not y}
                yield from (way for way in self.taken(session, index) if way[0].input(0) not in renewed)

    def report(self, reached: set[Taken], tried: int) -> Ways:
        missed = [self._described(*way) for way in self.ways if way not in reached]
        return Ways(len(self.ways), len(self.ways) - len(missed), tried, missed)

    def _described(self, op: reader.Operator, condition: bool) -> Way:
        if origins := self.job.origins:
            place = origins[op.subgraph][op.index].problem("")
            return Way(condition, place.module, place.file, place.line, place.code)
        name = self.file.subgraphs[called(op, condition)].name  # ours are named `module/if`
        return Way(condition, name.rpartition("/")[0] if self.job.signature.is_recorded else name)

    def _decides(self, loop: reader.Operator) -> bool:
        return any(op.name == "IF" for callee in loop.calls for op in self._walk(callee))

    def _walk(self, subgraph: int) -> Iterator[reader.Operator]:
        for op in self.file.subgraphs[subgraph].operators:
            yield op
            for callee in op.calls if op.name in ("IF", "WHILE") else ():
                yield from self._walk(callee)


def called(op: reader.Operator, condition: bool) -> int:
    """The subgraph that an IF runs."""
    return op.options["ThenSubgraphIndex" if condition else "ElseSubgraphIndex"]


def _changed_something(loop: reader.Operator, session: Session) -> bool:
    sides: Sequence[Sequence[reader.Tensor | None]] = loop.inputs, loop.outputs
    before, after = (session.tensors([x.index for x in side if x], loop.subgraph) for side in sides)
    pairs = [(x, y) for x, y in zip(before, after, strict=False) if x is not None and y is not None]
    return any(x.tobytes() != y.tobytes() for x, y in pairs)


class Observer:
    """Consecutive calls of the file, each answered with the ways that it took. After an error it starts afresh."""

    def __init__(self, branches: Branches) -> None:
        self._branches, self._job = branches, branches.job
        self._session: Session | None = None

    def __call__(self, feed: Mapping[str, Tensor], seconds: float | None = None) -> set[Taken]:
        """Raises `Endless` if the call takes longer than `seconds`."""
        session, self._session = self._session or self._new_session(), None
        call = functools.partial(self._job.signature.run_tensors, session, feed)
        _within(seconds, session, call) if seconds else call()
        taken, self._session = set(self._branches.taken(session)), session
        return taken

    def _new_session(self) -> Session:
        session = Session(self._job.file.path, kernels=self._job.file.kernels, experimental_preserve_all_tensors=True)
        self._job.prelude(session)
        return session


def _within(seconds: float, session: Session, call: Callable[[], object]) -> None:
    reason = f"the interpreter was stopped after {seconds:.0f} seconds"
    timer = threading.Timer(seconds, session.kill, [reason])
    try:
        timer.start()
        call()
    except ConversionError as error:
        if error.summary == reason:
            raise Endless(reason) from error
        raise
    finally:
        timer.cancel()
