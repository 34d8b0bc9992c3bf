"""A language model from torch2tfl and from litert-torch's export_hf: the cost of converting, and the bundles' speed."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

BIN = Path(sys.executable).parent
PREFILL = 128


def cost(*command):
    """Seconds and peak megabytes of a whole process."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def speed(bundle, context):
    """Tokens a second, of prefill and of decode."""
    command = [BIN / "litert-lm", "benchmark", bundle, "--max-num-tokens", str(context)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(re.search(rf"{phase} speed:\s*([\d.]+)", text)[1]) for phase in ("Prefill", "Decode")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a virtual environment with litert-torch")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5, help="of litert-lm benchmark, taking turns")
    options = parser.parse_args()
    model = snapshot_download(options.model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        bundles = Path(folder, "ours.litertlm"), Path(folder, "peer", "model.litertlm")
        ours = [BIN / "torch2tfl", "convert", f"hf:{model}", bundles[0], "--quantize", "dynamic-int8", "--no-verify"]
        peer = [options.peer / "bin" / "litert-torch", "export_hf", model, bundles[1].parent]
        peer += ["--quantization_recipe=dynamic_wi8_afp32", f"--prefill_lengths={PREFILL}"]
        costs = [
            cost(*ours, "--context", options.context, "--prefill", PREFILL),
            cost(*peer, f"--cache_length={options.context}"),
        ]
        rounds = [[speed(bundle, options.context) for bundle in bundles] for _ in range(options.rounds)]
        speeds = [map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)]
        columns = [(*c, b.stat().st_size / 1e6, *s) for c, b, s in zip(costs, bundles, speeds, strict=True)]
    labels = ("Conversion, s", "Peak memory, MB", "Bundle, MB", "Prefill, tokens/s", "Decode, tokens/s")
    print("| | torch2tfl | litert-torch | Ratio |\n|---|---|---|---|")
    for label, mine, theirs in zip(labels, *columns, strict=True):
        print(f"| {label} | {mine:.1f} | {theirs:.1f} | {mine / theirs:.2f} |")


if __name__ == "__main__":
    main()
