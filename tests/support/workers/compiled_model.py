"""LiteRT's `CompiledModel` on the CPU, used as an app would: the outputs' buffers are made before the run."""

import math

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel


def run(content, inputs):
    model = CompiledModel.from_buffer(content)
    for position, x in enumerate(inputs):
        if list(model.create_input_buffers(0)[position].get_tensor_details()["shape"]) != list(x.shape):
            model.resize_input_tensor(position, list(x.shape), signature_index=0)
    given, taken = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, x in zip(given, inputs, strict=True):
        buffer.write(x)
    model.run_by_index(0, given, taken)
    details = [buffer.get_tensor_details() for buffer in taken]
    return [
        buffer.read(math.prod(one["shape"]), np.dtype(one["dtype"]).type).reshape(one["shape"])
        for buffer, one in zip(taken, details, strict=True)
    ]
