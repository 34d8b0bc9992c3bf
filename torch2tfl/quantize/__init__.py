"""Float TFL graph to quantized TFL graph. `quantizer.py` has the steps in order, and the modes are in `options.py`."""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.quantize.calibration_data import (
        MOST_HELD_OUT,
        Samples,
        held_out,
        per_signature,
        placed_samples,
        stored,
    )
    from torch2tfl.quantize.layers import is_quantized
    from torch2tfl.quantize.quantizer import Host
    from torch2tfl.quantize.signatures import quantize
    from torch2tfl.quantize.stand_in import StandIn, quantize_through
else:
    __getattr__ = on_first_use(
        __name__,
        calibration_data=["MOST_HELD_OUT", "Samples", "held_out", "per_signature", "placed_samples", "stored"],
        layers=["is_quantized"],
        quantizer=["Host"],
        signatures=["quantize"],
        stand_in=["StandIn", "quantize_through"],
    )
