"""Verifying a language model: its greedy tokens against those of transformers' `generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from torch2tfl.errors import ConversionError, as_refusal
from torch2tfl.generation.decoding import Decoder
from torch2tfl.options import VerifyOptions
from torch2tfl.pytorch import in_eval_mode, replace_tensors
from torch2tfl.results import Generation, OutputReport, Report
from torch2tfl.runtime import ModelFile
from torch2tfl.verification import snr, tolerance, widened

STEPS = 64  # after a prompt somewhat longer than one prefill
LEAST_PROMPT = 48  # tokens, however short the prefill
LAST_STEPS = 16  # after one that leaves only these of the context
PROSE_STEPS = 32  # of the first prompt itself, in a quantized file
TOLERANCE = 1e-3  # of a float file's logits, as a share of their standard deviation
LEAST_KEPT = 0.5  # of what the model's distributions say beyond their average, in a quantized file
SOUND_DIVERGENCE = 0.15  # nats, which is a sixth more perplexity


@dataclass(frozen=True)
class Pictured:
    """A prompt with a picture: as a decoder that has seen the picture takes it, and as the model does."""

    decoder: Decoder
    tokens: list[int]
    inputs: Mapping[str, Tensor]


def verify_generation(
    model: Any,
    tokenizer: Any,
    file: ModelFile,
    settings: VerifyOptions,
    held_out: Sequence[list[int]] = (),
    *,
    pictured: Pictured | None = None,
) -> Report:
    """The file is fed transformers' tokens, so that one different choice does not spoil the steps after it.

    `held_out` are windows of the user's text that did not calibrate. They take the place of our own prose.
    """
    marks = snr.marks_for(*file.quantized_types, settings)
    decoder = pictured.decoder if pictured else Decoder(file)
    context, first = (
        decoder.context,
        min(max(decoder.prefill * 5 // 4 + 2, min(LEAST_PROMPT, decoder.context // 3)), decoder.context),
    )
    plans = {first: min(STEPS, context - first + 1)}
    plans.setdefault(max(context - LAST_STEPS + 1, first), LAST_STEPS)
    own = [token for window in held_out for token in window]
    prompts = [_repeated(own, n) if own else _prompt(model, tokenizer, n, settings.seed) for n in plans]
    runs = [_generated(model, prompt, steps) for prompt, steps in zip(prompts, plans.values(), strict=True)]
    lengths = list(plans)
    if pictured:
        lengths.append(length := len(pictured.tokens))
        tokens, logits = _generated(model, pictured.tokens, min(STEPS, context - length + 1), pictured.inputs)
        runs.append((pictured.tokens + tokens[length:], logits))
    results: list[Tensor] = []
    for length, (tokens, _) in zip(lengths, runs, strict=True):
        decoder.restart()
        decoder.read(tokens[: length - 1])
        results.append(_logits(decoder, tokens[length - 1 : -1]))
    got, want = torch.cat(results), torch.cat([logits for _, logits in runs])
    if got.shape != want.shape:
        raise ConversionError(f"the file has logits for {got.shape[1]} tokens, and the model for {want.shape[1]}")
    positions = [n - 1 + step for n, logits in zip(lengths, results, strict=True) for step in range(len(logits))]
    agreement = float((got.argmax(1) == want.argmax(1)).double().mean())
    generation = Generation(lengths, len(got), agreement, _divergence(want, got))
    texts = {"the generated text": (got, want)}
    if marks and held_out:
        texts["the held-out text"] = ours, theirs = _on_prose(model, decoder, held_out)
        generation = replace(generation, held_out_kl_divergence=_divergence(theirs, ours))
    elif marks and tokenizer is not None and first > PROSE_STEPS:
        texts["English prose"] = _on_prose(model, decoder, [runs[0][0][:first]])
    one = _roughly(texts, marks) if marks else snr.Judgement(*_exactly(got, want, positions, settings))
    failures, notices = ([text] if text else [] for text in (one.fault, one.doubt))
    return Report([one.report], len(runs), [], failures, notices, marks.least if marks else None, generation=generation)


def _prompt(model: Any, tokenizer: Any, length: int, seed: int) -> list[int]:
    """English from Python's own documentation; or without a tokenizer, random tokens."""
    vocabulary, generator = model.get_input_embeddings().weight.shape[0], torch.Generator().manual_seed(seed + length)
    if tokenizer is not None:
        text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types", "compound")).split())
        start = text.index(". ", int(torch.randint(2000, (), generator=generator))) + 2
        tokens = tokenizer(text[start : start + 16 * length], verbose=False).input_ids
        if tokens and max(tokens) < vocabulary:
            return _repeated(tokens, length)
    return torch.randint(vocabulary, (length,), generator=generator).tolist()


