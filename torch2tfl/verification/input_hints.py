"""What a running model shows of its inputs: the table that one indexes, or the statistics that normalise it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.verification.row_matching import MOST_ROWS
from torch2tfl.verification.ties import RANKED


class InputHints:
    """By the input's position. The statistics are a mean and a deviation for each element of the first input seen."""

    def __init__(self) -> None:
        self.table_rows: dict[int, int] = {}
        self.statistics: dict[int, tuple[Tensor, Tensor]] = {}
        self.ranked: set[int] = set()  # the numbers of rows that may have come out of a ranking
        self._inputs: dict[int, tuple[int, Tensor]] = {}  # by storage
        self._centred: list[tuple[Tensor, Tensor, Tensor]] = []  # a difference, the view of an input, and the mean

    def watching(self, inputs: Sequence[Tensor]) -> "InputHints":
        self._inputs, self._centred = {x.untyped_storage().data_ptr(): (i, x) for i, x in enumerate(inputs)}, []
        return self

    def note(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = function.partition(".")[0].strip("_")
        if name in RANKED and isinstance(indices := result[-1] if isinstance(result, tuple) else result, Tensor):
            at = 2 if name == "topk" else 1
            axis = kwargs.get("dim", args[at] if len(args) > at and isinstance(args[at], int) else -1)
            length = indices.shape[axis] if indices.ndim else 0
            self.ranked.update([length] if name == "topk" else range(min(length, MOST_ROWS) + 1))  # a model cuts a sort
        if len(args) < 2 or not all(type(x) in (Tensor, torch.nn.Parameter) for x in args[:2]):
            return
        first, second = args[:2]
        if name == "embedding":
            ids, table = (first, second) if second.is_floating_point() else (second, first)
            if found := self._input_behind(ids):
                self.table_rows[found[0]] = min(len(table), self.table_rows.get(found[0], len(table)))
        elif name == "batch_norm" and function == name and not kwargs.get("training") and len(args) == 3:
            along = [-1] + [1] * (first.ndim - 2)
            self._standardized(first, second.view(along), args[2].sqrt().view(along))
        elif name == "sub" and self._input_behind(first) and not self._input_behind(second):
            self._centred.append((result, first, second))
        elif name in ("div", "truediv", "true_divide"):
            for _, view, mean in (one for one in self._centred if one[0] is first):
                self._standardized(view, mean, second)

    def _input_behind(self, x: Tensor) -> tuple[int, Tensor] | None:
        return self._inputs.get(x.untyped_storage().data_ptr()) if x.layout == torch.strided else None

    def _standardized(self, view: Tensor, mean: Tensor, deviation: Tensor) -> None:
        if not (found := self._input_behind(view)) or not view.is_floating_point() or found[0] in self.statistics:
            return
        position, x = found
        if view.numel() == x.numel() and torch.broadcast_shapes(view.shape, mean.shape, deviation.shape) == view.shape:
            statistics = torch.zeros_like(x), torch.zeros_like(x)
            for whole, values in zip(statistics, (mean, deviation), strict=True):
                whole.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(values)
            if all(one.isfinite().all() for one in statistics):
                self.statistics[position] = statistics
