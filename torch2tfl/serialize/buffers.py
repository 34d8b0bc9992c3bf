"""Streaming the constants into the file, each distinct one once.

A flatbuffer's offsets may point anywhere further on. So the tables go first, with every buffer empty; each constant
is then worked out slab by slab, appended as a vector, and its buffer's offset set to it. Those offsets end at 2 GB. In
a larger file the constants lie outside the flatbuffer, and their buffers hold a 64-bit position and size.
"""

import struct
import zlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import BinaryIO

import numpy as np
from flatbuffers.table import Table

from torch2tfl.ir import Constant

ALIGNMENT = 16
OVERREAD = 64  # XNNPACK may read a little past the end of a tensor
LARGEST_FLATBUFFER = 2**31 - 1 - OVERREAD
CHUNK = 2**20
BUFFER_DATA, BUFFER_OFFSET, BUFFER_SIZE, TENSOR_BUFFER = 4, 6, 8, 8  # where the fields stand in their tables' vtables
_WORD, _LONG = struct.Struct("<I"), struct.Struct("<Q")


@dataclass
class Slot:
    """A buffer. Tables are given as the flatbuffers builder gives them: by distance from the end."""

    index: int
    contents: Constant | bytes
    buffer_table: int = 0
    tensor_tables: list[int] = field(default_factory=list)
    outside: bool = False

    @property
    def packed(self) -> bool:
        encoding = getattr(self.contents, "encoding", None)
        return encoding is not None and encoding.dtype == "int4"

    @property
    def size(self) -> int:
        x = self.contents
        return len(x) if isinstance(x, bytes) else x.numel() // 2 if self.packed else x.numel() * x.dtype.itemsize

    @cached_property
    def lineage(self) -> Hashable:
        """Equal for slots that are known to hold the same, without working them out."""
        is_large = isinstance(self.contents, Constant) and self.size > CHUNK // 64
        return (self.contents.lineage, self.packed) if is_large else self.index  # type: ignore[union-attr]

    def pieces(self) -> Iterator[np.ndarray]:
        if isinstance(self.contents, bytes):
            yield np.frombuffer(self.contents, np.uint8)
            return
        for _, slab in self.contents.slabs():
            data = slab.contiguous().numpy().ravel().view(np.uint8)
            # Slabs and rows are even, and the first of two is the low half.
            yield data[::2] & 15 | data[1::2] << 4 if self.packed else data


def fits_flatbuffer(tables: bytearray, slots: Iterable[Slot]) -> bool:
    """Whether it is certain to. It may yet fit otherwise, if some constants turn out equal."""
    end = len(tables)
    for size in {slot.lineage: slot.size for slot in slots}.values():
        end = _next_start(end) + size
    return end <= LARGEST_FLATBUFFER


def append_buffers(file: BinaryIO, tables: bytearray, slots: Iterable[Slot]) -> list[Slot]:
    """Returns the slots that were written: those that equal no earlier one."""

    def position(table: int, vtable_slot: int) -> int:
        return len(tables) - table + Table(tables, len(tables) - table).Offset(vtable_slot)

    end, distinct = len(tables), []
    known: dict[Hashable, int] = {}  # by lineage: which buffer
    written: dict[tuple[int, int], list[tuple[int, int]]] = {}  # by length and checksum: where, and which buffer
    for slot in slots:
        start = _next_start(end)
        if slot.lineage not in known:
            similar = written.setdefault((slot.size, _write(file, start, slot)), [])
            twins = (index for at, index in similar if slot.tensor_tables and _equal(file, at, start, slot.size))
            known[slot.lineage] = next(twins, slot.index)
            if known[slot.lineage] == slot.index:
                similar.append((start, slot.index))
            else:
                file.truncate(end)
        if known[slot.lineage] != slot.index:
            for table in slot.tensor_tables:
                _WORD.pack_into(tables, position(table, TENSOR_BUFFER), known[slot.lineage])
            place = 0, 0
        else:
            place, end = (start, slot.size), start + slot.size
            distinct.append(slot)
        if slot.outside:
            for vtable_slot, number in zip((BUFFER_OFFSET, BUFFER_SIZE), place, strict=True):
                _LONG.pack_into(tables, position(slot.buffer_table, vtable_slot), number)
        elif place[0]:
            pointer = position(slot.buffer_table, BUFFER_DATA)
            _WORD.pack_into(tables, pointer, start - _WORD.size - pointer)
    file.seek(end)
    file.write(bytes(OVERREAD))
    file.seek(0)
    file.write(tables)
    file.flush()
    return distinct


def _next_start(end: int) -> int:
    """Aligned, and with room before it for a vector's length."""
    return -(-(end + _WORD.size) // ALIGNMENT) * ALIGNMENT


def _write(file: BinaryIO, start: int, slot: Slot) -> int:
    """Returns a checksum of some of the bytes, which does not depend on how they were cut into pieces."""
    file.seek(start - _WORD.size)
    file.write(_WORD.pack(0 if slot.outside else slot.size))
    checksum, done, step = 0, 0, 1 if slot.size <= CHUNK else slot.size // 4096 | 1
    for piece in slot.pieces():
        file.write(piece.data)
        checksum = zlib.crc32(piece[-done % step :: step].tobytes(), checksum)
        done += piece.size
    assert done == slot.size
    return checksum


def _equal(file: BinaryIO, first: int, second: int, size: int) -> bool:
    def read(start: int, at: int) -> bytes:
        file.seek(start + at)
        return file.read(min(CHUNK, size - at))

    return all(read(first, at) == read(second, at) for at in range(0, size, CHUNK))
