"""What a MODEL argument, --input, --dim, --weights and --model-arg mean.

`arguments` reads the text of them without torch, so that a typing mistake is answered at once. `loading` does the rest.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.sources.calibration import own_calibration
    from torch2tfl.sources.loading import named_source
    from torch2tfl.sources.preparation import to_convert, to_verify
    from torch2tfl.sources.real_data import divided
else:
    __getattr__ = on_first_use(
        __name__,
        calibration=["own_calibration"],
        loading=["named_source"],
        preparation=["to_convert", "to_verify"],
        real_data=["divided"],
    )
