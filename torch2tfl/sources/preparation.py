"""From a model as it was loaded to what its file computes: wrapped for its task, or in its client's form."""

from dataclasses import replace

from torch2tfl.errors import ConversionError
from torch2tfl.generation import Generator, generates
from torch2tfl.options import (
    FLOAT,
    LANGUAGE_TASKS,
    TEXT_GENERATION,
    UNVERIFIABLE,
    WEIGHTS_ALONE,
    Calibration,
    Options,
    Task,
    as_task,
)
from torch2tfl.runtime import ModelFile
from torch2tfl.sources import ultralytics
from torch2tfl.sources.source import Source
from torch2tfl.sources.task import for_task, with_wrapped_paths
from torch2tfl.tasks import BaseTask
from torch2tfl.tasks.ultralytics import is_ultralytics


def to_convert(source: Source, options: Options) -> tuple[Source, Options]:
    """With the options that apply to the wrapped model."""
    source = ultralytics.adopted(source, always=bool(options.task))
    options = replace(options, quantize=ultralytics.with_float_decoding(source, options.quantization))
    if not (task := as_task(options.task)):
        source, calibration = ultralytics.for_its_client(source, options.calibration, options.channels_last)
        return source, replace(options, calibration=calibration)
    if options.dynamic_shapes is not None:
        source = replace(source, dynamic_shapes=options.dynamic_shapes)
    wrapped_paths = with_wrapped_paths(options, source.model)
    source, calibration = for_task(source, task, options.calibration, options.target)
    options = options if isinstance(source.model, Generator) else wrapped_paths
    options = replace(options, calibration=calibration, dynamic_shapes=None, channels_last=False)
    if source.task:
        _refuse_unfit(source.task, options)
    if (asked := options.quantization) and not asked.integer_only:
        layers = {**dict.fromkeys(source.precise, FLOAT.name), **asked.layers}
        options = replace(options, quantize=replace(asked, layers=layers))
    return source, options


def to_verify(
    source: Source, calibration: Calibration, file: ModelFile, task: Task | None, recorded: BaseTask | None
) -> tuple[Source, Calibration]:
    """As it was when the file was made. `recorded` is the file's own task."""
    if file.permits_float16 and generates(file):
        raise ConversionError(UNVERIFIABLE)
    if task is None and recorded:
        task, source = recorded.options(), replace(source, task=recorded)
    if task is None and generates(file) and hasattr(source.model, "generate"):
        task = Task(TEXT_GENERATION)
    if task and not (recorded or generates(file)):
        raise ConversionError("the file was made without a task. Verify it without one too.")
    source = ultralytics.adopted(source, always=bool(task))
    if task:
        return for_task(source, task, calibration)
    if is_ultralytics(source.model):
        inputs = [x for one in file.signatures.values() for x in one.interface.inputs.tensors]
        return ultralytics.as_in_file(source, inputs, calibration)
    return source, calibration


def _refuse_unfit(task: BaseTask, options: Options) -> None:
    asked = options.quantization
    if asked and task.name in LANGUAGE_TASKS and any(mode.integer for mode in asked.modes):
        raise ConversionError(WEIGHTS_ALONE)
    if asked and task.name in LANGUAGE_TASKS and asked.fp16_arithmetic:
        raise ConversionError(UNVERIFIABLE)
    if asked and asked.integer_only and task.float_outputs:
        raise ConversionError(
            f"{task.name} decodes its results in float, so it cannot be integer-only. "
            "Leave that out, or convert the network without a task and decode in the app."
        )
    if options.language and options.language.bundled:
        task.bundler()  # so that what is missing shows before the long work
