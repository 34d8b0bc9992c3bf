"""Running a file in tflite-runtime 2.14. That has an environment of its own, in which this module is the program."""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys

import numpy as np


class Failed(Exception):
    """The runtime refused the file, or died of it."""


@contextlib.contextmanager
def old_interpreter(python, package="tflite_runtime"):
    """Yields `run(content, calls, xnnpack)`, which gives the outputs of each call, all made on one interpreter."""
    with subprocess.Popen([python, __file__, package], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:

        def run(content, calls, xnnpack):
            pickle.dump((content, [list(map(_packed, inputs)) for inputs in calls], xnnpack), server.stdin)
            server.stdin.flush()
            answer = pickle.load(server.stdout)
            if isinstance(answer, str):
                raise Failed(answer)
            return [list(map(_unpacked, outputs)) for outputs in answer]

        yield run


def _packed(array):
    """numpy 1 cannot read numpy 2's pickles."""
    array = np.asarray(array)
    return array.tobytes(), array.dtype.name, array.shape


def _unpacked(packed):
    return np.frombuffer(packed[0], packed[1]).reshape(packed[2]).copy()


def _answers(tflite, content, calls, xnnpack):
    resolver = tflite.OpResolverType["AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    interpreter = tflite.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    for call in calls:
        inputs = list(zip(interpreter.get_input_details(), map(_unpacked, call), strict=True))
        for detail, x in inputs:
            if tuple(detail["shape"]) != x.shape:
                interpreter.resize_tensor_input(detail["index"], x.shape, strict=True)
        interpreter.allocate_tensors()
        for detail, x in inputs:
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        yield [_packed(interpreter.get_tensor(detail["index"])) for detail in interpreter.get_output_details()]


def _serve(package):
    tflite = importlib.import_module(f"{package}.interpreter")
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        reading, writing = os.pipe()
        if not (child := os.fork()):  # the runtime may abort
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                answer = list(_answers(tflite, *request))
            except Exception as error:
                answer = str(error)
            with open(writing, "wb") as pipe:
                pickle.dump(answer, pipe)
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            answer = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        sys.stdout.buffer.write(pickle.dumps(f"died of signal {-status}") if status else answer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(sys.argv[1])
