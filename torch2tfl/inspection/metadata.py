"""What a file tells its clients: the standard metadata, from any converter, and the files in its zip.

The numbers of the fields are the metadata schema's.
"""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from torch2tfl.fileformat import associated_files, standard_metadata
from torch2tfl.fileformat.flatbuffer import Damaged, Flatbuffer, Table
from torch2tfl.fileformat.metadata import TASK_KEY
from torch2tfl.fileformat.reader import File
from torch2tfl.results.description import MetadataFacts, TensorMetadataFacts

_TOKENIZERS = {4: "BERT tokenizer", 5: "SentencePiece tokenizer", 6: "regex tokenizer"}
_MOST_CHANNELS = 16


def metadata_facts(file: File, path: Path, notices: list[str]) -> MetadataFacts | None:
    facts = MetadataFacts(_task_name(file), associated_files.sizes(path))
    try:
        if data := file.metadata.get(standard_metadata.KEY):
            facts = _with_standard(facts, bytes(data))
    except Damaged as error:
        notices.append(f"the standard metadata is damaged: {error}")
    if lost := [name for x in (*facts.inputs, *facts.outputs) for name in x.files if name not in facts.files]:
        notices.append(f"the metadata names {lost[0]}, which the zip at the end of the file lacks")
    return None if facts == MetadataFacts("", {}) else facts


def _task_name(file: File) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):  # `run` explains a damaged record
        return str(json.loads(bytes(file.metadata[TASK_KEY]))["task"])
    return ""


def _with_standard(facts: MetadataFacts, data: bytes) -> MetadataFacts:
    if data[4:8] != standard_metadata.IDENTIFIER:
        raise Damaged("it is of an unknown kind")
    flat = Flatbuffer(memoryview(data))
    model = Table(flat, flat.follow(0))
    graph = model.tables(3, "subgraph")[0]
    inputs, outputs = (graph.tables(side, "tensor") for side in (2, 3))
    units = [*graph.tables(5, "process unit"), *(unit for x in inputs for unit in x.tables(4, "process unit"))]
    tokenizer = next(filter(None, (_TOKENIZERS.get(unit.number(0, "<B")) for unit in units)), "")
    facts = replace(facts, name=model.text(0), description=model.text(1), tokenizer=tokenizer)
    return replace(facts, inputs=[*map(_tensor, inputs)], outputs=[*map(_tensor, outputs)])


def _tensor(tensor: Table) -> TensorMetadataFacts:
    content = tensor.table(3)
    kind = dict(enumerate(standard_metadata.CONTENTS)).get(content.number(0, "<B"), "") if content else ""
    files = [file.text(0) for file in tensor.tables(6, "file")]
    facts = TensorMetadataFacts(tensor.text(0), tensor.text(1), kind, files)
    if kind == "audio" and content and (audio := content.table(1)):
        facts = replace(facts, sample_rate=audio.number(0, "<I"))
    for unit in tensor.tables(4, "process unit"):
        if unit.number(0, "<B") == standard_metadata.NORMALIZATION and (options := unit.table(1)):
            mean, std = (options.array(field, np.dtype("<f4"))[:_MOST_CHANNELS].tolist() for field in (0, 1))
            facts = replace(facts, mean=mean, std=std)
    return facts
