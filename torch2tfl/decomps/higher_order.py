"""Operators that run nested graphs: branches, loops, and the regions that export leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.tracing import regions
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.errors import Unsupported

Walk = Callable[..., Sequence[Any]]  # lowers a nested module on the given arguments


def lower(op: Any, args: Sequence[Any], walk: Walk) -> Any:
    if op.__name__ not in RULES:
        known = "torch.cond, torch.while_loop, scan and map"
        raise Unsupported(f"Of PyTorch's control flow, {known} convert. Use one of them.")
    return RULES[op.__name__](walk, *args)


def either(condition: Any, then: Walk, otherwise: Walk) -> Sequence[Any]:
    """`then() if condition else otherwise()`, where the condition and the results may be numbers."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    results: list[Any] = []

    def side(way: Walk) -> Callable[[], list[Tensor]]:
        def run() -> list[Tensor]:
            results[:] = way()
            return list(map(_as_tensor, results))

        return run

    return _like(regions.branch(_as_tensor(condition), side(then), side(otherwise)), results)


def rounds(one_round: Walk, start: Sequence[Any], writes: bool) -> Sequence[Any]:
    """As `regions.rounds`, where what is carried may be numbers."""

    def body(*state: Tensor) -> list[Tensor]:
        return list(map(_as_tensor, one_round(*_like(state, start))))

    return _like(regions.rounds(body, list(map(_as_tensor, start)), writes), start)


def _cond(walk: Walk, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Sequence[Any]:
    return either(condition, lambda: walk(then, *operands), lambda: walk(otherwise, *operands))


def _while_loop(walk: Walk, condition: Any, body: Any, carried: Sequence[Any], extra: Sequence[Any]) -> Sequence[Any]:
    def run(module: Any, state: Sequence[Tensor]) -> list[Tensor]:
        results = walk(module, *_like(state, carried), *extra)
        return list(map(_as_tensor, results if isinstance(results, (list, tuple)) else [results]))

    start = list(map(_as_tensor, carried))
    return _like(regions.loop(lambda *s: run(condition, s)[0], lambda *s: run(body, s), start), carried)


def _scan(walk: Walk, step: Any, start: Sequence[Tensor], xs: Sequence[Tensor], extra: Sequence[Any]) -> Sequence[Any]:
    def body(carried: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        results = walk(step, *carried, *rows, *extra)
        return results[: len(start)], results[len(start) :]

    carried, stacked = regions.scan(body, start, xs)
    return [*carried, *stacked]


def _as_tensor(x: Any) -> Tensor:
    dtype = torch.bool if isinstance(x, (bool, torch.SymBool)) else torch.int64
    dtype = torch.float32 if isinstance(x, (float, torch.SymFloat)) else dtype
    return x if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype)


def _like(tensors: Sequence[Tensor], originals: Sequence[Any]) -> list[Any]:
    """Numbers pass through the file's subgraphs as tensors."""
    return [x if isinstance(original, Tensor) else item(x) for x, original in zip(tensors, originals, strict=True)]


RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda walk, step, xs, extra: _scan(walk, step, [], xs, extra),
    "wrap_with_set_grad_enabled": lambda walk, _enabled, *call: walk(*call),
    "wrap_with_autocast": lambda walk, _device, _dtype, _enabled, _cache, *call: walk(*call),
}
