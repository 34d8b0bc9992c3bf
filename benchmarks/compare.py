"""torch2tfl beside litert-torch: `python -m benchmarks.compare [MODEL ...]`. Prints a table, and draws a chart."""

import contextlib
import importlib
import io
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.measuring import caller, cost, heading, in_fresh_process, latencies, row
from benchmarks.models import MODELS

CHART = Path("build/comparison.svg")
TITLES = ("Conversion time", "Peak memory", "Latency", "File size")


def convert(name: str, tool: str, path: Path) -> tuple[float, float]:
    """The cost of importing the tool, converting, and writing the file."""
    module, args = MODELS[name].build()
    if tool == "export":
        return cost(lambda: torch.export.export(module, args))
    if tool == "torch2tfl":
        return cost(lambda: importlib.import_module(tool).convert(module, args, verify=False).save(path))
    with contextlib.redirect_stdout(io.StringIO()):  # its progress would land in the table
        return cost(lambda: importlib.import_module(tool).convert(module, args).export(str(path)))


def measure(name: str, folder: Path) -> tuple[list[tuple[float, float]], float]:
    """Ours and theirs for each of `TITLES`, and the time of export alone."""
    paths = {tool: folder / f"{tool}.tflite" for tool in ("torch2tfl", "litert_torch", "export")}
    *costs, (floor, _) = (in_fresh_process(convert, name, tool, path) for tool, path in paths.items())
    module, args = MODELS[name].build()
    with torch.no_grad():
        expected = tree_leaves(module(*args))[0].numpy()
    files = list(paths.values())[:2]
    calls = [caller(path, [x.numpy() for x in args]) for path in files]
    for call in calls:
        np.testing.assert_allclose(call()[0], expected, atol=1e-3 * np.abs(expected).max())
    sizes = [path.stat().st_size / 2**20 for path in files]
    return [*zip(*costs, strict=True), tuple(latencies(calls)), tuple(sizes)], floor


def draw(ratios: dict[str, list[float]]) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, panels = plt.subplots(1, 3, figsize=(9, 0.25 * len(ratios) + 1), sharey=True, layout="constrained")
    for position, panel in enumerate(panels):
        bars = panel.barh(list(ratios), [own[position] for own in ratios.values()], color="#8fb4d9")
        bars[-1].set_color("#1f5f9f")
        panel.bar_label(bars, fmt="%.2f", padding=2)
        panel.axvline(1, color="#bbbbbb", linewidth=1, zorder=0)
        panel.set(title=TITLES[position], xlim=(0, 1.25), xticks=[0, 0.5, 1])
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("torch2tfl as a share of litert-torch: lower is better", fontsize=9)
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, metadata={"Date": None})


def main() -> None:
    heading("Model", "Conversion, s", "Peak memory, MB", "Latency, ms", "File, MB", "Conversion ÷ export")
    ratios = {}
    for name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            pairs, floor = measure(name, Path(folder))
        ratios[name] = [*(ours / theirs for ours, theirs in pairs), pairs[0][0] / floor]
        cells = (f"{a:.{digits}f} / {b:.{digits}f}" for (a, b), digits in zip(pairs, (1, 0, 1, 1), strict=True))
        row(name, *cells, ratios[name][-1])
    ratios["geometric mean"] = list(map(geometric_mean, zip(*ratios.values(), strict=True)))
    row("Ratio, geometric mean", *ratios["geometric mean"])
    draw(ratios)


if __name__ == "__main__":
    main()
