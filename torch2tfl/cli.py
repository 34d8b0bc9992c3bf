"""The commands: parse, call the library, print. torch is imported only once the command line has been accepted."""

import dataclasses
import fnmatch
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from torch2tfl import console
from torch2tfl.errors import ConversionError
from torch2tfl.quantize.options import BOUNDARIES, MODES, Quantization
from torch2tfl.sources.arguments import ARRAY_SUFFIXES, WEIGHT_SUFFIXES, WrongUsage, parse_arguments
from torch2tfl.verify import Report, Settings

MODEL_HELP = """\b
MODEL is one of these. Loading it runs its code.
  model.py             with get_model(), or just one module class or instance
  model.py:Name        a class, instance or function in a file
  package.module:Name  the same, in an importable module
  program.pt2          saved by torch.export.save
  timm:NAME, torchvision:NAME, hf:NAME

Exit status: 0 fine, 1 cannot convert or does not match, 2 wrong usage."""

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class _Commands(click.Group):
    def main(self, args: Sequence[str] | None = None, **options: Any) -> NoReturn:  # type: ignore[override]
        """The one place where a failure of any kind becomes a message and an exit status."""
        try:
            sys.exit(super().main(args, **options, standalone_mode=False))
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(2)
        except Exception as error:
            # From the words themselves, as the failure may be that they did not parse.
            words = sys.argv[1:] if args is None else args
            verbose = not {"--verbose", "-v"}.isdisjoint(words)
            wrong_usage = isinstance(error, click.UsageError | WrongUsage)
            console.print_failure(error, _explain(error), as_json="--json" in words, verbose=verbose)
            sys.exit(2 if wrong_usage else 1)


