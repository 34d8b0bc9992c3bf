"""What `forward` does during export that export itself misses: Python state, caught errors, and assignments."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true, sym_eq
from torch.nn.modules.module import _global_buffer_registration_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torch2tfl.pytorch.dataclass_nodes import as_instances, as_nodes
from torch2tfl.pytorch.holders import Holder, Items, Owner, Slots, Variables, leaves_of
from torch2tfl.pytorch.locations import in_model_code
from torch2tfl.pytorch.module_state import Snapshot
from torch2tfl.pytorch.numpy_patches import NumpyOperands, refuse_arrays_in
from torch2tfl.pytorch.packed_sequences import PackedSequences
from torch2tfl.pytorch.sparse_products import SparseProducts, set_sparse_tensors_aside

_NO_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_RECURRENT = ("_flat_weights", "_flat_weight_refs")
_DATA: Any = vars(torch._C.TensorBase)["data"]


@dataclass(frozen=True)
class Changes:
    holders: list[Holder]  # the Python state that a call changed, which the program does not follow
    buffers: list[tuple[torch.nn.Module, str]]  # those that it assigned to, which the program does follow
    stored: set[tuple[int, Any]] = field(default_factory=set)  # where it left tensors: a container's id, and a key
    rebound: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # a tensor, and its new `.data`
    deciding: set[tuple[CodeType, int]] = field(default_factory=set)  # the lines that the program goes both ways at


@contextlib.contextmanager
def monitored(module: torch.nn.Module) -> Iterator[Changes]:
    """Yields a record that the module's call fills. It needs `in_eval_mode` round it.

    If the model catches an error that only a tracer raises, the trace goes a way that eager PyTorch does not. That
    error is raised again at the end.
    """
    monitor, make = _Monitor(), ShapeEnv._make_data_dependent_error

    def noted(*args: Any, **kwargs: Any) -> Exception:
        monitor.errors.append(make(*args, **kwargs))
        return monitor.errors[-1]

    set_sparse_tensors_aside(module)
    # Export swaps the module's tensors before the call, and tidies its attributes after. A hook would miss a failure.
    vars(module)["_call_impl"] = functools.partial(monitor.call, module, _followed(module._call_impl))
    with mock.patch.object(ShapeEnv, "_make_data_dependent_error", noted):
        yield monitor.changes
    for error in monitor.errors:
        if error.__traceback__ and in_model_code(error.__traceback__.tb_frame):  # the frame that caught it
            raise error


def _followed(call: Callable[..., Any]) -> Callable[..., Any]:
    """With what export cannot do itself: dataclasses, packed sequences, sparse matrices and NumPy's arrays."""
    calling: list[bool] = []

    def followed(*args: Any, **kwargs: Any) -> Any:
        if calling:  # a module may call itself
            return call(*args, **kwargs)
        args, kwargs = as_instances((args, kwargs))
        calling.append(True)
        try:
            with SparseProducts(), PackedSequences(), NumpyOperands():
                result = as_nodes(call(*args, **kwargs))
        finally:
            calling.clear()
        refuse_arrays_in(result)
        return result

    return followed


class _Monitor(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes = Changes([], [])
        self.errors: list[Exception] = []
        self._rebound = self.changes.rebound
        self._before: Any = None  # the same for every call, since each way starts from it
        self._calling = False

    def call(self, module: torch.nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._calling:  # a module may call itself
            return call(*args, **kwargs)
        self._before = self._before or Snapshot(module, Owner.USER)
        buffers = (((one, name), x) for one in module.modules() for name, x in one._buffers.items())
        self._buffers = {place: x for place, x in buffers if x is not None}
        self._calling = True
        self._rebound.clear()  # with decisions, there is a call for each way
        try:
            # Export's hook misses assignments to submodules' buffers, and takes a new buffer for some other tensor.
            with mock.patch.dict(_global_buffer_registration_hooks, clear=True), self:
                result = call(*args, **kwargs)
        finally:
            self._calling = False
        return self._with_writes(module, result)

    def _with_writes(self, module: torch.nn.Module, result: Any) -> Any:
        before, writes = self._before.contents, []
        for (owner, name), old in self._buffers.items():
            new = owner._buffers.get(name)
            if new is None or new is old:
                continue
            # As in export, the top module's buffer may fix a dynamic size. Any other of a new shape is Python state.
            if old.shape == new.shape if owner is module else statically_known_true(sym_eq(old.shape, new.shape)):
                writes.append((old, self._present(new)))
                owner._buffers[name] = old
                self.changes.buffers.append((owner, name))
        self.changes.holders.extend(one for one in self._before.changed() if not is_derived(one, before[one]))
        self.changes.stored.update(
            place for one in self.changes.holders if one in before for place in _stored(one, before[one])
        )
        held = set(map(id, leaves_of(list(before.values())))) if self._rebound else set()
        writes = [*((x, data) for x, data in self._rebound.values() if id(x) in held), *writes]
        if not (writes or self._rebound):
            return result
        # A result, or what is written, may be a tensor that is about to be overwritten.
        result = tree_map_only(Tensor, lambda x: self._present(x).clone(), result)
        for x, data in [(x, data.clone()) for x, data in writes]:
            x.detach().copy_(data.view(x.shape))
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA.__set__:
            self._rebound[id(args[0])] = args[0], self._present(args[1]).detach()
            return None
        if self._rebound:
            args, kwargs = tree_map_only(Tensor, self._present, (args, kwargs))
        try:
            return args[0].detach() if func == _DATA.__get__ else func(*args, **(kwargs or {}))
        except Exception as error:
            if isinstance(error, _NO_VALUES) or re.search(r"\.numpy\(\)|data pointer|data-dependent", str(error)):
                self.errors.append(error)
            raise

    def _present(self, x: Tensor) -> Tensor:
        return self._rebound.get(id(x), (x, x))[1]


def _stored(holder: Holder, before: Any) -> list[tuple[int, Any]]:
    """The places in one of the module's own holders that now have other tensors. A list is one place."""
    if holder.owner != Owner.MODULE or not isinstance(holder, Slots | Items):
        return []
    now = holder.read()
    new = {key: x for key, x in now.items() if x is not before.get(key)} if isinstance(now, dict) else {None: now}
    return [(id(holder.thing), key) for key, x in new.items() if any(isinstance(y, Tensor) for y in leaves_of(x))]


def is_derived(holder: Holder, before: Any) -> bool:
    """PyTorch's recurrent layers, weight normalisation and pruning work these out from parameters on each call."""
    if not isinstance(holder, Variables) or "_parameters" not in before:
        return holder.name.endswith(_RECURRENT)
    derived = {*_RECURRENT, *(re.sub("_(v|orig)$", "", name) for name in before["_parameters"])}
    return holder.holds(before | {key: value for key, value in holder.read().items() if key in derived})
