"""Whether a file still does its job: its answers to real samples against PyTorch's, as its task compares them."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch2tfl.capture import Arguments, Exportable, name_of
from torch2tfl.errors import ConversionError, capital
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE, Interface
from torch2tfl.pytorch import pytrees
from torch2tfl.results import ChangedSample, TaskReport
from torch2tfl.runtime import ModelFile, Runner
from torch2tfl.verification import snr
from torch2tfl.verification.reference import ModelError, Reference, eager, widened

SHOWN = 6
DOUBTFUL = 1 / 3  # of the loss that a task allows. More brings a warning.
TELLING = 0.5  # of the loss of another sample's answer. A file that loses more may not be following its input.

Arrays = Mapping[str, np.ndarray]
Call = Callable[..., Arrays]  # takes a signature's inputs and, if it is not the default one, its name


@dataclass(frozen=True)
class Question:
    """A real sample. `show` describes it, given its score and PyTorch's and the file's answers."""

    name: str
    answer: Callable[[Call], Any]
    show: Callable[[float, Any, Any], ChangedSample]


@dataclass(frozen=True)
class Exam:
    """A task's samples and measure. `compare` gives 1 for agreement, and `drift` orders the samples that it ties."""

    task: str
    measure: str
    least: float
    compare: Callable[[Any, Any], float]
    drift: Callable[[Any, Any], float]
    questions: Sequence[Question]
    held_out: bool | None = None


@dataclass(frozen=True)
class Grade:
    """It has no report if the two sides could not be compared."""

    report: TaskReport | None = None
    failures: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _OtherOutputs(Exception):
    """The source returns other tensors than the file, which the comparison of outputs will report."""


def graded(
    exam: Exam,
    sources: Mapping[str, Exportable],
    arguments: Arguments,
    file: ModelFile,
    signatures: Mapping[str, Runner],
    seed: int,
) -> Grade:
    if any(one.interface.random_outputs for one in signatures.values()):
        return Grade()
    try:
        wanted = _in_pytorch(exam.questions, sources, arguments, signatures, seed)
    except _OtherOutputs:
        return Grade()
    got, place = [], "loading"
    try:
        session = file.new_session()

        def call(inputs: Arrays, signature: str = DEFAULT_SIGNATURE) -> Arrays:
            return signatures[signature].run(session, inputs)

        for question in exam.questions:
            place = question.name
            got.append(question.answer(_keeping_inputs(call)))
        session.close()
    except ConversionError as error:
        return Grade(failures=[f"On {place}: {error}"])
    return _grade(exam, wanted, got, any(file.quantized_types))


def _keeping_inputs(call: Call) -> Call:
    """Inputs that are left out keep the values of the signature's last call."""
    last: dict[str, Arrays] = {}

    def keeping(inputs: Arrays, signature: str = DEFAULT_SIGNATURE) -> Arrays:
        last[signature] = {**last.get(signature, {}), **inputs}
        return call(last[signature], signature)

    return keeping


def _grade(exam: Exam, wanted: Sequence[Any], got: Sequence[Any], is_quantized: bool) -> Grade:
    def compared(want: Any, other: Any) -> float:
        return score if math.isfinite(score := exam.compare(want, other)) else 0.0

    scores = list(map(compared, wanted, got))
    score, count = statistics.fmean(scores), len(scores)
    # A sample or two near a boundary may flip in a sound file, so the mean must miss by its standard error.
    fails = count > 1 and score + statistics.stdev(scores) / math.sqrt(count) < exam.least
    passes = score >= exam.least and 1 - score < TELLING * _loss_by_chance(exam, wanted)
    order = sorted(range(count), key=lambda i: (round(scores[i], 6), -exam.drift(wanted[i], got[i])))
    changed = [exam.questions[i].show(scores[i], wanted[i], got[i]) for i in order[:SHOWN]]
    report = TaskReport(exam.task, exam.measure, score, exam.least, count, exam.held_out, fails or passes, changed)
    text = f"{capital(exam.measure)} is {score:.3f}"
    worst = f"The answer to {changed[0].name} changed most."
    if fails:
        failure = f"The file no longer does its job. {text}, and {exam.task} needs {exam.least:g}. {worst}"
        return Grade(report, [failure, *[snr.ADVICE] * is_quantized])
    if score < exam.least:
        return Grade(report, notices=[f"{text}, under {exam.least:g}, but on too few samples to be sure. {worst}"])
    if is_quantized and 1 - score > DOUBTFUL * (1 - exam.least):
        return Grade(report, notices=[f"{text}. {worst} {snr.REMEDY}"])
    return Grade(report)


def _loss_by_chance(exam: Exam, wanted: Sequence[Any]) -> float:
    """What a file would lose that gave each sample the answer to another. Near 0, agreement shows nothing."""
    count = len(wanted)
    pairs = [(wanted[i], wanted[(i + step) % count]) for step in {1, count // 2} for i in range(count)]
    losses = (1 - exam.compare(*pair) for pair in pairs)
    return statistics.fmean(loss if loss > 1e-6 else 0 for loss in losses)


def _in_pytorch(
    questions: Sequence[Question],
    sources: Mapping[str, Exportable],
    arguments: Arguments,
    signatures: Mapping[str, Runner],
    seed: int,
) -> list[Any]:
    """Calls are consecutive, and signatures share their state, as in the file."""
    modules = {key: one if isinstance(one, torch.nn.Module) else one.module() for key, one in sources.items()}
    examples: dict[str, Any] = {
        key: arguments if any(arguments) else one.example_inputs for key, one in sources.items()
    }

    def call(inputs: Arrays, signature: str = DEFAULT_SIGNATURE) -> Arrays:
        interface, example = signatures[signature].interface, examples[signature]
        likes = [x for x in pytrees.flatten(example)[0] if isinstance(x, Tensor)]
        given = [torch.tensor(inputs[leaf.name]) for leaf in interface.inputs.tensors]
        tensors = [x.to(like.dtype) for x, like in zip(given, likes, strict=True)]
        return _named(Reference(modules[signature], example, widened).in_place(tensors), interface)

    answers = []
    with eager(torch.nn.ModuleList(modules.values()), arguments, seed):
        for question in questions:
            try:
                answers.append(question.answer(_keeping_inputs(call)))
            except ModelError as error:
                name = name_of(next(iter(sources.values())))
                raise ConversionError(f"{name} fails on {question.name}: {error}") from error
    return answers


def _named(result: Any, interface: Interface) -> Arrays:
    tensors = {path: x for path, x in pytrees.by_path(result).items() if isinstance(x, Tensor)}
    outputs = dict(zip(pytrees.output_names(list(tensors)), tensors.values(), strict=True))
    shapes = {leaf.name: leaf.shape for leaf in interface.outputs.tensors}
    if outputs.keys() != shapes.keys() or not all(_fits(y.shape, shapes[name]) for name, y in outputs.items()):
        raise _OtherOutputs
    return {name: widened(y).numpy() for name, y in outputs.items()}


def _fits(shape: Sequence[int], declared: Sequence[Any]) -> bool:
    sizes = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(a == b for a, b in sizes if isinstance(b, int))
