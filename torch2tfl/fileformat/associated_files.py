"""Associated files, such as labels and vocabularies: a zip after the end of the model, where clients look for it."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from torch2tfl.errors import ConversionError

_UNIX = 3


def append(file: BinaryIO, files: Mapping[str, bytes]) -> None:
    """Uncompressed, as MediaPipe maps them in place. Neither the time nor the system shows in the bytes."""
    if not files:
        return
    file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in sorted(files.items()):
            member = zipfile.ZipInfo(name)
            member.create_system, member.external_attr = _UNIX, 0o644 << 16
            archive.writestr(member, data)


def sizes(path: Path) -> dict[str, int]:
    """Of any converter's file. One without a readable zip has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {member.filename: member.file_size for member in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return {}


def read(path: Path, names: list[str]) -> dict[str, bytes]:
    """Files that `append` wrote. They cannot be larger than the model's file, as they are not compressed."""
    if not names:
        return {}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [archive.getinfo(name) for name in dict.fromkeys(names)]
            is_plain = all(member.compress_type == zipfile.ZIP_STORED for member in members)
            if not is_plain or sum(member.compress_size for member in members) > path.stat().st_size:
                raise zipfile.BadZipFile("it has been packed again")
            return {member.filename: archive.read(member) for member in members}
    except (zipfile.BadZipFile, KeyError, EOFError, RuntimeError, ValueError, OSError) as error:
        raise ConversionError(
            f"the zip at the end of the file, with {names[0]}, is lost or damaged: {error}"
        ) from error
