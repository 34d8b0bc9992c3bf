"""Encoder-decoders against transformers' greedy `generate`."""

import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import soundfile
import torch
from PIL import Image

import torch2tfl
from support import encoder_decoders as models
from support.encoder_decoders import rewritten, saved, text_model, tokenizer, written
from torch2tfl import ConversionError, Task
from torch2tfl.fileformat.reader import read_file
from torch2tfl.model import file_of
from torch2tfl.runtime import LocalSession
from torch2tfl.tasks import Sample, caller, task_in

TEXTS = ["the cat sat on the mat", "why", "a small house is under a tree , and then we had rain " * 3]
DOC = Path(__file__).parents[2] / "docs" / "encoder-decoders.md"


def converted(model, *args, context=16, processor=None, **options):
    task = Task("auto", processor=processor or tokenizer(), context=context)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not choose its tokens")
        return torch2tfl.convert(model, *args, task=task, **options)


def sound(seconds, seed=0):
    generator, time = np.random.default_rng(seed), np.arange(round(16000 * seconds))
    return (generator.normal(0, 0.02, len(time)) + 0.3 * np.sin(time * generator.uniform(0.05, 2))).astype(np.float32)


def heard(model, extractor, samples, length=None):
    return written(model, extractor(samples, sampling_rate=16000, return_tensors="pt"), length)


def readers_of_the_cache(file):
    decode = read_file(file_of(file).path).subgraphs[0]
    return {one.name for one in decode.operators for x in one.inputs if x and x.name.startswith("cross_")}


def documented_loop():
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", DOC.read_text("utf-8"), re.DOTALL)[1], namespace)
    return namespace["text_for"]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("t5"), text_model("T5")
    model.generation_config.update(no_repeat_ngram_size=2, max_length=12, suppress_tokens=[0, 1])
    source = saved(folder, model)
    torch2tfl.convert(source, task="auto").save(folder / "app.tflite")
    return model, source, folder / "app.tflite"


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder, (model, extractor) = tmp_path_factory.mktemp("whisper"), models.whisper()
    source = saved(folder, model, extractor)
    torch2tfl.convert(source, task="auto").save(folder / "app.tflite")
    return model, extractor, source, folder / "app.tflite"


@pytest.mark.parametrize("family", ["Bart", "Marian", "Bert"])
def test_text_is_that_of_generate(family):
    model = text_model(family)
    model.generation_config.update(repetition_penalty=3.0, suppress_tokens=[0, 2, 3], forced_eos_token_id=1)
    before = model.generation_config.to_dict()
    file = converted(model)
    assert model.generation_config.to_dict() == before
    wanted = [rewritten(model, text, 16) for text in TEXTS]
    assert all(wanted) and [file.run(text=text)["text"] for text in TEXTS] == wanted


def test_text_of_a_fixed_size_is_masked(tmp_path):
    model = text_model("T5")
    file = converted(model, (), {"input_ids": torch.ones(1, 10, dtype=torch.long)})
    assert [x.shape for x in file.signatures["encode"].inputs] == [(1, 10)] * 2
    assert file.run(text=TEXTS[0])["text"] == rewritten(model, TEXTS[0], 16)
    with pytest.warns(UserWarning, match="is cut to the 10 tokens"):
        file.run(text=TEXTS[2])
    assert torch2tfl.verify(model, file)


def test_run_streams_without_torch_and_tells_of_a_cut(t5):
    model, _, path = t5
    command = [sys.executable, "-Ximporttime", "-m", "torch2tfl", "run", path, "--text", TEXTS[0]]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[0] == rewritten(model, TEXTS[0])
    assert "cut short" in result.stdout + result.stderr
    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)


def test_a_step_gets_only_its_token_and_the_text_comes_in_pieces(t5, monkeypatch):
    file, task, pieces, sent = file_of(t5[2]), task_in(t5[2]), [], []
    again = LocalSession.run_again
    monkeypatch.setattr(LocalSession, "run_again", lambda *args: sent.append(set(args[2])) or again(*args))
    answer = task.run(caller(file, file.local_session), task.decode(Sample("", text=TEXTS[0])), pieces.append)
    assert "".join(pieces) == answer["text"] and len(pieces) > 3
    assert sent == [{"token", "position"}] * 10


def test_verification_tells_other_weights(t5):
    _, source, path = t5
    assert torch2tfl.verify(source, path)
    other = text_model("T5")
    other.decoder.block[1].layer[1].EncDecAttention.k.weight.data *= 1.1
    assert "logits differ" in str(torch2tfl.verify(other, path))


def test_an_empty_text_is_refused(t5):
    with pytest.raises(ConversionError, match="empty"):
        torch2tfl.load(t5[2]).run(text=" ")


