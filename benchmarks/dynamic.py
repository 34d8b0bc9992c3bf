"""What dynamic sizes cost at the example size: `python -m benchmarks.dynamic [MODEL ...]`."""

import sys
import tempfile
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from torch.export import Dim

import torch2tfl
from benchmarks.measuring import caller, heading, latencies, row
from benchmarks.models import MODELS


def measure(name: str, folder: Path) -> list[float]:
    module, args = MODELS[name].build()
    calls = []
    for shapes in (None, [dict.fromkeys(MODELS[name].dynamic, Dim.DYNAMIC)] * len(args)):
        path = folder / f"{len(calls)}.tflite"
        torch2tfl.convert(module, args, dynamic_shapes=shapes, verify=False).save(path)
        calls.append(caller(path, [x.numpy() for x in args]))
    static, dynamic = (call()[0] for call in calls)
    np.testing.assert_allclose(dynamic, static, atol=1e-3 * np.abs(static).max())
    return latencies(calls)


def main() -> None:
    warnings.simplefilter("ignore")
    heading("Model", "Dynamic axes", "Static, ms", "Dynamic, ms", "Ratio")
    ratios = []
    for name in sys.argv[1:] or [name for name, entry in MODELS.items() if entry.dynamic]:
        with tempfile.TemporaryDirectory() as folder:
            static, dynamic = measure(name, Path(folder))
        ratios.append(dynamic / static)
        row(name, ", ".join(map(str, MODELS[name].dynamic)), f"{static:.1f}", f"{dynamic:.1f}", ratios[-1])
    row("Geometric mean", "", "", "", geometric_mean(ratios))


if __name__ == "__main__":
    main()
