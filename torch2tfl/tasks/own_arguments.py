"""Calling a text or audio model with a sequence and its mask, whatever it calls them and however it takes them."""

import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch2tfl.capture import parameter_names
from torch2tfl.errors import ConversionError
from torch2tfl.pytorch import pytrees
from torch2tfl.tasks.base import Given
from torch2tfl.tasks.pretrained import input_of
from torch2tfl.tasks.wrapping import module_of

_ROLES = {"mask": "mask", "len": "length", "type": "segments", "seg": "segments"}  # by a part of an input's name


class OwnArguments:
    """`like` is the model's example of the sequence. Only a model from transformers may have none."""

    def __init__(self, given: Given, main: str, offered: Container[str] | None = None) -> None:
        """`main` is the name that transformers has for the sequence, and `offered` are those that a tokenizer gives."""
        model, example = given.model, (given.args, dict(given.kwargs))
        example = example if any(example) else getattr(model, "example_inputs", None) or example
        leaves, self._spec = pytrees.flatten(example)
        self.like: Any = next((x for x in leaves if isinstance(x, Tensor)), None)
        if input_of(model):
            self.like = given.kwargs.get(main, self.like)
            takes = inspect.signature(model.forward).parameters
            if main not in takes:
                raise ConversionError(f"{type(model).__name__} takes {input_of(model)}, which this task does not give")
            roles = {main: "sequence", "attention_mask": "mask"}
            if (getattr(model.config, "type_vocab_size", 0) or 0) > 1 and "token_type_ids" in (offered or takes):
                roles["token_type_ids"] = "segments"
            roles = {name: role for name, role in roles.items() if name in takes}
            like = torch.ones(1, 1, dtype=torch.int32)
            self._leaves, self._spec = pytrees.flatten(((), dict.fromkeys(roles, like)))
            self._roles, self._as_given = dict(enumerate(roles.values())), True
            self._named = roles
            return
        if self.like is None:
            raise ConversionError("this task needs an example of the model's inputs: give it, or --input")
        positional = parameter_names(module_of(given), len(example[0]))
        by_name = dict(zip(positional, example[0], strict=False)) | example[1]
        names = [".".join(map(str, path)) for path in pytrees.by_path(by_name)]
        self._leaves, self._as_given = leaves, False
        self._roles = _roles({at: names[at] for at, x in enumerate(leaves) if isinstance(x, Tensor)}, leaves)
        self._named = {names[at].rpartition(".")[2]: role for at, role in sorted(self._roles.items())}
        self.like = leaves[next(at for at, role in self._roles.items() if role == "sequence")]

    @property
    def takes_mask(self) -> bool:
        return not {"mask", "padding", "length"}.isdisjoint(self._roles.values())

    @property
    def takes_segments(self) -> bool:
        return "segments" in self._roles.values()

    def parts_of(self, sample: Any) -> dict[str, Tensor]:
        """Those of a calibration sample for the bare model, by role. Empty, if its names are not the model's."""
        found = pytrees.by_path(dict(sample) if isinstance(sample, Mapping) else sample)
        arrays = {path: torch.as_tensor(x).cpu() for path, x in found.items() if isinstance(x, Tensor | np.ndarray)}
        if any(path and isinstance(path[-1], str) for path in arrays):
            return {self._named[str(path[-1])]: x for path, x in arrays.items() if path[-1] in self._named}
        return dict(zip(self._named.values(), arrays.values(), strict=False))

    def call(self, model: Callable[..., Any], sequence: Tensor, mask: Tensor | None, segments: Any = None) -> Any:
        """`mask` is [1, length], with 0 for padding."""
        leaves = list(self._leaves)
        for at, role in self._roles.items():
            if self._as_given:
                found = {"sequence": sequence, "mask": mask, "segments": segments}[role]
                leaves[at] = found if found is None or found is sequence else found.int()
            else:
                leaves[at] = _as_example(role, leaves[at], sequence, mask, segments)
        args, kwargs = pytrees.unflatten(leaves, self._spec)
        return model(*args, **kwargs)


def _roles(names: dict[int, str], leaves: list[Any]) -> dict[int, str]:
    """By name. The others of the sequence's shape follow in BERT's order."""
    roles = {at: role for at, name in names.items() for part, role in _ROLES.items() if part in name.lower()}
    unnamed = [at for at in names if at not in roles]
    free = [role for role in ("sequence", "mask", "segments") if role not in roles.values()]
    is_flag = [at for at in unnamed[1:] if leaves[at].shape == leaves[unnamed[0]].shape and leaves[at].max() <= 1]
    roles |= dict(zip(unnamed[:1] + is_flag, free, strict=False))
    if not unnamed or len(roles) < len(names):
        unknown = next((name for at, name in names.items() if at not in roles), "its sequence")
        raise ConversionError(
            f"this task gives a model one sequence, with its mask, length or segments, and cannot tell what to give "
            f"for {unknown}. Wrap the model in a module that takes only those."
        )
    # PyTorch's own layers take True for padding, and an example does not start with padding.
    return {at: "padding" if role == "mask" and not leaves[at].flatten()[0] else role for at, role in roles.items()}


def _as_example(role: str, like: Tensor, sequence: Tensor, mask: Tensor | None, segments: Tensor | None) -> Tensor:
    mask = torch.ones(sequence.shape[:2]) if mask is None else mask
    if role == "length":
        return mask.sum(1).to(like.dtype).reshape([1] * like.ndim)
    if role in ("mask", "padding"):
        found = mask if role == "mask" else mask == 0
    else:
        found = sequence if role == "sequence" else torch.zeros_like(mask) if segments is None else segments
    found = found[0] if like.ndim < found.ndim else found[:, None] if like.ndim > found.ndim else found
    return found.to(like.dtype)
