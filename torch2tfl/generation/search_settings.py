"""Reading greedy search from transformers' generation config."""

import copy
from collections.abc import Sequence
from typing import Any

from torch2tfl.errors import ConversionError
from torch2tfl.generation.search import Search

USUAL_LENGTH, LONGEST = 256, 512  # of the output, where the model names no length; and unless the user does
LEGACY_LENGTH = 20  # transformers' default, which old checkpoints have saved as if it were their own
# These change greedy text too, each unless it has the value here or None.
_LEFT_OUT = {
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "watermarking_config": None,
    "stop_strings": None,
    "max_time": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "return_timestamps": False,
    "no_speech_threshold": None,
    "logprob_threshold": None,
    "compression_ratio_threshold": None,
}


def greedy_config(model: Any) -> tuple[Any, list[str]]:
    """The model's generation config without what the file leaves out, and notices of that."""
    config, notices = copy.deepcopy(model.generation_config), []
    if (config.num_beams or 1) > 1 or config.do_sample:
        own = "samples its tokens" if config.do_sample else f"searches {config.num_beams} beams"
        notices.append(f"The model {own}. `run` takes the best token each time, so its text may differ.")
    config.do_sample, config.num_beams, config.num_return_sequences = False, 1, 1
    config.use_cache, config.cache_implementation = True, None
    if names := [name for name, idle in _LEFT_OUT.items() if getattr(config, name, None) not in (None, idle)]:
        notices.append(f"`run` does not apply these settings of the generation config: {', '.join(names)}.")
        vars(config).update({name: _LEFT_OUT[name] for name in names})
    return config, notices


def search_of(model: Any, config: Any, begun: Sequence[int], vocabulary: int, context: int | None) -> Search:
    """`begun` are the tokens that the model's own `generate` starts from."""

    def known(tokens: Any) -> list[int]:
        tokens = [tokens] if isinstance(tokens, int) else tokens or ()
        return [int(token) for token in tokens if 0 <= token < vocabulary]

    prompt = [[token] for token in begun[1:]]
    if prompt and _detects_language(model, config):
        prompt[0] = sorted(config.lang_to_id.values())
    if len(begun) == 1 and config.forced_bos_token_id is not None:
        prompt.append([config.forced_bos_token_id])
    stop, biases = known(config.eos_token_id), config.sequence_bias or ()
    biases = [(list(tokens), bias) for tokens, bias in (biases.items() if isinstance(biases, dict) else biases)]
    banned = [tokens for tokens in config.bad_words_ids or () if not (len(tokens) == 1 and tokens[0] in stop)]
    max_length = _length(model, config, len(begun), context)
    if max_length <= len(prompt) + 1:
        raise ConversionError(f"a context of {max_length} leaves no room after the {len(prompt) + 1} tokens that start")
    return Search(
        start=begun[0],
        prompt=prompt,
        stop=stop,
        max_length=max_length,
        min_length=len(begun) + config.min_new_tokens if config.min_new_tokens else config.min_length or 0,
        suppressed=known(config.suppress_tokens) + [tokens[0] for tokens in banned if len(tokens) == 1],
        suppressed_first=known(config.begin_suppress_tokens),
        forced_last=known(config.forced_eos_token_id),
        biases=biases,
        banned=[tokens for tokens in banned if len(tokens) > 1],
        no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
        encoder_no_repeat_ngram_size=config.encoder_no_repeat_ngram_size or 0,
        repetition_penalty=config.repetition_penalty or 1.0,
        encoder_repetition_penalty=config.encoder_repetition_penalty or 1.0,
    )


def _detects_language(model: Any, config: Any) -> bool:
    """A model that has tokens for languages picks the one after the start itself, unless that is set."""
    if not getattr(config, "lang_to_id", None) or getattr(config, "language", None):
        return False
    forced = getattr(config, "forced_decoder_ids", None) or getattr(model.config, "forced_decoder_ids", None)
    return bool(getattr(config, "task", None)) or dict(forced or ()).get(1) is None


def _length(model: Any, config: Any, begun: int, context: int | None) -> int:
    decoder = model.config.get_text_config(decoder=True)
    names = "max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings"
    limit = next((n for name in names if (n := getattr(decoder, name, None) or 0) > 0), 2**31)
    if context and context > limit:
        raise ConversionError(f"a context of {context} is too long: {type(model).__name__} has positions for {limit}")
    own = begun + config.max_new_tokens if config.max_new_tokens else config.max_length
    is_unset = not config.max_new_tokens and own in (None, LEGACY_LENGTH)
    return context or min(USUAL_LENGTH if is_unset else own, LONGEST, limit)
