"""A file as C++ source, for programs that have no file system."""

import re
import unicodedata
from pathlib import Path

C_SUFFIXES = (".cc", ".h")
ALIGNMENT = 16  # the kernels read weights in place
_LINE = 16  # bytes
_CHUNK = 4096 * _LINE


def write_c_array(model: Path, destination: Path, named: Path) -> None:
    """`destination` is a temporary file, which will become `named`."""
    name = identifier(named.stem)
    # A header's array is `inline`, so that however many source files include it, the program has one copy.
    opening, linkage = ("#pragma once\n\n", "inline") if named.suffix.lower() == ".h" else ("", "extern")
    with model.open("rb") as source, destination.open("w", encoding="ascii", newline="\n") as text:
        text.write(f"// A .tflite file, written by torch2tfl.\n{opening}")
        text.write(f"alignas({ALIGNMENT}) {linkage} const unsigned char {name}[] = {{\n")
        while chunk := source.read(_CHUNK):
            lines = (chunk[at : at + _LINE].hex(",").replace(",", ", 0x") for at in range(0, len(chunk), _LINE))
            text.writelines(f"  0x{line},\n" for line in lines)
        text.write(f"}};\n{linkage} const unsigned int {name}_len = {source.tell()};\n")


def identifier(stem: str) -> str:
    """The ending keeps it clear of keywords, macros and the standard library's names."""
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", stem) if not unicodedata.combining(c))
    words = re.findall("[A-Za-z0-9]+", unaccented)
    return "_".join([*([] if words and words[0][0].isalpha() else ["model"]), *words, "tflite"])
