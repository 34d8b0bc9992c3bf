"""The text of the command line, as data."""

import ast
import os
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch2tfl.errors import WrongUsage

# Each module in `hubs/` is a library of published models, and its name is their prefix.
_MODULES = pkgutil.iter_modules([str(Path(__file__).with_name("hubs"))])
HUBS = sorted((hub.name for hub in _MODULES), key=lambda name: name == "hf")
MODEL_FORMS = "model.py, model.py:Name, package.module:Name, a saved model" + "".join(f", {x}:NAME" for x in HUBS[:-1])
MODEL_FORMS += f" or {HUBS[-1]}:NAME"
WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".torchscript", ".jit")
ARRAY_SUFFIXES = (".npy", ".npz")

_DTYPES = {
    "float32": "float fp32 f32",
    "float16": "half fp16 f16",
    "bfloat16": "bf16",
    "float64": "double fp64 f64",
    "int64": "long i64",
    "int32": "int i32",
    "int16": "short i16",
    "int8": "i8",
    "uint8": "byte u8",
    "bool": "boolean",
}
Texts = Iterable[str]  # of a flag that may be given several times
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class ModelArgument:
    kind: str  # one of HUBS, "file", "module" or "saved"
    location: str
    name: str = ""


@dataclass(frozen=True)
class InputArgument:
    """One --input: a file or a shape, where a str is a dynamic size. `name` and `dtype` are empty if not given."""

    text: str
    name: str
    dtype: str
    shape: tuple[int | str, ...] = ()
    file: Path | None = None


@dataclass(frozen=True)
class DimArgument:
    example: int | None = None
    min: int = 1
    max: int | None = None


@dataclass(frozen=True)
class Arguments:
    model: ModelArgument
    inputs: list[InputArgument]
    dims: dict[str, DimArgument]
    weights: Path | None
    model_args: dict[str, Any]
    weights_key: str | None = None
    trust: bool = False

    @property
    def files(self) -> list[Path]:
        """The files that these arguments name."""
        model = Path(self.model.location) if self.model.kind in ("file", "saved") else None
        return [path for path in (model, self.weights, *(given.file for given in self.inputs)) if path]


def parse_arguments(
    model: str,
    inputs: Texts = (),
    dims: Texts = (),
    weights: Path | None = None,
    model_args: Texts = (),
    weights_key: str | None = None,
    trust: bool = False,
) -> Arguments:
    given = [parse_input(text) for text in inputs]
    ranges = {name: _parse_dim(name, text) for name, text in _pairs("--dim", dims, "height=224:32..512").items()}
    for name in ranges:
        if not any(name in one.shape for one in given):
            raise WrongUsage(f"--dim {name}: no --input has a size of that name, as in --input {name},3,224,224")
    values = {key: _literal(text) for key, text in _pairs("--model-arg", model_args, "num_classes=10").items()}
    parsed = parse_model(model)
    if weights_key is not None and not weights and parsed.kind != "saved":
        raise WrongUsage("--weights-key has no effect without --weights")
    return Arguments(parsed, given, ranges, weights, values, weights_key, trust)


def parse_model(text: str) -> ModelArgument:
    prefix, colon, rest = text.partition(":")
    if colon and prefix.lower() in HUBS:
        if not rest.strip():
            raise WrongUsage(f"{text} needs a model's name after the colon")
        location = os.path.expanduser(rest.strip())
        if prefix.lower() == "hf" and location.startswith((".", os.sep)) and not Path(location).is_dir():
            raise WrongUsage(f"{text}: there is no folder {location}")
        return ModelArgument(prefix.lower(), location)
    location, name = text, ""
    if (match := re.fullmatch(r"(.+?)::?([^\W\d][\w.]*)", text)) and not Path(text).exists():
        location, name = match.groups()
    path = Path(location)
    suffix = path.suffix.lower()
    if suffix == ".py":
        return ModelArgument("file", str(_existing(location)), name)
    if name and all(part.isidentifier() for part in location.split(".")):
        return ModelArgument("module", location, name)
    if suffix == ".tflite":
        raise WrongUsage(f"{text} stands where MODEL belongs. The PyTorch model comes first, then the .tflite file.")
    if (path / "config.json").is_file() or (path / "adapter_config.json").is_file():
        raise WrongUsage(f"{text} is a folder. If transformers or PEFT saved it, write hf:{text}")
    # Only the contents tell a program from TorchScript, a pickled model or a checkpoint.
    if not name and (path.is_file() or suffix in (".pt2", *WEIGHT_SUFFIXES)):
        return ModelArgument("saved", str(_existing(location)))
    raise WrongUsage(f"cannot find the model '{text}'. MODEL is {MODEL_FORMS}.")


