"""Verifying a vision-language model: on text, as any language model, and on a question about a picture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError
from torch2tfl.generation.decoding import Decoder
from torch2tfl.generation.embedding import picture_shape
from torch2tfl.generation.verification import Pictured, verify_generation
from torch2tfl.options import VerifyOptions
from torch2tfl.results import OutputReport, Report
from torch2tfl.runtime import ModelFile
from torch2tfl.verification import snr, tolerance

FEATURES = "picture features"
TOLERANCE = 1e-3  # of a float file's features, as a share of their standard deviation


@dataclass(frozen=True)
class Question:
    """The model's arguments, which of their tokens stand for the picture, and the encoder's input and output."""

    inputs: Mapping[str, Tensor]
    is_picture: Tensor
    pixels: Tensor
    features: Tensor


def verify_with_picture(
    model: Any,
    tokenizer: Any,
    question: Question,
    file: ModelFile,
    settings: VerifyOptions,
    held_out: Sequence[list[int]],
) -> Report:
    """The features are judged too, as an answer's logits may say little of the picture."""
    decoder, tokens = Decoder(file), question.inputs["input_ids"][0].clone()
    embeddings = decoder.embeddings
    if (
        not embeddings
        or picture_shape(embeddings.encoder) != question.pixels.shape[1:]
        or len(tokens) > decoder.context
    ):
        raise ConversionError(f"the file does not take the pictures of {type(model).__name__}")
    seen = embeddings.see(question.pixels.numpy())
    got, want = torch.from_numpy(embeddings(seen)), question.features
    if got.shape != want.shape:
        raise ConversionError(f"the file's picture features are {list(got.shape)}, and the model's {list(want.shape)}")
    tokens[question.is_picture] = torch.tensor(seen)
    pictured = Pictured(decoder, tokens.tolist(), question.inputs)
    report = verify_generation(model, tokenizer, file, settings, held_out, pictured=pictured)
    marks = snr.marks_for(*embeddings.encoder.quantized_types, settings)
    one = snr.judged(FEATURES, [(got, want)], ["a drawing"], marks) if marks else _exactly(got, want, settings)
    failures, notices = ([text] if text else [] for text in (one.fault, one.doubt))
    outputs = [*report.outputs, one.report]
    return replace(report, outputs=outputs, failures=failures + report.failures, notices=report.notices + notices)


def _exactly(got: Tensor, want: Tensor, settings: VerifyOptions) -> snr.Judgement:
    errors = tolerance.errors(got, want)
    atol = TOLERANCE * float(want.std()) if settings.atol is None else settings.atol
    agrees = torch.allclose(got, want, tolerance.RTOL if settings.rtol is None else settings.rtol, atol)
    report = OutputReport(FEATURES, "match" if agrees else "mismatch", errors.absolute, errors.relative, errors.snr_db)
    return snr.Judgement(report, None if agrees else f"The {FEATURES} differ by up to {errors.absolute:.2g}.")
