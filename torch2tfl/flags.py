"""The options that the commands share, and their checks. None of this loads torch."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from torch2tfl.errors import ConversionError
from torch2tfl.language import BUNDLE_SUFFIX, CONTEXT, PREFILL
from torch2tfl.quantize.options import ACTIVATIONS, BOUNDARIES, MODES, Quantization
from torch2tfl.sources.arguments import ARRAY_SUFFIXES, WEIGHT_SUFFIXES, WrongUsage
from torch2tfl.targets import TARGETS, check_choice
from torch2tfl.verify import Settings

MODEL_HELP = """\b
MODEL is one of these. Loading it runs its code.
  model.py             with get_model(), or just one module class or instance
  model.py:Name        a class, instance or function in a file
  package.module:Name  the same, in an importable module
  program.pt2          saved by torch.export.save
  timm:NAME, torchvision:NAME, hf:NAME

Exit status: 0 fine, 1 cannot convert or does not match, 2 wrong usage."""

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


model_options = _options(
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="An example input, such as 1,3,224,224, or a .npy or .npz file. Once for each input. "
        "A name makes a size dynamic: image=batch,3,height,width.",
    ),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=EXAMPLE:MIN..MAX",
        help="The example value of a dynamic size, its range, or both: height=224:32..512.",
    ),
    click.option("--weights", type=FILE, help="A safetensors file or PyTorch checkpoint to load."),
    click.option(
        "--model-arg", "model_args", multiple=True, metavar="KEY=VALUE", help="An argument for the constructor."
    ),
)
verify_options = _options(
    click.option("--trials", default=Settings.trials, show_default=True, help="How many fresh inputs to try."),
    click.option("--seed", default=Settings.seed, show_default=True, help="The seed of those inputs."),
    click.option("--rtol", type=float, help="Relative tolerance, in place of the scaled default."),
    click.option("--atol", type=float, help="Absolute tolerance, in place of the scaled default."),
)
calibration_option = click.option(
    "--calibration",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs, as an .npz file or a folder of them, in place of the model file's get_calibration().",
)
quantize_options = _options(
    click.option("--quantize", type=click.Choice(MODES), help="int8 and int16x8 need calibration data."),
    calibration_option,
    click.option("--min-snr", type=float, metavar="DB", help="An error budget: sensitive layers keep more precision."),
    click.option(
        "--layers",
        multiple=True,
        metavar="PATTERN=MODE",
        help="Another mode, or float, for the modules that a glob matches: 'head=float'. The last match wins.",
    ),
    click.option("--boundary", type=click.Choice(list(BOUNDARIES)), help="The dtype of float inputs and outputs."),
    click.option("--block-size", type=int, help="How many 4-bit weights share a scale.  [default: 32]"),
    click.option("--integer-only", is_flag=True, default=None, help="Refuse to leave any operator in float."),
)
output_options = _options(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output."),
    click.option("--verbose", "-v", is_flag=True, help="Show details, and a failure's traceback."),
)
target_options = _options(
    click.option(
        "--target", type=click.Choice(TARGETS, False), default="cpu", show_default=True, help="Where it will run."
    ),
    click.option("--min-runtime", metavar="VERSION", help="The oldest TensorFlow Lite that must run it, such as 2.14."),
    click.option("--channels-last", is_flag=True, help="Expose image inputs and outputs as NHWC."),
)
language_options = _options(
    click.option(
        "--context",
        type=click.IntRange(2, 2**20),
        metavar="TOKENS",
        help=f"Convert a causal language model, with a cache of this length.  [default: {CONTEXT}]",
    ),
    click.option(
        "--prefill",
        type=click.IntRange(1, 2**14),
        metavar="TOKENS",
        help=f"The same, and how much of a prompt one call reads.  [default: {PREFILL}]",
    ),
)
report_option = click.option(
    "--report", "page", metavar="PAGE.html", type=click.Path(readable=False), help="Write a page on each layer too."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """What `convert` and `check` are asked to make."""

    quantization: Quantization | None
    context: int | None
    prefill: int | None
    bundled: bool
    calibration: Path | None
    target: str
    min_runtime: str | None
    channels_last: bool

    @property
    def is_language_model(self) -> bool:
        return bool(self.context or self.prefill or self.bundled)


def take_settings(options: dict[str, Any]) -> Settings:
    try:
        return Settings(**{f.name: options.pop(f.name) for f in dataclasses.fields(Settings) if f.name in options})
    except ConversionError as error:
        raise WrongUsage(f"--{str(error).replace('_', '-', 1)}") from None


def _take_quantization(options: dict[str, Any]) -> Quantization | None:
    mode = options.pop("quantize")
    given = {name: options.pop(name) for name in ("min_snr", "layers", "boundary", "block_size", "integer_only")}
    given = {name: value for name, value in given.items() if value not in (None, ())}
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


def take_request(options: dict[str, Any], out: str = "") -> Request:
    given = {name: options.pop(name) for name in ("calibration", "target", "min_runtime", "channels_last")}
    window = options.pop("context"), options.pop("prefill")
    request = Request(_take_quantization(options), *window, out.lower().endswith(BUNDLE_SUFFIX), **given)
    if request.calibration and not request.quantization:
        raise WrongUsage("--calibration has no effect without --quantize")
    try:
        check_choice(request.target, request.min_runtime)
    except ConversionError as error:
        raise WrongUsage(f"--min-runtime: {error}") from None
    if request.is_language_model:
        quantization = request.quantization
        if quantization and (request.calibration or quantization.min_snr or quantization.modes & ACTIVATIONS.keys()):
            raise WrongUsage("a language model is quantized without data: use fp16, dynamic-int8 or dynamic-int4")
        if request.channels_last or options["inputs"]:
            raise WrongUsage("a language model's inputs follow from --context and --prefill, and hold no image")
    return request


def output_path(text: str, sources: list[Path], example: str = "model.tflite") -> Path:
    path = Path(text)
    target = Path(os.path.realpath(path))
    folder = target.parent
    if path.is_dir() or text.endswith(("/", os.sep)):
        raise WrongUsage(f"the output {path} is a folder. Name a file, such as {path / example}")
    if path.exists() and not path.is_file():
        raise WrongUsage(f"the output {text} is not a regular file")
    for source in sources:
        if path.exists() and path.samefile(source):
            raise WrongUsage(f"the output {text} would overwrite {source}, which the conversion reads")
    # The suffix guards the files that no argument names: a model's neighbours, and weights that it loads itself.
    if target.suffix.lower() in (".py", ".pt2", *WEIGHT_SUFFIXES, *ARRAY_SUFFIXES):
        kind = Path(example).suffix
        raise WrongUsage(f"the output {text} is a {target.suffix} file, like a model or its data. Name a {kind} file.")
    if not folder.is_dir():
        raise WrongUsage(f"cannot write {text}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise WrongUsage(f"cannot write {text}: the folder {folder} is not writable")
    return path


def page_path(text: str | None, model: Path, sources: list[Path]) -> Path | None:
    if text is None:
        return None
    if Path(text).suffix.lower() not in (".html", ".htm") or os.path.realpath(text) == os.path.realpath(model):
        raise WrongUsage(f"--report takes the name of a page of its own, such as report.html, not '{text}'")
    return output_path(text, sources, "report.html")
