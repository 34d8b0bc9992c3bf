"""Sparing export the work whose result we never read, and its long ways to shapes and strides that are plain."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.export import exported_program
from torch.fx import _lazy_graph_module, proxy
from torch.fx.experimental import proxy_tensor, symbolic_shapes

aten = torch.ops.aten


@contextlib.contextmanager
def export_shortcuts() -> Iterator[None]:
    search = symbolic_shapes._free_unbacked_symbols_with_path

    def search_if_any(*args: Any, **kwargs: Any) -> Any:
        """For the sizes that depend on data, in every node's result."""
        return search(*args, **kwargs) if kwargs.get("pending", True) else {}

    with (
        _lazy_graph_module._use_lazy_graph_module(True),  # each of export's passes compiles the graph to Python
        mock.patch.object(exported_program, "_create_graph_module_for_export", _lazy_graph_module._LazyGraphModule),
        mock.patch.object(symbolic_shapes, "_free_unbacked_symbols_with_path", search_if_any),
        mock.patch.object(proxy, "CapturedTraceback", _ShortStack),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None),  # a node's "val" has it all
        mock.patch.object(FakeTensorMode, "_cached_dispatch_impl", _with_rules(FakeTensorMode._cached_dispatch_impl)),
    ):
        yield


class _ShortStack:
    """For each node, export reads the source line of every frame, and then keeps only those of `forward`."""

    @classmethod
    def extract(cls) -> "_ShortStack":
        return cls()

    def summary(self) -> traceback.StackSummary:
        stack = traceback.StackSummary()
        names = {"forward", *(name for _, name in getattr(proxy, "_STACK_TRACE_ANCHORS", ()))}
        frame: Any = sys._getframe(1)
        while frame:
            code = frame.f_code
            if code.co_name in names:
                stack.append(traceback.FrameSummary(code.co_filename, frame.f_lineno, code.co_name, lookup_line=False))
            frame = frame.f_back
        stack.reverse()
        return stack


def _with_rules(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    """To learn a result's shape, fake tensors go through all steps of an operator's decomposition."""

    def shortened(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        rule = _RULES.get(op)
        result = rule(*args) if rule and not kwargs and all(_is_plain(x, mode) for x in args) else None
        return dispatch(mode, op, types, args, kwargs) if result is None else result

    return shortened


def _is_plain(x: Any, mode: FakeTensorMode) -> bool:
    """Anything else takes the long way, which has PyTorch's checks."""
    if isinstance(x, list | tuple):
        return all(type(size) is int for size in x)
    if not isinstance(x, Tensor):
        return x is None or type(x) in (bool, int, float)
    if not isinstance(x, FakeTensor) or x.fake_mode is not mode or x.constant is not None or x.layout != torch.strided:
        return False
    return x.dtype == torch.float32 and x.fake_device.type == "cpu" and not x._has_symbolic_sizes_strides


def _batch_norm(x: FakeTensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *_: float) -> Any:
    if x.ndim < 2 or not x.is_contiguous():
        return None
    if any(one is not None and one.shape != x.shape[1:2] for one in (weight, bias, mean, variance)):
        return None
    with in_kernel_invocation_manager(x.fake_mode):
        results = [torch.empty(shape, dtype=x.dtype, device="meta") for shape in (x.shape, (0,), (0,))]
    return tuple(FakeTensor(x.fake_mode, y, x.fake_device) for y in results)


def _view(op: Any, x: FakeTensor, *options: Any) -> Tensor | None:
    """By the kernel that eager PyTorch uses, which reads no values."""
    try:
        with in_kernel_invocation_manager(x.fake_mode), no_python_dispatcher():
            result = op(x, *options)
    except (RuntimeError, IndexError):
        return None
    return FakeTensor(x.fake_mode, result, x.fake_device)


def _in_place(x: Tensor, *operands: Any) -> Tensor | None:
    return x if all(y.shape == x.shape for y in operands if isinstance(y, Tensor)) else None


_VIEWS = (aten.view, aten._unsafe_view, aten._reshape_alias, aten.t, aten.permute, aten.unsqueeze, aten.expand)
_RULES: dict[Any, Callable[..., Any]] = {
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    **{op.default: _in_place for op in (aten.relu_, aten.hardtanh_, aten.hardswish_, aten.silu_, aten.leaky_relu_)},
    aten.add_.Tensor: _in_place,
    **{op: functools.partial(_view, op) for op in (*(packet.default for packet in _VIEWS), aten.transpose.int)},
}
