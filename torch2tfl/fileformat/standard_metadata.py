"""TFLite's standard metadata, which MediaPipe Tasks and Android Studio read: records, and their flatbuffer.

The numbers of fields and of enumerations are those of the metadata schema, version 1.5.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import flatbuffers
import numpy as np

KEY = "TFLITE_METADATA"
IDENTIFIER = b"M001"
CONTENTS = ("none", "feature", "image", "bounding box", "audio")
FILE_KINDS = ("unknown", "description", "axis labels", "value labels", "score calibration", "vocabulary", "index")
NORMALIZATION, BERT_TOKENIZER = 1, 4
_RGB, _GREY, _BOUNDARIES = 1, 2, 1


@dataclass(frozen=True)
class Image:
    """NHWC pixels. On an input, a client turns 0 to 255 into `(pixel - mean) / std`."""

    grey: bool = False
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class Mask:
    """An NHWC output with a channel for each class."""


@dataclass(frozen=True)
class Audio:
    sample_rate: int
    channels: int = 1


@dataclass(frozen=True)
class Boxes:
    """Corners, as shares of the picture. `order` says where left, top, right and bottom are along the last axis."""

    order: tuple[int, int, int, int] = (0, 1, 2, 3)


@dataclass(frozen=True)
class TensorMetadata:
    """Clients find some tensors by `name`. `labels` and `value_labels` name files in the zip.

    `labels` has a line for each position on the last axis, and `value_labels` one for each value of the tensor.
    `axes` is the first and last of the axes that the content spans, where that is not plain.
    """

    name: str
    description: str = ""
    content: Image | Mask | Audio | Boxes | None = None
    axes: tuple[int, int] | None = None
    labels: str = ""
    value_labels: str = ""


@dataclass(frozen=True)
class ModelMetadata:
    """`inputs` and `outputs` are those of the file's first signature, in its order.

    `bert_vocabulary` names a file in the zip. `output_groups` lists tensors by name. `custom` holds a client's own
    flatbuffers.
    """

    inputs: Sequence[TensorMetadata]
    outputs: Sequence[TensorMetadata]
    bert_vocabulary: str = ""
    output_groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    custom: Mapping[str, bytes] = field(default_factory=dict)


def encode(metadata: ModelMetadata, name: str, description: str) -> bytes:
    tokenizer = [{0: _Byte(BERT_TOKENIZER), 1: {0: [_file(metadata.bert_vocabulary, "vocabulary")]}}]
    subgraph = {
        2: [_tensor(one, is_input=True) for one in metadata.inputs],
        3: [_tensor(one, is_input=False) for one in metadata.outputs],
        5: tokenizer if metadata.bert_vocabulary else None,
        8: [{0: group, 1: list(names)} for group, names in metadata.output_groups.items()] or None,
        9: [{0: key, 1: data} for key, data in metadata.custom.items()] or None,
    }
    return flatbuffer({0: name, 1: description, 3: [subgraph], 7: _parser_version(metadata)}, IDENTIFIER)


def _parser_version(metadata: ModelMetadata) -> str:
    """The oldest schema that has all the fields in use."""
    has_audio = any(isinstance(one.content, Audio) for one in metadata.inputs)
    needs = {5: metadata.custom, 3: has_audio, 2: metadata.output_groups, 1: metadata.bert_vocabulary}
    return f"1.{max((minor for minor, used in needs.items() if used), default=0)}.0"


class _Byte(int):
    """A field of one byte. A plain `int` takes four."""


Fields = Mapping[int, object]  # a table, by the numbers of its fields


def _file(name: str, kind: str) -> Fields:
    return {0: name, 2: _Byte(FILE_KINDS.index(kind))}


def _tensor(tensor: TensorMetadata, is_input: bool) -> Fields:
    kind, properties = _content(tensor.content)
    content = {0: _Byte(CONTENTS.index(kind)), 1: properties, 2: tensor.axes and dict(enumerate(tensor.axes))}
    named = {"axis labels": tensor.labels, "value labels": tensor.value_labels}
    files = [_file(name, kind) for kind, name in named.items() if name]
    fields: dict[int, object] = {0: tensor.name, 1: tensor.description, 3: content, 6: files or None}
    if is_input and isinstance(image := tensor.content, Image):
        mean, std = (np.array([number], np.float32) for number in (image.mean, image.std))
        fields[4] = [{0: _Byte(NORMALIZATION), 1: {0: mean, 1: std}}]
        fields[5] = {0: (255 - mean) / std, 1: (0 - mean) / std}
    return fields


def _content(content: Image | Mask | Audio | Boxes | None) -> tuple[str, Fields]:
    match content:
        case Image(grey=grey):
            return "image", {0: _Byte(_GREY if grey else _RGB)}
        case Mask():
            return "image", {0: _Byte(_GREY)}
        case Audio(sample_rate=rate, channels=channels):
            return "audio", {0: rate, 1: channels}
        case Boxes(order=order):
            return "bounding box", {0: np.array(order, np.uint32), 1: _Byte(_BOUNDARIES)}
    return "feature", {}


def flatbuffer(root: Fields, identifier: bytes) -> bytes:
    """A field that is None is left out."""
    builder = flatbuffers.Builder()
    builder.Finish(_written(builder, root), identifier)
    return bytes(builder.Output())


def _written(builder: flatbuffers.Builder, value: object) -> int:
    if isinstance(value, str):
        return builder.CreateString(value, errors="replace")
    if isinstance(value, bytes):
        builder.Prep(16, len(value))  # it may be a flatbuffer itself
        return builder.CreateByteVector(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        items = [_written(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    assert isinstance(value, Mapping)
    offsets = {slot: _written(builder, x) for slot, x in value.items() if not isinstance(x, int | None)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, x in value.items():
        if isinstance(x, int):
            (builder.PrependUint8Slot if isinstance(x, _Byte) else builder.PrependInt32Slot)(slot, x, 0)
        elif x is not None:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
    return builder.EndObject()
