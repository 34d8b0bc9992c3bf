"""Verifying an encoder-decoder: its logits against the eager model's, and its search against `generate`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.search import DECODE, ENCODE, Arrays, Search, Steps
from torch2tfl.generation.verification import TOLERANCE, _divergence, _exactly, _roughly
from torch2tfl.options import VerifyOptions
from torch2tfl.results import Generation, Report
from torch2tfl.runtime import ModelFile
from torch2tfl.verification import snr

if TYPE_CHECKING:
    from torch2tfl.generation.encoder_decoder import EncoderDecoder, Tensors

GENERATED = 24  # the most tokens of the model's own for one input
LONG = 136  # tokens for the first made-up input of a float file: past the reach of T5's relative positions


def verify_decoding(
    source: EncoderDecoder, file: ModelFile, settings: VerifyOptions, real: Sequence[Tensors]
) -> Report:
    """The file is fed the model's tokens, so that one different choice does not spoil the steps after it.

    A made-up input may get a very short answer, so prose follows that.
    """
    if missing := {ENCODE, DECODE} - file.signatures.keys():
        raise ConversionError(f"the file has no signature {min(missing)}. It has: {', '.join(file.signatures)}")
    marks, search = snr.marks_for(*file.quantized_types, settings), source.search
    if marks and settings.min_snr is None and marks.least < marks.sound:
        # Nearly all logits are of tokens that are never chosen: whisper-tiny in 4 bits has 5 dB, and writes good text.
        # So the ratio only tells other weights, and the distributions tell ruin.
        marks = replace(marks, least=min(marks.least, snr.LEAST_SNR_OF_VARIATION))
    samples = real or source.front.samples[: 1 + settings.trials]
    pairs, lengths, notices = [], [], set()
    for number, sample in enumerate(samples):
        with source.evaluating(), as_refusal(f"{source.name} failed"):
            arguments = source.front.arguments(**sample)
            encoded, short = source.encoded(arguments), min(len(search.prompt) + GENERATED, search.max_length)
            own = source.generated(arguments, encoded, max_length=short)[0][:short]
            count = len(own) if real else min(GENERATED if marks or number else LONG, search.max_length - 1)
            tokens = [*own[:-1], *itertools.islice(itertools.cycle(source.prose), max(count - len(own), 0))]
            want = source.logits(arguments, encoded, torch.tensor([tokens]), use_cache=False)[0]
        ids = arguments.get("input_ids", torch.zeros(0))
        if not _follows(replace(search, max_length=short), own, want, ids.flatten().tolist()):
            notices.add(f"{source.name}.generate does not choose its tokens as `run` does, so their texts will differ.")
        steps = Steps(lambda feed, key: file.signatures[key].run_changed(file.session, feed), _arrays(sample))
        got = torch.stack([torch.from_numpy(steps.logits_after(token, at)) for at, token in enumerate(tokens)])
        if got.shape != want.shape:
            raise ConversionError(f"the file has logits for {got.shape[1]} tokens, and the model for {want.shape[1]}")
        steps.logits_after(tokens[-1], search.max_length - 2)  # the last position must exist
        pairs.append((got, want))
        lengths.append(len(tokens))
    got, want = map(torch.cat, zip(*pairs, strict=True))
    positions = [at for length in lengths for at in range(length)]
    label = "the calibration data" if real else "made-up inputs"
    one = _roughly({label: (got, want)}, marks) if marks else snr.Judgement(*_exactly(got, want, positions, settings))
    generation = Generation(
        [], len(got), float((got.argmax(1) == want.argmax(1)).double().mean()), _divergence(want, got)
    )
    failures, doubts = ([text] if text else [] for text in (one.fault, one.doubt))
    report = Report([one.report], len(samples), [], failures, [*doubts, *notices], marks.least if marks else None)
    return replace(report, generation=generation, real_inputs=len(real))


def _arrays(sample: Tensors) -> Arrays:
    return {name: x.numpy() for name, x in sample.items()}


def _follows(search: Search, tokens: list[int], logits: Tensor, source: list[int]) -> bool:
    """Whether the search gives these tokens, wherever the best two do not tie to within rounding."""
    for at in range(1, len(tokens)):
        scores = search.scores(logits[at - 1].numpy(), tokens[:at], source)
        if scores[tokens[at]] < scores.max() - TOLERANCE * float(logits[at - 1].std()):
            return False
    return len(tokens) == search.max_length or tokens[-1] in search.stop
