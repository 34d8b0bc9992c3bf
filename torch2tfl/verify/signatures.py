"""Verifying each signature of a file, in the state that the others leave."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl import diagnosis, runtime
from torch2tfl.borrowing import borrowed, replace_tensors
from torch2tfl.capture import Source, example_tensors, name_of
from torch2tfl.errors import ConversionError
from torch2tfl.metadata import DEFAULT_SIGNATURE
from torch2tfl.model import Model, Signature
from torch2tfl.verify.judge import judge
from torch2tfl.verify.reference import Reference, widened
from torch2tfl.verify.report import Report, Settings

Real = Mapping[str, Sequence[Sequence[Tensor]]]


def matched(sources: Mapping[str, Source], model: Model) -> dict[str, Signature]:
    """The file's signature for each source."""
    if list(sources) == [DEFAULT_SIGNATURE]:
        return {DEFAULT_SIGNATURE: model._default_signature()}
    if missing := [key for key in sources if key not in model.signatures]:
        raise ConversionError(f"the file has no signature {missing[0]}. It has: {', '.join(model.signatures)}")
    return {key: model.signatures[key] for key in sources}


def judge_signatures(
    sources: Mapping[str, Source], model: Model, args: Any, kwargs: Any, settings: Settings, real: Real
) -> Report:
    signatures = matched(sources, model)
    if len(sources) == 1:
        ((key, source),) = sources.items()
        report = judge(source, signatures[key], args, kwargs, settings, real.get(key, ()))
    else:
        report = _merged({key: _after_the_others(key, sources, signatures, settings, real) for key in sources})
    others = [key for key, one in model.signatures.items() if one not in signatures.values()]
    return dataclasses.replace(report, notices=report.notices + [f"Signature {key} was not run." for key in others])


def _after_the_others(
    key: str, sources: Mapping[str, Any], signatures: Mapping[str, Signature], settings: Settings, real: Real
) -> Report:
    """Each of the others is called once first, so that whatever state they hand on is tested too."""
    keys = list(sources)
    before = keys[keys.index(key) + 1 :] + keys[: keys.index(key)]
    feeds = {other: found[0] for other in before if (found := real.get(other) or example_tensors(sources[other]))}
    modules = {other: sources[other].module() for other in (*feeds, key)}
    together = torch.nn.ModuleList(modules.values())

    def prelude(session: runtime.Session) -> None:
        for other, feed in feeds.items():
            names = [spec.name for spec in signatures[other].inputs]
            signatures[other]._run(session, dict(zip(names, feed, strict=True)))

    with borrowed(together):
        replace_tensors(together, widened, parameters=True)
        for other, feed in feeds.items():
            call = Reference(modules[other], sources[other].example_inputs, widened)
            try:
                call.in_place(feed)
            except Exception as error:
                raise diagnosis.rejection(error, modules[other], name_of(sources[other]), feed) from error
        return judge(sources[key], signatures[key], (), {}, settings, real.get(key, ()), prelude, modules[key])


def _merged(reports: Mapping[str, Report]) -> Report:
    items, ones = reports.items(), list(reports.values())
    first = next((report for report in ones if not report), ones[0])
    return dataclasses.replace(
        first,
        outputs=[dataclasses.replace(y, name=f"{key}.{y.name}") for key, report in items for y in report.outputs],
        trials=sum(report.trials for report in ones),
        sizes=[sizes for report in ones for sizes in report.sizes],
        failures=[f"{key}: {text}" for key, report in items for text in report.failures],
        notices=[f"{key}: {text}" for key, report in items for text in report.notices],
    )
