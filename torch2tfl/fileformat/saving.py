"""Writing a file so that a failure loses nothing."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import temporary


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yields a path to write to. Whatever goes wrong, `path` is afterwards either the whole new file or untouched."""
    target = Path(os.path.realpath(path))
    if os.path.exists(target) and not os.path.isfile(target):
        raise ConversionError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a plain file'}")
    try:
        with temporary.removed_on_sigterm(), temporary.owning(target.with_name(_partial_name())) as partial:
            old = target.stat() if target.exists() else None
            partial.touch(0o600 if old else 0o666, exist_ok=False)  # what replaces a private file is never public
            yield partial
            if old:
                _take_over(old, partial)
            os.replace(partial, target)
    except OSError as error:
        raise ConversionError(f"cannot write {path}: {error.strerror or error}") from error


def _partial_name() -> str:
    return f".torch2tfl-{secrets.token_hex(8)}.partial"


def _take_over(old: os.stat_result, path: Path) -> None:
    """Its group, owner and permissions, as far as this user may set them and the file system has them."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(path, owner, group)
    with contextlib.suppress(OSError):
        path.chmod(old.st_mode & 0o777)
