"""Float TFL graph to quantized TFL graph. `stages.py` leads; importing this package loads no torch."""

from torch2tfl.quantize.options import Quantization
from torch2tfl.quantize.summary import Summary

__all__ = ["Quantization", "Summary"]
