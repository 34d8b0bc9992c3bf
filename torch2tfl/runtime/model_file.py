"""A `.tflite` file that this process owns, so that nothing changes it while an interpreter has it mapped."""

import functools
import shutil
import threading
import weakref
from pathlib import Path

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat import metadata, temporary
from torch2tfl.fileformat.reader import reading
from torch2tfl.runtime.announcement import silence_announcement
from torch2tfl.runtime.entries import entries_of
from torch2tfl.runtime.local_session import RESOLVERS, LocalSession
from torch2tfl.runtime.runner import Runner
from torch2tfl.runtime.session import Session


class ModelFile:
    """A temporary file that lives as long as this object, and the interpreters that calls share."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or temporary.new_file(".tflite")
        self.lock = threading.Lock()
        self.remove = weakref.finalize(self, temporary.remove, self.path)

    @staticmethod
    def copy_of(path: str | Path) -> "ModelFile":
        try:
            with open(path, "rb") as original:
                if original.read(8)[4:] != b"TFL3":
                    raise ConversionError(f"{path} is not a .tflite file")
            file = ModelFile()
            shutil.copyfile(path, file.path)
        except OSError as error:
            raise ConversionError(f"cannot read {path}: {error.strerror or error}") from error
        try:
            Session(file.path).close()  # the interpreter checks the file's structure, before Python follows any offset
        except ConversionError as error:
            reason = error.summary.replace(str(file.path), str(path))
            raise ConversionError(f"{path} is truncated, damaged or made for a newer runtime. {reason}") from error
        file.signatures  # noqa: B018 - a damaged record is refused now rather than at the first call
        return file

    @staticmethod
    def in_place(path: Path) -> "ModelFile":
        """For a command that only runs it in a worker, and is soon over. The file is never removed."""
        file = ModelFile(path)
        file.signatures  # noqa: B018 - a damaged file is refused now, by the name that the user gave
        file.path = path.absolute()  # a worker has another working folder
        return file

    def new_session(self) -> Session:
        """In a worker process. It is closed when this object goes."""
        return Session(self.path, kernels=self.kernels)

    @functools.cached_property
    def kernels(self) -> str:
        """Those of LiteRT that are the nearest to what the file was made for."""
        with reading(self.path) as reader:
            named = bytes(reader.metadata().get(metadata.KERNELS_KEY, b"")).decode(errors="replace")
        return named if named in RESOLVERS else "xnnpack"

    @functools.cached_property
    def permits_float16(self) -> bool:
        with reading(self.path) as reader:
            return metadata.permits_float16(reader.metadata())

    def with_kernels(self, kernels: str) -> "ModelFile":
        """The same file, while this object lives, for sessions of another kind."""
        twin = ModelFile(self.path)
        twin.remove.detach()
        twin.kernels = kernels
        return twin

    @functools.cached_property
    def session(self) -> Session:
        return self.new_session()

    @functools.cached_property
    def local_session(self) -> LocalSession:
        """For the user's own calls, which should cost no more than the interpreter's."""
        silence_announcement()
        session = LocalSession(self.path, kernels=self.kernels)
        temporary.before_removal(self.path, session.close)
        return session

    @functools.cached_property
    def signatures(self) -> dict[str, Runner]:
        with reading(self.path) as reader:
            record, entries = reader.metadata().get(metadata.KEY), entries_of(reader)
            interfaces = metadata.decode(bytes(record)) if record else {}
        return {name: Runner(entry, interfaces.get(name)) for name, entry in entries.items()}

    @property
    def default_signature(self) -> str:
        if len(self.signatures) == 1:
            return next(iter(self.signatures))
        if metadata.DEFAULT_SIGNATURE not in self.signatures:
            raise ConversionError(f"the file has no default signature: pick one of {', '.join(self.signatures)}")
        return metadata.DEFAULT_SIGNATURE

    @functools.cached_property
    def has_branches(self) -> bool:
        with reading(self.path) as reader:
            return "IF" in reader.operator_names()

    @functools.cached_property
    def quantized_types(self) -> tuple[set[str], set[str]]:
        """The dtypes of its quantized constants, and of its quantized activations."""
        found: tuple[set[str], set[str]] = set(), {"float16"} if self.permits_float16 else set()
        with reading(self.path) as reader:
            for x in reader.tensors_of_types({"float16", "int4", "int8", "uint8", "int16"}):
                if x.dtype in ("float16", "int4") or x.scales.size:
                    found[not x.constant].add(x.dtype)
        return found
