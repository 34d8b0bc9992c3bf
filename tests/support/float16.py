"""Running a file as verification does when it permits float16 arithmetic."""

from torch2tfl import Quantization
from torch2tfl.model import file_of
from torch2tfl.runtime.session import IN_FLOAT16

HALF = Quantization("fp16", fp16_arithmetic=True)


def in_float16(model, *calls):
    """The outputs of consecutive calls."""
    file = file_of(model).with_kernels(IN_FLOAT16)
    session, signature = file.new_session(), file.signatures[file.default_signature]
    names = [spec.name for spec in signature.inputs]
    return [list(signature.run_tensors(session, dict(zip(names, call, strict=True))).values()) for call in calls]
