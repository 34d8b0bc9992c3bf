"""`.litertlm` bundles: the model, its tokenizer, its chat template and its stop tokens, for LiteRT-LM."""

import functools
import json
from pathlib import Path
from typing import Any

from torch2tfl.errors import ConversionError, as_refusal, require
from torch2tfl.fileformat import temporary
from torch2tfl.generation.chat_template import template_of
from torch2tfl.generation.decoding import window_of
from torch2tfl.runtime import ModelFile

_builder = functools.partial(require, "litert-lm-builder", "a .litertlm file needs its builder")


class Bundle:
    """All but the converted model. It is made first, so that what is missing shows before the long work."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._builder = _builder()
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConversionError("a bundle needs the model's tokenizer, as a tokenizer.json, and there is none")
        self._tokenizer = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        _keep_leading_spaces(self._tokenizer.get("decoder") or {})
        self._template = template_of(tokenizer)
        self._generation = model.generation_config
        ends = self._generation.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id, self._template.end]
        self._stops = [token for token in dict.fromkeys(ends) if token is not None]
        self.notices = self._template.notices

    def write(self, file: ModelFile, path: Path) -> None:
        with temporary.folder() as folder, path.open("wb") as stream:
            metadata, tokenizer = Path(folder, "metadata.pb"), Path(folder, "tokenizer.json")
            metadata.write_bytes(self._metadata(window_of(file)[1]))
            tokenizer.write_text(json.dumps(self._tokenizer, ensure_ascii=False), encoding="utf-8")
            builder = self._builder.LitertLmFileBuilder()
            builder.add_system_metadata(self._builder.Metadata("Authors", "torch2tfl", self._builder.DType.STRING))
            builder.add_llm_metadata(str(metadata))
            builder.add_hf_tokenizer(str(tokenizer))
            builder.add_tflite_model(str(file.path), self._builder.TfLiteModelType.PREFILL_DECODE)
            builder.build(stream)

    def _metadata(self, context: int) -> bytes:
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        metadata = LlmMetadata(max_num_tokens=context, jinja_prompt_template=self._template.text)
        metadata.llm_model_type.generic_model.SetInParent()
        if self._template.start is not None:
            metadata.start_token.token_ids.ids.append(self._template.start)
        for token in self._stops:
            metadata.stop_tokens.add().token_ids.ids.append(token)
        if (generation := self._generation).do_sample:
            sampler = metadata.sampler_params
            sampler.type, sampler.k, sampler.p = sampler.TOP_P, generation.top_k or 50, generation.top_p or 1.0
            sampler.temperature = generation.temperature or 1.0
        return metadata.SerializeToString()


def model_in(path: Path) -> ModelFile:
    builder = _builder()
    with temporary.folder() as folder:
        with as_refusal(f"{path} is not a whole LiteRT-LM bundle"):
            builder.unpack(str(path), str(folder))
        if not (files := sorted(folder.glob("*prefill_decode*.tflite"))):
            raise ConversionError(f"{path} holds no model that prefills and decodes")
        try:
            return ModelFile.copy_of(files[0])
        except ConversionError as error:
            raise ConversionError(error.summary.replace(str(files[0]), f"the model in {path}")) from error


def _keep_leading_spaces(decoder: dict[str, Any]) -> None:
    """The runtime decodes token by token, so a step that strips a text's first space would join all words."""
    if decoder.get("type") == "Metaspace":
        decoder["prepend_scheme"] = "never"
    if decoder.get("type") == "Strip":
        decoder["start"] = 0
    for step in decoder.get("decoders", ()):
        _keep_leading_spaces(step)
