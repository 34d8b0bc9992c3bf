"""The commands: parse, call the library, print. torch is imported only once the command line has been accepted."""

import atexit
import dataclasses
import fnmatch
import gc
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from torch2tfl import console, flags
from torch2tfl.errors import ConversionError
from torch2tfl.sources.arguments import WrongUsage, parse_arguments
from torch2tfl.verify import Report, Settings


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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="torch2tfl", message="%(package)s %(version)s")
def main() -> None:
    """Convert PyTorch models to .tflite files, and check them in the real LiteRT interpreter."""
    gc.set_threshold(50_000)  # Importing and exporting make millions of objects that last: a tenth of the time.
    atexit.register(gc.freeze)  # nor need they be collected on the way out


@main.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("out", metavar="OUT.tflite", type=click.Path(readable=False))
@flags.model_options
@flags.target_options
@flags.quantize_options
@flags.language_options
@click.option("--no-verify", is_flag=True, help="Write the file without running it.")
@flags.verify_options
@flags.report_option
@flags.output_options
def convert(out: str, page: str | None, no_verify: bool, as_json: bool, verbose: bool, **given: Any) -> int:
    """Convert MODEL, verify the result, then write it.

    An OUT that ends in .cc or .h is a C array. One that ends in .litertlm is a language model for LiteRT-LM.
    """
    request = flags.take_request(given, out)
    settings = flags.take_settings(given)
    if no_verify and settings != Settings():
        raise WrongUsage("--trials, --seed, --rtol and --atol have no effect with --no-verify")
    arguments = parse_arguments(**given)
    read = [*arguments.files, *filter(None, [request.calibration])]
    path = flags.output_path(out, read)
    page_path = flags.page_path(page, path, read)
    with console.working() as on_stage:
        from torch2tfl.jobs import Job

        job = Job(arguments, request)
        conversion = job.convert(None if no_verify else dataclasses.replace(settings, by_layer=bool(page)), on_stage)
        file = conversion.model._file.path
        result = _result(path, file, conversion.report, [*job.source.notices, *conversion.notices])
        result["signatures"] = {
            name: {side: [*map(dataclasses.asdict, getattr(signature, side))] for side in ("inputs", "outputs")}
            for name, signature in conversion.model.signatures.items()
        }
        result["quantization"] = conversion.quantization and dataclasses.asdict(conversion.quantization)
        result["targets"] = [*map(dataclasses.asdict, conversion.verdicts)]
        on_stage("write")
        _write_page(page_path, arguments.model.location, file, result)
        conversion.refuse_mismatch()
        job.save(conversion.model, path)
    if request.bundled:
        result["bytes"] = path.stat().st_size
    if verbose:
        result |= {"seconds": conversion.seconds, "lowerings": dict(conversion.lowerings.most_common())}
    status = _finish(result, as_json)
    if conversion.quantization and not as_json:
        console.print_lines([conversion.quantization.heading(result["bytes"]), *conversion.quantization.lines(verbose)])
    return status


@main.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@flags.model_options
@flags.verify_options
@flags.calibration_option
@click.option("--min-snr", type=float, metavar="DB", help="The signal-to-noise ratio that a quantized file must have.")
@flags.report_option
@flags.output_options
def verify(file: Path, calibration: Path | None, page: str | None, as_json: bool, verbose: bool, **given: Any) -> int:
    """Run a .tflite file and compare it with MODEL."""
    settings = dataclasses.replace(flags.take_settings(given), by_layer=bool(page))
    arguments = parse_arguments(**given)
    page_path = flags.page_path(page, file, [*arguments.files, file])
    with console.working() as on_stage:
        from torch2tfl import jobs
        from torch2tfl.sources.loading import load_source

        # The file first: a damaged one should not wait for a download.
        converted = jobs.opened(file)
        source = load_source(arguments)
        on_stage("verify")
        result = _result(file, file, jobs.verified(source, converted, settings, calibration), source.notices)
        _write_page(page_path, arguments.model.location, converted._file.path, result)
    return _finish(result, as_json)


@main.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@flags.model_options
@flags.target_options
@flags.quantize_options
@flags.language_options
@flags.output_options
def check(as_json: bool, verbose: bool, **given: Any) -> int:
    """List all that stands between MODEL and its target. Nothing is written."""
    request = flags.take_request(given)
    arguments = parse_arguments(**given)
    with console.working() as on_stage:
        from torch2tfl.jobs import Job

        findings = Job(arguments, request).check(on_stage)
    if as_json:
        console.print_json(findings.to_dict())
    else:
        console.print_text(findings.text(every_place=verbose))
    return 0 if findings else 1


@main.command()
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@click.option("--graph", is_flag=True, help="Print each operator with its options and tensor types.")
@click.option("--time", is_flag=True, help="Measure the latency here, and show what XNNPACK leaves out.")
@flags.output_options
def inspect(file: Path, graph: bool, time: bool, as_json: bool, verbose: bool) -> int:
    """Describe any .tflite file, and say what each target would reject."""
    from torch2tfl.inspection import describe, print_description

    description = describe(file, graph=graph, time=time)
    if as_json:
        console.print_json(description)
    else:
        print_description(description, verbose)
    return 0


@main.command()
@click.argument("pattern", default="")
@flags.output_options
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


def _write_page(path: Path | None, title: str, file: Path, result: console.Document) -> None:
    if path:
        from torch2tfl.page import write_page

        write_page(path, title, file, result)


def _result(named: Path, file: Path, report: Report | None, notices: list[str]) -> console.Document:
    """`file` holds the model, which the user knows as `named`."""
    return {
        "ok": report is None or bool(report),
        "file": str(named),
        "bytes": file.stat().st_size,
        "verification": None if report is None else report.to_dict(),
        "notices": list(dict.fromkeys([*notices, *(() if report is None else report.notices)])),
    }


def _finish(result: console.Document, as_json: bool) -> int:
    (console.print_json if as_json else console.print_result)(result)
    return 0 if result["ok"] else 1
