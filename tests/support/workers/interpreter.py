"""The interpreter of tflite-runtime 2.14, or of LiteRT, as `PACKAGE` says."""

import importlib
import os

tflite = importlib.import_module(f"{os.environ['PACKAGE']}.interpreter")


def run(content, calls, xnnpack):
    resolver = tflite.OpResolverType["AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    interpreter, results = tflite.Interpreter(model_content=content, experimental_op_resolver_type=resolver), []
    for call in calls:
        inputs = list(zip(interpreter.get_input_details(), call, strict=True))
        for detail, x in inputs:
            if tuple(detail["shape"]) != x.shape:
                interpreter.resize_tensor_input(detail["index"], x.shape, strict=True)
        interpreter.allocate_tensors()
        for detail, x in inputs:
            interpreter.set_tensor(detail["index"], x)
        interpreter.invoke()
        results.append([interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()])
    return results
