"""Reading a flatbuffer that may be damaged, in work proportional to its size.

The schema package's accessors check no bounds, and are too slow for a graph of many thousand operators.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

# Many offsets may lead to one object, so reading is paid for. A byte of the file buys this much.
BYTE = 32
NUMBER, TABLE, _FREE = 16, 128, 1 << 21
_FIELDS = 16  # no table that is read here has more


class Damaged(Exception):
    """The text says what is wrong with the file."""


class Flatbuffer:
    def __init__(self, data: memoryview) -> None:
        self.data, self._left = data, BYTE * len(data) + _FREE
        self._layouts: dict[int, tuple[int, ...]] = {}

    def spend(self, cost: int) -> None:
        self._left -= cost
        if self._left < 0:
            raise Damaged("its parts overlap or repeat, and describe far more than a file of its size can hold")

    def view(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise Damaged(f"it refers to bytes {start} to {start + size}, but has {len(self.data)}")
        return self.data[start : start + size]

    def number(self, code: str, at: int) -> Any:
        """`code` is struct's."""
        try:
            return struct.unpack_from(code, self.data, at)[0]
        except struct.error:
            raise Damaged(f"it refers to byte {at}, but has {len(self.data)}") from None

    def follow(self, at: int) -> int:
        return at + self.number("<I", at)

    def layout(self, at: int) -> tuple[int, ...]:
        """Where a table has each field, or 0."""
        if at not in self._layouts:
            (size,) = struct.unpack("<H", self.view(at, 2))
            count = min(max(size // 2 - 2, 0), _FIELDS)
            self._layouts[at] = struct.unpack(f"<{count}H", self.view(at + 4, 2 * count)) + (0,) * (_FIELDS - count)
        return self._layouts[at]


class Table:
    """Fields are numbered from 0 in the schema's order, in which a union takes two."""

    __slots__ = ("_file", "_layout", "position")

    def __init__(self, file: Flatbuffer, position: int) -> None:
        file.spend(TABLE)
        self._file, self.position = file, position
        self._layout = file.layout(position - file.number("<i", position))

    def has(self, field: int) -> bool:
        return bool(self._layout[field])

    def number(self, field: int, code: str, default: int = 0) -> int:
        offset = self._layout[field]
        return self._file.number(code, self.position + offset) if offset else default

    def table(self, field: int) -> "Table | None":
        offset = self._layout[field]
        return Table(self._file, self._file.follow(self.position + offset)) if offset else None

    def vector(self, field: int, width: int = 4) -> tuple[int, int]:
        """Its start and its number of items, which lie within the file."""
        if not (offset := self._layout[field]):
            return 0, 0
        at = self._file.follow(self.position + offset)
        count = self._file.number("<I", at)
        self._file.view(at + 4, count * width)
        return at + 4, count

    def integers(self, field: int) -> tuple[int, ...]:
        start, count = self.vector(field)
        self._file.spend(NUMBER * count)
        return struct.unpack_from(f"<{count}i", self._file.data, start)

    def array(self, field: int, dtype: np.dtype) -> np.ndarray:
        start, count = self.vector(field, dtype.itemsize)
        return np.frombuffer(self._file.data, dtype, count, start)

    def text(self, field: int) -> str:
        start, count = self.vector(field, 1)
        self._file.spend(count)
        return str(self._file.data[start : start + count], "utf-8", "backslashreplace")

    def tables(self, field: int, what: str) -> "Tables":
        return Tables(self._file, *self.vector(field), what)


class Tables:
    """A vector of tables, each read when asked for."""

    def __init__(self, file: Flatbuffer, start: int, count: int, what: str) -> None:
        self._file, self.start, self._count, self._what = file, start, count, what

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Table:
        if not 0 <= index < self._count:
            raise Damaged(f"it refers to {self._what} {index}, of {self._count}")
        return Table(self._file, self._file.follow(self.start + 4 * index))

    def __iter__(self) -> Iterator[Table]:
        return map(self.__getitem__, range(self._count))