def parse_input(text: str) -> InputArgument:
    name, rest, dtype = "", text.strip(), ""
    if match := re.fullmatch(r"([^\W\d][\w.]*)\s*=\s*(.*)", rest):
        name, rest = match.groups()
    if not rest.lower().endswith(ARRAY_SUFFIXES) and (match := re.fullmatch(r"(.*?)\s*:\s*([a-zA-Z][\w.]*)", rest)):
        rest, dtype = match[1], _dtype(match[2], text)
    if rest.lower().endswith(ARRAY_SUFFIXES):
        return InputArgument(text, name, dtype, file=_existing(rest))
    return InputArgument(text, name, dtype, shape=_shape(rest, text))


def _existing(text: str) -> Path:
    # The shell leaves a tilde alone after `name=`.
    path = Path(os.path.expanduser(text))
    if not path.is_file():
        raise WrongUsage(f"{text} is not a file" if path.exists() else f"{text} does not exist")
    return path


def _dtype(word: str, text: str) -> str:
    short = re.sub(r"^(torch|np|numpy)\.", "", word.lower())
    for dtype, aliases in _DTYPES.items():
        if short in (dtype, *aliases.split()):
            return dtype
    raise WrongUsage(
        f"--input {text}: '{word}' is not one of the dtypes {', '.join(_DTYPES)}.\n"
        "The form is NAME=SHAPE:DTYPE, as in image=1,3,224,224:float32."
    )


def _shape(sizes: str, text: str) -> tuple[int | str, ...]:
    if match := re.fullmatch(r"(?:torch\.Size)?\(\s*\[(.*)\]\s*\)|\[(.*)\]|\((.*)\)", sizes):
        sizes = "".join(filter(None, match.groups())).strip()
        if not sizes:
            return ()
    if "," in sizes:
        words = sizes.removesuffix(",").split(",")
    elif re.search(r"\d[xX]|[xX]\d", sizes):
        words = re.split("[xX]", sizes)
        if any(len(word.strip()) > 1 and word.strip().isidentifier() for word in words):
            raise WrongUsage(f"--input {text}: an x may be part of a name. Separate named sizes with commas.")
    else:
        words = re.split(r"\s*[\N{MULTIPLICATION SIGN}*]\s*|\s+[xX]\s+|\s+", sizes)
    return tuple(_size(word.strip(), text) for word in words)


def _size(word: str, text: str) -> int | str:
    if word in ("-1", "?", "None"):
        raise WrongUsage(f"--input {text}: to make a size dynamic, give it a name, as in batch,3,224,224")
    if word.isidentifier():
        return word
    if re.fullmatch(r"\d{1,30}", word) and int(word) > 0:
        return int(word)
    fault = f"'{word}' is not a size" if word else "a size is missing"
    raise WrongUsage(f"--input {text}: {fault}. Give a shape such as 1,3,224,224, or a .npy or .npz file.")


def _parse_dim(name: str, text: str) -> DimArgument:
    match = re.fullmatch(r"(\d{1,18})|(?:(\d{1,18}):)?(\d{0,18})\.\.(\d{0,18})", text.replace(" ", ""))
    if not match:
        raise WrongUsage(f"--dim {name}={text}: give an example (224), a range (32..512) or both (224:32..512)")
    example, low, high = (int(word) if word else None for word in (match[1] or match[2], match[3], match[4]))
    low = 1 if low is None else low
    if high is not None and high <= low:
        raise WrongUsage(f"--dim {name}={text}: a range must end above its start. A fixed size goes in --input.")
    if example is not None and not max(low, 1) <= example <= (high or example):
        raise WrongUsage(f"--dim {name}={text}: the example must be at least 1, and within the range")
    return DimArgument(example, low, high)


def _pairs(option: str, texts: Iterable[str], example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and key.isidentifier()):
            raise WrongUsage(f"{option} {text}: expected NAME=VALUE, as in {example}")
        if key in pairs:
            raise WrongUsage(f"{option} {key} is given twice")
        pairs[key] = value
    return pairs


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text
