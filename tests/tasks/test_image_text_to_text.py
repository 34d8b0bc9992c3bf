"""Vision-language models as one bundle, against transformers' answers about the same pictures."""

import copy
import json
import string
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import torch2tfl
from support import runtimes
from support.model_files import folder  # noqa: F401
from support.vision_language_models import answer_of, picture, seer
from torch2tfl import ConversionError, Task
from torch2tfl.cli import main
from torch2tfl.fileformat import associated_files
from torch2tfl.fileformat.reader import read_file
from torch2tfl.generation import chat_of
from torch2tfl.generation.chat_template import PICTURE
from torch2tfl.generation.decoding import Decoder
from torch2tfl.generation.embedding import PARTS, part_of
from torch2tfl.generation.vision_language_model import VisionLanguageModel
from torch2tfl.model import file_of

QUESTION = "what is it?"
WITHOUT_TORCH = """
import sys
from torch2tfl.cli import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "transformers"} & sys.modules.keys()
"""


def task_for(processor, name="auto", context=64):
    return Task(name, processor=processor, context=context, prefill=8)


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    """A saved model with its processor, and its bundle from the command line."""
    (model, processor), place = seer(), tmp_path_factory.mktemp("eyes")
    for part in (model, processor):
        part.save_pretrained(place)
    bundle = place / "eyes.litertlm"
    words = ["convert", f"hf:{place}", str(bundle), "--task", "auto", "--context", "64", "--prefill", "8", "--json"]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == 0, result.output
    return model, processor, bundle, json.loads(result.stdout)


def test_the_file_is_verified_with_a_picture(eyes):
    report = eyes[3]["verification"]
    assert [(one["name"], one["status"]) for one in report["outputs"]] == [
        ("logits", "match"),
        ("picture features", "match"),
    ]
    assert report["generation"]["agreement"] == 1 and "sees it whole, at 32 by 32" in str(eyes[3]["notices"])


@pytest.mark.parametrize("name", ["m.litertlm", "m.tflite"])
def test_both_kinds_of_file_answer_as_transformers_does(eyes, name):
    model, processor, bundle, _ = eyes
    torch2tfl.load(bundle).save(name)
    loaded, images = torch2tfl.load(name), [picture(0), None, picture(1)]
    answers = [loaded.run(image, text=QUESTION, max_tokens=12)["text"] for image in images]
    assert answers == [answer_of(model, processor, QUESTION, image) for image in images] and len(set(answers)) == 3
    assert loaded.run(picture(), max_tokens=12)["text"] == answer_of(
        model, processor, "Describe this picture.", picture()
    )


def test_a_bundle_holds_each_part_once(eyes):
    torch2tfl.load(eyes[2]).save("m.tflite")
    parts = associated_files.read(Path("m.tflite"), ["embedder.tflite", "vision_encoder.tflite"])
    assert [eyes[2].read_bytes().count(part) for part in parts.values()] == [1, 1]


