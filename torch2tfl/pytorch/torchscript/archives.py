"""Reading a saved TorchScript module."""

import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch2tfl.pytorch import inert_pickle
from torch2tfl.pytorch.half_weights import HALVES


def load_script(path: Path) -> torch.jit.ScriptModule:
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")  # that TorchScript is deprecated
        return torch.jit.load(_with_readable_names(file), map_location="cpu")


def _with_readable_names(file: IO[bytes]) -> IO[bytes]:
    """torch saves the classes of a Python module that has a name such as `my-net`, but cannot parse that name."""
    with zipfile.ZipFile(file) as archive:
        paths = (found[1] for name in archive.namelist() if (found := re.fullmatch(r"[^/]*/code/(.*)\.py", name)))
        odd = sorted((path for path in paths if not all(map(str.isidentifier, path.split("/")))), key=len, reverse=True)
        if not odd:
            file.seek(0)
            return file

        def renamed(text: bytes, separator: bytes) -> bytes:
            for path in odd:
                parts = path.encode().split(b"/")
                text = text.replace(separator.join(parts), separator.join(re.sub(rb"^\d|\W", b"_", x) for x in parts))
            return text

        with zipfile.ZipFile(copy := io.BytesIO(), "w") as new:
            for name in archive.namelist():
                data = renamed(archive.read(name), b".") if name.endswith((".py", ".pkl")) else archive.read(name)
                new.writestr(renamed(name.encode(), b"/").decode(), data)
    copy.seek(0)
    return copy


def traced_inputs(path: Path) -> tuple[Any, ...]:
    """Blanks like those that a trace was made with. torch reads them only to run the model, on its old device."""

    class Unpickler(inert_pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_tag = module == "torch.jit._pickle"  # which gives a container its TorchScript type
            return (lambda value, *_: value) if is_tag else super().find_class(module, name)

        def persistent_load(self, identity: Any) -> Any:
            _, kind, _, _, count = identity
            blank = torch.empty(count, dtype=torch.float32 if kind.dtype in HALVES else kind.dtype, device="meta")
            return blank._typed_storage()

    with path.open("rb") as file:
        archive: Any = torch._C.PyTorchFileReader(file)
        if not archive.has_record("traced_inputs.pkl"):
            return ()
        inputs = Unpickler(io.BytesIO(archive.get_record("traced_inputs.pkl"))).load().get("forward", ())
    return tuple(inputs) if all(isinstance(x, Tensor) for x in tree_leaves(inputs)) else ()
