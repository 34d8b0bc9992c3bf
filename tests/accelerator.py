"""LiteRT's real GPU accelerator on SwiftShader. Each file runs in a process of its own, as the runtime may abort."""

import atexit
import contextlib
import functools
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

SECONDS = 900  # a hang ends here


class Outcome(NamedTuple):
    """`outputs` is None unless the accelerator took every operator and ran."""

    whole: bool
    outputs: list | None
    log: str


def run(content, inputs=None):
    """Compile the file for the GPU alone, and run it in float32 if there are inputs."""
    server = _server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = content if isinstance(content, Path) else folder / "model.tflite"
        if path is not content:
            path.write_bytes(content)
        pickle.dump((folder, path, inputs and [np.asarray(x) for x in inputs]), server.stdin)
        server.stdin.flush()
        assert server.stdout.readline(), "the accelerator's process has ended"
        results = folder / "results"
        outputs = pickle.loads(results.read_bytes()) if results.exists() else None
        return Outcome((folder / "whole").exists(), outputs, (folder / "log").read_text(errors="replace"))


@functools.cache
def _server():
    import runtimes

    variables = {"XDG_RUNTIME_DIR": tempfile.gettempdir(), **os.environ, "VK_ICD_FILENAMES": runtimes.vulkan_driver()}
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
    atexit.register(server.communicate)
    return server


def _attempt(folder, path, inputs):
    options = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    model = CompiledModel.from_file(str(path), options=options)
    if not model.is_fully_accelerated():
        return
    (folder / "whole").touch()
    if inputs is None:
        return
    key, signature = next(iter(read_file(path).signatures.items()))
    given = {name: model.create_input_buffer_by_name(key, name) for name in signature.inputs}
    taken = {name: model.create_output_buffer_by_name(key, name) for name in signature.outputs}
    for (name, tensor), x in zip(signature.inputs.items(), inputs, strict=True):
        given[name].write(np.ascontiguousarray(x, tensor.dtype))
    model.run_by_name(key, given, taken)
    outputs = [
        taken[name].read(math.prod(y.shape), np.dtype(y.dtype).type).reshape(y.shape)
        for name, y in signature.outputs.items()
    ]
    (folder / "results").write_bytes(pickle.dumps(outputs))


def _serve():
    while True:
        folder, *request = pickle.load(sys.stdin.buffer)
        if not (child := os.fork()):
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1)
            os.dup2(log, 2)
            signal.alarm(SECONDS)
            try:
                _attempt(folder, *request)
            except Exception as error:
                os.write(log, f"ERROR: {error}".encode())
            os._exit(0)
        os.waitpid(child, 0)
        print(flush=True)


if __name__ == "__main__":
    from ai_edge_litert.compiled_model import CompiledModel, GpuOptions, HardwareAccelerator, Options

    from torch2tfl.reader import read_file

    with contextlib.suppress(EOFError):
        _serve()
