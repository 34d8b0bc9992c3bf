"""From exported ATen programs to TFL graphs. The rules for each operator are in `decomps/`."""

from torch2tfl.lowering.channels_last import as_graph_takes, transposed_at_boundary, with_channels_last
from torch2tfl.lowering.pixel_inputs import with_exact_pixels
from torch2tfl.lowering.signatures import lower_signatures, weight_bytes