def _repeated(tokens: list[int], length: int) -> list[int]:
    return (tokens * -(-length // len(tokens)))[:length]


def _generated(
    model: Any, prompt: list[int], steps: int, inputs: Mapping[str, Tensor] | None = None
) -> tuple[list[int], Tensor]:
    """Plainly greedy, in float32: no penalty, and no stop. `inputs` take the place of the prompt."""
    with in_eval_mode(model), as_refusal(f"{type(model).__name__}.generate failed"):
        replace_tensors(model, widened, parameters=True)
        model.generation_config = GenerationConfig(
            do_sample=False, max_new_tokens=steps, use_cache=True, output_logits=True, return_dict_in_generate=True
        )
        ids = torch.tensor([prompt])
        result = model.generate(**inputs or {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    return result.sequences[0].tolist(), torch.cat(result.logits)


def _on_prose(model: Any, decoder: Decoder, prompts: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Both sides' logits over each prompt's end. A small model's own text repeats, and is too easy to go on with."""
    with in_eval_mode(model), as_refusal(f"{type(model).__name__} failed"):
        replace_tensors(model, widened, parameters=True)
        want = [model(torch.tensor([one]), use_cache=False).logits[0, -PROSE_STEPS:].clone() for one in prompts]
    got = []
    for prompt in prompts:
        decoder.restart()
        decoder.read(prompt[:-PROSE_STEPS])
        got.append(_logits(decoder, prompt[-PROSE_STEPS:]))
    return torch.cat(got), torch.cat(want)


def _logits(decoder: Decoder, tokens: Sequence[int]) -> Tensor:
    return torch.stack([torch.from_numpy(decoder.logits_after(token)) for token in tokens])


def _exactly(
    got: Tensor, want: Tensor, positions: Sequence[int], settings: VerifyOptions
) -> tuple[OutputReport, str | None]:
    """Logits this close leave the greedy token the same, unless two tie to within rounding."""
    errors = tolerance.errors(got, want)
    atol = TOLERANCE * want.std(1, keepdim=True) if settings.atol is None else settings.atol
    allowed = atol + (tolerance.RTOL if settings.rtol is None else settings.rtol) * want.abs()
    wrong = (~(((got - want).abs() <= allowed) | (got == want))).any(1).nonzero().flatten().tolist()
    figures = errors.absolute, errors.relative, errors.snr_db
    if not wrong:
        return OutputReport("logits", "match", *figures), None
    fault = f"The logits differ at {len(wrong)} of {len(got)} steps, first after position {positions[wrong[0]]}."
    return OutputReport("logits", "mismatch", *figures), fault


def _roughly(texts: Mapping[str, tuple[Tensor, Tensor]], marks: snr.Marks) -> snr.Judgement:
    """A constant added to all logits means nothing, so it is taken off."""
    pairs = [(got - got.mean(1, keepdim=True), want - want.mean(1, keepdim=True)) for got, want in texts.values()]
    one = snr.judged("logits", pairs, list(texts), replace(marks, made_up=True))
    fault, doubt, remedy = one.fault, None, "try --calibration, --layers or a more precise mode."
    for label, (got, want) in texts.items():
        lost, known = _divergence(want, got), _divergence(want, want.softmax(1).mean(0).log().expand_as(want))
        text = f"On {label}, the next-token distributions diverge by {lost:.2g} nats, and a fixed guess by {known:.2g}."
        fault = fault or (None if lost <= (1 - LEAST_KEPT) * known else text)
        if lost > SOUND_DIVERGENCE and marks.warns:
            doubt = f"{text} The file will write worse text: {remedy}"
    if not fault:
        return snr.Judgement(one.report, doubt=doubt)
    advice = f"Either the file has other weights, or quantization has ruined it: {remedy}"
    return snr.Judgement(replace(one.report, status="mismatch"), f"{fault} {advice}")


def _divergence(want: Tensor, got: Tensor) -> float:
    want, got = want.double().log_softmax(1), got.double().log_softmax(1)
    return float((want.exp() * (want - got)).where(want.exp() > 0, 0).sum(1).mean().clamp(min=0).nan_to_num(1e9, 1e9))
