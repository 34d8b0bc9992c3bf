"""Judging a file that permits float16 arithmetic, which some processors take up and others ignore."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.reader import read_file
from torch2tfl.results import Report
from torch2tfl.runtime import ModelFile
from torch2tfl.runtime.session import COMPILED, FORCED, IN_FLOAT16
from torch2tfl.targets import by_tensor_name
from torch2tfl.targets.float16.limits import FLOAT16
from torch2tfl.verification import snr

ADVICE = (
    "The file permits float16 arithmetic, and was run as a phone would run it: with three digits, no number above "
    "65504, and none under 0.00006 but zero. Rescale the values there, or leave out --fp16-arithmetic."
)
_XNNPACK = "The fault is in XNNPACK, and shows only when that computes in float16. Leave out --fp16-arithmetic."
_MISSED = "In float16 arithmetic, the worst trial has {least:.1f} dB. The budget of {budget:g} dB was met in float32."


def in_each_precision(file: ModelFile, judge: Callable[[ModelFile], Report], budget: float | None = None) -> Report:
    """As this machine runs the file, and then as a phone does. The figures are the phone's."""
    native = judge(file)
    if not file.permits_float16:
        return native
    if rejections := FLOAT16.verdict(read_file(file.path), by_tensor_name).rejections_text():
        return replace(native, failures=[*native.failures, rejections])
    report = replace(judge(file.with_kernels(IN_FLOAT16)), fp16_arithmetic=True)
    if not report:
        failures = [text for text in report.failures if not (native and text == snr.ADVICE)]
        return replace(report, failures=[*failures, ADVICE])
    if not native:
        return native
    if fault := _fault_of_xnnpack(file, judge):
        return replace(report, failures=[fault, _XNNPACK])
    least = min((y.snr_db for y in report.outputs if y.snr_db is not None), default=math.inf)
    missed = [_MISSED.format(least=least, budget=budget)] if budget and least < budget else []
    return replace(report, notices=report.notices + missed)


def _fault_of_xnnpack(file: ModelFile, judge: Callable[[ModelFile], Report]) -> str | None:
    """Some files do not suit CompiledModel in any precision, and then it shows nothing."""

    def failure(kernels: str) -> str | None:
        try:
            return next(iter(judge(file.with_kernels(kernels)).failures), None)
        except ConversionError as error:
            return str(error)

    if any(None in port.shape for one in file.signatures.values() for port in one.entry.outputs):
        return None  # it may write past the end of such an output
    return fault if (fault := failure(FORCED)) and not failure(COMPILED) else None
