"""What `convert`, `check` and `verify` do with a command line: load the model, and run the pipeline that fits it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch2tfl import flags, pipeline
from torch2tfl.findings import Findings
from torch2tfl.language import BUNDLE_SUFFIX
from torch2tfl.language.decoding import generates
from torch2tfl.model import Model, load
from torch2tfl.runtime import quantized_types
from torch2tfl.sources.arguments import Arguments
from torch2tfl.sources.calibration import ArrayFiles, FromFunction
from torch2tfl.sources.inputs import require_examples
from torch2tfl.sources.loading import load_source
from torch2tfl.sources.source import Source, require
from torch2tfl.targets.choosing import choose
from torch2tfl.verify import Report, Settings

OnStage = Callable[[str], None]


class Job:
    def __init__(self, arguments: Arguments, request: flags.Request) -> None:
        self.source = source = load_source(arguments)
        self._language = None
        if request.is_language_model:
            self._language = _language_model(source, request.context, request.prefill, request.bundled)
        else:
            require_examples(source)
        plain = self._language is None
        data = _calibration(request.calibration, source) if request.quantization and plain else None
        shapes, target = source.dynamic_shapes if plain else None, choose(request.target, request.min_runtime)
        self._options = pipeline.Options(shapes, request.quantization, data, target, request.channels_last)

    def convert(self, verification: Settings | None, on_stage: OnStage) -> pipeline.Conversion:
        if self._language:
            return self._language.convert(self._options, verification, on_stage)
        model, args, kwargs = self.source.model, self.source.args, self.source.kwargs
        return pipeline.run_conversion(model, args, kwargs, self._options, verification=verification, on_stage=on_stage)

    def check(self, on_stage: OnStage) -> Findings:
        if self._language:
            found = self._language.check(self._options, on_stage)
        else:
            found = pipeline.run_check(self.source.model, self.source.args, self.source.kwargs, self._options, on_stage)
        return replace(found, notices=self.source.notices + found.notices)

    def save(self, model: Model, path: Path) -> None:
        if self._language:
            self._language.save(model, path)
        else:
            model.save(path)


def opened(path: Path) -> Model:
    if path.suffix.lower() != BUNDLE_SUFFIX:
        return load(path)
    from torch2tfl.language.bundle import model_in

    return model_in(path)


def verified(source: Source, file: Model, settings: Settings, calibration: Path | None) -> Report:
    if generates(file) and hasattr(source.model, "generate"):
        return _language_model(source).verify(file, settings)
    data = _calibration(calibration, source) if calibration or any(quantized_types(file._file.path)) else None
    return pipeline.run_verification(source.model, file, source.args, source.kwargs, settings, data)


def _language_model(source: Source, *options: Any) -> Any:
    require("transformers")
    from torch2tfl.language.converting import LanguageModel

    return LanguageModel(source.model, *options)


def _calibration(path: Path | None, source: Source) -> Any:
    return ArrayFiles(path) if path else source.get_calibration and FromFunction(source.get_calibration)
