"""A chat template for LiteRT-LM, learnt from what the tokenizer's own template writes round sample messages.

The tokenizer's own seldom works there. The runtime has another dialect of Jinja, gives each message's content as a
list of parts, always defines `tools`, and demands that a new message only adds to the text so far.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch2tfl.errors import ConversionError

PICTURE = "<<torch2tfl:picture>>"  # where the runtime puts one. Unlike the model's own placeholder, no user types it.
_MARK = "Sample"
_ALONE, _INSTRUCTED, _LONG = ("user",), ("system", "user"), ("user", "assistant", "user", "assistant", "user")
_BODY = """
{%- set last = namespace(role='') -%}
{%- for message in messages -%}
  {%- set role = 'assistant' if message.role == 'model' else message.role -%}
  {%- set role = role if role in ['system', 'assistant'] else 'user' -%}
  {%- set text -%}
    {%- if message.content is string -%}{{ message.content }}{%- else -%}
      {%- for part in message.content or [] -%}{{ part.text }}{%- endfor -%}
    {%- endif -%}
  {%- endset -%}
  {%- if role == 'assistant' -%}{{ ('' if last.role else opening) ~ answer }}
  {%- elif not last.role -%}{{ system if role == 'system' else opening }}
  {%- elif last.role == 'assistant' -%}{{ next_turn }}
  {%- elif last.role == 'system' and role == 'user' -%}{{ after_system }}
  {%- else -%}{{ '\\n\\n' }}
  {%- endif -%}
  {{- text | trim if role in trimmed else text -}}
  {{- end if role == 'assistant' else '' -}}
  {%- set last.role = role -%}
{%- endfor -%}
{{- prompt if add_generation_prompt else '' -}}
"""
# In a template for pictures, these replace the body's lines for a message's parts, and for its trimmed text.
_FOR_PICTURES = {
    "{{ part.text }}": "{{ picture if part.type == 'image' else part.text | trim if role in trimmed else part.text }}",
    "  {%- if role == 'assistant' -%}": """\
  {%- set shows = message.content and message.content is not string and message.content[0].type == 'image' -%}
  {%- if shows and last.role != 'user' -%}
    {{- opening_picture if not last.role else next_picture if last.role == 'assistant' else system_picture -}}
  {%- elif role == 'assistant' -%}""",
    "role in trimmed else text": "role in trimmed and message.content is string else text",
}

Render = Callable[[list[dict[str, Any]]], str]


@dataclass(frozen=True)
class PictureFrame:
    """The text of a picture, round `PICTURE`; and what a turn's opening loses if a picture comes first."""

    text: str
    dropped: str


def picture_frame(prompts: Any, prompt: str, placeholders: str, question: str) -> PictureFrame:
    """From a prompt of `Prompts`, with the question after a picture."""
    (opening, _), _ = _around(prompts.rendered, _ALONE)
    before, _, rest = prompt.partition(placeholders)
    if question not in rest:
        raise ConversionError("the processor's chat template does not keep a picture before its question")
    shared = max(n for n in range(len(opening) + 1) if before.startswith(opening[:n]))
    return PictureFrame(before[shared:] + PICTURE + rest.partition(question)[0], opening[shared:])


@dataclass(frozen=True)
class Template:
    """The runtime itself puts the token `start` first. `end` closes an answer."""

    text: str
    start: int | None
    end: int | None
    notices: list[str]


