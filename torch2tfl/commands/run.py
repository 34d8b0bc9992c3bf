"""`torch2tfl run`. It never imports torch."""

import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from torch2tfl.commands import flags
from torch2tfl.commands.paths import drawing_paths
from torch2tfl.errors import ConversionError, WrongUsage, one_line
from torch2tfl.report import print_json, print_notice
from torch2tfl.results import to_json
from torch2tfl.runtime import start_worker

if TYPE_CHECKING:
    from torch2tfl.runtime import ModelFile
    from torch2tfl.tasks import Answer, BaseTask, Conversation, Sample

LEAST_SHOWN = 0.25  # the score of a box that is printed or drawn


@click.command()
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--text", "texts", multiple=True, help="A text to run the file on. It can be given several times.")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    help=f"Leave out the boxes and classes that score less.  [default: {LEAST_SHOWN} for boxes, and with --json none]",
)
@click.option("--draw", metavar="OUT.png", help="Draw the boxes or the mask on the picture. For several, a folder.")
@click.option("--max-tokens", type=click.IntRange(1), help="Where to cut a language model's answer short.")
@flags.output_options
def run(
    file: Path,
    paths: tuple[Path, ...],
    texts: tuple[str, ...],
    min_score: float | None,
    draw: str | None,
    max_tokens: int | None,
    as_json: bool,
    verbose: bool,
) -> int:
    """Run a file on pictures, recordings or text, and print its answers.

    A PATH may be a folder, or a text file with a sample on each line. A file with no task takes .npy and .npz files.
    A language model, or its .litertlm bundle, chats on standard input if it is given neither PATH nor --text.
    """
    start_worker()
    from torch2tfl.runtime import ModelFile
    from torch2tfl.tasks import in_bundle, is_bundle, task_in

    model, task = in_bundle(file) if is_bundle(file) else (ModelFile.in_place(file), task_in(file))
    if absent := [path for path in paths if not os.path.exists(path)]:
        takes_text = task and (task.medium.prompted or not task.medium.suffixes)
        hint = ". Give a text itself with --text." if takes_text else ""
        raise WrongUsage(f"{one_line(str(absent[0]))} does not exist{hint}")
    conversation = task.conversation(model) if task else None
    if max_tokens and not conversation:
        raise WrongUsage("--max-tokens is for a language model")
    if task and conversation:
        if draw or min_score is not None:
            raise WrongUsage("--draw and --min-score have no effect on a language model")
        results = _chat(task, conversation, _samples(task, paths, texts) if paths or texts else [], max_tokens, as_json)
    elif task:
        samples = _samples(task, paths, texts)
        drawings = drawing_paths(draw, [sample.content for sample in samples], file) if draw else []
        results = _answers(model, task, samples, drawings, min_score, quiet=as_json, verbose=verbose)
    elif texts or draw or min_score is not None or not paths or not all(map(_holds_arrays, paths)):
        raise WrongUsage(f"{file} has no task, so it takes only .npy and .npz files. Or convert with --task.")
    else:
        results = _outputs(model, paths, quiet=as_json)
    if as_json:
        print_json({"ok": True, "results": to_json(list(results))})
    else:
        for _ in results:  # each is printed as it comes
            pass
    return 0


def _holds_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def _samples(task: "BaseTask", paths: tuple[Path, ...], texts: tuple[str, ...]) -> list["Sample"]:
    from torch2tfl.tasks import Sample, samples_in

    medium, samples = task.medium, []
    if medium.suffixes and not medium.prompted and (not paths or texts):
        raise WrongUsage(f"a file for {task.name} takes the path of a {medium.noun}, or of a folder of them")
    if not paths and not texts:
        raise WrongUsage(f"a file for {task.name} takes --text TEXT, or a text file with a sample on each line")
    for path in paths:
        found, notices = samples_in(path, medium)
        samples += found
        for notice in notices:
            print_notice(notice)
    if medium.suffixes and paths:  # each file is asked each question
        named = [(f": {text}" * (len(texts) > 1), text) for text in texts]
        return [Sample(one.name + tail, one.content, text) for one in samples for tail, text in named] or samples
    return samples + [Sample(text, text=text) for text in texts]


