"""Checkpoints, saved programs and .npz files are zip archives, whose checksums PyTorch never looks at."""

import contextlib
import functools
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any
from unittest import mock

from torch2tfl.errors import ConversionError

_CHUNK = 2**20


def refuse_damaged(file: str | os.PathLike[str] | IO[bytes]) -> None:
    """Any fault but a wrong checksum is left to the file's own reader, which knows better what it can take."""
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            # After `set_crc32_options(False)`, torch writes a zero.
            if member.CRC and _is_damaged(archive, member):
                raise ConversionError(
                    f"{archive.filename or 'a checkpoint'} is damaged: its part {member.filename} fails its checksum. "
                    "Copy, download or save it again."
                )


def _is_damaged(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    try:
        stream = archive.open(member)
    except (zipfile.BadZipFile, RuntimeError, ValueError):  # a header that Python does not take
        return False
    try:
        with stream:
            while stream.read(_CHUNK):
                pass
    except (zipfile.BadZipFile, EOFError, zlib.error):
        return True
    return False


@contextlib.contextmanager
def checking_loads() -> Iterator[None]:
    """For the files that a model's own code, or its library, reads."""
    import torch

    with (
        mock.patch.object(torch, "load", _checking(torch.load)),
        mock.patch.object(torch.export, "load", _checking(torch.export.load)),
    ):
        yield


def _checking(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def checked(f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            refuse_damaged(f)
        elif hasattr(f, "seekable") and f.seekable():
            start = f.tell()
            refuse_damaged(f)
            f.seek(start)
        return load(f, *args, **kwargs)

    return checked
