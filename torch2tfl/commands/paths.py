"""The paths that a command writes to, checked before the work starts."""

import itertools
import os
from pathlib import Path

from torch2tfl.errors import WrongUsage
from torch2tfl.options import DRAWING_FORMATS
from torch2tfl.sources.arguments import ARRAY_SUFFIXES, WEIGHT_SUFFIXES


def output_path(text: str, sources: list[Path], example: str = "model.tflite") -> Path:
    path = Path(text)
    target = Path(os.path.realpath(path))
    folder = target.parent
    if path.is_dir() or text.endswith(("/", os.sep)):
        raise WrongUsage(f"the output {path} is a folder. Name a file, such as {path / example}")
    if path.exists() and not path.is_file():
        raise WrongUsage(f"the output {text} is not a regular file")
    for source in sources:
        if path.exists() and path.samefile(source):
            raise WrongUsage(f"the output {text} would overwrite {source}, which the conversion reads")
    # The suffix guards the files that no argument names: a model's neighbours, and weights that it loads itself.
    if target.suffix.lower() in (".py", ".pt2", *WEIGHT_SUFFIXES, *ARRAY_SUFFIXES):
        kind = Path(example).suffix
        raise WrongUsage(f"the output {text} is a {target.suffix} file, like a model or its data. Name a {kind} file.")
    if example.endswith(".tflite") and path.exists() and _is_sample(target):
        raise WrongUsage(f"the output {text} would overwrite a {target.suffix} file. Name a .tflite file.")
    if not folder.is_dir():
        raise WrongUsage(f"cannot write {text}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise WrongUsage(f"cannot write {text}: the folder {folder} is not writable")
    return path


def _is_sample(path: Path) -> bool:
    from torch2tfl.tasks import MEDIA  # not at the top, as NumPy would slow --help

    return path.suffix.lower() in MEDIA


def page_path(text: str | None, model: Path, sources: list[Path]) -> Path | None:
    if text is None:
        return None
    if Path(text).suffix.lower() not in (".html", ".htm") or os.path.realpath(text) == os.path.realpath(model):
        raise WrongUsage(f"--report takes the name of a page of its own, such as report.html, not '{text}'")
    return output_path(text, sources, "report.html")


def drawing_paths(text: str, pictures: list[Path | None], model: Path) -> list[Path]:
    """Where `run --draw` writes each picture: to the file that is named, or into the folder under its own name."""
    sources = [model, *filter(None, pictures)]
    if len(sources) <= len(pictures):
        raise WrongUsage("--draw is for a file that takes pictures")
    if not Path(text).is_dir():
        if len(pictures) > 1:
            raise WrongUsage(f"--draw takes a folder that exists, as there are {len(pictures)} pictures")
        if Path(text).suffix.lower() not in DRAWING_FORMATS:
            raise WrongUsage(f"--draw takes a folder that exists, or a name that ends in {', '.join(DRAWING_FORMATS)}")
        return [output_path(text, sources, "drawn.png")]
    if beside := [source for source in sources[1:] if source.parent.samefile(text)]:
        raise WrongUsage(f"--draw takes a folder of its own, and {text} holds {beside[0].name}")
    names: dict[str, str] = {}  # by their lower case, which is all that some file systems see
    for source in sources[1:]:
        choices = (f"{source.stem}{f'-{n}' * (n > 1)}.png" for n in itertools.count(1))
        name = next(name for name in choices if name.lower() not in names)
        names[name.lower()] = name
    return [output_path(os.path.join(text, name), [model], "drawn.png") for name in names.values()]
