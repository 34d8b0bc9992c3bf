"""The bundle's chat template, in the real LiteRT-LM, against the tokenizer's own in transformers."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from support import runtimes
from support.language_models import TEMPLATE, tiny, tokenizer
from torch2tfl import ConversionError
from torch2tfl.cli import main
from torch2tfl.generation.chat_template import template_of

TURNS = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
# Each does something that fails in the runtime, or gives it another text.
TEMPLATES = {
    "strings": TEMPLATE,
    "tools": "{% if tools is not none %}Use tools.{% endif %}" + TURNS + PROMPT,
    "closing": TURNS + "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}",
    "default": "{% if messages[0].role != 'system' %}<|system|>{{ 'Say \"a.strip()\" {% x %} \\\\ 😀' }}{% endif %}"
    + TURNS
    + PROMPT,
    "methods": "{% for m in messages %}{{ m.role.capitalize() }}, {{ m.get('content', '') }}</s>{% endfor %}Assistant,",
}
CHAT = [("system", " Be brief. "), ("user", "Hello? "), ("assistant", "Yes."), ("user", " Good,\nthanks.")]
CLIENT = """
import json, sys, litert_lm
engine, texts = litert_lm.Engine(sys.argv[1], cache_dir=":nocache"), []
for template, messages in json.load(sys.stdin):
    with engine.create_conversation(chat_template=template, messages=messages[:-1], max_output_tokens=2) as chat:
        texts.append(chat.render_message_to_string(messages[-1]))
        chat.send_message(messages[-1]), chat.send_message("More.")
print(json.dumps(texts))
"""


def test_the_runtime_renders_what_transformers_does(tmp_path):
    python, bundle = runtimes.program("lm"), str(tmp_path / "out.litertlm")
    tiny(num_hidden_layers=1).save_pretrained(tmp_path), tokenizer().save_pretrained(tmp_path)
    words = ["convert", f"hf:{tmp_path}", bundle, "--prefill", "8", "--no-verify"]
    assert CliRunner().invoke(main, words).exit_code == 0
    cases, wanted = [], []
    for original in TEMPLATES.values():
        words = tokenizer(original)
        template = template_of(words)
        for chat in (CHAT, CHAT[1:], CHAT[1:2]):
            messages = [{"role": role, "content": text} for role, text in chat]
            cases.append((template.text, messages))
            want = words.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            wanted.append(want if template.start is None else want.removeprefix("<s>"))
    client = subprocess.run([python, "-c", CLIENT, bundle], input=json.dumps(cases), capture_output=True, text=True)
    assert client.returncode == 0, client.stderr
    assert json.loads(client.stdout) == wanted


@pytest.mark.parametrize(("name", "start", "end"), [("strings", 1, 3), ("tools", None, 3), ("methods", None, 2)])
def test_the_start_and_stop_tokens(name, start, end):
    template = template_of(tokenizer(TEMPLATES[name]))
    assert (template.start, template.end, template.notices) == (start, end, [])


def test_instructions_go_before_the_question_where_there_is_no_system_role():
    words = tokenizer("{% if messages[0].role == 'system' %}{{ raise_exception('No.') }}{% endif %}" + TURNS + PROMPT)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}]
    text = words.apply_chat_template(messages, chat_template=template_of(words).text, tokenize=False)
    assert text == "<|user|>\nBe brief.\n\nHello?"


@pytest.mark.parametrize(
    ("original", "notice"),
    [(None, "no chat template"), (TURNS.replace("m.role", "loop.index") + PROMPT, "later turns")],
)
def test_what_is_not_carried_over_is_said(original, notice):
    assert notice in template_of(tokenizer(original)).notices[0]


@pytest.mark.parametrize("original", ["{{ messages[-1].content }}", "{{ 1 + messages }}", "{% if %}"])
def test_a_template_that_cannot_be_followed_is_refused(original):
    with pytest.raises(ConversionError, match="chat template"):
        template_of(tokenizer(original))
