"""A tokenizer's chat template, in the form that LiteRT-LM can render."""

import json
import re
from dataclasses import dataclass
from typing import Any

# LiteRT-LM gives each message's content as a list of parts, where most templates expect a string.
_FLATTEN = """\
{%- set flat = namespace(messages=[], text='') -%}
{%- for message in messages -%}
  {%- if message.content is string or message.content is not iterable or message.content is mapping -%}
    {%- set flat.messages = flat.messages + [message] -%}
  {%- else -%}
    {%- set flat.text = '' -%}
    {%- for part in message.content -%}
      {%- set flat.text = flat.text ~ (part.text if part.text is defined else part | tojson) -%}
    {%- endfor -%}
    {%- set flat.messages = flat.messages + [dict(message, content=flat.text)] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = flat.messages -%}
"""
_PLAIN = "{% for message in messages %}{{ message.content }}{% endfor %}"
_ANSWER = "Fine."
_CHAT = [("user", "How are you?"), ("assistant", _ANSWER), ("user", "Good.")]


@dataclass(frozen=True)
class Template:
    """The runtime itself puts `start` before the first message."""

    text: str
    start: int | None
    end_of_turn: int | None
    notices: list[str]


def template_of(tokenizer: Any) -> Template:
    bos = tokenizer.bos_token_id
    if not tokenizer.chat_template:
        notice = "The tokenizer has no chat template, so the model will continue what it is sent."
        return Template(_FLATTEN + _PLAIN, bos if tokenizer("a").input_ids[:1] == [bos] else None, None, [notice])
    original = _rendered(tokenizer, _CHAT)
    names = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
    text = _portable(tokenizer.get_chat_template())
    opened = bos is not None and original.startswith(names["bos_token"]) and "bos_token" in text
    settings = (names | {"bos_token": ""} if opened else names).items()
    text = "".join(f"{{%- set {name} = {_literal(value)} %}}" for name, value in settings) + _FLATTEN.strip() + text
    notices = []
    if (names["bos_token"] if opened else "") + _rendered(tokenizer, _CHAT, text) != original:
        notices.append("In LiteRT-LM the chat template gives the start token once only, before the first message.")
    after = tokenizer(original.rpartition(_ANSWER)[2].lstrip(), add_special_tokens=False).input_ids[:1]
    special = after and getattr(tokenizer.added_tokens_decoder.get(after[0]), "special", False)
    return Template(text, bos if opened else None, after[0] if special else None, notices)


def _rendered(tokenizer: Any, chat: list[tuple[str, str]], template: str | None = None) -> str:
    """With the tokenizer's own template, or with ours and as the runtime would."""
    messages = [{"role": role, "content": [{"type": "text", "text": x}] if template else x} for role, x in chat]
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)


def _portable(text: str) -> str:
    """The runtime's Jinja has no `generation` blocks, and no method `get`."""
    text = re.sub(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}", r"{%\1 set _ = none \2%}", text)
    return re.sub(r"""\.get\(\s*('[^']*'|"[^"]*")\s*\)""", r"[\1]", text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
