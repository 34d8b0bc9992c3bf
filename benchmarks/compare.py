"""torch2tfl beside litert-torch and ONNX Runtime: `python -m benchmarks.compare [MODEL ...]`.

It prints two tables, and draws a chart.
"""

import contextlib
import importlib
import io
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.measuring import caller, cost, heading, in_fresh_process, latencies, onnx_caller, row
from benchmarks.models import MODELS

CHART = Path("build/comparison.svg")
OURS, SPEED, PEER, ONNX, EXPORT = "torch2tfl", "optimize speed", "litert-torch", "ONNX Runtime", "export"
COLOURS = {OURS: "#8fb4d9", SPEED: "#1f5f9f"}

Trial = tuple[list[np.ndarray], np.ndarray]  # inputs, and PyTorch's first output for them


@dataclass(frozen=True)
class Figures:
    """One model's, each by tool."""

    conversion: dict[str, float]  # s
    process: dict[str, float]  # s, from its start to its exit
    memory: dict[str, float]  # MB
    latency: dict[str, float]  # ms
    size: dict[str, float]  # MB


def path_of(folder: Path, tool: str) -> Path:
    return folder / f"{tool}.{'onnx' if tool == ONNX else 'tflite'}"


def prepare(name: str, folder: Path) -> Trial:
    """Writes the files whose conversion is not timed."""
    torch.set_num_threads(1)
    module, args = MODELS[name].build()
    folder.mkdir()
    importlib.import_module(OURS).convert(module, args, optimize="speed", verify=False).save(path_of(folder, SPEED))
    with torch.no_grad():
        trial = [x.numpy() for x in args], tree_leaves(module(*args))[0].numpy()
    torch.onnx.export(module, args, path_of(folder, ONNX), verbose=False)
    return trial


def convert(name: str, tool: str, path: Path) -> tuple[float, float]:
    """The cost of importing the tool, converting, and writing the file."""
    module, args = MODELS[name].build()
    if tool == EXPORT:
        return cost(lambda: torch.export.export(module, args))
    if tool == OURS:
        return cost(lambda: importlib.import_module(OURS).convert(module, args, verify=False).save(path))
    with contextlib.redirect_stdout(io.StringIO()):  # its progress would land in the table
        return cost(lambda: importlib.import_module("litert_torch").convert(module, args).export(str(path)))


def command(name: str, path: Path) -> float:
    """Seconds for the default command, which builds the model, converts and verifies it, and writes the file."""
    words = [sys.executable, "-m", OURS, "convert", "benchmarks.models:get_model", path, "--model-arg", f"name={name}"]
    start = time.perf_counter()
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def measure(name: str, folder: Path, trial: Trial) -> Figures:
    conversion, process, memory = {}, {}, {}
    for tool in (EXPORT, OURS, PEER):
        start = time.perf_counter()
        conversion[tool], memory[tool] = in_fresh_process(convert, name, tool, path_of(folder, tool))
        process[tool] = time.perf_counter() - start
    process[OURS] = command(name, folder / "verified.tflite")
    inputs, expected = trial
    files = {tool: path_of(folder, tool) for tool in (OURS, SPEED, PEER)}
    calls = {tool: caller(path, inputs) for tool, path in files.items()}
    calls[ONNX] = onnx_caller(path_of(folder, ONNX), inputs)
    for tool, call in calls.items():
        np.testing.assert_allclose(call()[0], expected, atol=1e-3 * np.abs(expected).max(), err_msg=tool)
    latency = dict(zip(calls, latencies(list(calls.values())), strict=True))
    size = {tool: path.stat().st_size / 2**20 for tool, path in files.items()}
    return Figures(conversion, process, memory, latency, size)


def shares(figures: Sequence[Figures], field: str, tool: str, other: str) -> list[float]:
    """For each model, and last their geometric mean."""
    ratios = [getattr(one, field)[tool] / getattr(one, field)[other] for one in figures]
    return [*ratios, geometric_mean(ratios)]


