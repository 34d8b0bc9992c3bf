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
from torch2tfl.pytorch.holders import Holder
from torch2tfl.verification.input_hints import InputHints
from torch2tfl.verification.perturbation import Jitter


class ModelError(Exception):
    """The user's model raised `error`, as it may on an input that it is not made for."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


class Reference:
    """Calls are consecutive, as the file's are. Each replaces the tensors in `arguments`."""

    def __init__(
        self,
        module: torch.nn.Module,
        arguments: Arguments,
        prepare: Callable[[Tensor], Tensor],
        jitter: Jitter | None = None,
    ) -> None:
        self._module, self._prepare, self._jitter = module, prepare, jitter or contextlib.nullcontext()
        self._leaves, self._spec = pytrees.flatten(arguments)
        self.hints = InputHints()
        self._holders: list[Holder] = []

    def __call__(
        self, inputs: Sequence[Tensor], keep: Callable[[dict[KeyPath, Any]], bool] = lambda outputs: True
    ) -> dict[KeyPath, Any] | None:
        """The outputs, or None if `keep` turns them down. A call that raises or is turned down leaves no state."""
        before, kept = Snapshot(self._module, holders=self._holders), False
        self._holders = []
        try:
            replace_tensors(self._module, torch.clone, parameters=False, holders=before.contents)
            ready = Snapshot(self._module, holders=before.contents)
            result = self.in_place(inputs)
            self._holders = [] if ready.changed() else list(before.contents)  # new state may hold further state
            outputs = {path: _plain(x) for path, x in pytrees.by_path(result).items()}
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
            with self._jitter, _InFloat32(self.hints.watching(copies)):
                return self._module(*args, **kwargs)
        except Exception as error:
            if _is_our_fault(error):
                raise
            raise ModelError(error) from error


def _plain(output: Any) -> Any:
    if not torch.is_tensor(output):
        return output
    return output.dequantize() if output.is_quantized else output.detach()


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
    errors = Jitter(jitter) if jitter else None

    def prepare(tensor: Tensor) -> Tensor:
        return errors.moved(widened(tensor)) if errors else widened(tensor)

    with in_eval_mode(module), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(seed)
        replace_tensors(module, prepare, parameters=True)
        yield Reference(module, arguments, prepare, errors)


class _InFloat32(TorchFunctionMode):
    """Computes half-precision steps in float32, as the file does, and shows each call to `hints`."""

    def __init__(self, hints: InputHints) -> None:
        super().__init__()
        self._hints = hints

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.half, Tensor.bfloat16):
            func = Tensor.float
        args = [_as_float32(arg) for arg in args]
        names_weights = func is torch.ops.aten.quantized_lstm  # its `dtype` says how they are packed
        kwargs = {key: arg if names_weights else _as_float32(arg) for key, arg in (kwargs or {}).items()}
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
            result = func(*args, **kwargs)
        self._hints.note(getattr(func, "__name__", ""), args, kwargs, result)
        return result


def _as_float32(argument: Any) -> Any:
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALVES else argument
