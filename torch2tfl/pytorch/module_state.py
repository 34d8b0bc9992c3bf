"""Running the caller's module without leaving a trace on it."""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque)


class Snapshot:
    """Which object every attribute of every submodule is bound to. No tensor is copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved = [(container, copy.copy(container)) for container in _containers(module)]

    def restore(self) -> None:
        for container, contents in self._saved:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(contents)


@contextlib.contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Inside, the module is in eval mode. Afterwards it, and PyTorch's random state, are as they were."""
    snapshot = Snapshot(module)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        for submodule in module.modules():
            submodule.training = False  # `eval()` may be overridden to edit weights, and raises on an exported module
        # The fused transformer layers are not what export captures: they zero the padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        snapshot.restore()


def replace_tensors(module: torch.nn.Module, make: Callable[[torch.Tensor], torch.Tensor], parameters: bool) -> None:
    """Bind the module's tensors to `make(tensor)`, keeping tied ones tied. A `Snapshot` undoes it."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for container in _containers(module):
        if not isinstance(container, dict | list):
            continue
        for key, old in list(container.items() if isinstance(container, dict) else enumerate(container)):
            is_parameter = isinstance(old, torch.nn.Parameter)
            if isinstance(old, torch.Tensor) and (parameters or not is_parameter):
                if id(old) not in made:
                    new = make(old.detach())
                    made[id(old)] = old, torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
                container[key] = made[id(old)][1]


def _containers(module: torch.nn.Module) -> list[Any]:
    found = (item for submodule in module.modules() for item in (vars(submodule), *vars(submodule).values()))
    return list({id(item): item for item in found if type(item) in _CONTAINERS}.values())
