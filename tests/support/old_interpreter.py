"""Running a file in tflite-runtime 2.14."""

import numpy as np

from support import fork_server


def old_interpreter(python, package="tflite_runtime"):
    """Gives `run(content, calls, xnnpack)`, which gives the outputs of each call, all made on one interpreter."""

    def run(content, calls, xnnpack):
        arrays = [list(map(np.asarray, inputs)) for inputs in calls]
        return fork_server.call(python, "interpreter", content, arrays, xnnpack, PACKAGE=package)[0]

    return run
