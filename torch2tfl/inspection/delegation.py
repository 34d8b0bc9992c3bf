"""Which operators XNNPACK leaves to the builtin kernels, as the interpreter itself tells."""

import shutil
import struct
from collections import Counter
from pathlib import Path

from torch2tfl.fileformat.reader import File, Operator, Subgraph
from torch2tfl.runtime import LocalSession


class Delegation:
    """`table` is where the file lists its subgraphs, and `scratch` a path for a copy."""

    def __init__(self, file: File, path: Path, table: int, scratch: Path) -> None:
        self._file, self._path, self._table, self._scratch = file, path, table, scratch
        self._found: dict[int, list[Operator]] = {}

    def left_out(self, subgraph: int) -> dict[str, int]:
        """Counts by name, with those in loops and branches. A composite counts as one."""
        reached, counts = [subgraph], Counter[str]()
        for at in reached:
            if at not in self._found:
                partitions = LocalSession(self._with_first(at), threads=1).partitions()
                self._found[at] = _outside(self._file.subgraphs[at], partitions)
            for op in self._found[at]:
                counts[op.label] += 1
                if op.name in ("IF", "WHILE"):
                    reached += [callee for callee in dict.fromkeys(op.calls) if callee not in reached]
        return dict(counts.most_common())

    def _with_first(self, subgraph: int) -> Path:
        """The interpreter shows only the first subgraph's nodes, so a copy lists this one there too."""
        if not subgraph:
            return self._path
        if not self._scratch.exists():
            shutil.copyfile(self._path, self._scratch)
        with self._scratch.open("r+b") as copy:
            copy.seek(self._table + 4 * subgraph)
            (offset,) = struct.unpack("<I", copy.read(4))
            copy.seek(self._table)
            copy.write(struct.pack("<I", offset + 4 * subgraph))  # an offset counts from its own place
        return self._scratch


def _outside(graph: Subgraph, partitions: list[tuple[list[int], list[int]]]) -> list[Operator]:
    """A partition names only the tensors at its edge. Those that it makes lead back to its operators."""
    makers = {x.index: op for op in graph.operators for x in op.outputs}
    assignments: dict[int, list[Operator]] = {}
    for op in graph.operators:
        if op.name == "ASSIGN_VARIABLE" and op.inputs[0]:
            assignments.setdefault(op.inputs[0].index, []).append(op)
    taken: set[Operator] = set()
    for inputs, outputs in partitions:
        edge = set(inputs)
        pending = [makers[at] for at in outputs if at in makers]
        pending += [op for at in inputs for op in assignments.get(at, ())]
        while pending:
            if (op := pending.pop()) not in taken:
                taken.add(op)
                for at in (x.index for x in op.inputs if x):
                    # It takes all the uses of a variable, or none. An assignment has no result to lead back from.
                    pending += assignments.get(at, [])
                    pending += [makers[at]] if at in makers and at not in edge else []
    return [op for op in graph.operators if op not in taken]
