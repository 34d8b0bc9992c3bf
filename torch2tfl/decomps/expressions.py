"""Defining a tensor by an expression over its indices."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch2tfl.decomps.indexing import along
from torch2tfl.decomps.operands import as_tensor, common_dtype
from torch2tfl.ir.sizes import Size, known

_REDUCERS: dict[str, Any] = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def compute(shape: Sequence[Size], fn: Callable[..., Any]) -> Tensor:
    """The tensor of this shape whose element at `(i, j, ...)` is `fn(i, j, ...)`.

        compute((n, m), lambda i, j: a[i] * b[j])

    `fn` is called once, with int64 tensors that broadcast against each other. So choose with `torch.where`, not `if`,
    and index all axes of a tensor at once: `a[i, j]`, not `a[i][j]`. Arithmetic on the indices folds away where the
    sizes are static, and each indexed tensor costs one GATHER.
    """
    _check_arity(fn, len(shape), f"compute over {len(shape)} axes")
    return _evaluate(shape, fn)


def reduce(shape: Sequence[Size], reducer: str, fn: Callable[..., Any], reduce_shape: Sequence[Size]) -> Tensor:
    """As `compute`, with further indices over `reduce_shape` that "sum", "prod", "max" or "min" does away with.

    reduce((n,), "sum", lambda i, k: a[i, k], (m,))
    """
    if not isinstance(reducer, str) or reducer not in _REDUCERS:
        raise ValueError(f"the reducer must be one of {', '.join(map(repr, _REDUCERS))}, not {reducer!r}")
    axes = [*shape, *reduce_shape]
    _check_arity(fn, len(axes), f"reduce over {len(shape)} kept and {len(reduce_shape)} reduced axes")
    terms = _evaluate(axes, fn)
    result = _REDUCERS[reducer](terms.flatten(len(shape)) if reduce_shape else terms[..., None], -1)
    return result if terms.dtype == torch.bool else result.to(terms.dtype)


def _check_arity(fn: Callable[..., Any], count: int, caller: str) -> None:
    try:
        signature = inspect.signature(fn)
    except ValueError:  # a built-in function does not say what it takes
        return
    try:
        signature.bind(*range(count))
    except TypeError:
        raise TypeError(f"{caller} needs a function of {count} indices, but this one takes {signature}") from None


def _evaluate(shape: Sequence[Size], fn: Callable[..., Any]) -> Tensor:
    value = fn(*(along(torch.arange(size), axis, len(shape)) for axis, size in enumerate(shape)))
    if not isinstance(value, Tensor):
        value = as_tensor(value, common_dtype(value))
    misfits = (known(own != 1) and known(own != size) for own, size in zip(value.shape, shape, strict=True))
    if value.ndim and (value.ndim != len(shape) or any(misfits)):
        raise ValueError(
            f"the function must give one element for each index of {list(shape)}, but gave the shape "
            f"{list(value.shape)}. Index all axes of a tensor at once, as in a[i, j]."
        )
    return value.expand(list(shape)).clone()
