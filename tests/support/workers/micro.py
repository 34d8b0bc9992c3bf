"""TFLite Micro's interpreter."""

from tflite_micro.python.tflite_micro import runtime


def run(content, calls, outputs, arena):
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)
    results = []
    for inputs in calls:
        for position, x in enumerate(inputs):
            interpreter.set_input(x, position)
        interpreter.invoke()
        results.append([interpreter.get_output(position) for position in range(outputs)])
    return results
