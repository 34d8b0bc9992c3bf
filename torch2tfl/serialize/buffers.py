"""Streaming the constants into the file, each distinct one once.

A flatbuffer's offsets may point anywhere further on. So the tables go first, with every buffer empty; each constant
is then worked out, appended as a vector, and its buffer's offset set to it.
"""

import struct
import zlib
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
from flatbuffers.table import Table

from torch2tfl.errors import ConversionError
from torch2tfl.ops.graph import Constant

ALIGNMENT = 16
OVERREAD = 64  # XNNPACK may read a little past the end of a tensor
LARGEST_FILE = 2**31 - 1 - OVERREAD
CHUNK = 2**20
BUFFER_DATA, TENSOR_BUFFER = 4, 8  # where the fields stand in their tables' vtables
_WORD = struct.Struct("<I")


@dataclass
class Slot:
    """A buffer. Tables are given as the flatbuffers builder gives them: by distance from the end."""

    index: int
    contents: Constant | bytes
    buffer_table: int = 0
    tensor_tables: list[int] = field(default_factory=list)


def append_buffers(file: BinaryIO, tables: bytearray, slots: list[Slot]) -> None:
    def position(table: int, vtable_slot: int) -> int:
        return len(tables) - table + Table(tables, len(tables) - table).Offset(vtable_slot)

    end = len(tables)
    written: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by length and checksum: where, and which buffer
    for slot in slots:
        data = _bytes(slot.contents)
        sample = data.data if data.size <= CHUNK else data[:: data.size // 4096 | 1].tobytes()
        similar = written.setdefault((data.size, zlib.crc32(sample)), [])
        twin = next((index for start, index in similar if slot.tensor_tables and _holds(file, start, data)), None)
        if twin is not None:
            for table in slot.tensor_tables:
                _WORD.pack_into(tables, position(table, TENSOR_BUFFER), twin)
            continue
        start = -(-(end + _WORD.size) // ALIGNMENT) * ALIGNMENT
        end = start + data.size
        if end > LARGEST_FILE:
            raise ConversionError("the file would be larger than 2 GB, which is the limit. Convert the model in parts.")
        file.seek(start - _WORD.size)
        file.write(_WORD.pack(data.size))
        file.write(data.data)
        pointer = position(slot.buffer_table, BUFFER_DATA)
        _WORD.pack_into(tables, pointer, start - _WORD.size - pointer)
        similar.append((start, slot.index))
    file.seek(end)
    file.write(bytes(OVERREAD))
    file.seek(0)
    file.write(tables)
    file.flush()


def _bytes(contents: Constant | bytes) -> np.ndarray:
    if isinstance(contents, bytes):
        return np.frombuffer(contents, np.uint8)
    data = contents.tensor().contiguous().numpy().ravel().view(np.uint8)
    if contents.encoding and contents.encoding.dtype == "int4":  # rows are even; the first of two is the low half
        return data[::2] & 15 | data[1::2] << 4
    return data


def _holds(file: BinaryIO, start: int, data: np.ndarray) -> bool:
    file.seek(start)
    pieces = (data[at : at + CHUNK] for at in range(0, data.size, CHUNK))
    return all(file.read(piece.size) == piece.tobytes() for piece in pieces)
