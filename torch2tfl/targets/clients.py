"""What LiteRT's client libraries cannot do with a file's inputs and outputs."""

from collections.abc import Iterator, Sequence

from torch2tfl.fileformat import standard_metadata
from torch2tfl.fileformat.reader import File
from torch2tfl.ir import Graph
from torch2tfl.ir.sizes import symbols_in

_KOTLIN = ("float32", "int32", "int64", "int8", "bool")


def lost_rows(graph: Graph, names: Sequence[str]) -> Iterator[str]:
    """A notice, if any of the outputs, which have these names, has a size that the inputs' sizes do not settle."""
    given = set(symbols_in([x.shape for x in graph.inputs]))
    pairs = zip(names, graph.outputs, strict=False)
    if unsettled := [name for name, y in pairs if not given.issuperset(symbols_in(y.shape))]:
        yield (
            f"The size of {', '.join(unsettled)} depends on the data. LiteRT's CompiledModel allocates outputs before "
            "it runs, and so loses rows or fails. Run this file with the Interpreter, or return a fixed number of rows "
            "(topk, torch.where) with a count or a mask."
        )


def missing_dtypes(file: File) -> Iterator[str]:
    ends = (x for one in file.signatures.values() for x in (*one.inputs.values(), *one.outputs.values()))
    dtypes = sorted({x.dtype for x in ends})
    if lacking := [dtype for dtype in dtypes if dtype not in _KOTLIN]:
        yield (
            f"Kotlin's CompiledModel has no {' or '.join(lacking)} buffers. "
            "There, use the Interpreter, or give the file float32 or int8 inputs and outputs."
        )
    if "int8" in dtypes:
        yield "Swift's Interpreter has no int8 tensors. There, give the file float32 or uint8 inputs and outputs."
    if standard_metadata.KEY in file.metadata and (lacking := [x for x in dtypes if x in ("int8", "int16")]):
        yield f"MediaPipe Tasks takes no {lacking[0]} tensors. There, give the file float32 inputs and outputs."


def nested_graphs(file: File) -> Iterator[str]:
    if standard_metadata.KEY in file.metadata and any(op.calls for one in file.subgraphs for op in one.operators):
        yield (
            "MediaPipe Tasks takes no file with a loop, a branch or state, as a long recurrent layer has. "
            "Use torch2tfl run, or a LiteRT client."
        )
