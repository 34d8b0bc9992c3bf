"""Writing a file so that a failure loses nothing."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from torch2tfl.errors import ConversionError


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a path to write to. Whatever goes wrong, `path` is afterwards either the whole new file or untouched."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise ConversionError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a plain file'}")
    partial = target.with_name(f".torch2tfl-{secrets.token_hex(8)}.partial")
    try:
        try:
            yield partial
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConversionError(f"cannot write {path}: {error.strerror or error}") from error
