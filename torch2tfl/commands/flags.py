"""The flags that the commands share, and the records of options that they fill."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import Choice, option

from torch2tfl import options as records
from torch2tfl.errors import ConversionError, WrongUsage
from torch2tfl.options import MODES, LanguageOptions, Options, Quantization, Task, VerifyOptions
from torch2tfl.sources.arguments import HUBS, Arguments, parse_arguments

MODEL_HELP = f"""\b
MODEL is one of these. Loading it runs its code.
  model.py             with get_model(), or just one module class or instance
  model.py:Name        a class, instance or function in a file
  package.module:Name  the same, in an importable module
  program.pt2          saved by torch.export.save
  model.pt             TorchScript, or with --trust a whole pickled model
  {", ".join(f"{hub}:NAME" for hub in HUBS)}

Exit status: 0 fine, 1 cannot convert or does not match, 2 wrong usage."""

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda command: functools.reduce(lambda inner, decorator: decorator(inner), reversed(decorators), command)


model_options = _options(
    option(
        "--input",
        "inputs",
        multiple=True,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="An example input, such as 1,3,224,224, or a .npy or .npz file. Once for each input. "
        "A name makes a size dynamic: image=batch,3,height,width.",
    ),
    option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=EXAMPLE:MIN..MAX",
        help="The example value of a dynamic size, its range, or both: height=224:32..512.",
    ),
    option(
        "--weights",
        type=click.Path(exists=True, path_type=Path),
        help="A PyTorch checkpoint or safetensors file to load, or the index or folder of its shards.",
    ),
    option(
        "--weights-key", metavar="KEY", help="Which of a file's sets of weights, or of its pickled models, to take."
    ),
    option("--trust", is_flag=True, help="Load a whole pickled model, which runs the code that it names."),
    option("--model-arg", "model_args", multiple=True, metavar="KEY=VALUE", help="An argument for the constructor."),
)
task_options = _options(
    option(
        "--task",
        type=Choice([records.AUTO, *records.TASKS]),
        metavar="NAME|auto",
        help=f"Make a file that an app can use as it is: {', '.join(records.TASKS)}.",
    ),
    option("--labels", type=FILE, help="The names of the classes, one on each line."),
    option("--mean", metavar="R,G,B", help="What the model subtracts from pixels that run from 0 to 1."),
    option("--std", metavar="R,G,B", help="What it then divides them by."),
    option("--processor", metavar="NAME", help="The hub name or folder of its tokenizer or other processor."),
    option("--sample-rate", type=int, metavar="HZ", help="Of the samples that an audio model of your own takes."),
)
verify_options = _options(
    option("--trials", default=VerifyOptions.trials, show_default=True, help="How many fresh inputs to try."),
    option("--seed", default=VerifyOptions.seed, show_default=True, help="The seed of those inputs."),
    option("--rtol", type=float, help="Relative tolerance, in place of the scaled default."),
    option("--atol", type=float, help="Absolute tolerance, in place of the scaled default."),
)
calibration_option = option(
    "--calibration",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs, in place of the model file's get_calibration(): an .npz file or a folder of them. "
    "With a task, a folder of pictures or recordings, or a text file with a sample on each line.",
)
quantize_options = _options(
    option(
        "--quantize",
        type=Choice([*MODES, records.AUTO]),
        help="int8 and int16x8 need calibration data. With it, auto finds the fastest that does the job.",
    ),
    calibration_option,
    option("--min-snr", type=float, metavar="DB", help="An error budget: sensitive layers keep more precision."),
    option(
        "--layers",
        multiple=True,
        metavar="PATTERN=MODE",
        help="Another mode, or float, for the modules that a glob matches: 'head=float'. The last match wins.",
    ),
    option("--boundary", type=Choice(list(records.BOUNDARIES)), help="The dtype of float inputs and outputs."),
    option("--block-size", type=int, help="How many 4-bit weights share a scale.  [default: 32]"),
    option("--integer-only", is_flag=True, default=None, help="Refuse to leave any operator in float."),
    option(
        "--fp16-arithmetic",
        is_flag=True,
        default=None,
        help="Permit a phone's CPU to compute in float16. Alone, it implies --quantize fp16.",
    ),
)
output_options = _options(
    option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output."),
    option("--verbose", "-v", is_flag=True, help="Show details, and a failure's traceback."),
)
target_options = _options(
    option(
        "--target", type=Choice(records.TARGETS, False), default="cpu", show_default=True, help="Where it will run."
    ),
    option("--min-runtime", metavar="VERSION", help="The oldest TensorFlow Lite that must run it, such as 2.14."),
    option("--optimize", type=Choice([records.SPEED], False), help="Let the file grow where that makes it faster."),
    option("--channels-last", is_flag=True, help="Expose image inputs and outputs as NHWC."),
)
language_options = _options(
    option(
        "--context",
        type=click.IntRange(2, 2**20),
        metavar="TOKENS",
        help=f"Convert a causal language model, with a cache of this length.  [default: {records.CONTEXT}]  "
        "With the task of an encoder-decoder, the most tokens that it writes.",
    ),
    option(
        "--prefill",
        type=click.IntRange(1, 2**14),
        metavar="TOKENS",
        help=f"The same, and how much of a prompt one call reads.  [default: {records.PREFILL}]",
    ),
)
report_option = option(
    "--report", "page", metavar="PAGE.html", type=click.Path(readable=False), help="Write a page on each layer too."
)


def take_settings(options: dict[str, Any]) -> VerifyOptions:
    try:
        return VerifyOptions(**_take(options, VerifyOptions))
    except ConversionError as error:
        raise WrongUsage(f"--{str(error).replace('_', '-', 1)}") from None


def _take_quantization(options: dict[str, Any]) -> Quantization | None:
    mode = options.pop("quantize") or (records.FP16.name if options.get("fp16_arithmetic") else None)
    given = {name: value for name, value in _take(options, Quantization).items() if value not in (None, ())}
    if mode is None:
        if given:
            raise WrongUsage(f"--{next(iter(given)).replace('_', '-')} has no effect without --quantize")
        return None
    if wrong := [text for text in given.get("layers", ()) if "=" not in text]:
        raise WrongUsage(f"--layers takes PATTERN=MODE, such as 'head=float', not '{wrong[0]}'")
    given["layers"] = dict(text.rsplit("=", 1) for text in given.get("layers", ()))
    try:
        return Quantization(mode, **given)
    except ConversionError as error:
        raise WrongUsage(str(error)) from None


def take_task(given: dict[str, Any]) -> Task | None:
    name, settings = given.pop("task"), {key: x for key, x in _take(given, Task).items() if x is not None}
    if name is None:
        if settings:
            raise WrongUsage(f"--{next(iter(settings)).replace('_', '-')} has no effect without --task")
        return None
    for key in sorted(settings.keys() & {"mean", "std"}):
        try:
            settings[key] = [float(word) for word in settings[key].strip("[]() ").split(",")]
        except ValueError:
            raise WrongUsage(f"--{key} takes numbers, such as 0.5,0.5,0.5, not '{settings[key]}'") from None
    try:
        return Task(name, **settings)
    except ConversionError as error:
        raise WrongUsage(f"--{error}") from None


def take_options(given: dict[str, Any], out: str = "") -> Options:
    """A flag fills the field of its own name. `calibration` is still a path."""
    given = dict(given)
    bundled = out.lower().endswith(records.BUNDLE_SUFFIX)
    if not given["task"] and (bundled or given["context"] or given["prefill"]):
        given["task"] = records.TEXT_GENERATION
    given["task"] = task = take_task(given)
    given["language"] = LanguageOptions(bundled=True) if bundled else None
    given["quantize"] = quantization = _take_quantization(given)
    generates = bool(task and task.name in records.LANGUAGE_TASKS)
    if given["calibration"] and not quantization and (generates or not given.get("verify")):
        raise WrongUsage("--calibration has no effect here without --quantize")
    if generates:
        if quantization and any(mode.integer for mode in quantization.modes):
            raise WrongUsage(records.WEIGHTS_ALONE)
        if quantization and quantization.fp16_arithmetic:
            raise WrongUsage(records.UNVERIFIABLE)
        if given["channels_last"] or given["inputs"]:
            raise WrongUsage("a language model's inputs follow from --context and --prefill, and hold no image")
    try:
        records.check_target(given.get("target", Options.target), given.get("min_runtime"))
    except ConversionError as error:  # click has checked the target's name
        raise WrongUsage(f"--min-runtime: {error}") from None
    try:
        return Options(**_take(given, Options))
    except ConversionError as error:
        raise WrongUsage(str(error)) from None


def take_arguments(given: dict[str, Any]) -> Arguments:
    return parse_arguments(**_take(dict(given), Arguments))


def _take(given: dict[str, Any], record: type) -> dict[str, Any]:
    return {one.name: given.pop(one.name) for one in dataclasses.fields(record) if one.name in given}
