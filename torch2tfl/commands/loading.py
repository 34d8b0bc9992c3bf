"""What the commands that take a MODEL do first. It imports torch."""

from dataclasses import replace
from typing import Any

from torch2tfl.options import Options
from torch2tfl.sources.arguments import Arguments
from torch2tfl.sources.calibration import ArrayFiles, own_calibration
from torch2tfl.sources.inputs import require_examples
from torch2tfl.sources.loading import load_source
from torch2tfl.sources.source import Source


def loaded(arguments: Arguments, options: Options) -> tuple[Source, Options]:
    """The model, and the options with the calibration data in place of its path."""
    source = load_source(arguments)
    if not options.task:  # which may know what the model takes
        require_examples(source)
    calibration = calibration_for(source, options.calibration) if options.quantize or options.calibration else None
    return source, replace(options, calibration=calibration)


def calibration_for(source: Source, path: Any) -> Any:
    return ArrayFiles(path) if path else own_calibration(source)
