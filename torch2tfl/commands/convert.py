"""`torch2tfl convert`."""

from dataclasses import replace
from typing import Any

import click

from torch2tfl.commands import flags
from torch2tfl.commands.paths import output_path, page_path
from torch2tfl.errors import WrongUsage
from torch2tfl.options import VerifyOptions
from torch2tfl.report import print_json, print_outcome, working
from torch2tfl.runtime import start_worker


@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("out", metavar="OUT.tflite", type=click.Path(readable=False))
@flags.model_options
@flags.task_options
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
    settings = flags.take_settings({name: given.pop(name) for name in ("trials", "seed", "rtol", "atol")})
    options = flags.take_options(given | {"verify": not no_verify and replace(settings, by_layer=bool(page))}, out)
    if no_verify and settings != VerifyOptions():
        raise WrongUsage("--trials, --seed, --rtol and --atol have no effect with --no-verify")
    arguments = flags.take_arguments(given)
    read = [*arguments.files, *filter(None, [given["calibration"], given["labels"]])]
    path = output_path(out, read)
    page_file = page_path(page, path, read)
    if options.verification:
        start_worker()
    with working() as progress:
        from torch2tfl import pipeline
        from torch2tfl.commands.loading import loaded
        from torch2tfl.model import file_of
        from torch2tfl.sources.task import hint

        if page_file:  # before the model's folder comes first on the import path
            from torch2tfl.report.page import write_page

        source, options = loaded(arguments, options)
        conversion = pipeline.convert(source, options, progress)
        hints = [] if options.task else hint(source)
        outcome = replace(conversion.outcome, file=str(path), notices=[*conversion.outcome.notices, *hints])
        progress("write", 0, 0)
        if page_file:
            write_page(page_file, arguments.model.location, file_of(conversion.model).path, outcome)
        conversion.refuse_mismatch()
        conversion.model.save(path)
    if options.language and options.language.bundled:
        outcome = replace(outcome, bytes=path.stat().st_size)
    print_json(outcome.to_dict(verbose)) if as_json else print_outcome(outcome, verbose)
    return 0
