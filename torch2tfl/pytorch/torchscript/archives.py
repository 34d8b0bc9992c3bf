"""What `torch.jit.load` leaves in the file."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch2tfl.pytorch import inert_pickle
from torch2tfl.pytorch.half_weights import HALVES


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
