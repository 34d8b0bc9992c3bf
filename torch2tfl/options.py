"""What a conversion is asked to do. The library's keywords and the command line's flags both fill these records."""

import copy
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any

from torch2tfl.errors import ConversionError

TARGETS = ("cpu", "gpu", "micro")  # each is a package in `targets/`
SPEED = "speed"  # what `optimize` may be
OLD_MINORS = range(14, 22)  # of TensorFlow Lite 2. All are held to the limits of the first.

AUTO, TEXT_GENERATION = "auto", "text-generation"
LANGUAGE_TASKS = ("image-text-to-text", TEXT_GENERATION)
WEIGHTS_ALONE = "a language model has only its weights quantized: use fp16, dynamic-int8 or dynamic-int4"
UNVERIFIABLE = "a language model cannot be verified in fp16 arithmetic. Convert it without that."
# Each is a module in `tasks/`. `auto` takes the first that recognises the model.
TASKS = (
    "image-classification",
    "image-segmentation",
    "object-detection",
    "image-embedding",
    "text-classification",
    "text-embedding",
    "audio-classification",
    "speech-to-text",
    "text-to-text",
    "image-to-text",
    *LANGUAGE_TASKS,
)

BUNDLE_SUFFIX = ".litertlm"
DRAWING_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}  # by suffix, in Pillow's words
CONTEXT, PREFILL = 2048, 128  # a language model's tokens, unless the user or the model says otherwise

Calibration = Iterable[Any] | Mapping[str, Iterable[Any]] | os.PathLike[str] | None
ChannelsLast = bool | str | Iterable[str]


@dataclass(frozen=True)
class Mode:
    """A way to store and compute a layer. The quantizer goes by these facts, and never by the name."""

    name: str
    weights: str = "float32"  # their dtype in the file. 4-bit ones have a scale for each block of a row.
    activations: str = "float32"
    dynamic: bool = False  # the kernel quantizes its float input as it runs. Otherwise such a layer computes in float.
    described: str = ""  # how a summary names a layer that was kept at this precision, if not by the mode's name
    note: str = ""  # for the summary

    @property
    def integer(self) -> bool:
        """Whether activations are quantized too, which needs calibration data."""
        return self.activations != "float32"

    @property
    def bits(self) -> int | None:
        """Of its weights, if those are integers."""
        return int(self.weights[3:]) if self.weights.startswith("int") else None

    @property
    def blockwise(self) -> bool:
        return self.bits == 4


FLOAT = Mode("float")
FP16 = Mode("fp16", "float16")
WEIGHTS_ONLY = Mode("weights-only", "int8", described="float with 8-bit weights")
DYNAMIC_INT8 = Mode("dynamic-int8", "int8", dynamic=True, described="float activations with 8-bit weights")
DYNAMIC_INT4 = Mode("dynamic-int4", "int4", dynamic=True)
INT8 = Mode("int8", "int8", "int8")
_SLOW = "int16x8 is for accelerators: on a CPU it can run 30 times slower than int8"
INT16X8 = Mode("int16x8", "int8", "int16", note=_SLOW)
MODES = {mode.name: mode for mode in (FP16, DYNAMIC_INT8, DYNAMIC_INT4, INT8, INT16X8)}  # those that a user can ask for
BOUNDARIES = {"float32": None, "int8": INT8, "uint8": INT8, "int16": INT16X8}  # each with the mode that it needs


def mode_named(name: str) -> Mode:
    return FLOAT if name == FLOAT.name else MODES[name]


