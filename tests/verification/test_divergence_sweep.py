"""How often a fault in a real architecture is found. With `--exhaustive -s` it prints the figures of the docs."""

import random
from collections import Counter

import pytest
import torch
from torch import nn

import torch2tfl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FAULTS = 8
IMAGES = ["resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1", "convnext", "swin"]
TEXTS = ["bert", "llama", "gpt2"]


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, attention_mask=ids > 20, use_cache=False).last_hidden_state


def architecture(name):
    if name in TEXTS:
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 128}
        config = transformers.AutoConfig.for_model(name, vocab_size=500, initializer_range=0.1, **sizes)
        return Hidden(transformers.AutoModel.from_config(config))
    models = pytest.importorskip("torchvision.models")
    if name == "swin":
        return models.SwinTransformer([4, 4], 32, [2, 2], [2, 4], [4, 4], num_classes=50)
    if name == "convnext":
        stages = [models.convnext.CNBlockConfig(32, 64, 2), models.convnext.CNBlockConfig(64, None, 2)]
        return models.ConvNeXt(stages, layer_scale=1.0, num_classes=50)
    return models.get_model(name, num_classes=50)


@torch.no_grad()
def enliven(module, x):
    """Fresh norms do nothing, and fresh statistics let the signal die out."""
    module.eval()
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.05 * torch.randn_like(parameter)
    norms = [layer.train() for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    module(x)
    for norm in norms:
        norm.eval().running_var += 0.1 * norm.running_var.mean()


@pytest.mark.parametrize("mode", [None, "dynamic-int8", "int8"])
@pytest.mark.parametrize("name", IMAGES + TEXTS)
def test_planted_faults(name, mode, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    module, choose = architecture(name), random.Random(f"{name} {mode}")
    samples = [(torch.randint(500, (1, 24)) if name in TEXTS else torch.randn(1, 3, 64, 64),) for _ in range(6)]
    enliven(module, torch.cat([x for (x,) in samples]))
    file = torch2tfl.convert(
        module, samples[0], quantize=mode, calibration=samples * (mode == "int8") or None, verify=False
    )
    # A quantized file must come within 6 dB of what it gives without the fault.
    bar = mode and max(torch2tfl.verify(module, file, samples[0], trials=0).outputs[0].snr_db - 6, 1)
    paths = [path for path, layer in module.named_modules() if hasattr(layer, "weight") and "pooler" not in path]
    tally = Counter()
    for path in [paths[0], *choose.sample(paths[1:-1], FAULTS - 2), paths[-1]]:
        weight = module.get_submodule(path).weight
        right = weight.data
        noise = right.square().mean().sqrt() * torch.randn_like(right)
        weight.data = choose.choice([right * (2 if mode else 1.05), right + noise * (0.7 if mode else 0.02), noise])
        report = torch2tfl.verify(module, file, samples[0], trials=0, min_snr=bar)
        weight.data = right
        if name == "swin" and ".attn." in path:  # its attention never calls these, and only reads their weights
            path = path.rpartition(".")[0]
        if not report:
            named = {place.module for place in report.divergence.places}
            found = "alone" if len(named) == 1 else "among 2 or 3" if len(named) < 4 else "among more"
            tally[found if path in named else f"missed {path} for {named}" if named else "none named"] += 1
    print(f"\n{name} {mode}: {dict(tally)}")
    assert tally.total() - tally["none named"] >= FAULTS / 2
    assert not any(outcome.startswith("missed") for outcome in tally)
