from pathlib import Path

C_SUFFIXES = (".cc", ".h")


def write_c_array(model: Path, destination: Path, named: Path) -> None:
    """`destination` is a temporary file, which will become `named`."""
    raise NotImplementedError