def _explain(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        return error.format_message() + (f"\nSee {error.ctx.command_path} --help" if error.ctx else "")
    if isinstance(error, click.Abort):
        return "interrupted"
    if isinstance(error, ConversionError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return (
        f"{type(error).__name__}: {error}\n"
        "This is a bug in torch2tfl. Please report it with the traceback that --verbose prints."
    )


def _options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


_model_options = _options(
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
    click.option("--weights", type=_FILE, help="A safetensors file or PyTorch checkpoint to load."),
    click.option(
        "--model-arg", "model_args", multiple=True, metavar="KEY=VALUE", help="An argument for the constructor."
    ),
)
_verify_options = _options(
    click.option("--trials", default=Settings.trials, show_default=True, help="How many fresh inputs to try."),
    click.option("--seed", default=Settings.seed, show_default=True, help="The seed of those inputs."),
    click.option("--rtol", type=float, help="Relative tolerance, in place of the scaled default."),
    click.option("--atol", type=float, help="Absolute tolerance, in place of the scaled default."),
)
_calibration_option = click.option(
    "--calibration",
    type=click.Path(exists=True, path_type=Path),
    help="Real inputs, as an .npz file or a folder of them, in place of the model file's get_calibration().",
)
_quantize_options = _options(
    click.option("--quantize", type=click.Choice(MODES), help="int8 and int16x8 need calibration data."),
    _calibration_option,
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
_output_options = _options(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document on standard output."),
    click.option("--verbose", "-v", is_flag=True, help="Show details, and a failure's traceback."),
)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="torch2tfl", message="%(package)s %(version)s")
def main() -> None:
    """Convert PyTorch models to .tflite files, and check them in the real LiteRT interpreter."""


@main.command(epilog=MODEL_HELP)
@click.argument("model")
@click.argument("out", metavar="OUT.tflite", type=click.Path(readable=False))
@_model_options
@_quantize_options
@click.option("--no-verify", is_flag=True, help="Write the file without running it.")
@_verify_options
@_output_options
def convert(out: str, calibration: Path | None, no_verify: bool, as_json: bool, verbose: bool, **options: Any) -> int:
    """Convert MODEL, verify the result, then write it."""
    quantization = _take_quantization(options)
    if calibration and not quantization:
        raise WrongUsage("--calibration has no effect without --quantize")
    settings = _take_settings(options)
    if no_verify and settings != Settings():
        raise WrongUsage("--trials, --seed, --rtol and --atol have no effect with --no-verify")
    arguments = parse_arguments(**options)
    path = _output_path(out, [*arguments.files, *([calibration] if calibration else [])])
    with console.working() as on_stage:
        from torch2tfl.pipeline import run_conversion
        from torch2tfl.sources.inputs import require_examples
        from torch2tfl.sources.loading import load_source

        source = load_source(arguments)
        require_examples(source)
        conversion = run_conversion(
            source.model,
            source.args,
            source.kwargs,
            dynamic_shapes=source.dynamic_shapes,
            quantization=quantization,
            calibration=_calibration(calibration, source) if quantization else None,
            verification=None if no_verify else settings,
            on_stage=on_stage,
        )
        on_stage("write")
        conversion.model.save(path)
    result = _result(path, conversion.report, [*source.notices, *conversion.notices])
    result["signatures"] = {
        name: {side: [*map(dataclasses.asdict, getattr(signature, side))] for side in ("inputs", "outputs")}
        for name, signature in conversion.model.signatures.items()
    }
    result["quantization"] = conversion.quantization and dataclasses.asdict(conversion.quantization)
    if verbose:
        result |= {"seconds": conversion.seconds, "lowerings": dict(conversion.lowerings.most_common())}
    status = _finish(result, as_json)
    if conversion.quantization and not as_json:
        console.print_lines([conversion.quantization.heading(result["bytes"]), *conversion.quantization.lines(verbose)])
    return status


@main.command(epilog=MODEL_HELP)
@click.argument("model")
@click.argument("file", metavar="FILE.tflite", type=_FILE)
@_model_options
@_verify_options
@_calibration_option
@click.option("--min-snr", type=float, metavar="DB", help="The signal-to-noise ratio that a quantized file must have.")
@_output_options
def verify(file: Path, calibration: Path | None, as_json: bool, verbose: bool, **options: Any) -> int:
    """Run a .tflite file and compare it with MODEL."""
    settings = _take_settings(options)
    arguments = parse_arguments(**options)
    with console.working() as on_stage:
        from torch2tfl import pipeline
        from torch2tfl.model import load
        from torch2tfl.runtime import quantized_types
        from torch2tfl.sources.loading import load_source

        # The file first: a damaged one should not wait for a download.
        converted = load(file)
        source = load_source(arguments)
        on_stage("verify")
        data = _calibration(calibration, source) if calibration or any(quantized_types(file)) else None
        report = pipeline.verify(
            source.model, converted, source.args, source.kwargs, calibration=data, **dataclasses.asdict(settings)
        )
    return _finish(_result(file, report, source.notices), as_json)


@main.command()
@click.argument("pattern", default="")
@_output_options
def ops(pattern: str, as_json: bool, verbose: bool) -> int:
    """List the operators that convert.

    PATTERN is part of a name, such as conv, or a glob, such as 'max_pool?d'.
    """
    from torch2tfl.catalog import operators

    glob = pattern.lower().removeprefix("torch.ops.").replace("::", ".")
    globs = (glob, f"*.{glob}") if set(glob) & set("*?[") else (f"*{glob}*",)
    found = [one for one in operators() if any(fnmatch.fnmatchcase(one.name.lower(), glob) for glob in globs)]
    if not found:
        raise ConversionError(f"no operator that converts matches '{pattern}'")
    if as_json:
        console.print_json({"ok": True, "operators": [*map(dataclasses.asdict, found)]})
    else:
        console.print_table((one.name, one.how, one.note) for one in found)
    return 0


def _take_settings(options: dict[str, Any]) -> Settings:
    try:
        return Settings(**{field.name: options.pop(field.name, None) for field in dataclasses.fields(Settings)})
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


def _calibration(path: Path | None, source: Any) -> Any:
    from torch2tfl.sources.calibration import ArrayFiles, from_function

    return ArrayFiles(path) if path else source.get_calibration and from_function(source.get_calibration)


def _output_path(text: str, sources: list[Path]) -> Path:
    path = Path(text)
    target = Path(os.path.realpath(path))
    folder = target.parent
    if path.is_dir() or text.endswith(("/", os.sep)):
        raise WrongUsage(f"the output {path} is a folder. Name a file, such as {path / 'model.tflite'}")
    if path.exists() and not path.is_file():
        raise WrongUsage(f"the output {text} is not a regular file")
    for source in sources:
        if path.exists() and path.samefile(source):
            raise WrongUsage(f"the output {text} would overwrite {source}, which the conversion reads")
    # The suffix guards the files that no argument names: a model's neighbours, and weights that it loads itself.
    if target.suffix.lower() in (".py", ".pt2", *WEIGHT_SUFFIXES, *ARRAY_SUFFIXES):
        raise WrongUsage(f"the output {text} is a {target.suffix} file, like a model or its data. Name a .tflite file.")
    if not folder.is_dir():
        raise WrongUsage(f"cannot write {text}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise WrongUsage(f"cannot write {text}: the folder {folder} is not writable")
    return path


def _result(file: Path, report: Report | None, notices: list[str]) -> console.Document:
    return {
        "ok": report is None or bool(report),
        "file": str(file),
        "bytes": file.stat().st_size,
        "verification": None if report is None else report.to_dict(),
        "notices": list(dict.fromkeys([*notices, *(() if report is None else report.notices)])),
    }


def _finish(result: console.Document, as_json: bool) -> int:
    (console.print_json if as_json else console.print_result)(result)
    return 0 if result["ok"] else 1
