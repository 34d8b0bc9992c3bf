"""Real data as people keep it: folders of pictures or recordings, and text with a sample on each line."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch2tfl.errors import ConversionError, counted, one_line
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE, Interface

if TYPE_CHECKING:
    from torch2tfl.tasks.base import BaseTask


@dataclass(frozen=True)
class Medium:
    """What a task takes. Text has no suffixes. With `prompted`, text may come beside a file, or alone."""

    noun: str
    suffixes: tuple[str, ...] = ()
    prompted: bool = False


PICTURES = Medium(
    "picture", (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
)
RECORDINGS = Medium("recording", (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf"))
TEXT = Medium("text")
MEDIA = {suffix: medium for medium in (PICTURES, RECORDINGS) for suffix in medium.suffixes} | {".txt": TEXT}


@dataclass(frozen=True)
class Sample:
    """Not yet decoded. `content` is a `Path`, or from Python a picture or an array. `name` is for messages."""

    name: str
    content: Any = None
    text: str | None = None


def samples_in(path: Path, medium: Medium) -> tuple[list[Sample], list[str]]:
    """Those of a file, or of a folder and its subfolders, in the order of their names; and a notice of other files."""
    files, others = files_in(path, medium) if path.is_dir() else ([path], [])
    if files == [path] and (kind := MEDIA.get(path.suffix.lower(), medium)).noun != medium.noun:
        given, wanted = ("a " * bool(one.suffixes) + one.noun for one in (kind, medium))
        raise ConversionError(f"{one_line(str(path))} is {given}, but the task takes {wanted}")
    if medium.suffixes:
        samples = [Sample(str(file), file) for file in files]
    else:
        samples = [Sample(f"line {n} of {file}", text=line) for file in files for n, line in lines_of(file)]
    if not samples:
        kinds = f" ({', '.join(medium.suffixes)})" if medium.suffixes else ""
        raise ConversionError(f"{path} holds no {medium.noun}{kinds}")
    skipped = f"Skipped {counted(len(others), 'other file')} in {path}"
    names = [one_line(str(one.relative_to(path))) for one in others[:1]]
    return samples, [f"{skipped}{', such as' if others[1:] else ':'} {name}" for name in names]


def files_in(folder: Path, medium: Medium) -> tuple[list[Path], list[Path]]:
    """Those that hold samples, and the others, with the hidden ones last."""
    found = sorted(Path(place, name) for place, _, names in _walk(folder) for name in names)
    suffixes = medium.suffixes or (".txt",)
    files = [one for one in found if one.suffix.lower() in suffixes and not _is_hidden(one.relative_to(folder))]
    return files, sorted(set(found) - set(files), key=lambda one: (_is_hidden(one.relative_to(folder)), one))


def regular_file(path: Path) -> Path:
    """A decoder must be able to seek, and would wait for ever at a pipe that nothing writes to."""
    if not os.path.isfile(path):
        reason = "it is not a file" if os.path.exists(path) else "no such file"
        raise ConversionError(f"cannot read {one_line(str(path))}: {reason}")
    return path


def _walk(top: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    """Through links too, and into each folder once."""
    seen = set()
    for folder, folders, names in os.walk(top, followlinks=True):
        folders.sort()
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield folder, folders, names


def _is_hidden(path: Path) -> bool:
    """As macOS's ._cat.jpg and Jupyter's .ipynb_checkpoints are."""
    return any(part.startswith(".") for part in path.parts)


def lines_of(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, each with its number."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise ConversionError(f"cannot read {one_line(str(path))}: {error.strerror or error}") from error
    except UnicodeDecodeError:
        lines = ["\0"]
    if any("\0" in line for line in lines):
        raise ConversionError(f"{one_line(str(path))} is not UTF-8 text. Save it as UTF-8.")
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def sample_of(medium: Medium, content: Any = None, text: str | None = None, name: str = "") -> Sample:
    """One sample from a caller. `content` is a path, a picture or an array."""
    if not isinstance(text, str | None):
        raise ConversionError(f"text must be a string, not {type(text).__name__}")
    if not medium.suffixes:
        if text is None or content is not None:
            raise ConversionError("the file takes text: give it as --text TEXT, or in Python as text=")
        return Sample(name or "the text", text=text)
    if content is None and text is not None and medium.prompted:
        return Sample(name or "the text", text=text)
    if content is None or (text is not None and not medium.prompted):
        raise ConversionError(f"the file takes a {medium.noun}{'' if text is None else ', and no text'}: give its path")
    if isinstance(content, str | os.PathLike):
        return Sample(os.fsdecode(content), Path(content), text)
    return Sample(name or f"the {medium.noun}", content, text)


@dataclass(frozen=True)
class TaskSamples:
    """Real samples as calibration data, which the quantizer reads through `by_signature` and `samples_for`."""

    task: "BaseTask"
    samples: list[Sample]
    signature: str = DEFAULT_SIGNATURE

    @staticmethod
    def of(task: "BaseTask", items: Iterable[Any]) -> "TaskSamples":
        """From paths, pictures or, for a task that takes text, strings."""
        key = "content" if task.medium.suffixes else "text"
        numbered = enumerate(items, 1)
        return TaskSamples(task, [sample_of(task.medium, name=f"sample {n}", **{key: item}) for n, item in numbered])

    def by_signature(self, keys: list[str]) -> dict[str, "TaskSamples"]:
        return {key: replace(self, signature=key) for key in keys}

    def samples_for(self, interface: Interface) -> Iterator[tuple[str, Any]]:
        for sample in self.samples:
            for inputs in self.task.calibration_inputs(self.task.decode(sample), self.signature):
                yield sample.name, inputs
