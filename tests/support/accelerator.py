"""LiteRT's real GPU accelerator on SwiftShader."""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import fork_server, runtimes


class Outcome(NamedTuple):
    """`outputs` is None unless the accelerator took every operator and ran."""

    whole: bool
    outputs: list | None
    log: str


def run(content, inputs=None):
    """Compile the file for the GPU alone, and run it in float32 if there are inputs."""
    variables = {"XDG_RUNTIME_DIR": os.environ.get("XDG_RUNTIME_DIR", tempfile.gettempdir())}
    variables["VK_ICD_FILENAMES"] = runtimes.vulkan_driver()
    with tempfile.TemporaryDirectory() as folder:
        path = content if isinstance(content, Path) else Path(folder, "model.tflite")
        if path is not content:
            path.write_bytes(content)
        arrays = inputs and [np.asarray(x) for x in inputs]
        try:
            outputs, log = fork_server.call(sys.executable, "accelerator", str(path), arrays, **variables)
        except fork_server.Failed as error:
            outputs, log = None, f"{error.log}ERROR: {error}"
    return Outcome("fully accelerated" in log, outputs, log)
