"""What `x.numpy()` gives during export: an array that computes with PyTorch's operators, through `torch._numpy`."""

import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch
import torch._numpy as tnp
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch2tfl.errors import Unsupported
from torch2tfl.ir.dtypes import dtype_name
from torch2tfl.pytorch.numpy_functions import FUNCTIONS

# It is set while NumPy is followed. NumPy and the model may both catch an error, so each refusal is kept here too.
REFUSALS: ContextVar[list[Unsupported] | None] = ContextVar("refusals", default=None)

_NAMESPACES = {"numpy": tnp, "numpy.fft": tnp.fft, "numpy.linalg": tnp.linalg}
_FOLDS: dict[tuple[Any, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_and, "reduce"): np.all,
    (np.logical_or, "reduce"): np.any,
    (np.add, "accumulate"): np.cumsum,
    (np.multiply, "accumulate"): np.cumprod,
}


class NeedsValues(Unsupported):
    """A traced array was given to something that takes only plain ones."""


def refuse(what: str, kind: type[Unsupported] = Unsupported) -> NoReturn:
    error = kind(f"{what}\nWrite this step with PyTorch's operators, or move it out of the model.")
    if (refusals := REFUSALS.get()) is not None:
        refusals.append(error)
    raise error


class TracedArray:
    """It shares its tensor's memory, as a NumPy array does."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the model's `isinstance(x, np.ndarray)` goes the way it does in eager PyTorch."""
        return np.ndarray

    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.ndim)
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: np.dtype(dtype_name(self.tensor.dtype)))
    T = property(np.transpose)
    real = property(np.real)
    imag = property(np.imag)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if (ufunc, method) in _FOLDS:
            return _FOLDS[ufunc, method](*args, **{"axis": 0} | kwargs)
        if method != "__call__" or getattr(np, ufunc.__name__, None) is not ufunc:
            refuse(f"The NumPy function {ufunc.__name__}{f'.{method}' * (method != '__call__')} is not followed.")
        (out, *more), where = kwargs.pop("out", (None,)), kwargs.pop("where", True)
        if more or not (out is None or type(out) is TracedArray):
            _refuse_plain_array()
        result = call(ufunc, args, kwargs)
        if out is None:
            return result
        out[...] = result if where is True else np.where(where, result, out)
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.copyto, np.put, np.put_along_axis, np.fill_diagonal) and type(args[0]) is not TracedArray:
            _refuse_plain_array()
        if type(kwargs.get("out")) is np.ndarray:
            _refuse_plain_array()
        return call(function, args, kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_plain_array()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            refuse(f"A NumPy array's `{name}` is not followed.")
        raise AttributeError(name)

    def __getitem__(self, index: Any) -> "TracedArray":
        x, index, flipped = self._forwards(index)
        if flipped:
            x = x.flip(flipped)
        result = tnp.ndarray(x)[_for_torch(index)].tensor
        return TracedArray(result if result.ndim else result.clone())  # NumPy's scalars are no views

    def __setitem__(self, index: Any, value: Any) -> None:
        x, index, flipped = self._forwards(index)
        target = x.flip(flipped) if flipped else x
        tnp.ndarray(target)[_for_torch(index)] = _for_torch(value)
        if flipped:
            x.copy_(target.flip(flipped))

    def _forwards(self, index: Any) -> tuple[Tensor, tuple[Any, ...], list[int]]:
        """The index without negative steps, and the axes to flip first. `torch._numpy` gets their bounds wrong."""
        items = list(index) if isinstance(index, tuple) else [index]
        widths = [0 if x is None or x is ... else np.ndim(x) if _is_mask(x) else 1 for x in items]
        axis, flipped = 0, []
        for at, item in enumerate(items):
            if isinstance(item, slice):
                start, stop, step = (
                    x.item() if isinstance(x, np.ndarray | np.generic) else x
                    for x in (item.start, item.stop, item.step)
                )
                if step is not None and step < 0:
                    start, stop, step = (
                        None if start is None else -1 - start,
                        None if stop is None else -1 - stop,
                        -step,
                    )
                    flipped.append(axis)
                items[at] = slice(start, stop, step)
            axis += self.ndim - sum(widths) if item is ... else widths[at]
        return self.tensor, tuple(items), flipped

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"array of {self.dtype}{list(self.shape)}"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def item(self, *index: Any) -> Any:
        return (self[index] if len(index) > 1 else self.ravel()[index[0]] if index else self).tensor.item()

    def astype(self, dtype: Any, order: str = "K", casting: str = "unsafe", copy: bool = True) -> "TracedArray":
        return TracedArray(self.tensor.to(getattr(torch, np.dtype(dtype).name), copy=copy))

    def copy(self, order: str = "C") -> "TracedArray":
        return TracedArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)  # type: ignore[call-overload]

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return np.clip(self, min, max)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _reflected(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: ufunc(other, self)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    """Without axes it stands for one of NumPy's scalars, which never change."""
    return lambda self, other: ufunc(self, other, out=self) if self.ndim else ufunc(self, other)


_METHODS = """all any argmax argmin argsort conj conjugate cumprod cumsum diagonal dot max mean min nonzero prod ravel
repeat round searchsorted squeeze std sum swapaxes take trace var"""
_OPERATORS = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power
matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift"""
_ONE_SIDED = """lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal neg:negative pos:positive
abs:absolute invert:invert"""
for _name in _METHODS.split():
    setattr(TracedArray, _name, _method(getattr(np, _name)))
for _name, _ufunc in (pair.split(":") for pair in (*_OPERATORS.split(), *_ONE_SIDED.split())):
    setattr(TracedArray, f"__{_name}__", _method(getattr(np, _ufunc)))
for _name, _ufunc in (pair.split(":") for pair in _OPERATORS.split()):
    setattr(TracedArray, f"__r{_name}__", _reflected(getattr(np, _ufunc)))
    setattr(TracedArray, f"__i{_name}__", _in_place(getattr(np, _ufunc)))
for _name in ("__bool__", "__int__", "__float__", "__index__", "tolist"):
    setattr(TracedArray, _name, lambda self, name=_name: getattr(self.tensor, name)())


def as_array(value: Any, dtype: Any = None) -> TracedArray:
    """Of a tensor, an array, a number, or nested lists of these."""
    if type(value) is TracedArray:
        array = value
    elif isinstance(value, Tensor):
        array = TracedArray(value.detach())
    elif isinstance(value, list | tuple) and is_traced(value):
        array = np.stack(list(map(as_array, value)))  # type: ignore[assignment,arg-type]
    else:
        array = TracedArray(torch.tensor(np.array(value, order="C")))
    return array if dtype is None else array.astype(dtype, copy=False)


def is_traced(value: Any) -> bool:
    return any(type(x) is TracedArray or isinstance(x, Tensor) for x in tree_leaves(value))


def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of NumPy's functions, on traced arrays."""
    name, namespace = function.__name__, _NAMESPACES.get(getattr(function, "__module__", "numpy"))
    if function not in FUNCTIONS and not hasattr(namespace, name):
        refuse(f"The NumPy function {name} is not followed.")
    try:
        if function in FUNCTIONS:
            return FUNCTIONS[function](*args, **kwargs)
        given, named = _for_torch((args, kwargs))
        result = getattr(namespace, name)(*given, **named)
    except (NotImplementedError, TypeError) as error:
        refuse(f"The NumPy function {name} is not followed with these arguments ({error}).")
    result = tree_map_only(tnp.ndarray, lambda x: TracedArray(x.tensor), result)
    if type(result) is TracedArray and (dtype := _numpy_dtype(function, args, kwargs)) is not None:
        return result if result.dtype == dtype else result.astype(dtype)
    return result


def _numpy_dtype(function: Any, args: Any, kwargs: dict[str, Any]) -> np.dtype[Any] | None:
    """NumPy's own choice, seen on zeros. `torch._numpy` follows older rules in places."""

    def zeros(x: Any) -> Any:
        if type(x) is not TracedArray and not isinstance(x, Tensor):
            return _example(x)
        return np.zeros([_example(size) for size in x.shape], as_array(x).dtype)

    given, named = tree_map(zeros, (args, kwargs))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return getattr(function(*given, **named), "dtype", None)
        except (ValueError, LookupError, ArithmeticError):  # zeros do not suit it, as they do not suit `inv`
            return None


def _example(x: Any) -> Any:
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return x.node.pytype(1 if x.node.hint is None else x.node.hint)
    return x


def _for_torch(value: Any) -> Any:
    """With the arrays and dtypes of `torch._numpy`."""

    def converted(x: Any) -> Any:
        if isinstance(x, np.integer):  # it may be an axis or a size
            return int(x)
        if isinstance(x, np.ndarray | np.generic | Tensor):
            return tnp.ndarray(as_array(x).tensor)
        if isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic)):
            return np.dtype(x).name
        return x

    return tree_map(converted, value)


def _is_mask(index: Any) -> bool:
    return isinstance(index, np.ndarray) and index.dtype == bool


def _refuse_plain_array() -> NoReturn:
    refuse(
        "This needs the values of an array that comes from a tensor, as SciPy, OpenCV and plain arrays do.", NeedsValues
    )
