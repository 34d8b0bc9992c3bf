"""The ways from tensors to NumPy and back, patched for an export that failed on one. Other threads see no change."""

import contextlib
import enum
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torch2tfl.errors import Unsupported
from torch2tfl.pytorch.locations import in_model_code
from torch2tfl.pytorch.numpy_arrays import REFUSALS, NeedsValues, TracedArray, as_array, call, is_traced

_CONVERTERS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_MAKERS = ("zeros", "ones", "empty", "full", "eye", "arange", "linspace")
_LEGACY_TYPES = ("FloatTensor", "DoubleTensor", "LongTensor", "IntTensor", "ByteTensor", "BoolTensor")
_REFLECTED = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.power: "pow"}


class Reach(enum.IntEnum):
    """Which arrays are traced. Each step is taken only for a model that fails without it."""

    NONE = 0
    FROM_TENSORS = 1
    NEW_ONES = 2  # also those that the model makes, to write traced values into them or to index them with such


def reach_for(failure: BaseException | None) -> Reach:
    if isinstance(failure, NeedsValues):
        return Reach.NEW_ONES
    return Reach.FROM_TENSORS if ".numpy()" in str(failure) else Reach.NONE


@contextlib.contextmanager
def numpy_patches(failure: BaseException) -> Iterator[None]:
    """For what `failure` needs. It also shows the model's Python modules, which may import the functions by name."""
    new_ones = reach_for(failure) == Reach.NEW_ONES
    replacements: list[tuple[Any, str, Any]] = [(torch, "from_numpy", _from_numpy(torch.from_numpy))]
    replacements += [(np, name, _to_numpy(getattr(np, name), new_ones)) for name in _CONVERTERS]
    replacements += [(np, name, _maker(getattr(np, name))) for name in _MAKERS if new_ones]
    replacements += [(torch, name, _legacy_type(getattr(torch, name))) for name in _LEGACY_TYPES]
    by_original = {id(getattr(owner, name)): new for owner, name, new in replacements}
    frames = (frame for frame, _ in traceback.walk_tb(failure.__traceback__) if in_model_code(frame))
    for names in {id(frame.f_globals): frame.f_globals for frame in frames}.values():
        replacements += [
            (_Namespace(names), name, by_original[id(x)]) for name, x in names.items() if id(x) in by_original
        ]
    replacements += [(Tensor, "numpy", _numpy_method(Tensor.numpy)), (Tensor, "__new__", staticmethod(_new_tensor))]
    replacements += [
        (FakeTensor, "__array_ufunc__", _tensor_ufunc),
        (FakeTensor, "__array_function__", _tensor_function),
    ]
    replacements += [(FakeTensor, "__array__", TracedArray.__array__)]
    refusals: list[Unsupported] = []
    with contextlib.ExitStack() as stack:
        stack.callback(REFUSALS.reset, REFUSALS.set(refusals))
        for owner, name, new in replacements:
            stack.enter_context(mock.patch.object(owner, name, new, create=True))
        try:
            yield
        finally:
            if refusals:
                raise refusals[0]


class NumpyOperands(TorchFunctionMode):
    """Lets PyTorch's functions take traced arrays, as `torch.tensor(array)` and `x * array` do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if REFUSALS.get() is None or not _has_arrays((args, kwargs)):
            return func(*args, **kwargs)
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new):
            like, (data, *rest) = (None, args) if func.__name__[:3] != "new" else (args[0].dtype, args[1:])
            dtype = kwargs.get("dtype") or (rest[0] if rest else like)
            x = as_array(data).tensor
            return x.to(dtype or x.dtype, copy=func not in (torch.as_tensor, torch.asarray))
        args, kwargs = tree_map_only(TracedArray, lambda x: x.tensor, (args, kwargs))
        return func(*args, **kwargs)


def refuse_arrays_in(result: Any) -> None:
    if REFUSALS.get() is not None and _has_arrays(result):
        raise Unsupported("It returns a NumPy array, and a file returns tensors. Return torch.from_numpy(array).")


class _Namespace:
    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _has_arrays(value: Any) -> bool:
    return any(type(x) is TracedArray for x in tree_leaves(value))


def _numpy_method(original: Any) -> Callable[..., Any]:
    return lambda x, **kwargs: original(x, **kwargs) if REFUSALS.get() is None else as_array(x)


def _from_numpy(original: Any) -> Callable[..., Any]:
    return lambda array: array.tensor.detach() if type(array) is TracedArray else original(array)


def _maker(original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def make(*args: Any, **kwargs: Any) -> Any:
        if not _is_called_by_model():
            return original(*args, **kwargs)
        return as_array(original(*args, **kwargs)) if original.__name__ == "eye" else call(original, args, kwargs)

    return make


def _is_called_by_model() -> bool:
    return REFUSALS.get() is not None and in_model_code(sys._getframe(2))


def _to_numpy(original: Any, new_ones: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def convert(*args: Any, **kwargs: Any) -> Any:
        if REFUSALS.get() is None or not args or not is_traced(args[0]):
            plain = original(*args, **kwargs)
            is_new = new_ones and _is_called_by_model() and args and plain is not args[0]
            return as_array(plain) if is_new and plain.dtype.kind in "biufc" else plain
        array = as_array(args[0], args[1] if args[1:] else kwargs.get("dtype"))
        if original.__name__ == "ascontiguousarray":
            array, kwargs = TracedArray(array.tensor.contiguous()), {"ndmin": 1}
        array = (
            array.reshape((1,) * (kwargs.get("ndmin", 0) - array.ndim) + array.shape) if "ndmin" in kwargs else array
        )
        return array.copy() if kwargs.get("copy", original.__name__ == "array") else array

    return convert


def _new_tensor(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if kind is Tensor and REFUSALS.get() is not None and _has_arrays(args):
        return as_array(args[0]).tensor.to(torch.get_default_dtype())
    return torch._C.TensorBase.__new__(kind, *args, **kwargs)


def _legacy_type(original: Any) -> type:
    """`x.type(torch.FloatTensor)` goes by the class's name."""

    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return as_array(args[0]).tensor.to(original.dtype) if _has_arrays(args) else original(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Like(f"torch.{original.__name__}", (), {})


def _tensor_ufunc(tensor: Tensor, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """NumPy gives the result of `np.exp(tensor)` as a tensor, and leaves `np.float64(2) * tensor` to PyTorch."""
    if method == "__call__" and ufunc in _REFLECTED and isinstance(args[0], np.generic) and not kwargs:
        return getattr(tensor, f"__r{_REFLECTED[ufunc]}__")(args[0].item())
    args, kwargs = tree_map_only(Tensor, as_array, (args, kwargs))
    result = as_array(tensor).__array_ufunc__(ufunc, method, *args, **kwargs)
    return tree_map_only(TracedArray, lambda x: x.tensor.byte() if x.dtype == bool else x.tensor, result)


def _tensor_function(tensor: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A function that is also a method of arrays gives a tensor for a tensor."""
    args, kwargs = tree_map_only(Tensor, as_array, (args, kwargs))
    result = function(*args, **kwargs)
    keeps_type = function.__name__ != "dot" and callable(getattr(np.ndarray, function.__name__, None))
    return result.tensor if keeps_type and type(result) is TracedArray else result
