"""Keeping the padding of a window out of the parts of transformers' audio models that their own mask does not reach."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from torch2tfl.tasks.audio_features import standardized, whole_frames
from torch2tfl.tasks.pretrained import input_of


def encoded_mask(config: Any, mask: Tensor, layers: int | None = None) -> Tensor:
    """The mask after the convolutions that wav2vec2's kind starts with, or after the first `layers` of them."""
    for width, hop in zip(
        getattr(config, "conv_kernel", ())[:layers], getattr(config, "conv_stride", ()), strict=False
    ):
        mask = whole_frames(mask, width, hop)
    return mask


@contextlib.contextmanager
def padding_hidden(model: Any, mask: Tensor | None) -> Iterator[None]:
    """Base models normalise their first layer over time. Others convolve frames that have picked up a bias."""
    with contextlib.ExitStack() as hooks:
        if mask is not None and input_of(model) and hasattr(model.config, "conv_stride"):
            first, last = (encoded_mask(model.config, mask, layers)[:, None] for layers in (1, None))

            def norm_of_recording(norm: Any, args: tuple[Tensor], _: Tensor) -> Tensor:
                return standardized(args[0], first, norm.eps) * norm.weight[:, None] + norm.bias[:, None]

            def zeros_after(_: Any, args: tuple[Tensor]) -> Tensor:
                return args[0] * last if args[0].shape[-1] == last.shape[-1] else args[0]

            for module in model.modules():
                if isinstance(module, nn.GroupNorm) and module.num_channels == model.config.conv_dim[0]:
                    hooks.enter_context(module.register_forward_hook(norm_of_recording))
                elif isinstance(module, nn.Conv1d) and module.padding != (0,):
                    hooks.enter_context(module.register_forward_pre_hook(zeros_after))
        yield
