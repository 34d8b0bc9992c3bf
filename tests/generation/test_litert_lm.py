"""Bundles in the real LiteRT-LM, against transformers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import torch2tfl
from support import runtimes
from support.language_models import SLIDING, STATEFUL, answer_of, talker, tokenizer
from support.model_files import folder  # noqa: F401
from torch2tfl import Task

CLIENT = """
import json, sys, litert_lm
path, backend, most, *questions = sys.argv[1:]
where = {"backend": getattr(litert_lm.Backend, backend)(), "activation_data_type": litert_lm.ActivationDataType.FLOAT32}
greedy, texts = litert_lm.SamplerConfig(top_k=1), []
with litert_lm.Engine(path, cache_dir=":nocache", **where) as engine:
    for question in questions:
        with engine.create_conversation(max_output_tokens=int(most), sampler_config=greedy) as chat:
            texts.append("".join(part["text"] for part in chat.send_message(question)["content"]))
    json.dump({"answers": texts, "stops": engine.eos_token_ids}, open("answers.json", "w"))
"""
QUESTION = " what is the time, please? "


def assert_chats_alike(model, questions, context, prefill, backend="CPU", most=12):
    """Each question is a new chat in one engine."""
    python, variables = runtimes.program("lm"), dict(os.environ)
    if backend == "GPU":
        variables |= {"VK_ICD_FILENAMES": runtimes.vulkan_driver(), "XDG_RUNTIME_DIR": os.getcwd()}
    task = Task("text-generation", processor=tokenizer(), context=context, prefill=prefill)
    torch2tfl.convert(model, task=task, target=backend.lower(), verify=False).save("m.litertlm")
    words = [python, "-c", CLIENT, "m.litertlm", backend, str(most), *questions]
    client = subprocess.run(words, capture_output=True, text=True, env=variables)
    assert client.returncode == 0, client.stderr
    answers = [answer_of(model, question, most=most) for question in questions]
    assert json.loads(Path("answers.json").read_text()) == {"answers": answers, "stops": [[2], [3]]}
    assert torch2tfl.load("m.litertlm").run(text=questions[0], max_tokens=most)["text"] == answers[0]


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gemma3_text", SLIDING), *STATEFUL])
def test_it_chats_as_transformers_does(kind, changes):
    assert_chats_alike(talker(kind, **changes), [QUESTION * 6, QUESTION, "hello", QUESTION], 600, 40)


def test_the_end_of_the_context_is_usable():
    """The last 72 tokens have no room for a long prefill."""
    assert_chats_alike(talker(), ["a" * 186], 200, 128, most=8)


@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), *STATEFUL[:2]])
def test_the_gpu_keeps_its_cache_over_several_prefills_and_chats(kind, changes):
    assert_chats_alike(talker(kind, **changes), [QUESTION * 5, "hello", QUESTION * 3], 192, 32, "GPU")