@dataclass(frozen=True)
class Quantization:
    """A mode, with the options that `quantize="int8"` leaves at their defaults.

    The mode "auto" takes the fastest for the target that meets `min_snr`, or else the task's measure.
    `layers` maps globs over module paths to another mode or "float"; the last match wins. `boundary` is the dtype of
    the file's float inputs and outputs. `block_size` is how many 4-bit weights share a scale. `min_snr` is an error
    budget in dB, met by keeping layers at higher precision. With `integer_only`, a float operator is an error.
    With `fp16_arithmetic`, the file permits the CPU to compute in float16, and is verified so.
    """

    mode: str
    _: KW_ONLY
    layers: Mapping[str, str] = field(default_factory=dict)
    boundary: str = "float32"
    block_size: int = 32
    min_snr: float | None = None
    integer_only: bool = False
    fp16_arithmetic: bool = False

    def __post_init__(self) -> None:
        if self.mode not in (AUTO, *MODES):
            raise ConversionError(f"{self.mode!r} is not a quantization mode. Choose from {', '.join(MODES)}, {AUTO}.")
        if not isinstance(self.layers, Mapping) or not all(isinstance(pattern, str) for pattern in self.layers):
            example = {"head": "float"}
            raise ConversionError(f"layers must map patterns to modes, such as {example}, not {self.layers!r}")
        object.__setattr__(self, "layers", dict(self.layers))
        for pattern, mode in self.layers.items():
            if mode not in (*MODES, FLOAT.name, self.mode):
                raise ConversionError(f"{mode!r}, for '{pattern}', is not one of {', '.join(MODES)} or float")
        if self.boundary not in tuple(BOUNDARIES):
            raise ConversionError(f"the boundary must be one of {', '.join(BOUNDARIES)}, not {self.boundary!r}")
        if (needed := BOUNDARIES[self.boundary]) and self.mode not in (AUTO, needed.name):
            raise ConversionError(f"a boundary of {self.boundary} needs the mode {needed.name}")
        if not isinstance(self.block_size, int) or self.block_size < 1 or self.block_size % 32:
            raise ConversionError(f"the block size must be a multiple of 32, not {self.block_size!r}")
        if self.block_size != 32 and not self.is_auto and not any(mode.blockwise for mode in self.modes):
            raise ConversionError("a block size has no effect without dynamic-int4")
        if self.min_snr is not None and not (isinstance(self.min_snr, Real) and 0 < self.min_snr < math.inf):
            raise ConversionError(f"the error budget must be a positive number of dB, not {self.min_snr!r}")
        object.__setattr__(self, "min_snr", self.min_snr and float(self.min_snr))
        if self.integer_only and not all(mode.integer for mode in self.modes):
            raise ConversionError("integer-only needs int8 or int16x8, for every layer")
        if self.fp16_arithmetic and (needed or self.integer_only):
            demand = f"a boundary of {self.boundary}" if needed else "integer-only"
            raise ConversionError(f"fp16 arithmetic is for float activations, which {demand} rules out: drop one")
        if self.fp16_arithmetic and any(mode.integer for mode in self.modes):
            raise ConversionError("fp16 arithmetic is for float activations: use fp16, dynamic-int8 or dynamic-int4")

    @property
    def modes(self) -> list[Mode]:
        """All that are asked for, the main one first. "auto" stands for none, unless other options demand integers."""
        demanded = BOUNDARIES[self.boundary] or (INT8 if self.integer_only else None)
        main = demanded.name if self.is_auto and demanded else self.mode
        return [mode_named(name) for name in dict.fromkeys([main, *self.layers.values()]) if name != AUTO]

    @property
    def is_auto(self) -> bool:
        return self.mode == AUTO


def in_mode(options: Quantization, mode: Mode) -> Quantization:
    """What "auto" comes to. It may be float, which a user cannot ask for."""
    object.__setattr__(chosen := copy.copy(options), "mode", mode.name)
    return chosen


