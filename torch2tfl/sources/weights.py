"""--weights: the state dict in a checkpoint that fits the model, loaded strictly."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torch2tfl.errors import ConversionError, WrongUsage, as_refusal, counted, one_line, some
from torch2tfl.pytorch import HalfWeights
from torch2tfl.sources.checkpoints import Entry, entries_of, read_checkpoint

USUAL_NAMES = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class _Candidate:
    """What lies behind one prefix of a checkpoint's names. `found` is by the model's own keys."""

    prefix: str
    found: dict[str, Entry]
    missing: list[str]
    misshapen: list[str]

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    @property
    def is_usual(self) -> bool:
        """Whether it is a whole dict, which is the checkpoint itself or has one of the usual names."""
        whole = all(entry.container == self.prefix for entry in self.found.values())
        return whole and set(self.prefix.split(".")[:-1]) <= set(USUAL_NAMES)

    def equals(self, other: "_Candidate") -> bool:
        pairs = ((entry.value, other.found[key].value) for key, entry in self.found.items() if key in other.found)
        return all(a is b or (torch.is_tensor(a) and torch.is_tensor(b) and torch.equal(a, b)) for a, b in pairs)

    def unused(self, entries: list[Entry]) -> tuple[list[str], list[str]]:
        """Its own tensors that the model has no place for, and those that stand beside it."""
        used, containers = {x.name for x in self.found.values()}, {x.container for x in self.found.values()}
        containers = containers or {self.prefix}
        within = tuple(
            f"{x.name}." for x in self.found.values() if not torch.is_tensor(x.value)
        )  # a layer's extra state
        extra, beside = [], []
        for entry in entries:
            if torch.is_tensor(entry.value) and entry.name not in used and not entry.name.startswith(within):
                is_behind, is_among = entry.name.startswith(self.prefix), entry.container in containers
                if is_behind and is_among:
                    extra.append(entry.name.removeprefix(self.prefix))
                elif is_behind or is_among:
                    beside.append(entry.key if is_among else entry.name)
        return extra, beside


def load_weights(model: nn.Module, path: Path, key: str | None = None) -> list[str]:
    """Returns notices. `key` chooses among several sets of weights."""
    wanted, entries = model.state_dict(keep_vars=True), entries_of(read_checkpoint(path))
    if not any(torch.is_tensor(entry.value) for entry in entries):
        keys = some([entry.key for entry in entries if not entry.container])
        raise ConversionError(f"{path} holds no tensors" + f", only {keys}" * bool(keys))
    candidates = _candidates(wanted, entries)
    if key is not None:
        candidates = _named(candidates, key, path)
    chosen, notices = _choose(candidates, entries, path)
    extra, beside = chosen.unused(entries)
    faults = {"missing": chosen.missing, "extra": extra, "misshapen": chosen.misshapen}
    if lines := [f"  {len(keys)} {fault}: {some(keys)}" for fault, keys in faults.items() if keys]:
        place = f"{path}, under {one_line(chosen.name)}," if chosen.name else path
        raise ConversionError("\n".join([f"the weights in {place} do not fit {type(model).__name__}", "", *lines]))
    with as_refusal(f"cannot load the weights in {path}"):
        state = {own: entry.value for own, entry in chosen.found.items() if not _adopted(wanted[own], entry.value)}
        model.load_state_dict(state, strict=False)
    if beside:
        left = f"{counted(len(beside), 'other tensor')}: {some(beside, 3)}"
        notices.append(
            f"the weights are those under {some([chosen.name or 'their own keys'])}, which leaves out {left}"
        )
    return notices


def _candidates(wanted: Mapping[str, Any], entries: list[Entry]) -> list[_Candidate]:
    own_keys = {_bare(key): key for key in wanted}
    by_prefix: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        name = entry.name
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            own = name[start:] if name[start:] in wanted else own_keys.get(_bare(name[start:]))
            if own and (
                torch.is_tensor(entry.value) or own.endswith("_extra_state") or not torch.is_tensor(wanted[own])
            ):
                by_prefix.setdefault(name[:start], {})[own] = entry
    if not by_prefix:  # the error then shows the keys of the first dict of tensors
        first = next(entry for entry in entries if torch.is_tensor(entry.value))
        by_prefix[first.container] = {}
    return [_Candidate(prefix, found, *_faults(wanted, found)) for prefix, found in by_prefix.items()]


def _faults(wanted: Mapping[str, Any], found: Mapping[str, Entry]) -> tuple[list[str], list[str]]:
    # safetensors keeps one name of a tied weight. Old checkpoints lack batch norm's counter, which inference ignores.
    loaded = {id(wanted[key]) for key in found}
    missing = [key for key in wanted if id(wanted[key]) not in loaded and not key.endswith("num_batches_tracked")]
    return missing, [
        f"{key} is {list(entry.value.shape)} in the file but {list(wanted[key].shape)} in the model"
        for key, entry in found.items()
        if torch.is_tensor(entry.value) and torch.is_tensor(wanted[key]) and entry.value.shape != wanted[key].shape
    ]


def _named(candidates: list[_Candidate], key: str, path: Path) -> list[_Candidate]:
    """By the whole name, or else by any of its parts."""
    key = key.strip(".")
    named = [one for one in candidates if one.name == key and not one.missing]
    if not (named := named or [one for one in candidates if f".{key}." in f".{one.prefix}"]):
        fitting = some([one.name for one in candidates if one.name and not one.missing])
        raise WrongUsage(f"{path} has no weights of this model under {key}" + f". It has: {fitting}" * bool(fitting))
    return named


def _choose(candidates: list[_Candidate], entries: list[Entry], path: Path) -> tuple[_Candidate, list[str]]:
    """Where none fits, the nearest."""
    fitting = [one for one in candidates if not one.missing and not one.misshapen]
    if not fitting:
        return min(candidates, key=lambda one: (len(one.missing), len(one.misshapen), not one.is_usual)), []
    fitting.sort(key=lambda one: (bool(one.unused(entries)[0]), not one.is_usual, _rank(one.name), len(one.name)))
    distinct: list[_Candidate] = []
    for one in fitting:
        distinct += [] if any(map(one.equals, distinct)) else [one]
    chosen = next((one for one in distinct if one.is_usual), distinct[0])
    if not (others := [one.name for one in distinct if one is not chosen]):
        return chosen, []
    hint = f"--weights-key {one_line(others[-1])}"
    if not chosen.is_usual:
        names = some([chosen.name, *others])
        raise WrongUsage(f"{path} holds several sets of weights that fit: {names}. Choose one, as in {hint}")
    return chosen, [
        f"the weights are those under {chosen.name or 'their own keys'}. {some(others)} would fit too: {hint}"
    ]


def _rank(name: str) -> int:
    return (*USUAL_NAMES, first := name.partition(".")[0]).index(first)


def _adopted(own: Any, given: Any) -> bool:
    """Weights that the model keeps in half precision stay so."""
    return isinstance(own, HalfWeights) and torch.is_tensor(given) and own.adopt(given)


def _bare(key: str) -> str:
    """A key without the marks of DataParallel, which wraps a whole model, and torch.compile, which wraps any part."""
    return re.sub(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.", "", key)
