"""Several programs as the signatures of one file, and the state and weights that they share."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from torch2tfl.capture import Captured, Source, as_source, name_of
from torch2tfl.errors import ConversionError
from torch2tfl.lower import Lowered, lower, stored_tensors
from torch2tfl.metadata import DEFAULT_SIGNATURE
from torch2tfl.ops.graph import Constant, Graph

Sources = Source | Mapping[str, ExportedProgram]


def is_signatures(source: Any) -> bool:
    """A module that is a mapping too is still one model."""
    return isinstance(source, Mapping) and not isinstance(source, nn.Module)


def as_sources(source: Any, has_examples: bool = False) -> dict[str, Source]:
    """Each signature's source, by its name."""
    if not is_signatures(source):
        return {DEFAULT_SIGNATURE: as_source(source)}
    if not source:
        raise ConversionError("the mapping of signatures is empty")
    for key, program in source.items():
        if not isinstance(program, ExportedProgram):
            raise ConversionError(
                f"signature {key!r} is a {type(program).__name__}, not an ExportedProgram. "
                "Give torch.export.export(module, args) for each, or one nn.Module in place of the mapping."
            )
        if not isinstance(key, str) or not re.fullmatch(r"[^\0\ud800-\udfff]+", key):
            raise ConversionError(f"{key!r} cannot name a signature: give some plain text")
    if has_examples:
        raise ConversionError("each signature's example inputs are those that it was exported with. Give no others.")
    return dict(source)


def title_of(sources: Mapping[str, Source]) -> str:
    return " and ".join(dict.fromkeys(map(name_of, sources.values())))


def per_signature(calibration: Any, sources: Mapping[str, Source]) -> dict[str, Any]:
    """Calibration data, which for several signatures is a mapping with the data of each."""
    if hasattr(calibration, "by_signature"):  # from the command line
        calibration = calibration.by_signature(list(sources))
    keyed = isinstance(calibration, Mapping) and calibration.keys() == sources.keys()
    if calibration is None or (len(sources) == 1 and not keyed):
        return dict.fromkeys(sources, calibration)
    if not keyed:
        raise ConversionError(f"the calibration data must be a dict with samples for each of {', '.join(sources)}")
    return {key: calibration[key] for key in sources}


def lower_together(captured: Mapping[str, Captured]) -> dict[str, Lowered]:
    """A tensor that one program changes is state in all that hold it, and they share its first value's constant."""
    lowered = {key: lower(one.program, one.symbols) for key, one in captured.items()}
    if len(lowered) == 1:
        return lowered
    tensors = {key: stored_tensors(one.program) for key, one in captured.items()}
    changed = {_identity(tensors[key][name]): name for key, one in lowered.items() for name in one.state}
    memories = {identity[0]: identity for identity in changed}
    firsts: dict[Hashable, Constant] = {}
    for key, one in lowered.items():
        for name, x in tensors[key].items():
            if (other := memories.get(_identity(x)[0])) and _identity(x) not in changed:
                raise ConversionError(f"{changed[other]} is state, and shares memory with {name} of {key}. Clone one.")
        held = {_identity(x): name for name, x in tensors[key].items() if _identity(x) in changed}
        if missing := [held[identity] for identity in held.keys() - {_identity(tensors[key][n]) for n in one.state}]:
            one = lower(captured[key].program, captured[key].symbols, [*one.state, *sorted(missing)])
        pairs = zip(one.state, one.graph.state, strict=True)
        state = [firsts.setdefault(_identity(tensors[key][name]), first) for name, first in pairs]
        lowered[key] = dataclasses.replace(one, graph=dataclasses.replace(one.graph, state=state))
    taken: Counter[str] = Counter()
    for first in firsts.values():  # the file tells variables apart by name
        taken[first.name] += 1
        first.name += f";{taken[first.name]}" * (taken[first.name] > 1)
    return lowered


def optimise_together(graphs: Mapping[str, Graph], optimise: Callable[[Graph], Graph]) -> dict[str, Graph]:
    """A weight that the signatures would fold different things into counts as tied, and so stays one tensor."""
    results = {key: optimise(graph) for key, graph in graphs.items()}
    if len(graphs) == 1:
        return results
    forms: dict[Hashable, set[Hashable]] = {}
    for key, graph in graphs.items():
        made: dict[str, set[Hashable]] = {}
        for x in results[key].weights():
            made.setdefault(x.name, set()).add(x.lineage)
        for x in graph.weights():
            forms.setdefault(x.lineage, set()).add(frozenset(made.get(x.name, ())))
    for key, graph in graphs.items():
        if tied := [x for x in graph.weights() if len(forms[x.lineage]) > 1]:
            results[key] = optimise(dataclasses.replace(graph, shared=tied))
    return results


def weight_bytes(captured: Mapping[str, Captured]) -> int:
    """Of all the programs' tensors as float32, shared ones counting once."""
    tensors = {_identity(x): x for one in captured.values() for x in stored_tensors(one.program).values()}
    return 4 * sum(x.numel() for x in tensors.values())


def _identity(x: Any) -> tuple[Any, ...]:
    return x.untyped_storage().data_ptr() or id(x), x.storage_offset(), x.shape, x.stride(), x.dtype
