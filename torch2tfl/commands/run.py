"""`torch2tfl run`. It never imports torch."""

from pathlib import Path

import click

from torch2tfl.commands import flags
from torch2tfl.errors import ConversionError
from torch2tfl.report import print_json


@click.command()
@click.argument("file", metavar="FILE.tflite", type=flags.FILE)
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--text", "texts", multiple=True, help="A text to run the file on. It can be given several times.")
@flags.output_options
def run(file: Path, paths: tuple[Path, ...], texts: tuple[str, ...], as_json: bool, verbose: bool) -> int:
    """Run a file on pictures, recordings or text, and print its answers."""
    from torch2tfl.runtime import ModelFile
    from torch2tfl.tasks import caller, samples_in, task_in
    from torch2tfl.tasks.samples import sample_of

    model = ModelFile.copy_of(file)
    if not (task := task_in(model.path)):
        raise ConversionError(f"{file} has no task. Convert the model with --task.")
    samples = [sample for path in paths for sample in samples_in(path, task.medium)[0]]
    samples += [sample_of(task.medium, text=text) for text in texts]
    call = caller(model, model.session)
    print_json({"ok": True, "results": [task.run(call, task.decode(sample)) for sample in samples]})
    return 0
