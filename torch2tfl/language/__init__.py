"""Causal language models from transformers, as files that prefill and decode. Importing this loads no torch."""

BUNDLE_SUFFIX = ".litertlm"
CONTEXT, PREFILL = 2048, 128  # tokens, unless the user or the model says otherwise
DECODE, PREFILL_PREFIX = "decode", "prefill_"  # the names of the signatures, as LiteRT-LM wants them
CACHE_PREFIX = "kv_cache_"
