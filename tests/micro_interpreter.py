"""The real TFLite Micro interpreter, called as a function."""

import atexit
import functools
import pickle
import subprocess
from pathlib import Path

import numpy as np
import torch
from made_files import read
from runtimes import program

AMPLE = 2**24


@functools.cache
def server():
    command = [program("micro"), str(Path(__file__).with_name("micro_server.py"))]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    atexit.register(process.communicate)
    return process


def ask(*job):
    pickle.dump(job, server().stdin)
    server().stdin.flush()
    return pickle.load(server().stdout)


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
    results = ask("run", content, [list(map(stored, call, graph.inputs)) for call in calls], len(graph.outputs), arena)
    return results and [list(map(meant, outputs, graph.outputs)) for outputs in results]


def least_arena(content, inputs):
    """By bisection: the smallest that gives the same bytes as an ample one."""
    graph = read(content).subgraphs[0]
    return ask("least", content, [list(map(stored, inputs, graph.inputs))], len(graph.outputs), AMPLE)