def _answers(
    model: "ModelFile",
    task: "BaseTask",
    samples: list["Sample"],
    drawings: list[Path],
    min_score: float | None,
    quiet: bool,
    verbose: bool,
) -> Iterator[dict[str, Any]]:
    from torch2tfl.report.answers import AnswerPrinter
    from torch2tfl.tasks import caller
    from torch2tfl.tasks.drawing import save_drawing

    call = caller(model, model.session)
    for position, sample in enumerate(samples):
        decoded = task.decode(sample)
        if notice := task.notice(decoded):
            print_notice(f"{textwrap.shorten(sample.name, 200, placeholder='...')} {notice}")
        printer = AnswerPrinter(sample.name if len(samples) > 1 and not quiet else "", verbose)
        answer = task.run(call, decoded) if quiet else task.run(call, decoded, printer.stream)
        shown = _above(answer, min_score, LEAST_SHOWN if min_score is None else min_score)
        if drawings:
            save_drawing(decoded, shown, task.labels, drawings[position])
        if not quiet:
            printer.finish(shown)
        if answer.get("finished") is False:
            print_notice("The text is cut short at the file's length, which --context sets when converting.")
        kept = _above(answer, min_score, min_score)
        yield {"input": sample.name} | {key: value for key, value in kept.items() if key != "mask"}


def _chat(
    task: "BaseTask", conversation: "Conversation", samples: list["Sample"], most: int | None, quiet: bool
) -> Iterator[dict[str, Any]]:
    """Each sample is a chat of its own. Without any, the lines of standard input are the turns of one."""
    from torch2tfl.report.answers import AnswerPrinter

    turns: Iterable[Sample] = samples or _typed()
    for sample in turns:
        if samples:
            conversation.restart()
        printer = AnswerPrinter(sample.name if len(samples) > 1 and not quiet else "", False)
        answer = conversation.run(task.decode(sample), (lambda piece: None) if quiet else printer.stream, most)
        if not quiet:
            printer.finish(answer)
        if not answer["finished"] and not most:
            print_notice("The answer is cut short, as the context is full.")
        yield {"input": sample.name} | answer


def _typed() -> Iterator["Sample"]:
    from torch2tfl.tasks import Sample

    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        try:
            if not (line := sys.stdin.readline()):
                return
        except UnicodeDecodeError:
            raise ConversionError(f"standard input is not {sys.stdin.encoding} text") from None
        if text := line.strip():
            yield Sample(text, text=text)


def _above(answer: "Answer", classes: float | None, boxes: float | None) -> "Answer":
    kept = answer.copy()
    if classes is not None and "classes" in answer:
        kept["classes"] = [one for one in answer["classes"] if one["score"] >= classes]
    if boxes is not None and "boxes" in answer:
        kept["boxes"] = [one for one in answer["boxes"] if one["score"] >= boxes]
    return kept


def _outputs(model: "ModelFile", paths: tuple[Path, ...], quiet: bool) -> Iterator[dict[str, Any]]:
    """Each file is a call. But as many .npy files as there are inputs are one call."""
    from torch2tfl.report.answers import print_arrays
    from torch2tfl.sources.arrays import arrays_for

    runner = model.signatures[model.default_signature]
    names = [spec.name for spec in runner.inputs]
    together = len(paths) == len(names) and all(path.suffix.lower() == ".npy" for path in paths)
    for files in [paths] if together else [(path,) for path in paths]:
        title = ", ".join(map(os.fspath, files))
        parts = [[name] for name in names] if together else [names]
        stored = [one for file, part in zip(files, parts, strict=True) for one in arrays_for(file, part)]
        arrays = {name: one.array() for name, one in zip(names, stored, strict=True)}
        try:
            outputs = runner.run(model.session, arrays)
        except ConversionError as error:
            raise ConversionError(f"{title}: {error}") from error
        if not quiet:
            print_arrays(title if len(files) < len(paths) else "", outputs)
        plain = {name: y.astype(str) if y.dtype.kind == "c" else y for name, y in outputs.items()}
        yield {"input": title, "outputs": {name: y.tolist() for name, y in plain.items()} if quiet else {}}