def test_run_asks_each_question_of_each_picture_without_torch(eyes):
    model, processor, bundle, _ = eyes
    for seed in (0, 1):
        picture(seed).save(f"{seed}.png")
    words = ["run", bundle, "0.png", "1.png", "--text", QUESTION, "--text", "why?", "--max-tokens", "12", "--json"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    want = [answer_of(model, processor, text, picture(seed)) for seed in (0, 1) for text in (QUESTION, "why?")]
    assert [one["text"] for one in json.loads(done.stdout)["results"]] == want


def test_run_takes_text_alone(eyes):
    model, processor, bundle, _ = eyes
    for words, typed in ((["--text", QUESTION], ""), ([], QUESTION)):
        result = CliRunner().invoke(main, ["run", str(bundle), *words, "--max-tokens", "12", "--json"], input=typed)
        assert json.loads(result.stdout)["results"][0]["text"] == answer_of(model, processor, QUESTION)


@pytest.mark.parametrize("image", [picture(), None], ids=["picture", "text"])
def test_litert_lm_answers_as_transformers_does(eyes, image):
    model, processor, bundle, _ = eyes
    picture().save("it.png")
    words = ["run", bundle, "--prompt", QUESTION, *["--attachment", "it.png"] * bool(image)]
    client = subprocess.run([runtimes.program("lm", "litert-lm"), *words], capture_output=True, text=True, input="")
    assert client.stdout.startswith(answer_of(model, processor, QUESTION, image, most=20)), client.stderr


def test_verify_tells_another_vision_encoder(eyes):
    model, _, bundle, _ = eyes
    other = copy.deepcopy(model)
    other.name_or_path = str(bundle.parent)
    assert torch2tfl.verify(other, bundle)
    with torch.no_grad():
        other.model.vision_model.post_layernorm.weight.mul_(1.1)
    features, logits = torch2tfl.verify(other, bundle).failures
    assert "picture features differ" in features and "logits differ" in logits


@pytest.mark.parametrize("kind", ["llava", "llava_next"])
def test_other_architectures(kind):
    model, processor = seer(kind)
    converted = torch2tfl.convert(model, task=task_for(processor, context=96))
    assert converted.run(picture(), text=QUESTION, max_tokens=12)["text"] == answer_of(
        model, processor, QUESTION, picture()
    )


def test_a_large_picture_has_features_of_a_fixed_size():
    """LiteRT-LM needs that. The model looks for padding among more pixels than a constant may have."""
    model, processor = seer("smolvlm", side=512)
    with pytest.warns(UserWarning, match="tiles"):
        torch2tfl.convert(model, task=task_for(processor)).save("m.tflite")
    encoder = part_of(file_of("m.tflite"), "vision_encoder")
    assert encoder.signatures["vision_encoder"].entry.outputs[0].shape == (1, 4, 64)
    assert "WHERE" not in {one.name for one in read_file(encoder.path).subgraphs[0].operators}


def test_every_part_is_quantized_and_a_picture_still_suits_the_calibrated_decoder():
    model, processor = seer("llava")
    lines = [" ".join(np.random.default_rng(seed).choice(list(string.ascii_letters), 80)) for seed in range(20)]
    torch2tfl.convert(model, task=task_for(processor), quantize="dynamic-int8", calibration=lines).save("m.tflite")
    file = file_of("m.tflite")
    assert [one.quantized_types[0] for one in (file, *(part_of(file, key) for key in PARTS))] == [{"int8"}] * 3


def test_text_calibrates_the_decoder():
    model, processor = seer("llava")
    lines = [f"what is {word}? it is {word}. " * 6 for word in "abcdefghijklmnopq"]
    options = {"task": task_for(processor), "quantize": "dynamic-int4", "verify": False}
    plain = torch2tfl.convert(model, **options)
    with pytest.warns(UserWarning, match="calibration text has only"):
        tuned = torch2tfl.convert(model, calibration=lines[1:], **options)
    tokens = processor.tokenizer(f"<|user|>. {lines[0]}").input_ids[:48]
    want = model(torch.tensor([tokens])).logits[0, -16:].detach().numpy()

    def error(converted):
        decoder = Decoder(file_of(converted))
        decoder.read(tokens[:-16])
        return np.square([decoder.logits_after(token) for token in tokens[-16:]] - want).mean()

    assert error(tuned) < 0.5 * error(plain)


def test_the_template_puts_pictures_where_the_processor_does():
    model, processor = seer()
    seeing = VisionLanguageModel(model, processor, [0.0] * 3, [1.0] * 3, None, None)
    chat, notices = chat_of(model, processor.tokenizer, seeing.prompts, seeing.frame)
    image, text = {"type": "image"}, {"type": "text", "text": "so "}
    turns = [("system", [text]), ("user", [image, text]), ("assistant", [text]), ("user", [text, image, image])]
    turns += [("assistant", [text]), ("user", [image])]
    for some in (turns, turns[1:]):
        messages = [{"role": role, "content": content} for role, content in some]
        ours = processor.apply_chat_template(messages, chat.template, add_generation_prompt=True)
        theirs = processor.apply_chat_template(messages, add_generation_prompt=True)
        around = "<fake_token_around_image>"
        assert ours == theirs.replace("<image>", f"{around}<global-img>{PICTURE}{around}") and not notices


def test_a_model_that_looks_both_ways_in_a_picture_is_refused_but_for_text():
    model, processor = seer("gemma3")
    with pytest.raises(ConversionError, match=r"attention both ways.*--task text-generation"):
        torch2tfl.convert(model, task=task_for(processor))
    with pytest.warns(UserWarning) as notices:
        assert "decode" in torch2tfl.convert(model, task=task_for(processor, "text-generation")).signatures
    assert any("takes only text" in str(one.message) for one in notices)


def test_refusals():
    model, processor = seer("llava")
    for options, words in [
        ({"task": "auto"}, "needs transformers' processor"),
        ({"task": task_for(processor.tokenizer)}, "needs transformers' processor"),
        ({"task": task_for(processor, context=16)}, "a context of 16 is too short"),
        ({"task": task_for(processor), "quantize": "dynamic-int4", "calibration": [picture()]}, "text"),
        ({"task": task_for(processor), "quantize": "int8", "calibration": ["a cat"]}, "only its weights"),
    ]:
        with pytest.raises(ConversionError, match=words):
            torch2tfl.convert(model, **options)
    processor.chat_template = None
    with pytest.raises(ConversionError, match="no chat template"):
        torch2tfl.convert(model, task=task_for(processor))
