"""Files that our converter would never write, made with the schema classes that ship with the interpreter."""

import copy
import tempfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from torch2tfl.fileformat.reader import read_file


def table(kind, /, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


def tensor(shape, dtype="FLOAT32", **fields):
    return table("Tensor", shape=shape, type=getattr(schema.TensorType, str(dtype), dtype), **fields)


def op(builtin, inputs, outputs, options=None, /, **fields):
    """Until it is packed, `opcodeIndex` holds the operator's name."""
    made = table("Operator", opcodeIndex=builtin, inputs=inputs, outputs=outputs)
    if options:
        kind = f"{options}Options"
        union = "" if hasattr(schema.BuiltinOptions, kind) else "2"
        setattr(made, f"builtinOptions{union}Type", getattr(getattr(schema, f"BuiltinOptions{union}"), kind))
        setattr(made, f"builtinOptions{union}", table(kind, **fields))
    return made


def graph(tensors, operators, inputs, outputs):
    return table("SubGraph", tensors=tensors, operators=operators, inputs=inputs, outputs=outputs)


def calling(*callees):
    operators = [op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=callee) for callee in callees]
    return graph([], operators, [], [])


def code(number):
    return table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))


def packed(*graphs, buffers=(), codes=()):
    """Without signatures, as old files are. `buffers` are numbered from 1."""
    graphs, codes = copy.deepcopy(graphs), list(codes)
    for one in (one for subgraph in graphs for one in subgraph.operators if isinstance(one.opcodeIndex, str)):
        codes.append(code(getattr(schema.BuiltinOperator, one.opcodeIndex)))
        one.opcodeIndex = len(codes) - 1
    buffers = [table("Buffer", data=np.frombuffer(x, np.uint8)) if isinstance(x, bytes) else x for x in buffers]
    return model_bytes(
        table("Model", version=3, subgraphs=graphs, operatorCodes=codes, buffers=[table("Buffer"), *buffers])
    )


def model_bytes(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def written(folder, *graphs, **parts):
    path = folder / f"{len(list(folder.iterdir()))}.tflite"
    path.write_bytes(packed(*graphs, **parts))
    return path


RELU = graph([tensor([1]), tensor([1])], [op("RELU", [0], [1])], [0], [1])


def read(content):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(bytes(content))
        return read_file(path)