@dataclass(frozen=True)
class VerifyOptions:
    """`trials` counts the fresh inputs beside the example. A tolerance of None scales with the output.

    `min_snr` is what a quantized file is held to, in dB. None leaves that to the kind of file.
    """

    trials: int = 2
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    min_snr: float | None = None
    budget: float | None = None  # the error budget that the file was made for, in dB
    by_layer: bool = False  # measure every module's error, even where the outputs match

    def __post_init__(self) -> None:
        if not isinstance(self.trials, int) or self.trials < 0:
            raise ConversionError(f"trials must be a whole number, 0 or more, not {self.trials!r}")
        if not isinstance(self.seed, int) or not -(2**63) <= self.seed < 2**63:
            raise ConversionError(f"seed must be a whole number of at most 64 bits, not {self.seed!r}")
        for name, value in (("rtol", self.rtol), ("atol", self.atol), ("min_snr", self.min_snr)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise ConversionError(f"{name} must be a finite number, 0 or more, not {value!r}")


@dataclass(frozen=True)
class LanguageOptions:
    """Stands for the task text-generation. With `bundled`, what cannot be saved for LiteRT-LM is refused at once."""

    context: int | None = None
    prefill: int | None = None
    bundled: bool = False


@dataclass(frozen=True)
class Task:
    """What the model is for, with what its library does not say. `name` may be "auto".

    `labels` are the names of its classes, or the path of a file with one on each line. `mean` and `std` are of pixels
    from 0 to 1: one number, or one for each channel. `processor` is transformers' tokenizer, image processor or feature
    extractor, for a model that was not loaded beside one. It may be given by its hub name or folder.
    `sample_rate` is for an audio model that has none. `context` is how many tokens a language model's cache holds, and
    `prefill` how many of a prompt one call reads.
    """

    name: str
    _: KW_ONLY
    labels: Sequence[str] | str | os.PathLike[str] | None = None
    mean: Any = None
    std: Any = None
    processor: Any = None
    sample_rate: int | None = None
    context: int | None = None
    prefill: int | None = None

    def __post_init__(self) -> None:
        if self.name not in (AUTO, *TASKS):
            raise ConversionError(f"{self.name!r} is not a task. Choose from {AUTO}, {', '.join(TASKS)}.")
        if not isinstance(self.labels, str | os.PathLike | None):
            object.__setattr__(self, "labels", _checked_labels(self.labels))
        for name in ("mean", "std"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _per_channel(name, value))
        if (rate := self.sample_rate) is not None and not (isinstance(rate, int) and 1000 <= rate <= 384_000):
            raise ConversionError(f"sample-rate must be a whole number of Hz from 1000 to 384000, not {rate!r}")
        for name, least, most in (("context", 2, 2**20), ("prefill", 1, 2**14)):
            if (count := getattr(self, name)) is not None and not (isinstance(count, int) and least <= count <= most):
                raise ConversionError(f"{name} must be a whole number of tokens from {least} to {most}, not {count!r}")


def _checked_labels(labels: Any) -> tuple[str, ...]:
    if not isinstance(labels, Iterable) or isinstance(labels, Mapping | set | frozenset | bytes):
        raise ConversionError(f"labels must be a list in the order of the classes, not {type(labels).__name__}")
    names = tuple(map(str, labels))
    if wrong := [name for name in names if not name.strip() or re.search(r"[\n\r\0]", name)]:
        raise ConversionError(f"a label must be one line of text, not {wrong[0]!r}")
    return names


def _per_channel(name: str, value: Any) -> tuple[float, ...]:
    plain = value.reshape(-1).tolist() if hasattr(value, "reshape") else value
    numbers = tuple(plain) if isinstance(plain, list | tuple) else (plain,)
    if len(numbers) not in (1, 3) or not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise ConversionError(f"{name} must be one number, or three for red, green and blue, not {value!r}")
    if name == "std" and min(numbers) <= 0:
        raise ConversionError(f"std must be above 0, not {value!r}")
    if max(map(abs, numbers)) > 2:
        raise ConversionError(f"{name} is of pixels from 0 to 1: divide {value!r} by 255")
    return tuple(map(float, numbers))


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a keyword of `convert`, and is filled by the command line's flag of the same name.

    `dynamic_shapes` is as `torch.export.export` takes it. `quantize` is a mode or a `Quantization`, and `calibration`
    gives real inputs for it. `target` is "cpu", "gpu" or "micro", and `min_runtime` the oldest TensorFlow Lite that
    must run the file, such as "2.14". `channels_last` exposes all images, or the named ones, as NHWC.
    `task` is a name, "auto" or a `Task`: the file then takes what an app has, and `calibration` may be a folder.
    `optimize="speed"` lets the file grow where that makes it faster.
    With `verify`, the file is run in LiteRT against the source before it is returned.
    """

    task: str | Task | None = None
    dynamic_shapes: Any = None
    quantize: str | Quantization | None = None
    calibration: Calibration = None
    target: str = "cpu"
    min_runtime: str | None = None
    channels_last: ChannelsLast = False
    verify: bool | VerifyOptions = True
    language: LanguageOptions | None = None
    optimize: str | None = None

    def __post_init__(self) -> None:
        self.quantization  # noqa: B018 - an unknown mode is refused now
        task = as_task(self.task)
        if self.language:
            lengths: dict[str, Any] = {key: n for key in ("context", "prefill") if (n := getattr(self.language, key))}
            object.__setattr__(self, "task", replace(task or Task(TEXT_GENERATION), **lengths))
        check_target(self.target, self.min_runtime)
        if self.target == "micro" and self.quantization and self.quantization.fp16_arithmetic:
            raise ConversionError("TFLite Micro has no fp16 arithmetic. Use int8, or no quantization.")
        if self.optimize not in (None, SPEED):
            raise ConversionError(f"optimize must be {SPEED!r} or None, not {self.optimize!r}")

    @property
    def quantization(self) -> Quantization | None:
        return self.quantize if isinstance(self.quantize, Quantization | None) else Quantization(self.quantize)

    @property
    def verification(self) -> VerifyOptions | None:
        return self.verify if isinstance(self.verify, VerifyOptions) else VerifyOptions() if self.verify else None


def as_task(task: str | Task | None) -> Task | None:
    return task if isinstance(task, Task | None) else Task(task)


def check_target(name: str, min_runtime: str | None) -> None:
    if not isinstance(name, str) or name not in TARGETS:
        raise ConversionError(f"{name!r} is not a target. Choose from {', '.join(TARGETS)}.")
    if min_runtime is None:
        return
    if not isinstance(min_runtime, str):
        raise ConversionError(f"give the oldest runtime as a string, such as '2.14', not {min_runtime!r}")
    version = re.fullmatch(r"v?2\.(\d{1,2})(\.\d+)?", min_runtime.strip())
    if not version or int(version[1]) not in OLD_MINORS:
        raise ConversionError(
            f"the oldest runtime must be a TensorFlow Lite version from 2.{OLD_MINORS[0]} to 2.{OLD_MINORS[-1]}, "
            f"not '{min_runtime}'. A file for 2.14 runs on every LiteRT too."
        )
    if name == "micro":
        raise ConversionError("an oldest runtime does not apply to TFLite Micro, which has no such versions")
