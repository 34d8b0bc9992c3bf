"""Lowering several programs as the signatures of one file, so that the state which they share stays shared."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping

from torch import Tensor

from torch2tfl.capture import Captured
from torch2tfl.errors import ConversionError
from torch2tfl.ir import Constant
from torch2tfl.lowering.walk import Lowered, lower, stored_tensors


def lower_signatures(captured: Mapping[str, Captured]) -> dict[str, Lowered]:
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


def weight_bytes(captured: Mapping[str, Captured]) -> int:
    """Of all the programs' tensors as float32, shared ones counting once."""
    tensors = {_identity(x): x for one in captured.values() for x in stored_tensors(one.program).values()}
    return 4 * sum(x.numel() for x in tensors.values())


def _identity(x: Tensor) -> tuple[Hashable, ...]:
    return x.untyped_storage().data_ptr() or id(x), x.storage_offset(), x.shape, x.stride(), x.dtype