def template_of(tokenizer: Any, prompts: Any = None, frame: PictureFrame | None = None) -> Template:
    """A model that reads pictures has `Prompts`, whose template counts instead, and a frame."""
    render = prompts.rendered if prompts else _by(tokenizer)
    start = tokenizer.bos_token_id if tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id] else None
    if not (prompts or tokenizer.chat_template):
        notice = "The tokenizer has no chat template, so the model will continue what it is sent."
        pieces = dict.fromkeys(("opening", "system", "after_system", "answer", "end", "next_turn", "prompt"), "")
        return Template(_text(pieces, []), start, None, [notice])
    (opening, prompt), trimmed = _around(render, _ALONE)
    (_, answer, between, *_), also_trimmed = _around(render, _LONG)
    try:
        (system, after_system, _), trimmed = _around(render, _INSTRUCTED)
    except ConversionError:  # it has no such role, so instructions go before the first question
        system, after_system = opening, "\n\n"
    # The model writes the closing token itself, and the runtime feeds it only what comes after.
    specials = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    closing = next((token for token in specials if between.lstrip().startswith(token)), "")
    cut = between.index(closing) + len(closing)
    if start is not None and not (opening.startswith(tokenizer.bos_token) and system.startswith(tokenizer.bos_token)):
        start = None
    first = "" if start is None else tokenizer.bos_token
    pieces = {"opening": opening.removeprefix(first), "system": system.removeprefix(first), "prompt": prompt}
    pieces |= {"after_system": after_system, "answer": answer, "end": between[:cut], "next_turn": between[cut:]}
    if frame:
        turns = {"opening_picture": "opening", "next_picture": "next_turn", "system_picture": "after_system"}
        pieces |= {name: pieces[turn].removesuffix(frame.dropped) for name, turn in turns.items()}
        pieces["picture"] = frame.text
    text = _text(pieces, sorted(trimmed | also_trimmed))
    notices = []
    if first + _rendered(_by(tokenizer, text), _LONG) != _rendered(render, _LONG):
        notices.append("The chat template treats later turns unlike the first. The bundle's treats them all alike.")
    return Template(text, start, specials.get(closing), notices)


def framing_of(tokenizer: Any, prompts: Any = None) -> tuple[list[int], list[str]]:
    """The start token, if there is one; and a chat's text before its first message, after a question and an answer."""
    template = template_of(tokenizer, prompts)
    start = [] if template.start is None else [template.start]
    if not (prompts or tokenizer.chat_template):
        return start, ["", "\n"]
    return start, re.split(rf"\t?{_MARK}\d\t?", _rendered(_by(tokenizer, template.text), _LONG))[:3]


def _by(tokenizer: Any, template: str | None = None) -> Render:
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    return lambda messages: tokenizer.apply_chat_template(messages, **options)


def _rendered(render: Render, roles: tuple[str, ...]) -> str:
    from jinja2 import TemplateError

    messages = [{"role": role, "content": f"\t{_MARK}{i}\t"} for i, role in enumerate(roles)]
    try:
        return render(messages)
    except (TemplateError, TypeError, ValueError) as error:
        raise ConversionError(f"the tokenizer's chat template fails on a plain chat: {error}") from error


def _around(render: Render, roles: tuple[str, ...]) -> tuple[list[str], set[str]]:
    """The texts before, between and after the messages; and the roles whose white space is trimmed."""
    parts = re.split(rf"(\t?{_MARK}\d\t?)", _rendered(render, roles))
    if [mark.strip() for mark in parts[1::2]] != [f"{_MARK}{i}" for i in range(len(roles))]:
        raise ConversionError("the tokenizer's chat template does not give each message once, and in order")
    return parts[::2], {role for role, mark in zip(roles, parts[1::2], strict=True) if mark.count("\t") < 2}


def _text(pieces: dict[str, str], trimmed: list[str]) -> str:
    """The runtime rewrites what looks like a Python call or a tag, within strings too, so these hold none."""
    literals = {name: json.dumps(x, ensure_ascii=False) for name, x in (pieces | {"trimmed": trimmed}).items()}
    escapes = str.maketrans({"(": r"\u0028", "%": r"\u0025"})
    body = _BODY.strip()
    for old, new in _FOR_PICTURES.items() if "picture" in pieces else ():
        body = body.replace(old, new)
    return "".join(f"{{%- set {name} = {x.translate(escapes)} -%}}\n" for name, x in literals.items()) + body
