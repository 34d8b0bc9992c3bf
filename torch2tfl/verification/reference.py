"""The source, run in eager PyTorch on private copies of its tensors."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch2tfl.capture import Arguments
from torch2tfl.fileformat.metadata import KeyPath
from torch2tfl.pytorch import HALVES, Snapshot, in_eval_mode, pytrees, replace_tensors

# Well above float32 rounding, which adds up over a layer's sums, and far below any real fault.
JITTER = 1e-5


class ModelError(Exception):
    """The user's model raised `error`, as it may on an input that it is not made for."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


class Reference:
    """Calls are consecutive, as the file's are. Each replaces the tensors in `arguments`."""

    def __init__(self, module: torch.nn.Module, arguments: Arguments, prepare: Callable[[Tensor], Tensor]) -> None:
        self._module, self._prepare = module, prepare
        self._leaves, self._spec = pytrees.flatten(arguments)
        self.table_rows: dict[int, int] = {}  # for inputs that index an embedding, by position

    def __call__(
        self, inputs: Sequence[Tensor], keep: Callable[[dict[KeyPath, Any]], bool] = lambda outputs: True
    ) -> dict[KeyPath, Any] | None:
        """The outputs, or None if `keep` turns them down. A call that raises or is turned down leaves no state."""
        before, kept = Snapshot(self._module), False
        try:
            replace_tensors(self._module, torch.clone, parameters=False)
            result = self.in_place(inputs)
            outputs = {path: x.detach() if torch.is_tensor(x) else x for path, x in pytrees.by_path(result).items()}
            kept = keep(outputs)
            return outputs if kept else None
        finally:
            if not kept:
                before.restore()

    def in_place(self, inputs: Sequence[Tensor]) -> Any:
        """The module's own result. Its buffers change where they lie."""
        copies = list(map(self._prepare, inputs))
        remaining = iter(copies)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        args, kwargs = pytrees.unflatten(leaves, self._spec)
        try:
            with _InFloat32(copies, self.table_rows):
                return self._module(*args, **kwargs)
        except Exception as error:
            if _is_our_fault(error):
                raise
            raise ModelError(error) from error


def _is_our_fault(error: Exception) -> bool:
    """Our function modes run within the model's call. What they only pass on is the model's."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    ours = {frame.f_code.co_name for frame in frames if frame.f_globals.get("__package__") == __package__}
    return not ours <= {"in_place", "__torch_function__"}


def widened(tensor: Tensor) -> Tensor:
    """A copy, in float32 if it has less precision."""
    return tensor.detach().to(torch.float32 if tensor.dtype in HALVES else tensor.dtype, copy=True)


@contextlib.contextmanager
def eager(module: torch.nn.Module, arguments: Arguments, seed: int, jitter: int = 0) -> Iterator[Reference]:
    """With `jitter`, weights and inputs are off by about a rounding error: one way for n, and the opposite for -n."""
    generator = torch.Generator().manual_seed(abs(jitter))

    def prepare(tensor: Tensor) -> Tensor:
        copy = widened(tensor)
        if jitter and copy.is_floating_point() and copy.layout == torch.strided:
            noise = torch.randn(copy.shape, generator=generator) * (JITTER if jitter > 0 else -JITTER)
            # Round numbers carry no rounding error, and code relies on that: floor(3.0) is 3.
            copy *= 1 + noise * ((copy * 256).frac() != 0)
        return copy

    with in_eval_mode(module), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(seed)
        replace_tensors(module, prepare, parameters=True)
        yield Reference(module, arguments, prepare)


class _InFloat32(TorchFunctionMode):
    """Computes half-precision steps in float32, as the file does, and notes which inputs index an embedding."""

    def __init__(self, inputs: Sequence[Tensor], table_rows: dict[int, int]) -> None:
        super().__init__()
        self._positions = {x.untyped_storage().data_ptr(): i for i, x in enumerate(inputs)}
        self._table_rows = table_rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        elif func in (torch.nn.functional.embedding, torch.ops.aten.embedding.default):
            ids, table = args[:2] if func is torch.nn.functional.embedding else args[1::-1]
            if (position := self._positions.get(ids.untyped_storage().data_ptr())) is not None:
                self._table_rows[position] = min(len(table), self._table_rows.get(position, len(table)))
        args = [_as_float32(arg) for arg in args]
        kwargs = {key: _as_float32(arg) for key, arg in (kwargs or {}).items()}
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
            return func(*args, **kwargs)


def _as_float32(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
