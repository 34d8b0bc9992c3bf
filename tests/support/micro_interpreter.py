"""The real TFLite Micro interpreter, called as a function."""

import numpy as np
import torch

from support import fork_server
from support.made_files import read
from support.runtimes import program

AMPLE = 2**24
PATIENCE = 60  # seconds: a kernel that writes out of bounds can leave a loop running


def ask(content, calls, outputs, arena):
    """The arrays that consecutive calls give, or None if the interpreter fails."""
    try:
        return fork_server.call(program("micro"), "micro", content, calls, outputs, arena, seconds=PATIENCE)[0]
    except fork_server.Failed:
        return None


def _answer(content, calls, arena):
    graph = read(content).subgraphs[0]
    return ask(content, [list(map(stored, call, graph.inputs)) for call in calls], len(graph.outputs), arena)


def stored(x, tensor):
    x = x.detach().numpy()
    if tensor.quantized and x.dtype.kind == "f":
        limits = np.iinfo(tensor.dtype)
        x = (np.round(x / tensor.scales[0]) + tensor.zero_points[0]).clip(limits.min, limits.max)
    return np.array(x, tensor.dtype, order="C")


def meant(y, tensor):
    y = torch.from_numpy(np.array(y))
    return (y.float() - int(tensor.zero_points[0])) * float(tensor.scales[0]) if tensor.quantized else y


def run(content, *calls, arena=AMPLE):
    """The outputs of consecutive calls, or None if the interpreter fails. Floats stand for quantized tensors."""
    graph = read(content).subgraphs[0]
    results = _answer(content, calls, arena)
    return results and [list(map(meant, outputs, graph.outputs)) for outputs in results]


def least_arena(content, inputs):
    """By bisection: the smallest that gives the same bytes as an ample one."""

    def result(arena):
        answer = _answer(content, [inputs], arena)
        return answer and [y.tobytes() for y in answer[0]]

    wanted, too_small, enough = result(AMPLE), 0, AMPLE
    while wanted and enough - too_small > 16:
        middle = (enough + too_small) // 32 * 16
        too_small, enough = (too_small, middle) if result(middle) == wanted else (middle, enough)
    return wanted and enough
