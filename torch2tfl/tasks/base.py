"""What every task is, and the records that go into and come out of wrapping a model."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE
from torch2tfl.fileformat.standard_metadata import ModelMetadata
from torch2tfl.options import Task
from torch2tfl.runtime import ModelFile
from torch2tfl.tasks.answers import Answer
from torch2tfl.tasks.labels import LABELS_FILE
from torch2tfl.tasks.samples import Medium, Sample

Arrays = Mapping[str, np.ndarray]  # a signature's inputs or outputs, by name


class Call(Protocol):
    """Runs a signature of the file, or the eager module in its place. Quantized inputs and outputs are floats here.

    Inputs that are left out keep the values of the signature's last call, and cost no copy.
    """

    def __call__(self, inputs: Arrays, signature: str = DEFAULT_SIGNATURE) -> Arrays: ...


class Conversation(Protocol):
    """Each answer follows on from those before. It has at most `most` tokens."""

    def run(self, decoded: Any, stream: Callable[[str], None] = ..., most: int | None = None) -> Answer: ...

    def restart(self) -> None: ...


@dataclass(frozen=True)
class Given:
    """A model as it was loaded, with its example arguments and what the user has said of its task."""

    model: Any  # a module, or a program
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    options: Task
    dynamic_shapes: Any = None
    location: str = ""  # the hub name or folder that has its tokenizer or processor
    weights: Any = None  # torchvision's record of the weights that it has
    sized: bool = True  # the examples are the user's. Otherwise a task may choose other sizes.
    untrained: Collection[str] = ()  # the weights that its checkpoint lacks
    target: str = "cpu"
    recorded: "BaseTask | None" = None  # that of the file, when one is verified


@dataclass(frozen=True)
class Wrapped:
    """What is converted in the model's place. `model` is a module, programs by signature, or a `Generator`.

    `from_own` turns a calibration sample that was made for the bare model into one for this, and returns others as they
    are. `precise` are the paths of modules that stay float when the rest is quantized.
    """

    task: "BaseTask"
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic_shapes: Any = None
    notices: Sequence[str] = ()
    from_own: Callable[[Any], Any] | None = None
    precise: Sequence[str] = ()
    takes_samples: Callable[[list[Any]], None] | None = None  # decoded, if the model calibrates and verifies with them
    sampled_as: "BaseTask | None" = None  # the task whose kind of samples calibrate, if not its own


@dataclass(frozen=True)
class Measure:
    """What `compare` gives, such as "cosine". A file whose mean is under `least` no longer does its job."""

    name: str
    least: float


@dataclass(frozen=True, kw_only=True)
class BaseTask:
    """A subclass adds fields that JSON can hold. Those that are tuples come back from a file as tuples."""

    name: ClassVar[str]
    medium: ClassVar[Medium]
    measure: ClassVar[Measure]
    settings: ClassVar[tuple[str, ...]] = ()  # the fields of `Task` that apply. Any other is refused.
    float_outputs: ClassVar[bool] = False  # a quantized boundary applies to the inputs alone

    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def recognises(cls, given: Given) -> bool:
        """Whether the model's own library says that this is its task. Every model is asked: be quick and quiet."""
        return False

    @classmethod
    def wrap(cls, given: Given) -> Wrapped:
        """Leaves the model as it was. What it cannot know, it asks for in a `ConversionError`."""
        raise NotImplementedError

    @classmethod
    def form_with(cls, fields: Mapping[str, Any]) -> "type[BaseTask]":
        """Where `wrap` gives one of several classes, the one that a file's record is of."""
        return cls

    def decode(self, sample: Sample) -> Any:
        """The picture, the recording or the text. A broken one is a `ConversionError` that names it."""
        raise NotImplementedError

    def notice(self, decoded: Any) -> str:
        """What the user should know of this sample, to follow its name: "is cut to 128 tokens". Mostly nothing."""
        return ""

    def prepare(self, decoded: Any) -> Arrays:
        """The file's inputs."""
        raise NotImplementedError

    def interpret(self, outputs: Arrays, decoded: Any) -> Answer:
        raise NotImplementedError

    def run(self, call: Call, decoded: Any, stream: Callable[[str], None] = lambda piece: None) -> Answer:
        """A task that generates hands each piece of its text to `stream` as it comes."""
        return self.interpret(call(self.prepare(decoded)), decoded)

    def conversation(self, file: ModelFile) -> Conversation | None:
        """A task that keeps a cache from turn to turn answers through this, and has no `run`."""
        return None

    def bundler(self) -> Callable[[ModelFile, Path], None]:
        """What writes the file as a bundle for LiteRT-LM."""
        raise ConversionError(f"only a language model makes a .litertlm bundle. For {self.name}, name a .tflite file.")

    def calibration_inputs(self, decoded: Any, signature: str) -> Iterator[Arrays]:
        """The inputs that a signature gets while the sample is run."""
        yield self.prepare(decoded)

    def compare(self, want: Answer, got: Answer) -> float:
        """1 if they agree, and down to 0."""
        raise NotImplementedError

    def pairing(self) -> Callable[..., Any] | None:
        """For outputs whose rows rounding may move: from a quantized file's and PyTorch's, to the parts to compare."""
        return None

    def metadata(self) -> ModelMetadata | None:
        return None

    def options(self) -> Task:
        """What wraps the model in the same way again, to verify a file."""
        return Task(self.name, labels=self.labels or None)

    @property
    def labels(self) -> list[str]:
        return self.files.get(LABELS_FILE, b"").decode(errors="replace").split("\n")[:-1]
