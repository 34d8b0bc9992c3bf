"""PEFT's adapters in a model in memory, merged into its weights."""

import copy
import itertools
import sys
from typing import Any

from torch import Tensor, nn

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.verification import widened


def without_peft_wrapper(model: Any) -> Any:
    """transformers' model, with the adapters' layers in it."""
    if "peft" not in sys.modules or not isinstance(model, sys.modules["peft"].PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise ConversionError(
            "the adapter is a learnt prompt, which cannot be merged into weights. Train one such as LoRA instead."
        )
    return model.get_base_model()


def merged(model: Any) -> Any:
    """A copy without adapters, in float32 so that rounding loses no small update. It shares the other weights."""
    if "peft" not in sys.modules:
        return model
    from peft.tuners.tuners_utils import BaseTunerLayer

    paths = [path for path, module in model.named_modules() if isinstance(module, BaseTunerLayer)]
    if not paths:
        return model
    with as_refusal("the adapter cannot be merged into the weights"):
        model = copy.deepcopy(model, {id(x): _alias(x) for x in itertools.chain(model.parameters(), model.buffers())})
        for path in reversed(paths):
            layer = model.get_submodule(path)
            base = layer.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):  # merging writes to it, and it may be tied
                setattr(base, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
            if layer.disable_adapters and layer.merged:
                layer.unmerge()
            elif not layer.disable_adapters and not layer.merged:
                layer.merge()
            model.set_submodule(path, base)
    return model


def _alias(x: Tensor) -> Tensor:
    wide = widened(x.detach())
    return nn.Parameter(wide, requires_grad=False) if isinstance(x, nn.Parameter) else wide
