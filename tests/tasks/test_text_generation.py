"""Language models from Python, and chatting with their files."""

import json
import subprocess
import sys

import litert_lm_builder
import peft
import pytest
import torch
from click.testing import CliRunner

import torch2tfl
from support.language_models import answer_of, talker, tiny, tokenizer
from support.model_files import folder  # noqa: F401
from torch2tfl import ConversionError, Task
from torch2tfl.cli import main
from torch2tfl.fileformat import associated_files
from torch2tfl.generation import write_bundle
from torch2tfl.model import file_of
from torch2tfl.options import LanguageOptions
from torch2tfl.tasks import task_in

WORDS = tokenizer()
TASK = Task("text-generation", processor=WORDS, context=96, prefill=16)
WITHOUT_TORCH = """
import sys
from torch2tfl.cli import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def chatty():
    torch.manual_seed(0)
    model = talker()
    return model, torch2tfl.convert(model, task=TASK)


@pytest.mark.parametrize("name", ["m.litertlm", "m.tflite"])
def test_both_kinds_of_file_answer_as_transformers_does(chatty, name):
    model, converted = chatty
    converted.save(name)
    loaded = torch2tfl.load(name)
    for text in ("what is the time?", "hello"):
        assert loaded.run(text=text, max_tokens=10) == {"text": answer_of(model, text), "finished": False}
    assert bytes(loaded) == bytes(converted) and torch2tfl.verify(model, name)
    result = CliRunner().invoke(main, ["run", name, "--text", "hello", "--max-tokens", "10"], catch_exceptions=False)
    assert result.stdout == answer_of(model, "hello") + "\n"


def test_a_bundle_holds_its_tokenizer_once(chatty, folder):  # noqa: F811
    chatty[1].save("m.litertlm")
    assert b'"merges"' in bytes(chatty[1]) and b'"merges"' not in (folder / "m.litertlm").read_bytes()


def test_a_model_that_is_unpacked_from_its_bundle(chatty, folder):  # noqa: F811
    chatty[1].save("m.litertlm")
    litert_lm_builder.unpack("m.litertlm", "parts")
    (path,) = (folder / "parts").glob("*.tflite")
    assert torch2tfl.verify(chatty[0], path)
    with pytest.raises(ConversionError, match="Give the bundle"):
        torch2tfl.load(path).run(text="hello")


def test_a_bundle_whose_model_records_no_task(chatty, folder):  # noqa: F811
    model, converted = chatty
    (folder / "m.tflite").write_bytes(bytes(converted).replace(b"torch2tfl.task", b"torch2tfl.none"))
    assert task_in(folder / "m.tflite") is None and associated_files.sizes(folder / "m.tflite")
    write_bundle(file_of("m.tflite"), task_in(file_of(converted).path).chat, folder / "m.litertlm")
    assert torch2tfl.load("m.litertlm").run(text="hello", max_tokens=10)["text"] == answer_of(model, "hello")
    assert torch2tfl.verify(model, "m.litertlm")


def test_run_chats_turn_by_turn_without_torch(chatty):
    model, converted = chatty
    converted.save("m.litertlm")
    words = [sys.executable, "-c", WITHOUT_TORCH, "run", "m.litertlm", "--max-tokens", "10", "--json"]
    done = subprocess.run(words, input="hello\n\nand then?\n", capture_output=True, text=True, check=True)
    first = answer_of(model, "hello")
    answers = [one["text"] for one in json.loads(done.stdout)["results"]]
    assert answers == [first, answer_of(model, "hello", first, "and then?")]


def test_an_answer_ends_at_a_stop_token_or_with_the_context(chatty):
    model, converted = chatty
    converted.save("m.litertlm")
    result = CliRunner().invoke(main, ["run", "m.litertlm", "--text", "a" * 88], catch_exceptions=False)
    assert result.stdout == answer_of(model, "a" * 88, most=5) + "\n" and "context is full" in result.stderr
    with pytest.raises(ConversionError, match="has 97 tokens, and the file's context holds 96"):
        converted.run(text="a" * 93)
    model = talker()
    whole = answer_of(model, "hello")
    stop = next(letter for letter in whole[1:] if letter != " " and f" {letter}" not in whole and letter != whole[0])
    model.generation_config.eos_token_id = WORDS.convert_tokens_to_ids(stop)
    stopped = torch2tfl.convert(model, task=TASK, verify=False).run(text="hello")
    assert stopped == {"text": whole.partition(stop)[0], "finished": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_is_merged_into_a_copy(dtype):
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny(tie_word_embeddings=True).to(dtype), config)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    converted = torch2tfl.convert(model, task=Task("auto", processor=WORDS, context=40))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert b"lora" not in bytes(converted)
    assert not torch2tfl.verify(model.unload(), converted)


def test_a_model_without_a_tokenizer_converts_and_says_why_it_cannot_chat():
    converted = torch2tfl.convert(tiny(), language=LanguageOptions(context=40), verify=False)
    for use in (lambda: converted.run(text="hello"), lambda: converted.save("m.litertlm")):
        with pytest.raises(ConversionError, match="processor=tokenizer"):
            use()