def test_whisper_detects_its_language_and_the_documented_loop_agrees(whisper):
    model, extractor, source, path = whisper
    file = torch2tfl.load(path)
    assert task_in(path).search.prompt == [[4, 5, 6], [7], [len(models.VOCABULARY) - 1]]
    for seed, seconds in enumerate((1, 0.3, 0.7)):
        samples = sound(seconds, seed)
        wanted = heard(model, extractor, samples)
        assert wanted and file.run(samples)["text"] == wanted
        assert documented_loop()(str(path), samples=np.pad(samples, (0, 16000 - len(samples)))[None]) == wanted
    assert torch2tfl.verify(source, path)


def test_whisper_keeps_to_a_language_and_a_task_that_are_set():
    model, extractor = models.whisper()
    model.generation_config.language, model.generation_config.task = "de", "translate"
    file = converted(model, context=None, processor=SimpleNamespace(feature_extractor=extractor, tokenizer=tokenizer()))
    assert task_in(file_of(file).path).search.prompt[:2] == [[5], [8]]
    assert file.run(sound(1))["text"] == heard(model, extractor, sound(1))


def test_a_long_recording_is_cut_in_its_pauses(whisper, tmp_path):
    path = whisper[3]
    words = [sound(seconds, seed) for seed, seconds in enumerate((0.8, 0.7, 0.5))]
    recording = np.concatenate([words[0], pause := np.zeros(2400, np.float32), words[1], pause, words[2]])
    parts = [part["samples"][0] for part in task_in(path).parts(recording)]
    for part, word in zip(parts, words, strict=True):
        np.testing.assert_array_equal(part[abs(part) > 1e-10], word)
    soundfile.write(tmp_path / "long.wav", recording, 16000, "FLOAT")
    file = torch2tfl.load(path)
    whole, first = file.run(tmp_path / "long.wav")["text"], file.run(words[0])["text"]
    assert whole.startswith(f"{first} ")


def test_moonshine_takes_any_length_and_a_step_does_not_copy_its_cache(tmp_path):
    model, extractor = models.moonshine()
    file = torch2tfl.convert(saved(tmp_path, model, extractor), task=Task("auto", context=12))
    for seconds in (0.25, 1.3):
        assert file.run(sound(seconds))["text"] == heard(model, extractor, sound(seconds), 12) != ""
    assert readers_of_the_cache(file) == {"MUL"}


@pytest.mark.parametrize("decoder", ["TrOCR", "GPT2"])
def test_pictures_are_read_as_generate_does(decoder, tmp_path):
    model, processor = models.reader(decoder)
    source = saved(tmp_path, model, processor)
    file = torch2tfl.convert(source, task=Task("auto", context=12))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8))
    assert file.run(picture)["text"] == written(model, processor(picture, return_tensors="pt"), 12) != ""
    assert readers_of_the_cache(file) == {"MUL"}
    assert torch2tfl.verify(source, file)


def test_the_documented_loop_takes_text(tmp_path):
    model = text_model("Bart")
    model.generation_config.update(forced_bos_token_id=12, forced_eos_token_id=None)
    converted(model).save(tmp_path / "app.tflite")
    ids = np.int32([tokenizer()(TEXTS[0]).input_ids])
    assert documented_loop()(str(tmp_path / "app.tflite"), ids=ids) == rewritten(model, TEXTS[0], 16)


@pytest.mark.parametrize("mode", ["dynamic-int8", "int8"])
def test_calibration_reaches_both_signatures(mode):
    model = text_model("Bart", init_std=0.1)
    file = converted(model, quantize=mode, calibration=TEXTS * 2)
    report = torch2tfl.verify(model, file, calibration=TEXTS)
    assert report and report.real_inputs == 3 and report.generation.kl_divergence < 0.02


def test_a_quantized_file_is_told_from_other_weights():
    file, other = converted(text_model("Bart", init_std=0.1), quantize="dynamic-int8"), text_model("Bart", init_std=0.1)
    torch.nn.init.normal_(other.model.decoder.layers[1].fc2.weight, std=0.5)
    assert not torch2tfl.verify(other, file)


def test_an_adapter_is_merged():
    plain = rewritten(text_model("T5"), TEXTS[0], 16)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(text_model("T5"), config).eval()
    assert converted(model).run(text=TEXTS[0])["text"] == rewritten(model, TEXTS[0], 16) != plain


def test_settings_that_run_leaves_out_get_a_notice():
    model = text_model("Bart")
    model.generation_config.update(num_beams=4, exponential_decay_length_penalty=(2, 1.5))
    with pytest.warns(UserWarning) as notices:
        converted(model)
    texts = " ".join(str(one.message) for one in notices)
    assert "searches 4 beams" in texts and "exponential_decay_length_penalty" in texts


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Task("text-to-text"), "needs the model's tokenizer"),
        (Task("text-to-text", processor=tokenizer(), context=65), "has positions for 64"),
        (Task("image-to-text"), "generate text from a picture, and BartForConditionalGeneration is not one"),
        (Task("speech-to-text"), "is neither"),
    ],
)
def test_refusals(task, message):
    with pytest.raises(ConversionError, match=message):
        torch2tfl.convert(text_model("Bart"), task=task)
