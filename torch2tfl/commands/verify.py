"""`torch2tfl verify`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from torch2tfl.commands import flags
from torch2tfl.commands.paths import page_path
from torch2tfl.report import print_json, print_outcome, working
from torch2tfl.results import Outcome


@click.command(epilog=flags.MODEL_HELP)
@click.argument("model")
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@flags.model_options
@flags.task_options
@flags.verify_options
@flags.calibration_option
@click.option("--min-snr", type=float, metavar="DB", help="The signal-to-noise ratio that a quantized file must have.")
@flags.report_option
@flags.output_options
def verify(file: Path, calibration: Path | None, page: str | None, as_json: bool, verbose: bool, **given: Any) -> int:
    """Run a .tflite file and compare it with MODEL."""
    settings, arguments = replace(flags.take_settings(given), by_layer=bool(page)), flags.take_arguments(given)
    task = flags.take_task(given)
    page_file = page_path(page, file, [*arguments.files, file])
    with working() as progress:
        from torch2tfl import pipeline
        from torch2tfl.commands.loading import calibration_for
        from torch2tfl.model import file_of
        from torch2tfl.sources.loading import load_source

        if page_file:  # before the model's folder comes first on the import path
            from torch2tfl.report.page import write_page

        converted = file_of(file)  # first, as a damaged one should not wait for a download
        source = load_source(arguments)
        progress("verify", 0, 0)
        data = calibration_for(source, calibration) if calibration or any(converted.quantized_types) else None
        report = pipeline.verify(source, converted, settings, data, task)
        outcome = Outcome(str(file), file.stat().st_size, report, source.notices)
        if page_file:
            write_page(page_file, arguments.model.location, converted.path, outcome)
    print_json(outcome.to_dict()) if as_json else print_outcome(outcome, verbose)
    return 0 if outcome.ok else 1
