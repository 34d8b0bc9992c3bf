"""Running the caller's module without leaving a trace on it."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch2tfl.ir.sizes import is_symbolic
from torch2tfl.pytorch.holders import Holder, Items, Owner, Slots, holders_of, leaves_of
from torch2tfl.pytorch.settings import model_settings

_PLAIN = (dict, collections.OrderedDict, list, set)


class Snapshot:
    """What is in every place where `forward` can keep something. No tensor is copied.

    Places beyond `reach` count only once they hold something of a trace's. Ordinary calls may leave what they like in a
    global, such as a log.
    """

    def __init__(self, module: torch.nn.Module, reach: Owner = Owner.MODULE, holders: Iterable[Holder] = ()) -> None:
        """`holders` spares the search for them, where they are known."""
        self._reach = reach
        self.contents = {holder: holder.read() for holder in holders or holders_of(module)}
        # Most are the empty tables of hooks, which can be checked all at once.
        empty = {one for one in self.contents if type(one.thing) in _PLAIN and not one.thing}
        self._empty = [one.thing for one in empty]
        self._others = {one: contents for one, contents in self.contents.items() if one not in empty}

    def changed(self) -> list[Holder]:
        suspects = self.contents if any(self._empty) else self._others
        changed = (holder for holder, contents in suspects.items() if not holder.holds(contents))
        return [one for one in changed if one.owner <= self._reach or any(map(_is_fake, leaves_of(one.read())))]

    def restore(self) -> None:
        for holder in self.changed():
            holder.write(self.contents[holder])


@contextlib.contextmanager
def in_eval_mode(module: torch.nn.Module, reach: Owner = Owner.MODULE) -> Iterator[None]:
    """Inside, the module is in eval mode. Afterwards it and the random generators are as they were: see `Snapshot`."""
    snapshot = Snapshot(module, reach)
    fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # The fused transformer layers are not what export captures: they zero the padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with model_settings(), torch.random.fork_rng(devices=[]), torch.no_grad():
            if any(x.is_inference() and x.requires_grad for x in module.parameters()):  # export would raise
                replace_tensors(module, lambda x: x, parameters=True)
            _evaluate(module, snapshot)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        snapshot.restore()


def replace_tensors(
    module: torch.nn.Module,
    make: Callable[[torch.Tensor], torch.Tensor],
    parameters: bool,
    holders: Iterable[Holder] = (),
) -> None:
    """Bind the module's tensors to `make(tensor)`, keeping tied ones tied. A `Snapshot` undoes it."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def replaced(old: Any) -> Any:
        if type(old) is tuple or (isinstance(old, tuple) and hasattr(old, "_make")):
            items = list(map(replaced, old))
            return old if all(map(operator.is_, items, old)) else getattr(old, "_make", tuple)(items)
        is_parameter = isinstance(old, torch.nn.Parameter)
        if not isinstance(old, torch.Tensor) or (is_parameter and not parameters):
            return old
        if id(old) not in made:
            new = make(old.detach())
            made[id(old)] = old, torch.nn.Parameter(new, requires_grad=False) if is_parameter else new
        return made[id(old)][1]

    for holder in holders or holders_of(module):
        if holder.owner == Owner.MODULE and isinstance(holder, Slots | Items) and (old := holder.read()):
            new: Any = {key: replaced(x) for key, x in old.items()} if isinstance(old, dict) else [*map(replaced, old)]
            if not holder.holds(new):
                holder.write(new)


def _is_fake(x: Any) -> bool:
    return isinstance(x, FakeTensor) or is_symbolic(x)


class _Written(BaseException):
    """Not an Exception, so that the model's own code does not catch it."""


class _ReadOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable:
            raise _Written
        return func(*args, **(kwargs or {}))


def _evaluate(module: torch.nn.Module, snapshot: Snapshot) -> None:
    """An override of `train` or `eval` may edit weights, as LoRA's merging does. Only then are they copied."""
    overriding = [one for one in module.modules() if _overrides(one)]
    if overriding and any(one.training for one in module.modules()):
        try:
            replace_tensors(module, lambda x: x, parameters=True)  # an assignment to `.data` rebinds only these
            with _ReadOnly():
                _call_eval(module)
        except _Written:
            snapshot.restore()
            replace_tensors(module, torch.clone, parameters=True)
            _call_eval(module)
        unreached = [module] if module.training else [one for one in overriding if one.training]
    else:
        unreached = [module]
    for submodule in (submodule for one in unreached for submodule in one.modules()):
        submodule.training = False


def _overrides(module: torch.nn.Module) -> bool:
    methods = ((getattr(module, name), getattr(torch.nn.Module, name)) for name in ("train", "eval"))
    return any(getattr(own, "__func__", None) is not usual for own, usual in methods)


def _call_eval(module: torch.nn.Module) -> None:
    for submodule in module.modules():
        if isinstance(submodule, torch.fx.GraphModule):  # an exported one's only raises
            vars(submodule).pop("train", None)
            vars(submodule).pop("eval", None)
    try:
        module.eval()
    except (TypeError, AttributeError):  # `train` is a training loop, which wanted other arguments
        module.training = True
