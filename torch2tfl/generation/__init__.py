"""Causal language models from transformers, as files that prefill and decode, and as bundles for LiteRT-LM.

`language_model.py` is what the pipeline sees of one. Only that and what it imports need transformers.
"""

from torch2tfl.generation.bundle import Bundle, model_in
from torch2tfl.generation.decoding import generates