def print_conversions(names: Sequence[str], figures_of: Callable[[str], Figures]) -> list[Figures]:
    """A row as soon as it is measured. Each pair is ours and litert-torch's."""
    heading("Model", "Conversion, s", "÷ export", "Start to finish, s", "÷ export", "Peak memory, MB")
    figures = []
    for name in names:
        figures.append(one := figures_of(name))
        cells: list[object] = []
        for times in (one.conversion, one.process):
            cells += [f"{times[OURS]:.1f} / {times[PEER]:.1f}", times[OURS] / times[EXPORT]]
        row(name, *cells, f"{one.memory[OURS]:.0f} / {one.memory[PEER]:.0f}")
    columns = [(field, other) for field in ("conversion", "process") for other in (PEER, EXPORT)] + [("memory", PEER)]
    row("Ratio, geometric mean", *(shares(figures, field, OURS, other)[-1] for field, other in columns))
    return figures


def print_files(names: Sequence[str], figures: Sequence[Figures]) -> None:
    columns = [("latency", tool) for tool in figures[0].latency] + [("size", tool) for tool in figures[0].size]
    heading("Model", *(f"{tool}, {'ms' if field == 'latency' else 'MB'}" for field, tool in columns))
    for name, one in zip(names, figures, strict=True):
        row(name, *(f"{getattr(one, field)[tool]:.1f}" for field, tool in columns))
    row(f"÷ {PEER}, geometric mean", *(shares(figures, field, tool, PEER)[-1] for field, tool in columns))
    to_onnx = [shares(figures, field, tool, ONNX) if field == "latency" else [] for field, tool in columns]
    row(f"÷ {ONNX}, geometric mean", *(ratios[-1] if ratios else "" for ratios in to_onnx))
    row(f"÷ {ONNX}, worst", *(max(ratios) if ratios else "" for ratios in to_onnx))


def draw(names: Sequence[str], figures: Sequence[Figures]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    panels = [
        ("Conversion time", "conversion", PEER, [OURS]),
        ("Peak memory", "memory", PEER, [OURS]),
        ("Latency", "latency", PEER, [OURS, SPEED]),
        ("Latency", "latency", ONNX, [OURS, SPEED]),
    ]
    rows = np.arange(len(names) + 1)
    figure, axes = plt.subplots(1, len(panels), figsize=(10, 0.36 * len(rows) + 1.2), sharey=True, layout="constrained")
    for panel, (title, field, other, tools) in zip(axes, panels, strict=True):
        ratios = {tool: shares(figures, field, tool, other) for tool in tools}
        for position, tool in enumerate(tools):
            places = rows + 0.4 * (position - (len(tools) - 1) / 2)
            bars = panel.barh(places, ratios[tool], height=0.4, color=COLOURS[tool], label=tool)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.axvline(1, color="#bbbbbb", linewidth=1, zorder=0)
        widest = max(1, *map(max, ratios.values()))
        panel.set(title=f"{title}\n÷ {other}", xlim=(0, 1.25 * widest), xticks=[0, 0.5, 1])
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].set_yticks(rows, [*names, "geometric mean"])
    axes[0].invert_yaxis()
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=2, title="Lower is better")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, metadata={"Date": None})


def main() -> None:
    names = sys.argv[1:] or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        sys.exit(f"{unknown[0]} is none of {', '.join(MODELS)}")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in names}
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:  # nothing is timed meanwhile
            trials = dict(zip(folders, pool.map(prepare, folders, folders.values()), strict=True))

        def figures_of(name: str) -> Figures:
            figures = measure(name, folders[name], trials[name])
            shutil.rmtree(folders[name])  # before the system gets round to writing it out, beside the next timing
            return figures

        figures = print_conversions(list(folders), figures_of)
    print_files(list(folders), figures)
    draw(list(folders), figures)


if __name__ == "__main__":
    main()
