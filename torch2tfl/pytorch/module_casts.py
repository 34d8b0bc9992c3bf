"""Calls such as `self.layer.to(x.device)` and `self.layer.float()` within `forward`, during export."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch._subclasses import FakeTensor


def module_casts() -> contextlib.AbstractContextManager[Any]:
    """PyTorch would swap the contents of each parameter, which it cannot do to those that export is tracking."""
    original = nn.Module._apply

    def apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        if not any(isinstance(x, FakeTensor) for x in (*module.parameters(recurse), *module.buffers(recurse))):
            return original(module, fn, recurse)
        for one in module.modules() if recurse else [module]:
            holders: list[dict[str, Any]] = [one._parameters, one._buffers]
            for tensors in holders:
                casts = {name: fn(x) for name, x in tensors.items() if x is not None}
                tensors.update({name: x for name, x in casts.items() if x.dtype != tensors[name].dtype})
        return module

    return mock.patch.object(nn.Module, "_apply", apply)
