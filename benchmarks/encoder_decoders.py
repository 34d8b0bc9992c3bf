"""Whisper and T5 in dynamic-int8 against transformers' `generate` in float32, on one thread. It needs espeak-ng."""

import argparse
import functools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter

import torch2tfl
from benchmarks.measuring import heading, latencies, row
from torch2tfl.generation.search import ENCODE, Steps
from torch2tfl.model import file_of
from torch2tfl.tasks import caller, sample_of, task_in

WHISPER, T5 = "openai/whisper-tiny", "google/flan-t5-small"
SHORT = "Please call me when you get home."
LONG = (
    "The ferry left the harbour early in the morning. By noon we had seen two islands and a lighthouse, and it had "
    "started to rain. We went below, ordered some tea, and played cards until the coast came into sight."
)
GREEDY = {"do_sample": False, "num_beams": 1, "max_length": 200}


def spoken(text):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path := Path(folder, "a.wav"), text], check=True)
        return soxr.resample(*soundfile.read(path, dtype="float32"), 16000)


def parts(model, sample):
    """Milliseconds of `encode`, and of one step."""
    file = file_of(model)
    task, call = task_in(file.path), caller(file, file.local_session)
    inputs = task.prepare(task.decode(sample_of(task.medium, *sample)))
    steps = Steps(call, inputs)
    return latencies([lambda: call(inputs, ENCODE)]) + latencies([lambda: steps.logits_after(task.search.start, 9)])


def measure(name, kind, samples):
    start = time.perf_counter()
    model = torch2tfl.convert(f"hf:{name}", task="auto", quantize="dynamic-int8", verify=False)
    cost = time.perf_counter() - start, len(bytes(model)) / 1e6
    own, processor = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoProcessor.from_pretrained(name)
    for label, (samples_of_sound, text) in samples.items():

        def ours(sound=samples_of_sound, text=text):
            return model.run(sound, text=text)["text"]

        def theirs(sound=samples_of_sound, text=text):
            given = {"text": text} if text else {"audio": sound, "sampling_rate": 16000}
            tokens = own.generate(**processor(**given, return_tensors="pt"), **GREEDY)
            return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()

        same = "yes" if ours() == theirs() else "no"
        mine, other = latencies([ours, theirs])
        row(name, label, mine, other, mine / other, same, *parts(model, (samples_of_sound, text)), *cost)


def measure_peer(path):
    """Each signature of litert-torch's file, on zeros."""
    interpreter = Interpreter(str(path), num_threads=1)
    heading("litert-torch's signature", "ms")
    for name in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(name)
        inputs = {key: np.zeros(x["shape"], x["dtype"]) for key, x in runner.get_input_details().items()}
        row(name, *latencies([functools.partial(runner, **inputs)]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="Whisper as litert-torch has exported it, to time as well")
    options = parser.parse_args()
    torch.set_num_threads(1)
    times = "run, ms", "generate, ms", "Ratio", "Same text", "encode, ms", "A step, ms"
    heading("Model", "Input", *times, "Conversion, s", "File, MB")
    texts = {"a sentence": SHORT, "a paragraph": LONG}
    measure(WHISPER, transformers.AutoModelForSpeechSeq2Seq, {key: (spoken(x), None) for key, x in texts.items()})
    measure(T5, transformers.AutoModelForSeq2SeqLM, {k: (None, f"Translate to German: {x}") for k, x in texts.items()})
    if options.peer:
        measure_peer(options.peer)


if __name__ == "__main__":
    main()
