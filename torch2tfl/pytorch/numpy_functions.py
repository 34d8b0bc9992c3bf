"""NumPy functions that `torch._numpy` lacks or has in part, written with those that it has."""

from collections.abc import Callable
from typing import Any

import numpy as np


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    result = np.copy(a) if low is None else np.maximum(a, low)
    result = result if high is None else np.minimum(result, high)
    return result if out is None else np.positive(result, out=out)


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise NotImplementedError(f"mode={mode!r}")
    widths, fillers = (np.broadcast_to(x, (array.ndim, 2)).tolist() for x in (pad_width, constant_values))
    array = array.copy()
    for axis in (axis for axis in range(array.ndim) if any(widths[axis])):
        if mode == "constant":
            margins = (np.take(array, np.zeros(width, int), axis) for width in widths[axis])
            before, after = map(np.full_like, margins, fillers[axis])
            array = np.concatenate([before, array, after], axis)
        else:
            array = np.take(array, np.pad(np.arange(int(array.shape[axis])), widths[axis], mode), axis)
    return array


def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (np.asarray(part, np.float64) for part in (x, xp, fp))
    low = np.clip(np.searchsorted(xp, x, side="right") - 1, 0, max(len(xp) - 2, 0))
    high = np.minimum(low + 1, len(xp) - 1)
    x0, x1, y0, y1 = (
        np.take_along_axis(table, np.ravel(at), 0).reshape(x.shape) for table in (xp, fp) for at in (low, high)
    )
    inside = np.where(x >= x1, y1, y0 + (x - x0) * (y1 - y0) / np.where(x1 > x0, x1 - x0, 1))
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = np.expand_dims(x, -1), np.asarray(bins)
    passed = np.sum(x > bins if right else x >= bins, -1)
    return np.where(bins[0] <= bins[-1], passed, len(bins) - passed)


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


def _delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    if type(obj) is type(arr):
        raise NotImplementedError("the positions are computed")
    return np.take(arr, np.delete(np.arange(int(arr.size if axis is None else arr.shape[axis])), obj), axis)


def _apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    moved, axis = np.moveaxis(arr, axis, -1), axis % arr.ndim
    results = np.stack([func1d(row, *args, **kwargs) for row in moved.reshape(-1, moved.shape[-1])])
    results, own = results.reshape(*moved.shape[:-1], *results.shape[1:]), range(results.ndim - 1)
    return np.moveaxis(results, [arr.ndim - 1 + i for i in own], [axis + i for i in own]) if own else results


def _nansum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(np.where(np.isnan(a), np.zeros_like(a), a), axis, keepdims=keepdims)


def _nanmean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _nansum(a, axis, keepdims=keepdims) / np.sum(~np.isnan(a), axis, keepdims=keepdims).astype(a.dtype)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.apply_along_axis: _apply_along_axis,
    np.clip: _clip,
    np.delete: _delete,
    np.digitize: _digitize,
    np.interp: _interp,
    np.nanmean: _nanmean,
    np.nansum: _nansum,
    np.pad: _pad,
    np.select: _select,
}
