"""Peak memory of a conversion without verification, above the loaded model. It needs Linux.

Run: python -m benchmarks.memory [MODEL ...] [--mode MODE ...]
"""

import argparse
import ctypes
import gc
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import torch2tfl
from benchmarks.measuring import cost, heading, row
from torch2tfl.pytorch import HalfWeights
from torch2tfl.sources.hubs import hf

MODELS = ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:openai-community/gpt2", "linear", "linear-bfloat16", "stack")
MODES = ("float", "fp16", "dynamic-int8", "dynamic-int4")
CALIBRATED = ("int8", "int16x8")
SAMPLES = 8


def load(name: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    if name.startswith("hf:"):
        source = hf.load(name.removeprefix("hf:"), {}, pretrained=True)
        return source.model, source.kwargs
    if name == "stack":  # over 2 GB
        layers = (layer for _ in range(36) for layer in (nn.LayerNorm(4096), nn.Linear(4096, 4096), nn.GELU()))
        return nn.Sequential(*layers), {"input": torch.randn(1, 4096)}
    # One tensor, which takes in the norm's gain and shift, and is smoothed and rotated.
    dtype = torch.bfloat16 if name == "linear-bfloat16" else torch.float32
    model = nn.Sequential(nn.LayerNorm(8192, dtype=dtype), nn.Linear(8192, 32768, dtype=dtype))
    for parameter in model[0].parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return model, {"input": torch.randn(1, 8192, dtype=dtype)}


def measure(name: str, mode: str) -> tuple[float, float, float, float]:
    """MB of the weights as float32 and as they are held, CPU seconds, and MB above the loaded model."""
    model, example = load(name)
    held = [x.held() if isinstance(x, HalfWeights) else x.detach() for x in model.parameters()]
    for x in held:
        x.max()  # a mapped checkpoint becomes resident as it is read, and counts as the loaded model
    options: dict[str, Any] = {"quantize": None if mode == "float" else mode}
    if mode in CALIBRATED:
        options["calibration"] = [
            {key: torch.randn_like(x) if x.is_floating_point() else x.roll(i, -1) for key, x in example.items()}
            for i in range(SAMPLES)
        ]
    torch2tfl.convert(nn.Linear(2, 2), torch.ones(1, 2), verify=False)  # torch.export imports much on its first call
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the conversion would reuse, unseen, what loading has freed
    start = time.process_time()
    _, peak = cost(lambda: torch2tfl.convert(model, kwargs=example, verify=False, **options))
    seconds = time.process_time() - start
    return sum(4 * x.numel() for x in held) / 2**20, sum(x.nbytes for x in held) / 2**20, seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--mode", action="append", choices=MODES + CALIBRATED)
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")  # a new process for each row, with the imports done once
    context.set_forkserver_preload(["torch2tfl.api", "torch._dynamo", "transformers.modeling_utils"])
    heading("Model", "Mode", "As float32, MB", "Held, MB", "CPU seconds", "Peak above, MB", "Share of float32")
    for name in arguments.models:
        for mode in arguments.mode or MODES:
            with ProcessPoolExecutor(1, context) as pool:
                size, held, seconds, peak = pool.submit(measure, name, mode).result()
            row(name, mode, round(size), round(held), seconds, round(peak), peak / size)


if __name__ == "__main__":
    main()
