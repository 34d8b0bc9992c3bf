"""The one form in which every runtime lists its kernels, and the checks that hold an operator to its row."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch2tfl.fileformat.reader import Operator, Tensor
from torch2tfl.ops.roles import operand
from torch2tfl.targets.limits import Finding

UNLIMITED = 2**31
# A small q, u or s stands for integers that have a scale. With a capital, they need none.
_FLOATS = {"f": "float32", "h": "float16", "g": "bfloat16"}
_DTYPES = _FLOATS | {"i": "int32", "l": "int64", "v": "uint16", "w": "uint32", "b": "bool"}
_QUANTIZED = {"q": "int8", "u": "uint8", "s": "int16"}
_LETTERS = {dtype: letter for letter, dtype in (_DTYPES | _QUANTIZED).items()}


@dataclass(frozen=True)
class Kernel:
    """A row. Positions are those of the operator's inputs in the file."""

    dtypes: str | None = None  # of its data, in the letters above. None if any will do.
    results: str | None = None
    version: int = UNLIMITED  # the newest
    rank: int = UNLIMITED
    broadcast_rank: int = UNLIMITED  # for inputs of different shapes
    constants: tuple[int, ...] = ()  # the inputs that it reads as the file is loaded
    int32: tuple[int, ...] = ()  # the positions, sizes and axes that it takes in no other dtype
    arena: tuple[int, int] = (0, 0)  # the bytes that each use keeps on a microcontroller: options, and working record


Kernels = Mapping[str, Kernel]
Check = Callable[[Operator, Kernel], str | None]  # why the kernel does not take the operator, if it does not


def row(names: str | Iterable[str], dtypes: str | None = None, **facts: Any) -> tuple[Iterable[str], dict[str, Any]]:
    """Some fields of `Kernel`, for these operators."""
    return names.split() if isinstance(names, str) else names, facts | ({"dtypes": dtypes} if dtypes else {})


def table(
    *rows: tuple[Iterable[str], dict[str, Any]], base: Kernels | None = None, default: Kernel | None = None
) -> Kernels:
    """A later row adds to what earlier ones, or `base`, say of an operator."""
    kernels = dict(base or {})
    for names, facts in rows:
        kernels |= {name: replace(kernels.get(name) or default or Kernel(), **facts) for name in names}
    return kernels


def letters(dtypes: Iterable[str]) -> str:
    return "".join(_LETTERS[name].upper() if name in _QUANTIZED.values() else _LETTERS[name] for name in dtypes)


def takes(dtypes: str | None, dtype: str, quantized: bool = False) -> bool:
    letter = _LETTERS.get(dtype, "?")
    needs_scale = letter in _QUANTIZED and not quantized
    return dtypes is None or letter.upper() in dtypes or (letter in dtypes and not needs_scale)


def objection(
    operator: Operator, kernels: Kernels, absent: Callable[[Operator], str | None], *checks: Check
) -> str | None:
    """The first reason that any of the checks gives."""
    if (kernel := kernels.get(operator.name)) is None:
        return absent(operator)
    return next(filter(None, (check(operator, kernel) for check in checks)), None)


def findings(operators: Iterable[Operator], reason: Callable[[Operator], str | None]) -> Iterator[Finding]:
    return (Finding(operator, text) for operator in operators if (text := reason(operator)))


def untaken(operator: Operator, kernel: Kernel) -> Tensor | None:
    """Its data, or a result, if that has a dtype which the kernel lacks."""
    pairs = [(operand(operator), kernel.dtypes), *((y, kernel.results) for y in operator.outputs)]
    return next((x for x, dtypes in pairs if x and not takes(dtypes, x.dtype, x.quantized)), None)


def not_int32(operator: Operator, kernel: Kernel) -> Tensor | None:
    return next((x for x in map(operator.input, kernel.int32) if x and x.dtype != "int32"), None)


def rank_of(operator: Operator) -> int:
    return max((x.ndim for x in (*operator.inputs, *operator.outputs) if x), default=0)


def rank_check(reason: str) -> Check:
    """`reason` may name {name}, {most} and {rank}."""
    return lambda operator, kernel: _beyond(reason, operator, "rank", rank_of(operator), kernel.rank)


def version_check(reason: str) -> Check:
    """`reason` may name {name}, {most} and {version}."""
    return lambda operator, kernel: _beyond(reason, operator, "version", operator.version, kernel.version)


def _beyond(reason: str, operator: Operator, what: str, value: int, most: int) -> str | None:
    return reason.format(name=operator.name, most=most, **{what: value}) if value > most else None
