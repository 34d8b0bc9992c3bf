"""Timing files and conversions."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

SECONDS, ROUNDS = 2.0, 9


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def cost(work: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and the peak of resident memory above that at the start, in MB. It needs Linux."""

    def peak() -> int:
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])

    Path("/proc/self/clear_refs").write_text("5")
    before, start = peak(), time.perf_counter()
    work()
    return time.perf_counter() - start, (peak() - before) / 1024


def caller(path: Path, inputs: Sequence[np.ndarray]) -> Callable[[], list[np.ndarray]]:
    """Runs a file on one thread. The inputs' names must sort in their order, as `args_0` and `args_1` do."""
    runner = Interpreter(str(path), num_threads=1).get_signature_runner()
    details = sorted(runner.get_input_details().items())
    feed = {name: x.astype(detail["dtype"]) for (name, detail), x in zip(details, inputs, strict=True)}
    return lambda: [result for _, result in sorted(runner(**feed).items())]


def onnx_caller(path: Path, inputs: Sequence[np.ndarray]) -> Callable[[], list[np.ndarray]]:
    """As `caller`, in ONNX Runtime."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def latencies(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """The median of each, in milliseconds. They take turns, so that a busy moment hits them alike."""
    samples: list[list[float]] = [[] for _ in calls]
    while len(samples[0]) < ROUNDS or sum(map(sum, samples)) < SECONDS:
        for call, own in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in samples]


def row(*cells: Any) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def heading(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")
