"""`torch2tfl inspect`."""

from pathlib import Path

import click

from torch2tfl.commands import flags
from torch2tfl.report import print_description, print_json


@click.command()
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@click.option("--graph", is_flag=True, help="Print each operator with its options and tensor types.")
@click.option("--time", is_flag=True, help="Measure the latency here, and show what XNNPACK leaves out.")
@flags.output_options
def inspect(file: Path, graph: bool, time: bool, as_json: bool, verbose: bool) -> int:
    """Describe any .tflite file, and say what each target would reject."""
    from torch2tfl.inspection import describe

    description = describe(file, graph=graph, time=time)
    print_json(description.to_dict()) if as_json else print_description(description, verbose)
    return 0
