"""A `pickle_module` for `torch.load` that builds tensors and containers, and runs nothing else that a file names."""

import io
import pickle
from _compat_pickle import IMPORT_MAPPING
from typing import IO, Any

import torch
from torch._weights_only_unpickler import _get_allowed_globals


class Inert:
    """Stands for any class, function or object that is not on PyTorch's safe list, and keeps what is put into it."""

    entries: dict[Any, Any]  # its items or its attributes

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = object.__new__(Inert)
        self.entries = {}
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Inert":
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append


def _subclass_as_plain(rebuild: Any, kind: Any, args: Any, state: Any) -> Any:
    return rebuild(*args)


def storage_from(data: bytes) -> Any:
    """PyTorch's own function would unpickle these bytes without restriction, and onto their old device."""
    return torch.load(io.BytesIO(data), "cpu", weights_only=True)


_REPLACED = {
    "torch.storage._load_from_bytes": storage_from,
    "torch._tensor._rebuild_from_type_v2": _subclass_as_plain,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_wrapper_subclass": Inert,
    "torch._utils._rebuild_device_tensor_from_numpy": Inert,
}


class Unpickler(pickle._Unpickler):
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        path = f"{IMPORT_MAPPING.get(module, module)}.{name}"
        if path in _REPLACED:
            return _REPLACED[path]
        # For the old format, torch looks for the source of each class, and a new one has none.
        return _get_allowed_globals().get(path) or type("Unknown", (Inert,), {})

    def _build(self) -> None:
        """Pickle's own would set any attribute of anything, PyTorch's functions too."""
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is Inert:
            for part in state if type(state) is tuple else (state,):
                target.entries.update(part if isinstance(part, dict) else {})
        elif type(target) is torch.Tensor:
            target.set_(*state)

    dispatch = {**pickle._Unpickler.dispatch, pickle.BUILD[0]: _build}  # type: ignore[dict-item]  # noqa: RUF012


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
