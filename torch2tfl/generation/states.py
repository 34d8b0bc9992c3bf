"""The convolutional and recurrent states of a layer, held in a signature's inputs and outputs."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torch2tfl.generation.decoding import STATE_PREFIX

_KINDS = ("conv", "recurrent")


def states_of(layer: Any, number: int) -> dict[str, Tensor]:
    return {name: getattr(layer, f"{kind}_states")[i] for name, kind, i in _slots(layer, number)}


def is_recurrent(layer: Any) -> bool:
    return any(kind == "recurrent" for _, kind, _ in _slots(layer, 0))


def with_states(sample: Any, number: int, tensors: Mapping[str, Tensor], positions: Tensor) -> Any:
    """A copy of transformers' layer that has seen one token. At position 0 its states are zero, whatever is given.

    LiteRT-LM does not clear them for a new chat. It also writes each to the memory of the old one, which is safe here
    because only this product reads that.
    """
    layer, start = copy.copy(sample), positions[:1]
    vars(layer).update({name: dict(x) for name, x in vars(sample).items() if isinstance(x, dict)})
    layer.cumulative_length_linear = start.long().reshape(()).clone()
    kept = start.clamp(max=1).float()
    for name, kind, i in _slots(sample, number):
        getattr(layer, f"{kind}_states")[i] = tensors[name] * kept

    def update_conv_state(new: Tensor, state_idx: int = 0, *args: Any, **kwargs: Any) -> Tensor:
        """Keeps the last of the real tokens. Those of the padding do not count up from the first."""
        old = layer.conv_states[state_idx]
        real = (positions == start + torch.arange(positions.shape[0], dtype=torch.int32)).sum(dtype=torch.int32)
        whole = torch.cat([old, new], -1)
        layer.conv_states[state_idx] = whole.index_select(-1, real + torch.arange(old.shape[-1], dtype=torch.int32))
        return whole

    layer.update_conv_state = update_conv_state
    return layer


def _slots(layer: Any, number: int) -> Iterator[tuple[str, str, int]]:
    """Each state in use: its name in the file, its kind, and its place among those of that kind."""
    for kind in _KINDS:
        for i, state in getattr(layer, f"{kind}_states", {}).items():
            if state is not None:
                yield f"{STATE_PREFIX}{kind}{i or ''}_{number}", kind, i
