"""MediaPipe Tasks itself, called as a function."""

from support import fork_server
from support.runtimes import program


def answers(model, name, *samples, **settings):
    """MediaPipe's result for each sample, as dicts and lists. `name` is its class, such as "ImageClassifier".

    A sample is a uint8 RGB array, a string, or a tuple of float samples and their rate. `settings` are its options.
    """
    return fork_server.call(program("mediapipe"), "mediapipe_task", bytes(model), name, samples, settings)[0]
