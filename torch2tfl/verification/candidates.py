"""Trying out a file that automatic quantization might choose."""

from collections.abc import Mapping, Sequence

from torch2tfl.capture import Arguments, Exportable
from torch2tfl.errors import Problem
from torch2tfl.fileformat.reader import read_file
from torch2tfl.results import TryOut
from torch2tfl.runtime import ModelFile, Session
from torch2tfl.targets import Consequence, Runtime
from torch2tfl.verification.answers import Grade, graded
from torch2tfl.verification.job import Background


def try_out(
    file: ModelFile,
    runtimes: Sequence[Runtime],
    sources: Mapping[str, Exportable],
    arguments: Arguments,
    known: Background,
) -> TryOut:
    """It has one signature, and is removed afterwards. It is sound if its task passes it without a warning."""
    try:
        ((key, signature),) = file.signatures.items()
        written, binding = read_file(file.path), (one for one in runtimes if one.consequence is not Consequence.ADVICE)
        rejected = sum(len(one.verdict(written, lambda _, hint: Problem("", hint)).rejected) for one in binding)
        session = Session(file.path, threads=1, kernels=file.kernels)
        names = [spec.name for spec in signature.inputs]
        signature.run(session, dict(zip(names, known.samples[key][0], strict=True)))
        seconds = session.seconds_per_call(signature.entry)
        session.close()
        grade = graded(known.exam, sources, arguments, file, file.signatures, 0) if known.exam else Grade()
        sound = bool(grade.report and grade.report.decisive and not (grade.failures or grade.notices))
        return TryOut(file.path.stat().st_size, seconds and round(1e3 * seconds, 4), rejected, grade.report, sound)
    finally:
        file.remove()
