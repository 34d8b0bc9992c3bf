"""LiteRT's GPU accelerator."""

import math
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

from torch2tfl.fileformat.reader import read_file


def run(path, inputs):
    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    model = CompiledModel.from_file(path, options=options)
    if not model.is_fully_accelerated():
        return None
    print("fully accelerated", flush=True)  # in the log, as running may yet crash
    if inputs is None:
        return None
    key, signature = next(iter(read_file(Path(path)).signatures.items()))
    given = {name: model.create_input_buffer_by_name(key, name) for name in signature.inputs}
    taken = {name: model.create_output_buffer_by_name(key, name) for name in signature.outputs}
    for (name, tensor), x in zip(signature.inputs.items(), inputs, strict=True):
        given[name].write(np.ascontiguousarray(x, tensor.dtype))
    model.run_by_name(key, given, taken)
    return [
        taken[name].read(math.prod(y.shape), np.dtype(y.dtype).type).reshape(y.shape)
        for name, y in signature.outputs.items()
    ]
