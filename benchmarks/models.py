"""Published architectures. Each entry makes the module and its example arguments, and names the axes that may vary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

IMAGES, BATCH, SEQUENCES = (0, 2, 3), (0,), (0, 1)


@dataclass(frozen=True)
class Entry:
    module: Callable[[], nn.Module]
    arguments: Callable[[int], tuple[torch.Tensor, ...]]  # for a batch of this size
    dynamic: tuple[int, ...] = ()  # of every argument

    def build(self, batch: int = 1) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
        torch.manual_seed(0)
        module = self.module().eval()
        # Random weights with unfitted batch norms give outputs near zero, which any file would match.
        norms = [m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        for norm in norms:
            norm.train().momentum = 1.0
        if norms:
            with torch.no_grad():
                module(*self.arguments(8))
                for norm in norms:
                    norm.running_var += norm.running_var.mean() / 10
        return module.eval(), self.arguments(batch)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, args, strict=True)))[0]


def _torchvision(name: str, **options: object) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name, **options)

    return make


def _timm(name: str) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import timm

        return timm.create_model(name)

    return make


def _hub(kind: str, name: str, *inputs: str) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import transformers

        model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name, dtype=torch.float32)
        model.config.use_cache = False
        return FirstOutput(model, *inputs or ("input_ids", "attention_mask"))

    return make


def _noise(*shape: int) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: (torch.randn(batch, *shape),)


def _text(length: int) -> Callable[[int], tuple[torch.Tensor, ...]]:
    return lambda batch: (torch.randint(999, 9999, (batch, length)), torch.ones(batch, length, dtype=torch.int64))


PHOTO = _noise(3, 224, 224)
MODELS = {
    "resnet18": Entry(_torchvision("resnet18"), PHOTO, IMAGES),
    "mobilenet_v3_large": Entry(_torchvision("mobilenet_v3_large"), PHOTO, IMAGES),
    "efficientnet_b0": Entry(_torchvision("efficientnet_b0"), PHOTO),
    "shufflenet_v2": Entry(_torchvision("shufflenet_v2_x1_0"), PHOTO, BATCH),
    "convnext_tiny": Entry(_torchvision("convnext_tiny"), PHOTO, IMAGES),
    "deeplabv3": Entry(
        _torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None), _noise(3, 256, 256), IMAGES
    ),
    "r3d_18": Entry(_torchvision("r3d_18"), _noise(3, 8, 56, 56)),
    "mobilevit_xs": Entry(_timm("mobilevit_xs"), _noise(3, 256, 256), BATCH),
    "dinov2_small": Entry(_hub("", "facebook/dinov2-small", "pixel_values"), PHOTO, BATCH),
    "lstm": Entry(lambda: nn.LSTM(40, 128, 2, batch_first=True, bidirectional=True), _noise(50, 40), SEQUENCES),
    "minilm": Entry(_hub("", "sentence-transformers/all-MiniLM-L6-v2"), _text(128), SEQUENCES),
    "distilgpt2": Entry(_hub("ForCausalLM", "distilbert/distilgpt2"), _text(64), SEQUENCES),
    "smollm2": Entry(_hub("ForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"), _text(64), SEQUENCES),
    "wav2vec2": Entry(_hub("ForCTC", "facebook/wav2vec2-base-960h", "input_values"), _noise(16000), (1,)),
}


def get_model(name: str) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """For the command line: `benchmarks.models:get_model --model-arg name=resnet18`."""
    return MODELS[name].build()
