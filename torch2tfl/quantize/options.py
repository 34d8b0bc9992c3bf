"""What a quantization is asked to do."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real

from torch2tfl.errors import ConversionError

MODES = ("fp16", "dynamic-int8", "dynamic-int4", "int8", "int16x8")
ACTIVATIONS = {"int8": "int8", "int16x8": "int16"}  # the modes that quantize activations, and to which dtype
BOUNDARIES = {"float32": MODES, "int8": ("int8",), "uint8": ("int8",), "int16": ("int16x8",)}  # and their modes


@dataclass(frozen=True)
class Quantization:
    """A mode, with the options that `quantize="int8"` leaves at their defaults.

    `layers` maps globs over module paths to another mode or "float"; the last match wins. `boundary` is the dtype of
    the file's float inputs and outputs. `block_size` is how many 4-bit weights share a scale. `min_snr` is an error
    budget in dB, met by keeping layers at higher precision. With `integer_only`, a float operator is an error.
    """

    mode: str
    _: KW_ONLY
    layers: Mapping[str, str] = field(default_factory=dict)
    boundary: str = "float32"
    block_size: int = 32
    min_snr: float | None = None
    integer_only: bool = False

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ConversionError(f"{self.mode!r} is not a quantization mode. Choose from {', '.join(MODES)}.")
        if not isinstance(self.layers, Mapping) or not all(isinstance(pattern, str) for pattern in self.layers):
            raise ConversionError(
                f"layers must map patterns to modes, such as {{'head': 'float'}}, not {self.layers!r}"
            )
        object.__setattr__(self, "layers", dict(self.layers))
        for pattern, mode in self.layers.items():
            if mode not in (*MODES, "float"):
                raise ConversionError(f"{mode!r}, for '{pattern}', is not one of {', '.join(MODES)} or float")
        if self.boundary not in tuple(BOUNDARIES):
            raise ConversionError(f"the boundary must be one of {', '.join(BOUNDARIES)}, not {self.boundary!r}")
        if self.mode not in BOUNDARIES[self.boundary]:
            raise ConversionError(f"a boundary of {self.boundary} needs the mode {BOUNDARIES[self.boundary][0]}")
        if not isinstance(self.block_size, int) or self.block_size < 1 or self.block_size % 32:
            raise ConversionError(f"the block size must be a multiple of 32, not {self.block_size!r}")
        if self.block_size != 32 and "dynamic-int4" not in self.modes:
            raise ConversionError("a block size has no effect without dynamic-int4")
        if self.min_snr is not None and not (isinstance(self.min_snr, Real) and 0 < self.min_snr < math.inf):
            raise ConversionError(f"the error budget must be a positive number of dB, not {self.min_snr!r}")
        object.__setattr__(self, "min_snr", self.min_snr and float(self.min_snr))
        if self.integer_only and not self.modes <= ACTIVATIONS.keys():
            raise ConversionError("integer-only needs int8 or int16x8, for every layer")

    @property
    def modes(self) -> set[str]:
        return {self.mode, *self.layers.values()}
