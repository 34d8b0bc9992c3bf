"""`.litertlm` bundles: the model, its tokenizer, its chat template and its stop tokens, for LiteRT-LM."""

import functools
import io
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch2tfl.errors import ConversionError, as_refusal, require
from torch2tfl.fileformat import associated_files, temporary
from torch2tfl.generation.chat import Chat
from torch2tfl.generation.chat_template import PICTURE
from torch2tfl.generation.decoding import window_of
from torch2tfl.generation.embedding import PARTS, VISION_ENCODER, has_parts, part_name, part_of, picture_shape
from torch2tfl.generation.gpu_names import give_gpu_names, give_usual_names
from torch2tfl.runtime import ModelFile

TOKENIZER_FILE = "tokenizer.json"  # in the zip of a bare file. A bundle has a section for it instead.
_IN_SECTIONS = (TOKENIZER_FILE, *map(part_name, PARTS))
_SIZE_BYTES = 8  # before a compressed tokenizer

bundle_builder = functools.partial(require, "litert-lm-builder", "a .litertlm file needs its builder")


def write_bundle(file: ModelFile, chat: Chat, path: Path, gpu: bool = False) -> None:
    library = bundle_builder()
    with temporary.folder() as folder, path.open("wb") as stream:
        metadata, tokenizer, model = (Path(folder, name) for name in ("metadata.pb", TOKENIZER_FILE, "model.tflite"))
        parts = {key: part_of(file, key) for key in PARTS if has_parts(file)}
        metadata.write_bytes(_metadata(chat, window_of(file)[1], parts.get(VISION_ENCODER)).SerializeToString())
        tokenizer.write_text(chat.tokenizer, encoding="utf-8")
        shutil.copyfile(file.path, model)
        _set_sections(model, {TOKENIZER_FILE: b""})  # the task's record names it, so an unpacked model still loads
        if gpu:
            give_gpu_names(model)
        builder = library.LitertLmFileBuilder()
        builder.add_system_metadata(library.Metadata("Authors", "torch2tfl", library.DType.STRING))
        builder.add_llm_metadata(str(metadata))
        builder.add_hf_tokenizer(str(tokenizer))
        builder.add_tflite_model(str(model), library.TfLiteModelType.PREFILL_DECODE)
        for key, part in parts.items():
            builder.add_tflite_model(str(part.path), library.TfLiteModelType[key.upper()])
        builder.build(stream)


def _metadata(chat: Chat, context: int, encoder: ModelFile | None) -> Any:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    metadata = LlmMetadata(max_num_tokens=context, jinja_prompt_template=chat.template)
    generic = metadata.llm_model_type.generic_model
    generic.SetInParent()
    if encoder:
        generic.image_enabled, generic.delimiter_regex, generic.image_token_regex = True, f"({PICTURE})", PICTURE
        generic.image_tensor_height, generic.image_tensor_width, _ = picture_shape(encoder)
    if chat.start is not None:
        metadata.start_token.token_ids.ids.append(chat.start)
    for token in chat.stops:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if chat.sampling:
        sampler = metadata.sampler_params
        sampler.type, sampler.k, sampler.p, sampler.temperature = sampler.TOP_P, *chat.sampling
    return metadata


def read_bundle(path: Path) -> tuple[ModelFile, Chat | None]:
    """Its model, as the bare file that it was made from. Another converter's bundle may give no chat."""
    library = bundle_builder()
    from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType as Kind

    peek, file = library.litertlm_peek, ModelFile()
    with as_refusal(f"{path} is not a whole LiteRT-LM bundle"), path.open("rb") as stream:
        header = peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        found = map(header.Objects, range(header.ObjectsLength()))
        sections = {(one.DataType(), peek.get_model_type(one)): one for one in found}
        if any(one.EndOffset() > path.stat().st_size for one in sections.values()):
            raise EOFError("it is cut short")
        if not (model := sections.get((Kind.TFLiteModel, library.TfLiteModelType.PREFILL_DECODE.value))):
            raise ConversionError(f"{path} holds no model that prefills and decodes")
        with file.path.open("wb") as copy:
            stream.seek(model.BeginOffset())
            shutil.copyfileobj(stream, copy)
            copy.truncate(model.EndOffset() - model.BeginOffset())
        give_usual_names(file.path)
        parts = [sections.get((kind, None)) for kind in (Kind.LlmMetadataProto, Kind.HF_Tokenizer_Zlib)]
        chat = _chat(*(_bytes(stream, one) for one in parts)) if all(parts) else None
        if chat:
            models = {
                key: sections.get((Kind.TFLiteModel, library.TfLiteModelType[key.upper()].value)) for key in PARTS
            }
            files = {part_name(key): _bytes(stream, one) for key, one in models.items() if one}
            _set_sections(file.path, files | {TOKENIZER_FILE: chat.tokenizer.encode()})
    try:
        file.signatures  # noqa: B018 - a damaged model is refused now
    except ConversionError as error:
        raise ConversionError(error.summary.replace(str(file.path), f"the model in {path}")) from error
    return file, chat


def _bytes(stream: BinaryIO, section: Any) -> bytes:
    stream.seek(section.BeginOffset())
    return stream.read(section.EndOffset() - section.BeginOffset())


def _chat(serialized: bytes, tokenizer: bytes) -> Chat:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    metadata = LlmMetadata.FromString(serialized)
    start, sampler = next(iter(metadata.start_token.token_ids.ids), None), metadata.sampler_params
    stops = [one.token_ids.ids[0] for one in metadata.stop_tokens if len(one.token_ids.ids) == 1]
    sampling = (sampler.k, sampler.p, sampler.temperature) if metadata.HasField("sampler_params") else ()
    text = zlib.decompress(tokenizer[_SIZE_BYTES:]).decode()
    return Chat(text, metadata.jinja_prompt_template, start, stops, sampling)


def _set_sections(model: Path, sections: Mapping[str, bytes]) -> None:
    """Writes the zip at the end of the model anew, with only these of the files that a bundle has sections for."""
    files = associated_files.read(model, [name for name in associated_files.sizes(model) if name not in _IN_SECTIONS])
    with model.open("r+b") as stream:
        if associated_files.sizes(model):
            with zipfile.ZipFile(model) as archive:
                stream.truncate(min(member.header_offset for member in archive.infolist()))
        associated_files.append(stream, {**files, **sections})
