"""From a model to an exported ATen program, with the names and dynamic sizes of what goes in and out."""

from torch2tfl.capture.diagnosis import gist, rejection
from torch2tfl.capture.exportable import (
    Arguments,
    Exportable,
    Exportables,
    as_arguments,
    as_exportable,
    as_exportables,
    example_tensors,
    is_signatures,
    name_of,
    parameter_names,
    title_of,
)
from torch2tfl.capture.program import Captured, capture
from torch2tfl.capture.specialised import Specialised
