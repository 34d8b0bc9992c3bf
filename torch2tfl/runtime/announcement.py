"""LiteRT announces XNNPACK on standard error, once in a process, and has no switch for that."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator

import flatbuffers
import numpy as np
import tflite

_ANNOUNCEMENT = b"INFO: Created TensorFlow Lite XNNPACK delegate for CPU."
_lock = threading.Lock()
_made = False


def silence_announcement() -> None:
    """A tiny model draws it out, so that the descriptor points elsewhere only once, and only for a moment."""
    global _made
    from ai_edge_litert.interpreter import Interpreter

    with _lock:
        if not _made:
            _made, interpreter = True, Interpreter(model_content=_smallest_model())
            with contextlib.suppress(OSError), _without_announcement():  # there may be no standard error
                interpreter.allocate_tensors()


def _smallest_model() -> bytes:
    """One ADD on float scalars, which is what the schema's defaults mean."""
    builder = flatbuffers.Builder()

    def table(kind: str, **fields: int) -> int:
        getattr(tflite, f"{kind}Start")(builder)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(builder, value)
        return builder.EndObject()

    def tables(*items: int) -> int:
        builder.StartVector(4, len(items), 4)
        for item in items:
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()

    x, twice, y = (builder.CreateNumpyVector(np.array(indices, np.int32)) for indices in ([0], [0, 0], [1]))
    tensors, add = tables(table("Tensor"), table("Tensor")), table("Operator", Inputs=twice, Outputs=y)
    graph = table("SubGraph", Tensors=tensors, Inputs=x, Outputs=y, Operators=tables(add))
    codes, buffers = tables(table("OperatorCode")), tables(table("Buffer"))
    builder.Finish(table("Model", Version=3, OperatorCodes=codes, Subgraphs=tables(graph), Buffers=buffers), b"TFL3")
    return bytes(builder.Output())


@contextlib.contextmanager
def _without_announcement() -> Iterator[None]:
    """What other threads write meanwhile is passed on."""
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            held.seek(0)
            os.write(2, b"".join(line for line in held if line.strip() != _ANNOUNCEMENT))
