"""Causal language models from transformers, as files that prefill and decode, and as bundles for LiteRT-LM.

What is offered here loads without torch. `language_model.py` and what it imports need transformers.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.generation.bundle import bundle_builder, read_bundle, write_bundle
    from torch2tfl.generation.chat import DESCRIBE, Chat, Conversation, chat_of
    from torch2tfl.generation.decoding import generates
    from torch2tfl.generation.embedding import part_name
    from torch2tfl.generation.generator import Generator, WholeModel
else:
    __getattr__ = on_first_use(
        __name__,
        bundle=["bundle_builder", "read_bundle", "write_bundle"],
        chat=["DESCRIBE", "Chat", "Conversation", "chat_of"],
        decoding=["generates"],
        embedding=["part_name"],
        generator=["Generator", "WholeModel"],
    )
