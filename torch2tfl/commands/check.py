"""`torch2tfl check`."""

from typing import Any

import click

from torch2tfl.commands import flags
from torch2tfl.report import print_json, print_text, working


@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@flags.model_options
@flags.task_options
@flags.target_options
@flags.quantize_options
@flags.language_options
@flags.output_options
def check(as_json: bool, verbose: bool, **given: Any) -> int:
    """List all that stands between MODEL and its target. Nothing is written."""
    options, arguments = flags.take_options(given), flags.take_arguments(given)
    with working() as progress:
        from torch2tfl import pipeline
        from torch2tfl.commands.loading import loaded

        findings = pipeline.check(*loaded(arguments, options), progress)
    print_json(findings.to_dict()) if as_json else print_text(findings.text(every_place=verbose))
    return 0 if findings else 1
