"""Which of some marked tensors each result of an eager call depends on."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_TO_PYTHON = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__array__"}
_TO_PYTHON |= {"__bool__", "__int__", "__float__", "__index__"}


class Dependence(TorchFunctionMode):
    """Marks go with a tensor's memory, so they follow views and writes."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: dict[int, frozenset[Any]] = {}
        self.read: set[Any] = set()  # the marks of all that was computed with
        self.is_complete = True  # no values went to Python, where they cannot be followed

    def mark(self, values: Iterable[Any], mark: Hashable) -> None:
        for memory in _memories(values):
            self._marks[memory] = self._marks.get(memory, frozenset()) | {mark}

    def marks(self, values: Iterable[Any]) -> frozenset[Any]:
        return frozenset().union(*(self._marks.get(memory, ()) for memory in _memories(values)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        marks, name = self.marks(tree_leaves((args, kwargs))), getattr(func, "__name__", "")
        result = func(*args, **(kwargs or {}))
        made = _memories(args[:1] if name in ("__setitem__", "__set__") else tree_leaves(result))
        self._marks.update(dict.fromkeys(made, marks))
        self.read |= marks if made or name in _TO_PYTHON else set()
        self.is_complete &= name not in _TO_PYTHON
        return result


def _memories(values: Iterable[Any]) -> list[int]:
    plain = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
    return [x.untyped_storage()._cdata for x in plain if torch._C._has_storage(x)]
