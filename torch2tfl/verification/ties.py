"""Making PyTorch break ties as the file did, wherever the file's choice is as good as its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch2tfl.options import VerifyOptions
from torch2tfl.verification.tolerance import differing

# For each function that picks indices: the position of `dim` among its arguments, and its default.
_PICKERS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("topk", "kthvalue"), (2, -1)),
    **dict.fromkeys(("sort", "argsort", "mode"), (1, -1)),
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median", "nanmedian"), (1, None)),
}
RANKED = {"nms": 1, "batched_nms": 1, "topk": 0, "sort": 0, "argsort": 0}  # the position of the scores


class TiesAsIn(TorchFunctionMode):
    """Swaps in indices from among the file's outputs, so that whatever is gathered with them follows too.

    `inside` gives the file's intermediate tensors with so many elements. Scores that are ranked are replaced by the
    file's own, if those are the same within rounding. That settles near ties whose indices never reach an output.
    """

    def __init__(self, file_outputs: Sequence[Tensor], inside: Callable[[int], Iterable[Tensor]] | None = None) -> None:
        super().__init__()
        self._inside = inside
        self._candidates = [x.long() for x in file_outputs if x.dtype in (torch.int32, torch.int64) and x.numel()]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        if (at := RANKED.get(name, len(args))) < len(args):
            args = (*args[:at], self._as_in_the_file(args[at]), *args[at + 1 :])
        result = func(*args, **kwargs)
        paired = isinstance(result, tuple)
        if name not in _PICKERS or not args or not (paired or name.startswith("arg")):
            return result
        keys, indices = args[0], result[1] if paired else result
        position, default = _PICKERS[name]
        dim = kwargs.get("dim", kwargs.get("axis", args[position] if len(args) > position else default))
        if dim is None:
            keys, dim = keys.flatten(), 0
        if keys.dim() == 0 or indices.numel() == 0:
            return result
        shape = list(keys.shape)
        shape[dim] = -1
        chosen = self._choose(keys, dim, indices.reshape(shape), stable=bool(kwargs.get("stable")))
        if not paired:
            return chosen.reshape(indices.shape)
        return type(result)((keys.gather(dim, chosen).reshape(indices.shape), chosen.reshape(indices.shape)))

    def _as_in_the_file(self, scores: Tensor) -> Tensor:
        if not (self._inside and scores.dtype == torch.float32 and scores.numel()):
            return scores
        found = (x.reshape(scores.shape) for x in self._inside(scores.numel()))
        return next((x for x in found if not differing(x, scores, VerifyOptions(rtol=2e-5)).any()), scores)

    def _choose(self, keys: Tensor, dim: int, own: Tensor, stable: bool) -> Tensor:
        rows = own.numel() // own.shape[dim]
        for candidate in self._candidates:
            count, remainder = divmod(candidate.numel(), rows)  # a model may keep only the first few of a sort
            if remainder or count > own.shape[dim] or candidate.min() < 0 or candidate.max() >= keys.shape[dim]:
                continue
            first = own.narrow(dim, 0, count)
            theirs = candidate.reshape(first.shape)
            got, want = keys.gather(dim, theirs), keys.gather(dim, first)
            repeats = (theirs.sort(dim).values.diff(dim=dim) == 0).any()
            unstable = stable and ((theirs != first) & (got == want)).any()
            if not (repeats or unstable or differing(got, want, VerifyOptions(rtol=2e-5)).any()):
                return torch.cat([theirs, own.narrow(dim, count, own.shape[dim] - count)], dim)
        return _lowest_first(keys, dim, own)


def _lowest_first(keys: Tensor, dim: int, own: Tensor) -> Tensor:
    """The same keys, with exact ties taken in order of position, which is how LiteRT's kernels take them."""
    if keys.isnan().any():
        return own
    keys = (keys.long() if keys.dtype == torch.bool else keys).movedim(dim, -1).contiguous()
    picked = keys.gather(-1, own.movedim(dim, -1)).contiguous()
    ascending, positions = keys.sort(dim=-1, stable=True)
    in_order, order = picked.sort(dim=-1, stable=True)
    earlier_equals = torch.arange(picked.shape[-1]) - torch.searchsorted(in_order, in_order)
    chosen = positions.gather(-1, torch.searchsorted(ascending, in_order) + earlier_equals)
    return torch.empty_like(chosen).scatter(-1, order, chosen).movedim(-1, dim)
