"""Runs in TFLite Micro's own environment. Each file gets a process, since the interpreter may crash on it."""

import os
import pickle
import signal
import sys

from tflite_micro.python.tflite_micro import runtime

PATIENCE = 60  # seconds: a kernel that writes out of bounds can leave a loop running


def run(content, calls, outputs, arena):
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)
    results = []
    for inputs in calls:
        for position, x in enumerate(inputs):
            interpreter.set_input(x, position)
        interpreter.invoke()
        results.append([interpreter.get_output(position) for position in range(outputs)])
    return results


def isolated(*job):
    """The pickled results, or nothing if the interpreter failed."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(PATIENCE)
            with open(writing, "wb") as pipe:
                pipe.write(pickle.dumps(run(*job)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(child, 0)
    return answer


def least_arena(content, calls, outputs, enough):
    wanted, too_small = isolated(content, calls, outputs, enough), 0
    while wanted and enough - too_small > 16:
        middle = (enough + too_small) // 32 * 16
        if isolated(content, calls, outputs, middle) == wanted:
            enough = middle
        else:
            too_small = middle
    return pickle.dumps(enough) if wanted else b""


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        task, *job = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write({"run": isolated, "least": least_arena}[task](*job) or pickle.dumps(None))
        sys.stdout.buffer.flush()
