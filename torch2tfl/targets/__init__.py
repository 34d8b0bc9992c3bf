"""Meeting and checking each runtime's limits. Importing this package, or `runtimes.py`, loads no torch.

Rewrites work on the TFL graph. Limits are held against the written file, so that they apply to any converter's.
"""

import re

from torch2tfl.errors import ConversionError

TARGETS = ("cpu", "gpu", "micro")
OLD_MINORS = range(14, 22)  # of TensorFlow Lite 2. All are held to the limits of the first.


def check_choice(name: str, min_runtime: str | None) -> None:
    if not isinstance(name, str) or name not in TARGETS:
        raise ConversionError(f"{name!r} is not a target. Choose from {', '.join(TARGETS)}.")
    if min_runtime is None:
        return
    if not isinstance(min_runtime, str):
        raise ConversionError(f"give the oldest runtime as a string, such as '2.14', not {min_runtime!r}")
    version = re.fullmatch(r"v?2\.(\d{1,2})(\.\d+)?", min_runtime.strip())
    if not version or int(version[1]) not in OLD_MINORS:
        raise ConversionError(
            f"the oldest runtime must be a TensorFlow Lite version from 2.{OLD_MINORS[0]} to 2.{OLD_MINORS[-1]}, "
            f"not '{min_runtime}'. A file for 2.14 runs on every LiteRT too."
        )
    if name == "micro":
        raise ConversionError("an oldest runtime does not apply to TFLite Micro, which has no such versions")
