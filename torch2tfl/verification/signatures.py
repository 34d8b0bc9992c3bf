"""Verifying each signature of a file, in the state that the others leave."""

import dataclasses
from collections.abc import Mapping
from typing import cast

import torch
from torch.export import ExportedProgram

from torch2tfl.capture import Exportable, example_tensors, name_of, rejection
from torch2tfl.errors import ConversionError
from torch2tfl.fileformat.metadata import DEFAULT_SIGNATURE
from torch2tfl.options import VerifyOptions
from torch2tfl.pytorch import in_eval_mode, replace_tensors
from torch2tfl.results import Report, Ways
from torch2tfl.runtime import ModelFile, Runner, Session
from torch2tfl.verification.answers import Grade, graded
from torch2tfl.verification.job import Background, Job, Pairing
from torch2tfl.verification.reference import Arguments, ModelError, Reference, widened
from torch2tfl.verification.verifier import verify_signature

_ALIKE = "PyTorch's answers to these samples are too alike to vouch for the file, so the ratios decide."


def matched(sources: Mapping[str, Exportable], file: ModelFile) -> dict[str, Runner]:
    """The file's signature for each source."""
    if list(sources) == [DEFAULT_SIGNATURE]:
        return {DEFAULT_SIGNATURE: file.signatures[file.default_signature]}
    if missing := [key for key in sources if key not in file.signatures]:
        raise ConversionError(f"the file has no signature {missing[0]}. It has: {', '.join(file.signatures)}")
    return {key: file.signatures[key] for key in sources}


def verify_signatures(
    sources: Mapping[str, Exportable],
    arguments: Arguments,
    file: ModelFile,
    settings: VerifyOptions,
    known: Background,
    pairing: Pairing | None = None,
) -> Report:
    signatures = matched(sources, file)
    grade = graded(known.exam, sources, arguments, file, signatures, settings.seed) if known.exam else Grade()
    task = grade.report
    is_by_marks = settings.min_snr is None and any(file.quantized_types)
    if task and not (grade.failures or is_by_marks):
        task = dataclasses.replace(task, decisive=False)  # the user's own bar holds too, and so do float tolerances
    passes = bool(task and task.decisive and not grade.failures)

    def job(key: str) -> Job:
        given = sources[key], file, signatures[key], settings, known.samples.get(key, ()), arguments
        spare = known.spare_samples.get(key, ())
        return Job(*given, spare_samples=spare, origins=known.origins, pairing=pairing, answers_pass=passes)

    jobs = {key: job(key) for key in sources}
    if len(jobs) == 1:
        report = verify_signature(*jobs.values())
    else:
        report = _merged({key: _after_the_others(key, jobs) for key in jobs})
    others = [key for key, one in file.signatures.items() if one not in signatures.values()]
    notices = grade.notices + report.notices + [f"Signature {key} was not run." for key in others]
    if not report and task and not task.decisive and task.score >= task.least and is_by_marks:
        notices.append(_ALIKE)
    failures = list(dict.fromkeys([*grade.failures[:1], *report.failures, *grade.failures]))
    return dataclasses.replace(report, failures=failures, notices=notices, task=task)


def _after_the_others(key: str, jobs: Mapping[str, Job]) -> Report:
    """Each of the others is called once first, so that whatever state they hand on is tested too."""
    keys, programs = list(jobs), {name: cast(ExportedProgram, job.source) for name, job in jobs.items()}
    before = keys[keys.index(key) + 1 :] + keys[: keys.index(key)]
    feeds = {other: found[0] for other in before if (found := jobs[other].samples or example_tensors(programs[other]))}
    modules = {other: programs[other].module() for other in (*feeds, key)}
    together = torch.nn.ModuleList(modules.values())

    def prelude(session: Session) -> None:
        for other, feed in feeds.items():
            names = [spec.name for spec in jobs[other].signature.inputs]
            jobs[other].signature.run_tensors(session, dict(zip(names, feed, strict=True)))

    with in_eval_mode(together):
        replace_tensors(together, widened, parameters=True)
        for other, feed in feeds.items():
            try:
                Reference(modules[other], programs[other].example_inputs, widened).in_place(feed)
            except ModelError as error:
                raise rejection(error.error, modules[other], name_of(programs[other]), feed) from error
        return verify_signature(dataclasses.replace(jobs[key], module=modules[key], prelude=prelude))


def _merged(reports: Mapping[str, Report]) -> Report:
    items, ones = reports.items(), list(reports.values())
    first = next((report for report in ones if not report), ones[0])
    return dataclasses.replace(
        first,
        outputs=[dataclasses.replace(y, name=f"{key}.{y.name}") for key, report in items for y in report.outputs],
        trials=sum(report.trials for report in ones),
        real_inputs=sum(report.real_inputs for report in ones),
        uneven=any(report.uneven for report in ones),
        ways=Ways.together([report.ways for report in ones if report.ways]),
        sizes=[sizes for report in ones for sizes in report.sizes],
        failures=[f"{key}: {text}" for key, report in items for text in report.failures],
        notices=[f"{key}: {text}" for key, report in items for text in report.notices],
    )
